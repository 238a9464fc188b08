"""The tiles of rows that the caller has sorted, and describes by the sizes of their groups."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.route.plan import (
    Entry,
    Plan,
    Work,
    in_bands,
    reset_counters,
    store_entries,
)


class Groups(NamedTuple):
    sizes: torch.Tensor  # [COUNT], of consecutive runs of rows; they are cut off at the last row
    COUNT: tl.constexpr
    BLOCK: tl.constexpr  # COUNT, rounded up to a power of two


def as_groups(sizes: torch.Tensor) -> Groups:
    return Groups(sizes, *constants(len(sizes), ceil_pow2(len(sizes))))


def plan_groups(groups: Groups, all_rows: int, plan: Plan) -> Launch:
    """Fill in the plan's tiles."""
    block_tiles = max(2048 // groups.BLOCK.value, 1)
    grid = (cdiv(len(plan.tiles), block_tiles),)
    return Launch(_plan_groups_kernel, grid, (groups, all_rows, plan, block_tiles), plan)


@triton.jit(do_not_specialize=["all_rows"])
def _plan_groups_kernel(
    groups: Groups,
    all_rows: tl.tensor,
    plan: Plan,
    BLOCK_TILES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    tile = tl.program_id(0) * BLOCK_TILES + tl.arange(0, BLOCK_TILES)
    start, end, first_tile, tile_count = _lay_out(groups, all_rows, plan.BLOCK_M)
    entry = _find(start, end, tile[:, None] - first_tile[None, :], plan.BLOCK_M)
    store_entries(plan, tile, entry, tile < tile_count)
    reset_counters(plan, tile_count)


@triton.jit
def find_work(
    groups: Groups,
    all_rows: tl.tensor,
    nth: tl.tensor,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> Work:
    """What `plan.load_work` would give after `plan_groups`."""
    start, end, first_tile, _ = _lay_out(groups, all_rows, BLOCK_M)
    entry = _find(start, end, nth // COLUMN_TILES - first_tile, BLOCK_M)
    return in_bands(entry, nth, COLUMN_TILES, BAND, BLOCK_M)


@triton.jit
def _lay_out(
    groups: Groups, all_rows: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where each group starts and ends, its first tile, and the count of all tiles."""
    group = tl.arange(0, groups.BLOCK)
    size = tl.load(groups.sizes + group, group < groups.COUNT, other=0).to(tl.int64)
    size = tl.minimum(tl.maximum(size, 0), all_rows)
    end = tl.cumsum(size, axis=0)
    start = tl.minimum(end - size, all_rows).to(tl.int32)
    end = tl.minimum(end, all_rows).to(tl.int32)
    tiles = tl.cdiv(end - start, BLOCK_M)
    return start, end, tl.cumsum(tiles, axis=0) - tiles, tl.sum(tiles, axis=0)


@triton.jit
def _find(start: tl.tensor, end: tl.tensor, nth: tl.tensor, BLOCK_M: tl.constexpr) -> Entry:
    """Along its last axis, `nth` counts the tile from each group's first one."""
    owns = (nth >= 0) & (nth < tl.cdiv(end - start, BLOCK_M))
    first = start + nth * BLOCK_M
    return Entry(
        tl.sum(tl.where(owns, tl.arange(0, start.shape[0]), 0), axis=-1),
        tl.sum(tl.where(owns, first, 0), axis=-1),
        tl.sum(tl.where(owns, first - start, 0), axis=-1),
        tl.sum(tl.where(owns, end - first, 0), axis=-1),
    )
