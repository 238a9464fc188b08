"""An adapter's A and B as the kernels see them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.adapters import Factors
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.stages.operands import tma_can_read


class Factor(NamedTuple):
    """An A or a B, [slots, experts, rows, columns]."""

    data: Any  # a tensor on the host, and a pointer in a kernel
    SLOT_STRIDE: tl.constexpr
    EXPERT_STRIDE: tl.constexpr  # 0 if all experts share it
    ROW_STRIDE: tl.constexpr


class Parts(NamedTuple):
    """A projection's A or B, for the gate and for up. With one part, both are the same."""

    first: Factor
    last: Factor
    PARTS: tl.constexpr
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    ALIGNED: tl.constexpr  # every row starts on a 16-byte boundary


def as_parts(factors: Factors) -> Parts:
    first, last = (
        Factor(f, *constants(f.stride(0), f.stride(1) * (f.shape[1] > 1), f.stride(2)))
        for f in (factors[0], factors[-1])
    )
    aligned = all(map(tma_can_read, factors))
    return Parts(first, last, *constants(len(factors), *factors[0].shape[2:], aligned))


@triton.jit
def factor_rows(
    parts: Parts, slot: tl.tensor, expert: tl.tensor, part: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    pointers = _rows_of(parts.last, slot, expert, rows)
    if parts.PARTS == 2:
        pointers = tl.where(part == 0, _rows_of(parts.first, slot, expert, rows), pointers)
        if parts.ALIGNED:  # which Triton 3.8 forgets in that choice
            pointers = tl.multiple_of(pointers, [16, 16])
    return pointers


@triton.jit
def _rows_of(f: Factor, slot: tl.tensor, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    matrix = slot.to(tl.int64) * f.SLOT_STRIDE + expert.to(tl.int64) * f.EXPERT_STRIDE
    return f.data + matrix + rows.to(tl.int64) * f.ROW_STRIDE


@triton.jit
def multiply(rows: tl.tensor, factor: tl.tensor, sums: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """sums + rows @ factor.T, in the layer's wide dtype, which no value on the way overflows."""
    PRECISION: tl.constexpr = "tf32x3" if WIDE.is_fp32() else None
    return tl.dot(rows.to(WIDE), factor.to(WIDE).T, sums, input_precision=PRECISION)
