"""INT4: codes from 0 to 15, less a zero point that is 8 unless given, times a 16-bit scale."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from metashuffle_kernels.checks import check_dense_rows, check_tensor
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.formats.codes import expand_by
from metashuffle_kernels.formats.tiles import Place, Weights, table_entry
from metashuffle_kernels.formats.weight_only import SCALES, WeightOnly, nibble, nibbles

# In the mantissa of 128 in bfloat16, or of 1024 in float16, a code adds its value to that base.
_PTX = """{
    .reg .b32 offset;                 mov.b32 offset, BASE;     add.rn.PAIR offset, offset, $5;
    shr.b32 $1, $4, 4;                shr.b32 $2, $4, 8;        shr.b32 $3, $4, 12;
    lop3.b32 $0, $4, 0x000f000f, BASE, 0xea;      lop3.b32 $1, $1, 0x000f000f, BASE, 0xea;
    lop3.b32 $2, $2, 0x000f000f, BASE, 0xea;      lop3.b32 $3, $3, 0x000f000f, BASE, 0xea;
    sub.rn.PAIR $0, $0, offset;       sub.rn.PAIR $1, $1, offset;
    sub.rn.PAIR $2, $2, offset;       sub.rn.PAIR $3, $3, offset;
}"""
_TO_BFLOAT16 = tl.constexpr(_PTX.replace("BASE", "0x43004300").replace("PAIR", "bf16x2"))
_TO_FLOAT16 = tl.constexpr(_PTX.replace("BASE", "0x64006400").replace("PAIR", "f16x2"))


@triton.jit
def _zero(w: Weights, at: Place) -> tl.tensor:
    return 8 if w.table is None else table_entry(w, at).to(tl.int32)


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    return (nibble(stored, at) - _zero(w, at)).to(tl.float32).to(DTYPE)


@triton.jit
def _expand(quads: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if zeros is None:
        zeros = (quads * 0 + 8).to(DTYPE)
    return expand_by(_TO_BFLOAT16 if DTYPE.is_bf16() else _TO_FLOAT16, quads, zeros)


@dataclass(frozen=True)
class Int4(WeightOnly):
    STORED, PACKING, decode, expand = (torch.uint8,), 2, _decode, _expand
    TAKES = (*SCALES, "w13_zero", "w2_zero")
    SCALE_DTYPES, GROUPS = (torch.bfloat16, torch.float16), (0, 32, 64, 128)

    scale_dtypes: frozenset[torch.dtype] = frozenset()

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
        return cls(torch.uint8, format.scale_block, frozenset(dtypes))

    def table(self, projection: Projection) -> torch.Tensor | None:
        return projection.zero

    def scales_fit(self, dtype: torch.dtype) -> bool:
        return self.scale_dtypes <= {dtype} or not self.scale_block[1]

    def codes(self, projection: Projection, expert: int) -> torch.Tensor:
        codes = nibbles(projection.data[expert]).float()
        if projection.zero is None:
            return codes - 8
        zero = projection.zero[expert]
        return codes - zero.repeat_interleave(codes.shape[1] // zero.shape[1], dim=1)


FORMAT = Int4
