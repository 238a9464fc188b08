"""The plan: routes in expert order, cut into the tiles that the grouped GEMMs work through."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants

_TILE_FIELDS = tl.constexpr(4)  # expert, first position, rows, and padding to 16 bytes
COUNTERS, STRIP_COUNTER, FIRST_PROGRESS = constants(256, 3, 4)


class Plan(NamedTuple):
    """A *position* is a place in the sorted list. Entries past the kept routes are never read."""

    order: torch.Tensor | None  # [T·K] int32, position to route, which is token·K + slot
    positions: torch.Tensor | None  # [T, K] int32, route to position; -1 if dropped
    weights: torch.Tensor | None  # [T·K] float32, position to routing weight
    tiles: torch.Tensor  # [tiles at most, 4] int32; a tile's rows belong to one expert
    # int32: the tiles; for each GEMM, the work that its blocks have claimed; LoRA's strips; and
    # the progress of each block of the up GEMM, for the `relay`
    counters: torch.Tensor
    BLOCK_M: tl.constexpr  # the most rows in a tile


class Work(NamedTuple):
    """What a block of a GEMM computes at a time. Past the last work item, `rows` is 0."""

    expert: tl.tensor
    first: tl.tensor  # position
    rows: tl.tensor
    column_tile: tl.tensor


def new_plan(ints: Callable[..., torch.Tensor], routes: int, experts: int, block_m: int) -> Plan:
    """One without lists of routes, in int32 tensors of the shapes that `ints` is given."""
    # In the worst routing, one route opens each expert's first tile, and block_m the next.
    busy = min(routes, experts)
    tiles = ints(busy + (routes - busy) // block_m, _TILE_FIELDS.value)
    return Plan(None, None, None, tiles, ints(COUNTERS.value), *constants(block_m))


@triton.jit
def reset_counters(plan: Plan, tile_count: tl.tensor) -> None:
    counter = tl.arange(0, COUNTERS)
    if tl.program_id(0) == 0:
        tl.store(plan.counters + counter, tl.where(counter == 0, tile_count, 0))


@triton.jit
def store_tiles(
    plan: Plan,
    tile: tl.tensor,
    mask: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
) -> None:
    """Record tiles that start at position `first`, with `left` rows of their expert to go."""
    entry = plan.tiles + tile * _TILE_FIELDS
    tl.store(entry, expert, mask)
    tl.store(entry + 1, first, mask)
    tl.store(entry + 2, tl.minimum(left, plan.BLOCK_M), mask)


@triton.jit
def load_work(
    plan: Plan,
    nth: tl.tensor,
    tile_count: tl.tensor,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
) -> Work:
    tile, column_tile, exists = in_bands(nth, tile_count, COLUMN_TILES, BAND)
    entry = plan.tiles + tile * _TILE_FIELDS
    expert = tl.load(entry, exists, other=0)
    first = tl.load(entry + 1, exists, other=0)
    rows = tl.load(entry + 2, exists, other=0)
    return Work(expert, first, rows, column_tile)


@triton.jit
def in_bands(
    nth: tl.tensor, tile_count: tl.tensor, COLUMN_TILES: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile and column tile of work item `nth`, and whether there is such an item.

    Items go through BAND tiles for one column tile after another, so that blocks that run together
    share both operands in L2.
    """
    band = nth // (BAND * COLUMN_TILES) * BAND
    within = nth % (BAND * COLUMN_TILES)
    height = tl.minimum(tl.maximum(tile_count - band, 1), BAND)
    return band + within % height, within // height, nth < tile_count * COLUMN_TILES
