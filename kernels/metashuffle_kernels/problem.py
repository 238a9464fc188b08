"""A layer as providers see it: its static description, and the tensors of one call."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from metashuffle_kernels.checks import check_choice, check_int
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, MAX_EXPERTS
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.weights import ExpertWeights, scale_block


@dataclass(frozen=True)
class Problem:
    """Everything about a layer that does not change from call to call. It holds no tensor."""

    experts: int  # on this rank
    global_experts: int  # that the router chooses from
    hidden: int
    width: int
    dtype: torch.dtype  # of the input and the output
    weight_dtype: torch.dtype
    device: torch.device
    routing: Routing
    activation: Activation
    scale_block: tuple[int, int] = (0, 0)  # see weights.scale_block
    static_input: bool = False
    static_intermediate: bool = False
    precise: bool = False
    biased: bool = False  # the experts' projections have biases
    batch_invariant: bool = False
    partial: bool = False  # the output is one term of a sum

    def __post_init__(self) -> None:
        check_int("the number of experts", self.global_experts, 1, MAX_EXPERTS)
        check_choice("the activations' dtype", self.dtype, FLOAT_DTYPES)
        check_choice("the weights' dtype", self.weight_dtype, (self.dtype, FP8))

    @property
    def fp8(self) -> bool:
        return self.weight_dtype == FP8

    @property
    def wide_dtype(self) -> torch.dtype:
        """One that holds any value on the way to a result that fits `dtype`."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype

    @property
    def out_dtype(self) -> torch.dtype:
        return self.wide_dtype if self.partial else self.dtype


def describe(
    weights: ExpertWeights,
    routing: Routing,
    dtype: torch.dtype,
    activation: Activation,
    precise: bool = False,
    batch_invariant: bool = False,
    partial: bool = False,
) -> Problem:
    """The problem of a layer that holds all of the router's experts."""
    if weights.gated != activation.gated:
        raise ValueError(
            f"activation {activation.name!r} needs weights with gated={activation.gated}, "
            f"got gated={weights.gated}"
        )
    experts, hidden, width = weights.w2.shape
    return Problem(
        experts=experts,
        global_experts=experts,
        hidden=hidden,
        width=width,
        dtype=dtype,
        weight_dtype=weights.w2.dtype,
        device=weights.w2.device,
        routing=routing,
        activation=activation,
        scale_block=scale_block(weights),
        static_input=weights.input_scale is not None,
        static_intermediate=weights.intermediate_scale is not None,
        precise=precise,
        biased=weights.w13_bias is not None or weights.w2_bias is not None,
        batch_invariant=batch_invariant,
        partial=partial,
    )


class Kind(NamedTuple):
    """What kernels are compiled for, besides the problem."""

    router: torch.dtype  # of the logits, or of the ids
    weights: torch.dtype | None  # of the weights that come with ids
    x_scales: int = 0  # for each row of an FP8 input


class Batch(NamedTuple):
    """The checked arguments of one call. It has either `logits`, or `ids` and `weights`."""

    x: torch.Tensor  # [T, D]
    out: torch.Tensor  # [T, D]
    logits: torch.Tensor | None = None  # [T, global E]
    ids: torch.Tensor | None = None  # [T, K], global
    weights: torch.Tensor | None = None  # [T, K]
    x_scale: torch.Tensor | None = None  # [T, groups] float32, if x is FP8
    padding_mask: torch.Tensor | None = None  # [T] bool
    expert_map: torch.Tensor | None = None  # [global E] int32
    correction_bias: torch.Tensor | None = None  # [global E]
    workspace: torch.Tensor | None = None  # uint8

    @property
    def kind(self) -> Kind:
        router = self.ids if self.logits is None else self.logits
        assert router is not None
        weights = None if self.weights is None else self.weights.dtype
        return Kind(router.dtype, weights, 0 if self.x_scale is None else self.x_scale.shape[1])

    def rows(self, index: slice | torch.Tensor) -> "Batch":
        """The batch of some of the tokens. A slice gives views."""
        by_token = (t if t is None else t[index] for t in self[:-3])
        return Batch._make((*by_token, self.expert_map, self.correction_bias, self.workspace))


def scale_group(hidden: int, x_scale: torch.Tensor) -> int:
    """The columns of an FP8 input that share one entry of `x_scale`, where 0 stands for all."""
    widths = {-(-hidden // size): size for size in (32, 64, 128)} | {1: 0}
    if x_scale.shape[1] not in widths:
        raise ValueError(
            "x_scale must have one scale for each row, or for each 32, 64 or 128 columns: "
            f"{sorted(widths)} a row; got shape {list(x_scale.shape)}"
        )
    return widths[x_scale.shape[1]]
