"""Interleave: rows in the order in which 4-bit weights come out of their decoder.

A thread decodes two adjacent quads of each 32 codes, to pairs that have one code of each. A product
wants 32 bits of each thread's after another, so in 16 bits column 4·i + j moves to place 8·j + i.
"""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers
from metashuffle_kernels.stages.rows.quantize import to_stored


def interleave(x: torch.Tensor, out: Rows, early: bool) -> Launch:
    """Also quantise x [T, D], if `out` has a scale for each row. 32 divides D.

    With `early`, this runs beside the launch before, which must not write x.
    """
    block = ceil_pow2(x.shape[1])
    args, warps = (x, out, x.shape[1], block, early), min(max(block // 1024, 1), 16)
    reads = x if early else None
    return Launch(
        _interleave_kernel, (len(x),), args, out, warps, early=reads, releases_early=early
    )


@triton.jit
def _interleave_kernel(
    x: tl.tensor,
    out: Rows,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED and not EARLY)
    release_next(CHAINED)
    row, columns = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + row.to(tl.int64)[:, None] * D + columns, columns < D, other=0.0)
    if out.scale is not None:
        values = to_stored(values.to(tl.float32), out, row, None, 0)
    tl.store(
        row_pointers(out, row)[:, None] + columns, interleaved(values, values.dtype), columns < D
    )
    if EARLY and tl.program_id(0) == 0:  # only the end of the kernel has to follow the one before
        wait_for_previous(CHAINED)


@triton.jit
def interleaved(rows: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """For a product in the dtype OPERAND."""
    PAIRS: tl.constexpr = 16 // OPERAND.primitive_bitwidth  # in 32 bits
    # By thread, quad, and the code's place in it.
    codes = rows.reshape(rows.shape[0], rows.shape[1] // 32, 4, 2, 4 // PAIRS, PAIRS)
    return codes.permute(0, 1, 4, 2, 5, 3).reshape(rows.shape)
