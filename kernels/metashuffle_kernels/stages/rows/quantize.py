"""Scaling to fit a narrow dtype: of the input, once for each token, and of the GEMMs' tiles."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels import limits
from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers

_FP8_MAX = tl.constexpr(limits.FP8_MAX)
_FP16_RANGE = tl.constexpr(limits.SCALED_RANGE[torch.float16])
_MIN_SCALE = tl.constexpr(limits.MIN_SCALE)


def quantize(x: torch.Tensor, out: Rows) -> Launch:
    """Quantise x [T, D] into `out`."""
    tokens, hidden = x.shape
    block = ceil_pow2(hidden)
    warps = min(max(block // 2048, 1), 16)
    args = (x, out, hidden, block)
    return Launch(_quantize_kernel, (tokens,), args, out, warps, early=x, releases_early=True)


@triton.jit
def _quantize_kernel(
    x: tl.tensor, out: Rows, D: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    release_next(CHAINED)
    token = tl.program_id(0) + tl.arange(0, 1)
    columns = tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + token.to(tl.int64)[:, None] * D + columns, columns < D, other=0.0)
    values = to_stored(values.to(tl.float32), out, token, None, 0)
    tl.store(row_pointers(out, token)[:, None] + columns, values, columns < D)
    if tl.program_id(0) == 0:  # only the end of the kernel has to follow the one before
        wait_for_previous(CHAINED)


@triton.jit
def to_stored(
    values: tl.tensor, out: Rows, rows: tl.tensor, live: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Convert float32 `values` [rows, columns] to the type of `out`.

    With dynamic scales the tile must be one whole group, which starts at `column`, with zeros past
    the matrix's edge. The scales of its `live` rows are stored.
    """
    if out.scale is not None:
        if out.SCALE_STRIDE:
            RANGE: tl.constexpr = _FP16_RANGE if out.data.dtype.element_ty.is_fp16() else _FP8_MAX
            scale = tl.maximum(tl.max(tl.abs(values), axis=1) * (1 / RANGE), _MIN_SCALE)
            pointers = out.scale + rows * out.SCALE_STRIDE
            if out.GROUP:
                pointers = pointers + column // out.GROUP
            tl.store(pointers, scale, live)
            values = values * (1 / scale)[:, None]
        else:
            values = values * (1 / tl.maximum(tl.load(out.scale), _MIN_SCALE))
            values = tl.where(values > _FP8_MAX, _FP8_MAX, values)
            values = tl.where(values < -_FP8_MAX, -_FP8_MAX, values)
    return values.to(out.data.dtype.element_ty)
