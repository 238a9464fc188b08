"""Expand: each adapted route's shrunk row, times its adapter's B. That is the route's delta."""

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
from metashuffle_kernels.stages.operands import Rows, row_pointers
from metashuffle_kernels.tuning.choice import Tiling


class Expand(NamedTuple):
    shrunk: Rows  # [T·K, parts·RANK], by route
    b: Parts
    out: Rows  # [T·K, parts·channels], by route
    RANK: tl.constexpr  # with padding
    WEIGHTED: tl.constexpr  # the routing weight multiplies the delta


def expand(e: Expand, strips: Strips, selection: Selection, tiling: Tiling) -> Launch:
    n, k = tiling.block_n, math.gcd(tiling.block_k, e.RANK.value)
    grid = grid_for(strips, e.b.PARTS.value * cdiv(e.b.ROWS.value, n))
    args = (e, strips, selection, strips.routes.ids.numel(), constants(n, k))
    return Launch(_expand_kernel, grid, args, e.out, tiling.warps, tiling.stages)


@triton.jit(do_not_specialize=["route_count"])
def _expand_kernel(
    e: Expand,
    strips: Strips,
    selection: Selection,
    route_count: tl.tensor,
    tile: tl.tuple,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    PART_TILES: tl.constexpr = (e.b.ROWS + tile[0] - 1) // tile[0]
    nth, count = tl.program_id(0), strip_count(strips, route_count) * (e.b.PARTS * PART_TILES)
    while nth < count:
        strip = load_strip(strips, selection, nth // (e.b.PARTS * PART_TILES))
        if strip.slot >= 0:
            channels = nth % PART_TILES * tile[0] + tl.arange(0, tile[0])
            _compute(e, strips, strip, nth // PART_TILES % e.b.PARTS, channels, tile[1])
        nth += tl.num_programs(0)


@triton.jit
def _compute(
    e: Expand, strips: Strips, strip: Strip, part: tl.tensor, channels: tl.tensor, K: tl.constexpr
) -> None:
    WIDE: tl.constexpr = e.out.data.dtype.element_ty
    b_rows = factor_rows(e.b, strip.slot, strip.expert, part, channels[:, None])
    shrunk_rows = row_pointers(e.shrunk, strip.routes)[:, None] + part * e.RANK
    live, exists = strip.live[:, None], channels < e.b.ROWS
    weight = tl.load(strips.routes.weights + strip.routes)[:, None] if e.WEIGHTED else 1.0
    sums = tl.zeros([strips.HEIGHT, channels.shape[0]], tl.float32)
    for k in range(0, e.RANK, K):
        rank = k + tl.arange(0, K)[None, :]
        b = tl.load(b_rows + rank, exists[:, None] & (rank < e.b.COLUMNS), other=0.0)
        sums = multiply(tl.load(shrunk_rows + rank, live, other=0.0), b, sums, WIDE)
    pointers = row_pointers(e.out, strip.routes)[:, None] + (part * e.b.ROWS + channels)[None, :]
    tl.store(pointers, (sums * weight).to(WIDE), live & exists[None, :])
