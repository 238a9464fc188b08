"""Our results have no gradient, and asking for one is an error."""

from collections.abc import Iterable
from typing import Any

import torch


def without_backward(result: torch.Tensor, inputs: Iterable[object]) -> torch.Tensor:
    """`result`, or if any of `inputs` wants a gradient, an alias whose backward pass raises."""
    wanting = _wanting(inputs)
    return _InferenceOnly.apply(result.detach(), *wanting) if wanting else result


def written_without_backward(out: torch.Tensor, inputs: Iterable[object]) -> torch.Tensor:
    """The same for a caller's buffer that was written in place, which must itself refuse."""
    wanting = _wanting(inputs)
    try:
        return out.add_(without_backward(out.new_zeros(()), wanting)) if wanting else out
    except RuntimeError:  # autograd lets nothing write to a leaf, or to one of several views
        return without_backward(out, wanting)


def _wanting(inputs: Iterable[object]) -> list[torch.Tensor]:
    tensors = inputs if torch.is_grad_enabled() else ()
    return [t for t in tensors if isinstance(t, torch.Tensor) and t.requires_grad]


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
    raise NotImplementedError(
        "MetaShuffle has no backward pass, since it is for inference. To train, use other experts: "
        "in Transformers, model.set_experts_implementation('grouped_mm')"
    )


_refuse.register_fake(lambda gradient: gradient.new_empty(()))
