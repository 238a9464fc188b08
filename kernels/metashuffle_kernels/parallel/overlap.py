"""The shared expert, on a stream of its own so that it runs while rows travel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from metashuffle_kernels.layer import PartialLayer
from metashuffle_kernels.side_stream import beside


@contextmanager
def meanwhile(
    shared: PartialLayer | None, x: torch.Tensor, padding: torch.Tensor | None
) -> Iterator[torch.Tensor | None]:
    """Yields the result of the one-expert layer `shared`, which is ready after the body."""
    if shared is None or len(x) == 0:
        yield None
        return
    # The softmax of a single logit is 1, so this sends every token to the expert unweighted.
    logits = x.new_zeros((len(x), 1), dtype=torch.float32)
    out = x.new_empty(x.shape, dtype=shared.out_dtype)
    # Not urgent: the collectives are the longer path, and their blocks must not queue behind it.
    with beside(partial(shared, x, logits, padding_mask=padding, out=out), x.device, urgent=False):
        yield out
