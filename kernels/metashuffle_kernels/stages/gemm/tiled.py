"""The grouped GEMM with one block for each tile: for any GPU, and for Hopper at few rows."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.tiles import Place, decode, inner_scale, load_stored, stored_row
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.gemm.epilogue import channel_factor, finish
from metashuffle_kernels.stages.gemm.grouped import Gemm, along, outputs, source_rows, write
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import row_pointers, row_scale, tma_can_read
from metashuffle_kernels.stages.route.groups import Groups, find_work
from metashuffle_kernels.stages.route.plan import Work, load_work
from metashuffle_kernels.tuning.choice import Tiling

_LOOPING_BLOCKS = 2048  # several waves, which even out the work; those that find none end at once


class _Tile(NamedTuple):
    N: tl.constexpr
    K: tl.constexpr  # of one product, which no change of scale divides
    UNROLL: tl.constexpr  # the products of one stage
    STAGES: tl.constexpr
    BAND: tl.constexpr
    # WGMMA wants 64 rows on its left. With fewer, the weights go there and the sums are [N, M].
    SWAP: tl.constexpr


def tiled_gemm(g: Gemm, tiling: Tiling, groups: Groups | None = None) -> Launch:
    """With `groups`, each block finds its tile among them, and the plan's tiles are not read."""
    block_m, n = g.plan.BLOCK_M.value, tiling.block_n
    k = math.gcd(tiling.block_k, g.a.GROUP.value, g.w.SCALE_INNER.value)
    swap = tiling.tma and block_m < 64
    a_map = w_map = None
    if tiling.tma and g.w.PACKING.value == 1 and tma_can_read(g.w.data):
        w_map = TensorDescriptor.from_tensor(g.w.data, [1, n, k])
        if not swap and not g.access.GATHER and tma_can_read(g.a.data):
            a_map = TensorDescriptor.from_tensor(g.a.data, [block_m, k])
    tile = _Tile(*constants(n, k, tiling.block_k // k, tiling.stages, tiling.band, swap))
    grid = (len(g.plan.tiles) * cdiv(g.w.CHANNELS.value, n),)
    args = (g, a_map, w_map, tile, groups, None if groups is None else len(g.a.data))
    return Launch(_grouped_gemm_kernel, grid, args, g.out, tiling.warps, tiling.stages)


def looping_gemm(g: Gemm, tiling: Tiling) -> Launch:
    """For a plan that has room for far more tiles than it holds: blocks take them in turn."""
    each = tiled_gemm(g, tiling)
    grid = (min(*each.grid, _LOOPING_BLOCKS),)
    return each._replace(kernel=_looping_gemm_kernel, grid=grid, args=each.args[:4])


@triton.jit(do_not_specialize=["all_rows"])
def _grouped_gemm_kernel(
    g: Gemm,
    a_map: tl.tensor_descriptor,
    w_map: tl.tensor_descriptor,
    tile: _Tile,
    groups: Groups,
    all_rows: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    COLUMN_TILES: tl.constexpr = (g.w.CHANNELS + tile.N - 1) // tile.N
    nth = tl.program_id(0)
    if groups is None:
        work = load_work(g.plan, nth, tl.load(g.plan.counters), COLUMN_TILES, tile.BAND)
    else:
        work = find_work(groups, all_rows, nth, COLUMN_TILES, tile.BAND, g.plan.BLOCK_M)
    if work.rows == 0:
        return
    _compute(g, a_map, w_map, tile, work)


@triton.jit
def _looping_gemm_kernel(
    g: Gemm,
    a_map: tl.tensor_descriptor,
    w_map: tl.tensor_descriptor,
    tile: _Tile,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    COLUMN_TILES: tl.constexpr = (g.w.CHANNELS + tile.N - 1) // tile.N
    nth, tile_count = tl.program_id(0), tl.load(g.plan.counters)
    while nth < tile_count * COLUMN_TILES:
        _compute(g, a_map, w_map, tile, load_work(g.plan, nth, tile_count, COLUMN_TILES, tile.BAND))
        nth += tl.num_programs(0)


@triton.jit
def _compute(
    g: Gemm, a_map: tl.tensor_descriptor, w_map: tl.tensor_descriptor, tile: _Tile, work: Work
) -> None:
    lane, column = tl.arange(0, g.plan.BLOCK_M), work.column_tile * tile.N
    columns = column + tl.arange(0, tile.N)
    source, at = source_rows(g, work, lane), outputs(g, work, lane)
    by_gate = channel_factor(g.w, work.expert, 0, columns)
    by_up = channel_factor(g.w, work.expert, g.w.PARTS - 1, columns)

    shape: tl.constexpr = (tile.N, g.plan.BLOCK_M) if tile.SWAP else (g.plan.BLOCK_M, tile.N)
    gate, up = tl.zeros(shape, tl.float32), tl.zeros(shape, tl.float32)
    for k in tl.range(0, g.w.INNER, tile.K, num_stages=tile.STAGES, loop_unroll_factor=tile.UNROLL):
        inner = k + tl.arange(0, tile.K)[None, :]
        if a_map is None:
            pointers = row_pointers(g.a, source)[:, None] + inner
            a = tl.load(pointers, _inside(g, at.live, inner), other=0.0)
        else:
            a = a_map.load([work.first, k])
        rows = (a, row_scale(g.a, source, k) if g.a.GROUP else 1.0)
        if g.w.PARTS == 2:
            gate = _step(g, w_map, tile, work, 0, k, rows, gate)
        up = _step(g, w_map, tile, work, g.w.PARTS - 1, k, rows, up)

    if tile.SWAP:
        gate, up = gate.T, up.T
    parts = ((gate, along(by_gate, 1)), (up, along(by_up, 1)))
    values = finish(g, at, column, columns[None, :], *parts)
    write(g, at.rows, columns, values, at.live)


@triton.jit
def _step(
    g: Gemm,
    w_map: tl.tensor_descriptor,
    tile: _Tile,
    work: Work,
    part: tl.constexpr,
    k: tl.tensor,
    rows: tl.tuple,
    acc: tl.tensor,
) -> tl.tensor:
    """Add one [M, K] × [K, N] product to `acc`, with the scales that change along the way."""
    a, a_scale = rows
    expert, column = work.expert, work.column_tile * tile.N
    columns, inner = column + tl.arange(0, tile.N), k + tl.arange(0, tile.K)[None, :]
    at = Place(expert, part, columns[:, None], inner, _inside(g, columns < g.w.CHANNELS, inner))
    if w_map is None:
        w = decode(g.w, load_stored(g.w, at), at, a.dtype)
    else:
        stored = w_map.load([expert, stored_row(g.w, part, column), k])
        w = decode(g.w, stored.reshape(tile.N, tile.K), at, a.dtype)
    left, right = (w, a.T) if tile.SWAP else (a, w.T)

    if g.a.GROUP or g.w.SCALE_INNER:
        scale = along(a_scale, tile.SWAP) if g.a.GROUP else 1.0
        if g.w.SCALE_INNER:
            w_scale = inner_scale(g.w, Place(expert, part, columns, k, None), column)
            scale = scale * along(w_scale, not tile.SWAP)
        acc += tl.dot(left, right) * scale
    elif g.access.PRECISE and g.w.scale is not None:
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=min(tile.K, 128))
    else:
        acc = tl.dot(left, right, acc, input_precision="ieee" if a.dtype.is_fp32() else None)
    return acc


@triton.jit
def _inside(g: Gemm, exists: tl.tensor, inner: tl.tensor) -> tl.tensor:
    mask = exists[:, None]
    return mask & (inner < g.w.INNER) if g.w.INNER % inner.shape[1] else mask
