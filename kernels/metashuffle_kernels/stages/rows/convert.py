"""Convert: rows as a GEMM reads them, where only the GPU knows how many there are."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers, row_scale
from metashuffle_kernels.stages.rows.interleave import interleaved
from metashuffle_kernels.stages.rows.quantize import to_stored

_BLOCKS = 1024  # at most; they take the rows in turn


def convert(
    x: Rows, order: torch.Tensor | None, total: torch.Tensor, out: Rows, interleave: bool
) -> Launch:
    """Fill the first `total` [1] rows of `out`, from the rows of x in `order`, or else its first.

    The scales of x are applied, and `out` gets its own.
    """
    rows, columns = out.data.shape
    block = ceil_pow2(columns)
    args, warps = (x, order, total, out, columns, block, interleave), min(max(block // 1024, 1), 16)
    return Launch(_convert_kernel, (min(rows, _BLOCKS),), args, out, warps)


@triton.jit
def _convert_kernel(
    x: Rows,
    order: tl.tensor,
    total: tl.tensor,
    out: Rows,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    columns = tl.arange(0, BLOCK)[None, :]
    for position in range(tl.program_id(0), tl.load(total), tl.num_programs(0)):
        row = position + tl.arange(0, 1)
        source = row if order is None else tl.load(order + row)
        values = tl.load(row_pointers(x, source)[:, None] + columns, columns < D, other=0.0)
        values = values.to(tl.float32)
        if x.scale is not None:
            values *= row_scale(x, source[:, None], tl.minimum(columns, D - 1))
        values = to_stored(values, out, row, None, 0)
        if INTERLEAVE:
            values = interleaved(values, values.dtype)
        tl.store(row_pointers(out, row)[:, None] + columns, values, columns < D)
