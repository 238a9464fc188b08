"""The grouped GEMM with one block for each tile: for any GPU, and for Hopper at few rows."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from metashuffle_kernels.stages.activation import activate
from metashuffle_kernels.stages.fusion import (
    Gemm,
    bias,
    column_factor,
    finish,
    row_factor,
    source_rows,
    target_rows,
    write,
)
from metashuffle_kernels.stages.groups import Groups, find_work
from metashuffle_kernels.stages.launch import (
    Launch,
    cdiv,
    constants,
    release_next,
    wait_for_previous,
)
from metashuffle_kernels.stages.operands import (
    row_pointers,
    row_scale,
    weight_pointers,
    weight_scale,
)
from metashuffle_kernels.stages.plan import load_work
from metashuffle_kernels.stages.quantize import to_stored
from metashuffle_kernels.tiling import Tiling


class _Tile(NamedTuple):
    N: tl.constexpr
    K: tl.constexpr  # of one product, which no change of scale divides
    UNROLL: tl.constexpr  # the products of one stage
    STAGES: tl.constexpr
    BAND: tl.constexpr
    # WGMMA wants 64 rows on its left. With fewer, the weights go there and the sums are [N, M].
    SWAP: tl.constexpr


def grouped_gemm(g: Gemm, tiling: Tiling, chained: bool, groups: Groups | None = None) -> Launch:
    """With `groups`, each block finds its tile among them, and the plan's tiles are not read."""
    block_m, n = g.plan.BLOCK_M.value, tiling.block_n
    k = math.gcd(tiling.block_k, g.a.GROUP.value, g.w.SCALE_COLUMNS.value)
    swap = tiling.tma and block_m < 64
    a_map = w_map = None
    if tiling.tma and tma_can_read(g.w.data):
        w_map = TensorDescriptor.from_tensor(g.w.data, [1, n, k])
        if not swap and not g.fusion.GATHER and tma_can_read(g.a.data):
            a_map = TensorDescriptor.from_tensor(g.a.data, [block_m, k])
    tile = _Tile(*constants(n, k, tiling.block_k // k, tiling.stages, tiling.band, swap))
    grid = (len(g.plan.tiles) * cdiv(g.w.ROWS.value, n),)
    args = (g, a_map, w_map, tile, groups, None if groups is None else len(g.a.data))
    return Launch(_grouped_gemm_kernel, grid, args, chained, tiling.warps, tiling.stages)


def tma_can_read(tensor: torch.Tensor) -> bool:
    strides = [stride * tensor.itemsize for stride in tensor.stride()[:-1]]
    return tensor.stride(-1) == 1 and all(n % 16 == 0 for n in (tensor.data_ptr(), *strides))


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
    COLUMN_TILES: tl.constexpr = (g.w.ROWS + tile.N - 1) // tile.N
    work = tl.program_id(0)
    if groups is None:
        item = load_work(g.plan, work, tl.load(g.plan.counters), COLUMN_TILES, tile.BAND)
    else:
        item = find_work(groups, all_rows, work, COLUMN_TILES, tile.BAND, g.plan.BLOCK_M)
    expert, first, rows, column_tile = item
    if rows == 0:
        return
    lane = tl.arange(0, g.plan.BLOCK_M)
    position, live = first + lane, lane < rows
    column = column_tile * tile.N
    columns = column + tl.arange(0, tile.N)
    source, target = source_rows(g, position, live), target_rows(g, position, live)
    by_row, by_column = row_factor(g, position, live), column_factor(g, expert, 0, columns)
    by_up_column = column_factor(g, expert, 1, columns) if g.w.HALVES == 2 else None

    shape: tl.constexpr = (tile.N, g.plan.BLOCK_M) if tile.SWAP else (g.plan.BLOCK_M, tile.N)
    acc, acc_up = tl.zeros(shape, tl.float32), tl.zeros(shape, tl.float32)
    for k in tl.range(
        0, g.w.COLUMNS, tile.K, num_stages=tile.STAGES, loop_unroll_factor=tile.UNROLL
    ):
        if a_map is not None:
            a = a_map.load([first, k])
        else:
            a = _load(row_pointers(g.a, source), live, k, g.w.COLUMNS, tile.K)
        a_scale = row_scale(g.a, source, k) if g.a.GROUP else None
        acc = _step(g, w_map, tile, acc, a, a_scale, expert, 0, column, k)
        if g.w.HALVES == 2:
            acc_up = _step(g, w_map, tile, acc_up, a, a_scale, expert, 1, column, k)

    values = finish(g, acc.T if tile.SWAP else acc, by_row, by_column)
    if g.w.bias is not None:
        values += bias(g, expert, 0, columns, position, live)
    if g.w.HALVES == 2:
        up = finish(g, acc_up.T if tile.SWAP else acc_up, by_row, by_up_column)
        if g.w.bias is not None:
            up += bias(g, expert, 1, columns, position, live)
        values = activate(values, up, g.activation)
    elif g.activation is not None:
        values = activate(values, values, g.activation)
    values = tl.where((columns < g.w.ROWS)[None, :], values, 0.0)
    write(g, target, columns, to_stored(values, g.out, target, live, column), live)


@triton.jit
def _step(
    g: Gemm,
    w_map: tl.tensor_descriptor,
    tile: _Tile,
    acc: tl.tensor,
    a: tl.tensor,
    a_scale: tl.tensor,
    expert: tl.tensor,
    half: tl.constexpr,
    column: tl.tensor,
    k: tl.tensor,
) -> tl.tensor:
    """Add one [M, K] × [K, N] product to `acc`, with the scales that change along the way."""
    columns = column + tl.arange(0, tile.N)
    if w_map is not None:
        w = w_map.load([expert, column + half * g.w.ROWS, k]).reshape(tile.N, tile.K)
    else:
        pointers = weight_pointers(g.w, expert, half, columns)
        w = _load(pointers, columns < g.w.ROWS, k, g.w.COLUMNS, tile.K)
    left, right = (w, a.T) if tile.SWAP else (a, w.T)

    if g.a.GROUP or g.w.SCALE_COLUMNS:
        scale = 1.0
        if g.a.GROUP:
            scale = a_scale[None, :] if tile.SWAP else a_scale[:, None]
        if g.w.SCALE_COLUMNS:
            if tile.N <= g.w.SCALE_ROWS:
                scale = scale * weight_scale(g.w, expert, half, column, k)
            else:
                w_scale = weight_scale(g.w, expert, half, columns, k)
                scale = scale * (w_scale[:, None] if tile.SWAP else w_scale[None, :])
        acc += tl.dot(left, right) * scale
    elif g.fusion.PRECISE and g.w.scale is not None:
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=min(tile.K, 128))
    else:
        acc = tl.dot(left, right, acc, input_precision="ieee" if a.dtype.is_fp32() else None)
    return acc


@triton.jit
def _load(
    rows: tl.tensor, live: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """BLOCK columns from `first` on, of the rows at the pointers `rows`; zeros outside."""
    columns = first + tl.arange(0, BLOCK)[None, :]
    mask = live[:, None]
    if SIZE % BLOCK:
        mask = mask & (columns < SIZE)
    return tl.load(rows[:, None] + columns, mask, other=0.0)
