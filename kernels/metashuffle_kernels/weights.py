"""The experts' weights and their FP8 scales."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from metashuffle_kernels.checks import (
    check_choice,
    check_dense_rows,
    check_int,
    check_tensor,
    check_type,
)
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, MAX_EXPERTS, SCALE_BLOCK_SIZES

_DEFAULT_BLOCK = (128, 128)


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The engine's own tensors, read in place on every call: nothing is copied or repacked.

    Attributes:
        w13: [E, 2F, D], gate rows first; bfloat16, float16, float32 or float8_e4m3fn.
        w2: [E, D, F], of the same dtype.
        w13_scale, w2_scale: float32, with FP8 weights only. Their shape gives the scheme:
            [E] per tensor; [E, 2F, 1] and [E, D, 1] per channel; [E, 2·⌈F/r⌉, ⌈D/c⌉] and
            [E, ⌈D/r⌉, ⌈F/c⌉] per block, with gate and up blocked apart.
        block_shape: (r, c), the rows and columns of a scale block, if not 128 × 128.
        input_scale, intermediate_scale: one float32 each, to quantise the experts' input and
            their activation with a static scale. By default scales are found per token.
        gated: False if there is no gate. Read F for 2F throughout.
        w13_bias, w2_bias: [E, 2F] and [E, D], float, added to the two projections.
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

    def __post_init__(self) -> None:
        self._check()

    def __getstate__(self) -> dict[str, Any]:
        """torch cannot unpickle an FP8 tensor, so those travel as bytes."""
        fp8 = [name for name, t in vars(self).items() if getattr(t, "dtype", None) == FP8]
        return (
            vars(self) | {name: vars(self)[name].view(torch.uint8) for name in fp8} | {"fp8": fp8}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        fp8 = {name: state[name].view(FP8) for name in state.pop("fp8", ())}
        vars(self).update(state | fp8)

    def _check(self) -> None:
        check_tensor("w2", self.w2, ("E", "D", "F"), (*FLOAT_DTYPES, FP8))
        experts, hidden, width = self.w2.shape
        check_type("gated", self.gated, bool)
        rows, letters = (2 * width, "2F") if self.gated else (width, "F")
        name = f"w13 ([E, {letters}, D] for this w2)"
        check_tensor(name, self.w13, (experts, rows, hidden), (self.w2.dtype,))
        check_tensor("w13", self.w13, None, None, self.w2.device)
        check_int("the number of experts in w13 and w2", int(experts), 1, MAX_EXPERTS)
        if hidden == 0 or width == 0:
            raise ValueError(f"w2 must not be empty, got shape {list(self.w2.shape)}")
        check_dense_rows("w13", self.w13)
        check_dense_rows("w2", self.w2)
        for name, size in (("w13_bias", rows), ("w2_bias", hidden)):
            if (bias := getattr(self, name)) is not None:
                check_tensor(name, bias, (experts, size), FLOAT_DTYPES, self.w2.device)
                check_dense_rows(name, bias)
        if self.w2.dtype == FP8:
            self._check_scales()
            return
        for name in ("w13_scale", "w2_scale", "block_shape", "input_scale", "intermediate_scale"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} goes with {FP8} weights, but these are {self.w2.dtype}")

    def _check_scales(self) -> None:
        if self.w13_scale is None or self.w2_scale is None:
            raise ValueError("FP8 weights need both w13_scale and w2_scale")
        if self.block_shape is not None:
            check_block_shape(self.block_shape)
        for name in ("w13_scale", "w2_scale", "input_scale", "intermediate_scale"):
            if (scale := getattr(self, name)) is not None:
                check_tensor(name, scale, None, (torch.float32,), self.w2.device)
        for name in ("input_scale", "intermediate_scale"):
            if (scale := getattr(self, name)) is not None and scale.numel() != 1:
                raise ValueError(f"{name} must hold one value, got shape {list(scale.shape)}")
        scale_block(self)


def check_block_shape(block_shape: tuple[int, int]) -> None:
    if not isinstance(block_shape, (tuple, list)) or len(block_shape) != 2:
        raise TypeError(f"block_shape must be (rows, columns), got {block_shape!r}")
    for size in block_shape:
        check_choice("each size in block_shape", size, SCALE_BLOCK_SIZES)


def scale_block(weights: ExpertWeights) -> tuple[int, int]:
    """The rows and columns that share a scale, where 0 stands for all of them."""
    if weights.w13_scale is None or weights.w2_scale is None:
        return 0, 0
    experts, hidden, width = weights.w2.shape
    rows, columns = weights.block_shape or _DEFAULT_BLOCK
    halves = 1 + weights.gated
    schemes: dict[tuple[int, int], list[list[int]]] = {}
    if weights.block_shape is None:
        schemes[0, 0] = [[experts], [experts]]
        schemes[1, 0] = [[experts, halves * width, 1], [experts, hidden, 1]]
    schemes[rows, columns] = [
        [experts, halves * -(-width // rows), -(-hidden // columns)],
        [experts, -(-hidden // rows), -(-width // columns)],
    ]
    given = [list(weights.w13_scale.shape), list(weights.w2_scale.shape)]
    for block, shapes in schemes.items():
        if shapes == given:
            return block
    names = {(0, 0): "tensor", (1, 0): "channel", (rows, columns): f"{rows} × {columns} block"}
    expected = "; ".join(f"{a} and {b} per {names[block]}" for block, (a, b) in schemes.items())
    raise ValueError(
        f"w13_scale and w2_scale have shapes {given[0]} and {given[1]}; expected {expected}. "
        "For another block size, pass block_shape"
    )
