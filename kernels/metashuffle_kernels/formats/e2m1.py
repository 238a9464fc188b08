"""The 4-bit floats of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.formats.codes import expand_by
from metashuffle_kernels.formats.weight_only import nibbles

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# A code's bits, set into a float's sign and low exponent, give its value over a power of two. One
# selection between two shifted copies parts sign and magnitude for two codes of each quad.
_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 bias;                   mov.b32 bias, 0x7e807e80;
    shr.b32 $3, $4, 6;                lop3.b32 $3, $4, $3, 0x88008800, 0xe4;
    shl.b32 $0, $4, 8;                shl.b32 $1, $4, 2;
    lop3.b32 $1, $0, $1, 0x88008800, 0xe4;
    shl.b32 $0, $1, 4;                shl.b32 $2, $3, 4;
    and.b32 $0, $0, 0x81c081c0;       and.b32 $1, $1, 0x81c081c0;
    and.b32 $2, $2, 0x81c081c0;       and.b32 $3, $3, 0x81c081c0;
    mul.rn.bf16x2 $0, $0, bias;       mul.rn.bf16x2 $1, $1, bias;
    mul.rn.bf16x2 $2, $2, bias;       mul.rn.bf16x2 $3, $3, bias;
}""")
_TO_FLOAT16 = tl.constexpr("""{
    .reg .b32 bias;                   mov.b32 bias, 0x74007400;
    shr.b32 $3, $4, 3;                lop3.b32 $3, $4, $3, 0x80808080, 0xe4;
    shl.b32 $0, $4, 4;                shl.b32 $2, $4, 1;
    lop3.b32 $2, $0, $2, 0x80808080, 0xe4;
    shl.b32 $0, $2, 8;                shl.b32 $1, $3, 8;
    and.b32 $0, $0, 0x8e008e00;       and.b32 $1, $1, 0x8e008e00;
    and.b32 $2, $2, 0x8e008e00;       and.b32 $3, $3, 0x8e008e00;
    mul.rn.f16x2 $0, $0, bias;        mul.rn.f16x2 $1, $1, bias;
    mul.rn.f16x2 $2, $2, bias;        mul.rn.f16x2 $3, $3, bias;
}""")


def values(packed: torch.Tensor) -> torch.Tensor:
    table = torch.tensor(_MAGNITUDES, device=packed.device)
    return torch.cat([table, -table])[nibbles(packed)]


@triton.jit
def value(code: tl.tensor) -> tl.tensor:
    """In float32, by way of a float16's bits."""
    bits = (code & 8) << 12 | (code & 7) << 9
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def expand(quads: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    PTX: tl.constexpr = _TO_BFLOAT16 if DTYPE.is_bf16() else _TO_FLOAT16
    return expand_by(PTX, quads, quads.to(DTYPE, bitcast=True))
