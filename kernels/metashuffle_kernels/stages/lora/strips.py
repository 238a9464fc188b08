"""Strips: routes that share an expert and an adapter, and so are multiplied together.

Each tile of a plan is split by adapter. Where routes are not sorted, each is a strip by itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.sizes import most_tiles
from metashuffle_kernels.stages.deltas import Selection, slot_of
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.route.plan import STRIP_COUNTER, Plan, load_work
from metashuffle_kernels.stages.route.shuffle import Routes

_FIELDS = tl.constexpr(4)  # expert, slot, first member, members
_LOOPING_BLOCKS = 4096  # a few waves; there is room for far more strips than a batch has


class Strips(NamedTuple):
    routes: Routes
    plan: Any  # a Plan; or, as the next two, None if the routes are not sorted
    members: torch.Tensor | None  # [T·K] int32: each tile's adapted routes, by slot
    entries: torch.Tensor | None  # [strips at most, 4] int32, in any order
    HEIGHT: tl.constexpr  # the most routes in a strip


class Strip(NamedTuple):
    expert: tl.tensor
    slot: tl.tensor  # -1 if there is nothing to do
    routes: tl.tensor  # [HEIGHT]
    live: tl.tensor  # which of them exist


def new_strips(
    ints: Callable[..., torch.Tensor], routes: Routes, plan: Plan | None, slots: int, height: int
) -> Strips:
    if plan is None:
        return Strips(routes, None, None, None, *constants(height))
    count = routes.ids.numel()
    entries = ints(most_tiles(count, len(plan.tiles) * slots, height), _FIELDS.value)
    return Strips(routes, plan, ints(count), entries, *constants(height))


def split(strips: Strips, selection: Selection) -> list[Launch]:
    """Fill in the strips of a plan."""
    if (plan := strips.plan) is None:
        return []
    writes = (strips.members, strips.entries, plan.counters)
    warps = max(plan.BLOCK_M.value // 32, 1)
    return [Launch(_split_kernel, (len(plan.tiles),), (strips, selection), writes, warps)]


def grid_for(strips: Strips, column_tiles: int) -> tuple[int]:
    """Of a kernel whose blocks take the column tiles of all strips in turn."""
    most = strips.routes.ids.numel() if strips.entries is None else len(strips.entries)
    return (min(most * column_tiles, _LOOPING_BLOCKS),)


@triton.jit
def _split_kernel(strips: Strips, selection: Selection, CHAINED: tl.constexpr) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    plan, lane = strips.plan, tl.arange(0, strips.plan.BLOCK_M)
    work = load_work(plan, tl.program_id(0), tl.load(plan.counters), 1, 1)
    route = tl.load(plan.order + work.first + lane, lane < work.rows, other=0)
    slot = slot_of(selection, route, lane < work.rows)

    mine, other = slot[None, :], slot[:, None]
    below = tl.sum((other < mine).to(tl.int32), axis=0)
    equal = tl.sum((other == mine).to(tl.int32), axis=0)
    rank = tl.sum(((other == mine) & (lane[:, None] < lane[None, :])).to(tl.int32), axis=0)
    place = work.first + below - tl.sum((slot < 0).to(tl.int32), axis=0) + rank
    tl.store(strips.members + place, route, slot >= 0)

    # The route that opens a strip records it. No result depends on the order of the records.
    opens = (slot >= 0) & (rank % strips.HEIGHT == 0)
    counted = opens.to(tl.int32)
    first = tl.atomic_add(plan.counters + STRIP_COUNTER, tl.sum(counted, axis=0), sem="relaxed")
    entry = strips.entries + (first + tl.cumsum(counted, axis=0) - 1) * _FIELDS
    tl.store(entry, work.expert, opens)
    tl.store(entry + 1, slot, opens)
    tl.store(entry + 2, place, opens)
    tl.store(entry + 3, tl.minimum(equal - rank, strips.HEIGHT), opens)


@triton.jit
def strip_count(strips: Strips, route_count: tl.tensor) -> tl.tensor:
    return route_count if strips.plan is None else tl.load(strips.plan.counters + STRIP_COUNTER)


@triton.jit
def load_strip(strips: Strips, selection: Selection, nth: tl.tensor) -> Strip:
    lane = tl.arange(0, strips.HEIGHT)
    if strips.plan is None:
        expert = tl.load(strips.routes.ids + nth)
        slot = tl.where(expert >= 0, slot_of(selection, nth, True), -1)
        routes, live = nth + lane * 0, lane == 0
    else:
        entry = strips.entries + nth * _FIELDS
        expert, slot, live = tl.load(entry), tl.load(entry + 1), lane < tl.load(entry + 3)
        routes = tl.load(strips.members + tl.load(entry + 2) + lane, live, other=0)
    return Strip(expert, slot, routes, live)
