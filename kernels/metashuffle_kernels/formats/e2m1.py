"""The 4-bit floats of MXFP4 and NVFP4: a sign, two bits of exponent and one of mantissa."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.formats.weight_only import expand_by, nibbles

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

# A code's bits, set into a bfloat16's sign and low exponent, give its value times 2^-126. One
# integer product makes the two shifted copies that this needs, for two codes at once.
_EXPAND = tl.constexpr("""{
    .reg .b32 upper, bias;
    mov.b32 bias, 0x7e807e80;
    shr.b32 upper, $4, 8;
    and.b32 $1, $4, 0x00f000f0;       and.b32 $3, upper, 0x00f000f0;
    and.b32 $0, $4, 0x000f000f;       and.b32 $2, upper, 0x000f000f;
    mul.lo.u32 $1, $1, 0x104;         mul.lo.u32 $3, $3, 0x104;
    mul.lo.u32 $0, $0, 0x1040;        mul.lo.u32 $2, $2, 0x1040;
    and.b32 $0, $0, 0x81c081c0;       and.b32 $1, $1, 0x81c081c0;
    and.b32 $2, $2, 0x81c081c0;       and.b32 $3, $3, 0x81c081c0;
    mul.rn.bf16x2 $0, $0, bias;       mul.rn.bf16x2 $1, $1, bias;
    mul.rn.bf16x2 $2, $2, bias;       mul.rn.bf16x2 $3, $3, bias;
    mul.rn.bf16x2 $0, $0, $5;         mul.rn.bf16x2 $1, $1, $5;
    mul.rn.bf16x2 $2, $2, $5;         mul.rn.bf16x2 $3, $3, $5;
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
def factors(scale: tl.tensor) -> tl.tensor:
    """What `expand` takes for a group: its scale in bfloat16, twice."""
    return scale.to(tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def expand(quads: tl.tensor, factors: tl.tensor) -> tl.tuple:
    return expand_by(_EXPAND, quads, factors)
