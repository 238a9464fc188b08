"""FP8 weights with float32 scales per tensor, channel or block, multiplied by FP8 activations."""

from dataclasses import dataclass

import torch

from metashuffle_kernels.checks import check_choice, check_tensor
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.formats.tiles import as_stored
from metashuffle_kernels.limits import FP8, SCALE_BLOCK_SIZES
from metashuffle_kernels.sizes import cdiv

_PER_TENSOR, _PER_CHANNEL, _DEFAULT_BLOCK = (0, 0), (1, 0), (128, 128)


@dataclass(frozen=True)
class Fp8(Format):
    STORED, NATIVE, decode = (FP8,), True, as_stored
    TAKES = ("w13_scale", "w2_scale", "block_shape", "input_scale", "intermediate_scale")

    def __post_init__(self) -> None:
        if self.scale_block not in (_PER_TENSOR, _PER_CHANNEL):
            _check_block(self.scale_block)

    @classmethod
    def of(cls, up: Projection, down: Projection, block_shape: tuple[int, int] | None) -> "Fp8":
        if up.scale is None or down.scale is None:
            raise ValueError("FP8 weights need both w13_scale and w2_scale")
        for name, scale in (("w13_scale", up.scale), ("w2_scale", down.scale)):
            check_tensor(name, scale, None, (torch.float32,), up.data.device)
        block = _DEFAULT_BLOCK if block_shape is None else _check_block(block_shape)
        names = {_PER_TENSOR: "tensor", _PER_CHANNEL: "channel"} if block_shape is None else {}
        names[block] = "{} × {} block".format(*block)
        given, expected = (list(up.scale.shape), list(down.scale.shape)), []
        for scheme, name in names.items():
            if given == (shapes := (_scale_shape(up, scheme), _scale_shape(down, scheme))):
                return cls(FP8, scheme)
            expected.append("{} and {} per {}".format(*shapes, name))
        raise ValueError(
            f"w13_scale and w2_scale have shapes {given[0]} and {given[1]}; expected "
            f"{'; '.join(expected)}. For another block size, pass block_shape"
        )

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return FP8

    def sum_scale(self, projection: Projection) -> torch.Tensor | None:
        return projection.scale

    def dequantize(self, projection: Projection, expert: int, dtype: torch.dtype) -> torch.Tensor:
        assert projection.scale is not None
        values, scale = projection.data[expert].float(), projection.scale[expert]
        channels, inner = self.scale_block
        if inner:  # gate and up are blocked apart
            scale = scale.unflatten(0, (projection.parts, -1)).repeat_interleave(channels, dim=1)
            scale = scale[:, : len(values) // projection.parts].flatten(0, 1)
            scale = scale.repeat_interleave(inner, dim=1)[:, : values.shape[1]]
        return (values * scale).to(dtype)


def _check_block(block: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"block_shape must be (rows, columns), got {block!r}")
    for size in block:
        check_choice("each size in block_shape", size, SCALE_BLOCK_SIZES)
    return block[0], block[1]


def _scale_shape(projection: Projection, block: tuple[int, int]) -> list[int]:
    (experts, channels, inner), parts = projection.data.shape, projection.parts
    if block == _PER_TENSOR:
        return [experts]
    return [experts, parts * cdiv(channels // parts, block[0]), cdiv(inner, block[1] or inner)]


FORMAT = Fp8
