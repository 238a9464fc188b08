"""The experts' weights, and the checks that hold for every format."""

from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, fields
from operator import attrgetter
from typing import Any

import torch

from metashuffle_kernels import formats
from metashuffle_kernels.checks import (
    check_choice,
    check_dense_rows,
    check_int,
    check_tensor,
    check_type,
)
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, MAX_EXPERTS

_IN_EVERY_FORMAT = ("w13", "w2", "gated", "w13_bias", "w2_bias", "format")


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The engine's own tensors, read in place on every call: nothing is copied or repacked.

    Attributes:
        w13: [E, 2F, D], gate rows first; bfloat16, float16, float32 or float8_e4m3fn.
        w2: [E, D, F], of the same dtype.
        w13_scale, w2_scale: float32, with FP8 weights only. Their shape gives the scheme:
            [E] per tensor; [E, 2F, 1] and [E, D, 1] per channel; [E, 2·⌈F/r⌉, ⌈D/c⌉] and
            [E, ⌈D/r⌉, ⌈F/c⌉] per block, with gate and up blocked apart.
        block_shape: (r, c), the size of a scale block, if not 128 × 128.
        input_scale, intermediate_scale: one float32 each, to quantise the experts' input and
            their activation with a static scale. By default scales are found per token.
        gated: False if there is no gate. Read F for 2F throughout.
        w13_bias, w2_bias: [E, 2F] and [E, D], float, added to the two projections.
        format: the name of the weights' format, where their dtype does not tell.
        w13_zero, w2_zero, w13_global_scale, w2_global_scale, w13_g_idx, w2_g_idx: see `from_4bit`.
    """

    w13: torch.Tensor
    w2: torch.Tensor
    w13_scale: torch.Tensor | None = None
    w2_scale: torch.Tensor | None = None
    _: KW_ONLY
    block_shape: tuple[int, int] | None = None
    input_scale: torch.Tensor | None = None
    intermediate_scale: torch.Tensor | None = None
    gated: bool = True
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
    format: str | None = None
    w13_zero: torch.Tensor | None = None
    w2_zero: torch.Tensor | None = None
    w13_global_scale: torch.Tensor | None = None
    w2_global_scale: torch.Tensor | None = None
    w13_g_idx: torch.Tensor | None = None
    w2_g_idx: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if not torch.compiler.is_compiling():  # a compiled call checks them when it runs
            format_of(self)

    @classmethod
    def from_4bit(
        cls,
        format: str,
        w13: torch.Tensor,
        w2: torch.Tensor,
        w13_scale: torch.Tensor,
        w2_scale: torch.Tensor,
        *,
        w13_zero: torch.Tensor | None = None,
        w2_zero: torch.Tensor | None = None,
        w13_global_scale: torch.Tensor | None = None,
        w2_global_scale: torch.Tensor | None = None,
        w13_bias: torch.Tensor | None = None,
        w2_bias: torch.Tensor | None = None,
        w13_g_idx: torch.Tensor | None = None,
        w2_g_idx: torch.Tensor | None = None,
    ) -> "ExpertWeights":
        """Weights of two codes to a byte, the low nibble first. They too are read in place.

        This looks at the scales' values, and so waits for the GPU.

        Args:
            format: "mxfp4", "nvfp4", "int4" or "int4_act_order".
            w13, w2: uint8, [E, 2F, D/2] and [E, D, F/2]. Without a gate, w13 is [E, F, D/2].
            w13_scale, w2_scale: one for each group of a row: uint8 exponents for 32 weights in
                MXFP4, float8_e4m3fn for 16 in NVFP4, and in INT4 bfloat16 or float16 for 32, 64,
                128 or all.
            w13_zero, w2_zero: INT4's zero points, uint8 in the scales' shape; by default 8.
            w13_global_scale, w2_global_scale: NVFP4's, float32 [E], or [E, 2] for gate and up.
            w13_g_idx, w2_g_idx: with act-order, each column's group: int32 [E, D] and [E, F].
        """
        check_choice("format", format, ("mxfp4", "nvfp4", "int4", "int4_act_order"))
        check_tensor("w13", w13, ("E", "2F", "D/2"), (torch.uint8,))
        check_tensor("w2", w2, ("E", "D", "F/2"), (torch.uint8,))
        weights = cls(
            *(w13, w2, w13_scale, w2_scale),
            gated=w13.shape[1] != 2 * w2.shape[2],
            w13_bias=w13_bias,
            w2_bias=w2_bias,
            format=format,
            w13_zero=w13_zero,
            w2_zero=w2_zero,
            w13_global_scale=w13_global_scale,
            w2_global_scale=w2_global_scale,
            w13_g_idx=w13_g_idx,
            w2_g_idx=w2_g_idx,
        )
        for projection in projections(weights):
            _check_values(projection)
        return weights

    def __deepcopy__(self, memo: dict[int, object]) -> "ExpertWeights":
        """Not by way of the state: a copied module and its layer must hold the same tensors."""
        vars(twin := object.__new__(type(self))).update(deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """torch cannot unpickle an FP8 tensor, so those travel as bytes."""
        fp8 = {name: t for name, t in vars(self).items() if getattr(t, "dtype", None) == FP8}
        return vars(self) | {name: t.view(torch.uint8) for name, t in fp8.items()} | {"fp8": [*fp8]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fp8 = {name: state[name].view(FP8) for name in state.pop("fp8", ())}
        vars(self).update(state | fp8)


TENSOR_FIELDS = [field.name for field in fields(ExpertWeights) if "Tensor" in str(field.type)]
tensors_of = attrgetter(*TENSOR_FIELDS)


def projections(w: ExpertWeights) -> tuple[Projection, Projection]:
    up = (
        w.w13,
        w.w13_scale,
        w.w13_bias,
        w.input_scale,
        1 + w.gated,
        w.w13_zero,
        w.w13_global_scale,
    )
    down = (w.w2, w.w2_scale, w.w2_bias, w.intermediate_scale, 1, w.w2_zero, w.w2_global_scale)
    return Projection("w13", *up, w.w13_g_idx), Projection("w2", *down, w.w2_g_idx)


def _check_values(p: Projection) -> None:
    """Expert by expert, so that it takes next to no memory."""
    for name, scale in (("scale", p.scale), ("global_scale", p.global_scale)):
        if scale is None:
            continue
        # In e8m0, 255 is NaN.
        good = [(s != 255 if s.dtype == torch.uint8 else s.float().isfinite()).all() for s in scale]
        if bad := torch.stack(good).logical_not().nonzero().flatten().tolist():
            raise ValueError(
                f"{p.name}_{name} holds a NaN or an infinity for expert {bad[0]}; check that all "
                "scales were loaded, and that any padding is finite"
            )
    if p.zero is not None and (highest := int(p.zero.max())) > 15:
        raise ValueError(f"{p.name}_zero must be from 0 to 15, one to a byte; got {highest}")
    if p.g_idx is not None and p.scale is not None:
        (lowest, highest), groups = map(int, p.g_idx.aminmax()), p.scale.shape[2]
        if lowest < 0 or highest >= groups:
            raise ValueError(
                f"{p.name}_g_idx runs from {lowest} to {highest}, but {p.name}_scale has groups 0 "
                f"to {groups - 1}; load every index, and give each rank the scales of all groups"
            )


def format_of(weights: ExpertWeights) -> Format:
    """Check the weights as they are now, and describe how they are stored."""
    w13, w2 = weights.w13, weights.w2
    check_tensor("w2", w2, ("E", "D", "F"), None)
    kind = formats.find(weights.format, w2.dtype)
    check_tensor("w2", w2, None, kind.STORED)
    check_type("gated", weights.gated, bool)
    experts, hidden, width = len(w2), w2.shape[1], w2.shape[2] * kind.PACKING
    channels, letters = (2 * width, "2F") if weights.gated else (width, "F")
    shape = (experts, channels, hidden // kind.PACKING)
    check_tensor(f"w13 ([E, {letters}, D] for this w2)", w13, shape, (w2.dtype,), w2.device)
    check_int("the number of experts in w13 and w2", experts, 1, MAX_EXPERTS)
    if hidden % kind.PACKING:
        raise ValueError(f"D must be a multiple of {kind.PACKING} in this format, got {hidden}")
    if hidden == 0 or width == 0:
        raise ValueError(f"w2 must not be empty, got shape {list(w2.shape)}")
    for name in ExpertWeights.__dataclass_fields__:
        if getattr(weights, name) is not None and name not in _IN_EVERY_FORMAT + kind.TAKES:
            raise ValueError(f"{name} goes with another format than these {w2.dtype} weights")
    for name in ("input_scale", "intermediate_scale"):
        if (scale := getattr(weights, name)) is not None:
            check_tensor(name, scale, None, (torch.float32,), w2.device, count=1)
    for name, data, _, bias, *_ in (both := projections(weights)):
        check_dense_rows(name, data)
        if bias is not None:
            check_tensor(f"{name}_bias", bias, data.shape[:2], FLOAT_DTYPES, w2.device)
            check_dense_rows(f"{name}_bias", bias)
    return kind.of(*both, weights.block_shape)
