"""The plan: routes in expert order, cut into the tiles that the grouped GEMMs work through."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.sizes import most_tiles

_TILE_FIELDS = tl.constexpr(4)  # those of an `Entry`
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


class Entry(NamedTuple):
    """A tile, as the plan lists it."""

    expert: tl.tensor
    first: tl.tensor  # position
    before: tl.tensor  # the expert's rows in earlier tiles
    left: tl.tensor  # and in this one and later ones; 0 past the last tile


class Work(NamedTuple):
    """What a block of a GEMM computes at a time. Past the last work item, `rows` is 0."""

    expert: tl.tensor
    first: tl.tensor  # position
    rows: tl.tensor
    column_tile: tl.tensor


def new_plan(ints: Callable[..., torch.Tensor], routes: int, experts: int, block_m: int) -> Plan:
    """One without lists of routes, in int32 tensors of the shapes that `ints` is given."""
    tiles = ints(most_tiles(routes, experts, block_m), _TILE_FIELDS.value)
    return Plan(None, None, None, tiles, ints(COUNTERS.value), *constants(block_m))


@triton.jit
def reset_counters(plan: Plan, tile_count: tl.tensor) -> None:
    counter = tl.arange(0, COUNTERS)
    if tl.program_id(0) == 0:
        tl.store(plan.counters + counter, tl.where(counter == 0, tile_count, 0))


@triton.jit
def store_entries(plan: Plan, tile: tl.tensor, entry: Entry, mask: tl.tensor) -> None:
    for field in tl.static_range(_TILE_FIELDS):
        tl.store(plan.tiles + tile * _TILE_FIELDS + field, entry[field], mask)


@triton.jit
def load_entry(plan: Plan, tile: tl.tensor, tile_count: tl.tensor) -> Entry:
    fields, exists = plan.tiles + tile * _TILE_FIELDS, tile < tile_count
    return Entry(
        tl.load(fields, exists, other=0),
        tl.load(fields + 1, exists, other=0),
        tl.load(fields + 2, exists, other=0),
        tl.load(fields + 3, exists, other=0),
    )


@triton.jit
def load_work(
    plan: Plan,
    nth: tl.tensor,
    tile_count: tl.tensor,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
) -> Work:
    entry = load_entry(plan, nth // COLUMN_TILES, tile_count)
    return in_bands(entry, nth, COLUMN_TILES, BAND, plan.BLOCK_M)


@triton.jit
def in_bands(
    entry: Entry,
    nth: tl.tensor,
    COLUMN_TILES: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> Work:
    """Work item `nth`, from the entry of tile `nth // COLUMN_TILES`, which lies in the same band.

    Items go through up to BAND tiles of one expert for one column tile after another, so that the
    blocks that need the same weights start together and find them in L2.
    """
    column_tile, shift = nth % COLUMN_TILES, 0
    if BAND > 1:
        behind = entry.before // BLOCK_M % BAND
        height = tl.minimum(behind + tl.cdiv(tl.maximum(entry.left, 1), BLOCK_M), BAND)
        within = behind * COLUMN_TILES + column_tile
        column_tile, shift = within // height, (within % height - behind) * BLOCK_M
    rows = tl.minimum(entry.left - shift, BLOCK_M)
    return Work(entry.expert, entry.first + shift, rows, column_tile)


@triton.jit
def band_start(entry: Entry, BAND: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The first position of the tile's band."""
    return entry.first - entry.before % (BAND * BLOCK_M)
