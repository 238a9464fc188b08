"""The shared expert: a one-expert layer that runs beside the routed ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from metashuffle_kernels import providers
from metashuffle_kernels.checks import check_tensor, check_type
from metashuffle_kernels.problem import Batch, Problem
from metashuffle_kernels.weights import ExpertWeights

# Above this many tokens either half fills the GPU alone, and a second stream gains nothing.
_OVERLAP_TOKENS = 512


class SharedExpert:
    def __init__(
        self, problem: Problem, weights: ExpertWeights, max_tokens: int, provider: str | None
    ) -> None:
        self.fp8 = problem.fp8
        self._weights = weights
        self._provider = providers.prepare(problem, weights, torch.float32, max_tokens, provider)

    @contextmanager
    def added_to(self, routed: Batch) -> Iterator[None]:
        """Run while the body computes `routed.out`, and add to it afterwards."""
        x, out = routed.x, torch.empty_like(routed.out)
        # In place, the routed experts would overwrite x under our reads.
        if x.is_cuda and len(x) <= _OVERLAP_TOKENS and x.data_ptr() != routed.out.data_ptr():
            main, side = torch.cuda.current_stream(x.device), _side_stream(x.device)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                self._run(routed, out)
            try:
                yield
            finally:
                main.wait_stream(side)
        else:
            self._run(routed, out)
            yield
        routed.out.add_(out)

    def _run(self, routed: Batch, out: torch.Tensor) -> None:
        # The softmax of a single logit is 1, so this sends every token to the expert unweighted.
        logits = out.new_zeros(len(out), 1, dtype=torch.float32)
        batch = Batch(routed.x, out, logits, None, None, routed.x_scale, routed.padding_mask)
        self._provider.run(self._weights, batch)


def check_shared_expert(shared: ExpertWeights, routed: ExpertWeights) -> None:
    check_type("shared_expert", shared, ExpertWeights)
    shape = (1, routed.w2.shape[1], "F")
    check_tensor("shared_expert.w2", shared.w2, shape, None, routed.w2.device)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # The shared expert has few blocks; with priority they do not queue behind the routed ones.
    return torch.cuda.Stream(device, priority=-1)
