"""Our results have no gradient, and asking for one is an error."""

from collections.abc import Iterable
from typing import Any

import torch


def without_backward(result: torch.Tensor, inputs: Iterable[object]) -> torch.Tensor:
    """`result`, or if any of `inputs` wants a gradient, an alias whose backward pass raises."""
    if not torch.is_grad_enabled():
        return result
    wanting = [t for t in inputs if isinstance(t, torch.Tensor) and t.requires_grad]
    return _InferenceOnly.apply(result.detach(), *wanting) if wanting else result


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        refused = _refuse(gradient)
        return None, *[refused.expand(shape) for shape in ctx.shapes]


# An operator, since torch.compile traces the backward pass along with the forward one.
@torch.library.custom_op("metashuffle::no_backward", mutates_args=())
def _refuse(gradient: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(
        "MetaShuffle is for inference and has no backward pass; to train, use another "
        "implementation of the experts"
    )


_refuse.register_fake(lambda gradient: gradient.new_empty(()))
