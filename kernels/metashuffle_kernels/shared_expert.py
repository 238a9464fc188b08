"""The shared expert: a one-expert layer that runs beside the routed ones."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from metashuffle_kernels import providers, side_stream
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

    def beside(self, routed: Batch, out: torch.Tensor) -> AbstractContextManager[None]:
        """Write `out` while the body computes `routed.out`."""
        x, work = routed.x, partial(self._run, routed, out)
        # In place, the routed experts would overwrite x under our reads.
        if len(x) <= _OVERLAP_TOKENS and x.data_ptr() != routed.out.data_ptr():
            return side_stream.beside(work, x.device, urgent=True)
        work()
        return nullcontext()

    def _run(self, routed: Batch, out: torch.Tensor) -> None:
        # The softmax of a single logit is 1, so this sends every token to the expert unweighted.
        logits = out.new_zeros(len(out), 1, dtype=torch.float32)
        batch = Batch(routed.x, out, logits, None, None, routed.x_scale, routed.padding_mask)
        self._provider.run(self._weights, batch)


def check_shared_expert(shared: ExpertWeights, routed: ExpertWeights) -> None:
    check_type("shared_expert", shared, ExpertWeights)
    shape = (1, routed.w2.shape[1], "F")
    check_tensor("shared_expert.w2", shared.w2, shape, None, routed.w2.device)
