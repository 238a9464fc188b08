"""INT4: codes from 0 to 15, less a zero point that is 8 unless given, times a 16-bit scale."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from metashuffle_kernels.checks import check_dense_rows, check_tensor
from metashuffle_kernels.formats.base import Format, Projection, Unpacking
from metashuffle_kernels.formats.tiles import Place, Weights, sum_scale, table_entry
from metashuffle_kernels.formats.weight_only import SCALES, WeightOnly, expand_by, nibble, nibbles

# A code in the mantissa of a bfloat16 128 gives 128 + code, from which 128 + zero is subtracted.
_EXPAND = tl.constexpr("""{
    .reg .b32 scale, offset;
    prmt.b32 scale, $5, 0, 0x1010;    prmt.b32 offset, $5, 0, 0x3232;
    shr.b32 $1, $4, 4;    shr.b32 $2, $4, 8;    shr.b32 $3, $4, 12;
    lop3.b32 $0, $4, 0x000f000f, 0x43004300, 0xea;  lop3.b32 $1, $1, 0x000f000f, 0x43004300, 0xea;
    lop3.b32 $2, $2, 0x000f000f, 0x43004300, 0xea;  lop3.b32 $3, $3, 0x000f000f, 0x43004300, 0xea;
    sub.rn.bf16x2 $0, $0, offset;     sub.rn.bf16x2 $1, $1, offset;
    sub.rn.bf16x2 $2, $2, offset;     sub.rn.bf16x2 $3, $3, offset;
    mul.rn.bf16x2 $0, $0, scale;      mul.rn.bf16x2 $1, $1, scale;
    mul.rn.bf16x2 $2, $2, scale;      mul.rn.bf16x2 $3, $3, scale;
}""")


@triton.jit
def _zero(w: Weights, at: Place) -> tl.tensor:
    return 8 if w.table is None else table_entry(w, at).to(tl.int32)


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    return (nibble(stored, at) - _zero(w, at)).to(tl.float32).to(DTYPE)


@triton.jit
def _factors(w: Weights, at: Place) -> tl.tensor:
    """Two bfloat16: the group's scale, or 1 if that is a channel's, and above it 128 + zero."""
    scale = 0x3F80
    if w.SCALE_INNER:
        scale = sum_scale(w, at.expert, at.part, at.channels, at.inner)
        scale = scale.to(tl.int32, bitcast=True) >> 16 & 0xFFFF
    return (at.inner * 0 + at.channels * 0 + _zero(w, at) + 0x4300) << 16 | scale


@triton.jit
def _expand(quads: tl.tensor, factors: tl.tensor) -> tl.tuple:
    return expand_by(_EXPAND, quads, factors)


@dataclass(frozen=True)
class Int4(WeightOnly):
    STORED, PACKING, decode = (torch.uint8,), 2, _decode
    TAKES = (*SCALES, "w13_zero", "w2_zero")
    SCALE_DTYPES, GROUPS = (torch.bfloat16, torch.float16), (0, 32, 64, 128)

    bfloat16_scales: bool = True

    @classmethod
    def of(cls, up: Projection, down: Projection, block_shape: tuple[int, int] | None) -> Format:
        format, dtypes = super().of(up, down, block_shape), set()
        for each in (up, down):
            assert each.scale is not None
            dtypes.add(each.scale.dtype)
            if (zero := each.zero) is not None:
                name = f"{each.name}_zero"
                check_tensor(name, zero, each.scale.shape, (torch.uint8,), each.data.device)
                check_dense_rows(name, zero)
        return cls(torch.uint8, format.scale_block, dtypes == {torch.bfloat16})

    def table(self, projection: Projection) -> torch.Tensor | None:
        return projection.zero

    def unpacking(self) -> Unpacking | None:
        group = self.scale_block[1] or 128
        return Unpacking(_factors, _expand, group) if self.bfloat16_scales else None

    def codes(self, projection: Projection, expert: int) -> torch.Tensor:
        codes = nibbles(projection.data[expert]).float()
        if projection.zero is None:
            return codes - 8
        zero = projection.zero[expert]
        return codes - zero.repeat_interleave(codes.shape[1] // zero.shape[1], dim=1)


FORMAT = Int4
