"""What the formats share whose weights are decoded to the activations' dtype."""

from typing import ClassVar

import torch
import triton
import triton.language as tl

from metashuffle_kernels.checks import check_dense_rows, check_tensor
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.formats.tiles import Place

SCALES = ("w13_scale", "w2_scale")


class WeightOnly(Format):
    """Codes with a scale for each group of a channel's weights, [E, parts·channels, groups]."""

    TAKES: ClassVar[tuple[str, ...]] = SCALES
    SCALE_DTYPES: ClassVar[tuple[torch.dtype, ...]]
    GROUPS: ClassVar[tuple[int, ...]]  # the sizes that a group may have; 0 for a whole channel

    @classmethod
    def of(cls, up: Projection, down: Projection, block_shape: tuple[int, int] | None) -> Format:
        groups = [cls.group(projection) for projection in (up, down)]
        return cls(up.data.dtype, (1, min(filter(None, groups), default=0)))

    @classmethod
    def group(cls, projection: Projection) -> int:
        """Check the scales, whose shape gives the size of a group."""
        data, scale, name = projection.data, projection.scale, f"{projection.name}_scale"
        check_tensor(name, scale, (*data.shape[:2], "groups"), cls.SCALE_DTYPES, data.device)
        assert scale is not None
        check_dense_rows(name, scale)
        inner = data.shape[2] * cls.PACKING
        for group in cls.GROUPS:
            if (group or inner) * scale.shape[2] == inner:
                return group
        sizes = " or ".join(str(group or "the whole row") for group in cls.GROUPS)
        raise ValueError(
            f"{name} has {scale.shape[2]} scales for a row of {inner} weights, but a group must be "
            f"{sizes} and divide the row. If a shard cuts a group, pad it or use fewer ranks"
        )

    def block(self, projection: Projection) -> tuple[int, int]:
        assert projection.scale is not None
        inner, groups = projection.data.shape[2] * self.PACKING, projection.scale.shape[2]
        return 1, inner // groups if groups > 1 else 0

    def sum_scale(self, projection: Projection) -> torch.Tensor | None:
        return projection.scale

    def codes(self, projection: Projection, expert: int) -> torch.Tensor:
        """The value of each code of an expert's matrix, in float32."""
        return projection.data[expert].float()

    def dequantize(self, projection: Projection, expert: int, dtype: torch.dtype) -> torch.Tensor:
        assert projection.scale is not None
        scale = as_float(projection.scale[expert])
        groups = self.codes(projection, expert).unflatten(1, (scale.shape[1], -1))
        return (groups * scale[:, :, None]).flatten(1).to(dtype)


def as_float(scale: torch.Tensor) -> torch.Tensor:
    """A scale in uint8 is an exponent, e8m0."""
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()


def nibbles(packed: torch.Tensor) -> torch.Tensor:
    """The low nibble is the earlier code."""
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2).int()


@triton.jit
def nibble(stored: tl.tensor, at: Place) -> tl.tensor:
    return stored.to(tl.int32) >> at.inner % 2 * 4 & 15


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    """In float32. Its bits fit into a float16's, so this needs no GPU that has FP8."""
    bits = byte.to(tl.int32)
    bits = (bits & 0x80) << 8 | (bits & 0x7F) << 7
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
