"""The shared expert, on a stream of its own so that it runs while rows travel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from metashuffle_kernels.layer import MoELayer


@contextmanager
def meanwhile(
    shared: MoELayer | None, x: torch.Tensor, padding: torch.Tensor | None
) -> Iterator[torch.Tensor | None]:
    """Yields the result of the one-expert layer `shared`, which is ready after the body."""
    if shared is None or len(x) == 0:
        yield None
        return
    # The softmax of a single logit is 1, so this sends every token to the expert unweighted.
    logits, out = x.new_zeros((len(x), 1), dtype=torch.float32), x.new_empty(x.shape)
    if not x.is_cuda:
        yield shared(x, logits, padding_mask=padding, out=out)
        return
    main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            shared(x, logits, padding_mask=padding, out=out)
        yield out
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # No priority: the collectives are the longer path, and their blocks must not queue behind it.
    return torch.cuda.Stream(device)
