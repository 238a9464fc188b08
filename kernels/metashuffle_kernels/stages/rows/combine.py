"""Combine: each token's K results summed in slot order, so that the bits never vary."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.deltas import NO_SELECTION, Selection, slot_of
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers, row_scale

BLOCK = tl.constexpr(1024)


def combine(
    results: Rows, ids: torch.Tensor, out: torch.Tensor, adapted: Selection = NO_SELECTION
) -> Launch:
    """out [T, D] = the sum of `results` [T·K, D] over the routes that `ids` [T, K] keeps.

    With `adapted`, the sum is added to `out`, and only for the tokens that have an adapter.
    """
    (tokens, hidden), top_k = out.shape, ids.shape[1]
    grid = (tokens * cdiv(hidden, BLOCK.value),)
    return Launch(_combine_kernel, grid, (results, ids, out, adapted, hidden, top_k), out)


def clear_dropped(ids: torch.Tensor, out: torch.Tensor) -> Launch:
    """With K = 1 the down GEMM writes `out` itself, and this zeroes the rows that it skips."""
    args = (ids, out, out.shape[1])
    return Launch(_clear_kernel, (len(out),), args, out, warps=1, early=ids, releases_early=True)


@triton.jit
def _combine_kernel(
    results: Rows,
    ids: tl.tensor,
    out: tl.tensor,
    adapted: Selection,
    D: tl.constexpr,
    K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (D + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // PIECES).to(tl.int64)
    columns = tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    total = tl.zeros([BLOCK], tl.float32)
    if adapted.ids is not None:
        if slot_of(adapted, token * K, True) < 0:
            return
        total += tl.load(out + token * D + columns, columns < D, other=0.0)
    for slot in tl.static_range(K):
        route = token * K + slot
        mask = tl.where(tl.load(ids + route) >= 0, columns < D, False)
        values = tl.load(
            row_pointers(results, route) + columns, mask, other=0.0, eviction_policy="evict_first"
        ).to(tl.float32)
        if results.scale is not None:
            values *= tl.where(mask, row_scale(results, route, tl.minimum(columns, D - 1)), 0.0)
        total += values
    tl.store(out + token * D + columns, total.to(out.dtype.element_ty), columns < D)


@triton.jit
def _clear_kernel(ids: tl.tensor, out: tl.tensor, D: tl.constexpr, CHAINED: tl.constexpr) -> None:
    # `out` may be x, but only the GEMMs can still be running, and they neither read nor write
    # these rows. So only the end of the kernel has to follow them.
    release_next(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    if tl.load(ids + token) < 0:
        for first in range(0, D, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            tl.store(out + token * D + columns, 0.0, columns < D)
    if token == 0:
        wait_for_previous(CHAINED)
