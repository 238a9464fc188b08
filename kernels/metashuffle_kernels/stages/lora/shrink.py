"""Shrink: each adapted route's row, times its adapter's A."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.deltas import Selection
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.lora.factors import Parts, factor_rows, multiply
from metashuffle_kernels.stages.lora.strips import Strip, Strips, grid_for, load_strip, strip_count
from metashuffle_kernels.stages.operands import Rows, row_pointers, row_scale
from metashuffle_kernels.stages.rows.interleave import interleaved
from metashuffle_kernels.tuning.choice import Tiling


class Shrink(NamedTuple):
    x: Rows
    a: Parts
    out: Rows  # [T·K, parts·RANK], by route
    RANK: tl.constexpr  # with padding, which gets zeros
    BY_TOKEN: tl.constexpr  # the rows of x are tokens; or else positions, or without a plan routes
    INTERLEAVED: tl.constexpr  # its columns are in the order of `interleave`


def shrink(s: Shrink, strips: Strips, selection: Selection, tiling: Tiling) -> Launch:
    n, k = tiling.block_n, math.gcd(tiling.block_k, s.x.GROUP.value)
    grid = grid_for(strips, cdiv(s.a.PARTS.value * s.RANK.value, n))
    args = (s, strips, selection, strips.routes.ids.numel(), constants(n, k))
    return Launch(_shrink_kernel, grid, args, s.out, tiling.warps, tiling.stages)


@triton.jit(do_not_specialize=["route_count"])
def _shrink_kernel(
    s: Shrink,
    strips: Strips,
    selection: Selection,
    route_count: tl.tensor,
    tile: tl.tuple,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    COLUMN_TILES: tl.constexpr = (s.a.PARTS * s.RANK + tile[0] - 1) // tile[0]
    nth, count = tl.program_id(0), strip_count(strips, route_count) * COLUMN_TILES
    while nth < count:
        strip = load_strip(strips, selection, nth // COLUMN_TILES)
        if strip.slot >= 0:
            source = strip.routes
            if s.BY_TOKEN:
                source = source // selection.TOP_K
            elif strips.plan is not None:
                source = tl.load(strips.plan.positions + source, strip.live, other=0)
            columns = nth % COLUMN_TILES * tile[0] + tl.arange(0, tile[0])
            _compute(s, strip, source, columns, tile[1])
        nth += tl.num_programs(0)


@triton.jit
def _compute(
    s: Shrink, strip: Strip, source: tl.tensor, columns: tl.tensor, K: tl.constexpr
) -> None:
    WIDE: tl.constexpr = s.out.data.dtype.element_ty
    part, rank = columns[:, None] // s.RANK, columns[:, None] % s.RANK
    a_rows = factor_rows(s.a, strip.slot, strip.expert, part, rank)
    x_rows, live = row_pointers(s.x, source)[:, None], strip.live[:, None]
    sums = tl.zeros([source.shape[0], columns.shape[0]], tl.float32)
    for k in range(0, s.a.COLUMNS, K):
        inner = k + tl.arange(0, K)[None, :]
        inside = inner < s.a.COLUMNS
        x = tl.load(x_rows + inner, live & inside, other=0.0)
        a = tl.load(a_rows + inner, (part < s.a.PARTS) & (rank < s.a.ROWS) & inside, other=0.0)
        if s.INTERLEAVED:
            a = interleaved(a, x.dtype)
        if s.x.GROUP:
            sums += multiply(x, a, None, WIDE) * row_scale(s.x, source, k)[:, None]
        else:
            sums = multiply(x, a, sums, WIDE)
    if s.x.scale is not None and not s.x.GROUP:
        sums *= row_scale(s.x, source, 0)[:, None]
    pointers = row_pointers(s.out, strip.routes)[:, None] + columns[None, :]
    tl.store(pointers, sums.to(WIDE), live & (columns < s.a.PARTS * s.RANK)[None, :])
