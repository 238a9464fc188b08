"""Route and shuffle: a stable counting sort of the routes by expert. Indices move, rows do not.

One block sorts a batch that fits it, in one launch. A larger batch is cut into chunks: one launch
routes and counts each chunk, and one places its routes after those of the chunks before. Where
chunks are many, a launch between the two sums their counts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.problem import Batch
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.route.plan import Entry, Plan, reset_counters, store_entries
from metashuffle_kernels.stages.route.top_k import Router, route
from metashuffle_kernels.tuning.choice import Shuffling

_SCAN_BINS, _SCAN_CHUNKS = constants(8, 512)  # of one block and step


class Routes(NamedTuple):
    """The routes in token order."""

    ids: torch.Tensor  # [T, K] int32, local; -1 if dropped
    weights: torch.Tensor  # [T, K] float32


class Listing(NamedTuple):
    """The sorted routes in FBGEMM's layout, as an alternative to a `Plan`."""

    counts: torch.Tensor  # [E + 2] int32: by expert, then T, then their sum
    experts: torch.Tensor  # [T·K] int32, position to expert, counted from the router's FIRST
    tokens: torch.Tensor  # [T·K] int32, position to token
    weights: torch.Tensor | None  # [T·K] float32, position to routing weight
    EXPERTS: tl.constexpr


def as_listing(
    counts: torch.Tensor,
    experts: torch.Tensor,
    tokens: torch.Tensor,
    weights: torch.Tensor | None = None,
) -> Listing:
    return Listing(counts, experts, tokens, weights, tl.constexpr(len(counts) - 2))


class _Sort(NamedTuple):
    router: Router
    routes: Routes
    counts: torch.Tensor | None  # [chunks + 1, BINS]
    BLOCK_T: tl.constexpr  # the tokens of a chunk
    BINS: tl.constexpr


def select(
    router: Router, batch: Batch, routes: Routes, counts: torch.Tensor | None, how: Shuffling
) -> Launch:
    """Fill in `routes`, and `counts` [chunks, bins] if given."""
    sort, tokens = _Sort(router, routes, counts, *constants(how.tokens, how.bins)), len(routes.ids)
    args = (sort, tokens, *padding_of(batch, routes))
    return Launch(_select_kernel, (cdiv(tokens, how.tokens),), args, (routes, counts), how.warps)


def shuffle(
    router: Router,
    batch: Batch,
    routes: Routes,
    counts: torch.Tensor,
    result: Plan | Listing,
    how: Shuffling,
) -> list[Launch]:
    """Fill in `routes` and `result`. `counts` is int32 scratch, [chunks + 1, bins]."""
    first = select(router, batch, routes, counts, how)
    (sort, tokens, *padding), (chunks,) = first.args, first.grid
    results = (result, None) if isinstance(result, Plan) else (None, result)
    if how.launches == 1:
        args = (sort, tokens, *padding, *results)
        return [Launch(_shuffle_kernel, (1,), args, (routes, result), how.warps)]
    args = (sort, tokens, *results, how.launches == 3)
    place = Launch(_place_kernel, (chunks,), args, result, how.warps, releases_early=True)
    if how.launches == 2:
        return [first, place]
    grid, args = (how.bins // _SCAN_BINS.value,), (counts, chunks, how.bins)
    return [first, Launch(_scan_kernel, grid, args, counts, warps=8, releases_early=True), place]


def padding_of(batch: Batch, routes: Routes) -> tuple[torch.Tensor, int]:
    """No mask is an empty one, so that calls with and without a mask share a compiled kernel."""
    if (mask := batch.padding_mask) is None:
        return routes.ids.view(torch.uint8), 0
    return mask.contiguous().view(torch.uint8), len(mask)


@triton.jit(do_not_specialize=["tokens", "padding", "padding_size"])
def _shuffle_kernel(
    s: _Sort,
    tokens: tl.tensor,
    padding: tl.tensor,
    padding_size: tl.tensor,
    plan: Plan,
    listing: Listing,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    ids, weights = _route_chunk(s, tokens, padding, padding_size)
    _place(s, tokens, ids, weights, None, _count(ids, s.BINS), plan, listing)


@triton.jit(do_not_specialize=["tokens", "padding", "padding_size"])
def _select_kernel(
    s: _Sort, tokens: tl.tensor, padding: tl.tensor, padding_size: tl.tensor, CHAINED: tl.constexpr
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    ids, _ = _route_chunk(s, tokens, padding, padding_size)
    if s.counts is not None:
        tl.store(s.counts + tl.program_id(0) * s.BINS + tl.arange(0, s.BINS), _count(ids, s.BINS))


@triton.jit(do_not_specialize=["chunks"])
def _scan_kernel(
    counts: tl.tensor, chunks: tl.tensor, BINS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """Replace each row of counts by the sum of those before it, and append the total."""
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    columns = counts + tl.program_id(0) * _SCAN_BINS + tl.arange(0, _SCAN_BINS)
    total = tl.zeros([_SCAN_BINS], tl.int32)
    for first in range(0, chunks, _SCAN_CHUNKS):
        chunk = first + tl.arange(0, _SCAN_CHUNKS)[:, None]
        pointers = columns[None, :] + chunk * BINS
        count = tl.load(pointers, chunk < chunks, other=0)
        tl.store(pointers, total[None, :] + tl.cumsum(count, axis=0) - count, chunk < chunks)
        total += tl.sum(count, axis=0)
    tl.store(columns + chunks * BINS, total)


@triton.jit(do_not_specialize=["tokens"])
def _place_kernel(
    s: _Sort,
    tokens: tl.tensor,
    plan: Plan,
    listing: Listing,
    SCANNED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BINS: tl.constexpr = s.BINS
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    index, inside = _chunk_routes(s, tokens)
    ids = tl.load(s.routes.ids + index, inside, other=-1)
    weights = tl.load(s.routes.weights + index, inside, other=0.0)

    columns = s.counts + tl.arange(0, BINS)
    me, chunks = tl.program_id(0), tl.num_programs(0)
    if SCANNED:
        before, total = tl.load(columns + me * BINS), tl.load(columns + chunks * BINS)
    else:
        STEP: tl.constexpr = 4096 // BINS
        before, total = tl.zeros([STEP, BINS], tl.int32), tl.zeros([STEP, BINS], tl.int32)
        for first in range(0, chunks, 4 * STEP):
            for step in tl.static_range(4):  # so that the loads overlap
                chunk = first + step * STEP + tl.arange(0, STEP)[:, None]
                count = tl.load(columns[None, :] + chunk * BINS, chunk < chunks, other=0)
                before += tl.where(chunk < me, count, 0)
                total += count
        before, total = tl.sum(before, axis=0), tl.sum(total, axis=0)
    _place(s, tokens, ids, weights, before, total, plan, listing)


@triton.jit
def _chunk_routes(s: _Sort, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This block's routes, [BLOCK_T·SLOTS], and which of them exist."""
    lane = tl.arange(0, s.BLOCK_T * s.router.SLOTS)
    token, slot = tl.program_id(0) * s.BLOCK_T + lane // s.router.SLOTS, lane % s.router.SLOTS
    return token * s.router.TOP_K + slot, (token < tokens) & (slot < s.router.TOP_K)


@triton.jit
def _route_chunk(
    s: _Sort, tokens: tl.tensor, padding: tl.tensor, padding_size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    token = tl.program_id(0) * s.BLOCK_T + tl.arange(0, s.BLOCK_T)
    ids, weights = route(s.router, token, tokens, padding, padding_size)
    index, inside = _chunk_routes(s, tokens)
    ids, weights = ids.reshape(index.shape), weights.reshape(index.shape)
    tl.store(s.routes.ids + index, ids, inside)
    tl.store(s.routes.weights + index, weights, inside)
    return ids, weights


@triton.jit
def _count(ids: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    # Not tl.histogram: Triton 3.6 counts a value again for each register that holds a copy of it.
    if BINS >= 256 and ids.shape[0] >= 32:
        # An id's two digits take far fewer comparisons, and the tensor cores count their pairs.
        high = (ids >> 4)[None, :] == tl.arange(0, BINS // 16)[:, None]
        low = (ids & 15)[:, None] == tl.arange(0, 16)[None, :]
        counts = tl.dot(high.to(tl.float16), low.to(tl.float16)).to(tl.int32).reshape(BINS)
    else:
        counts = tl.sum((ids[:, None] == tl.arange(0, BINS)[None, :]).to(tl.int32), axis=0)
    return counts


@triton.jit
def _place(
    s: _Sort,
    tokens: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    before: tl.tensor,
    total: tl.tensor,
    plan: Plan,
    listing: Listing,
) -> None:
    """Write this block's routes to their positions.

    `before` and `total` count routes by expert: in earlier chunks, if any, and in the batch.
    """
    index, inside = _chunk_routes(s, tokens)
    lane = tl.arange(0, ids.shape[0])
    kept, expert = ids >= 0, tl.maximum(ids, 0)
    earlier = (ids[:, None] == ids[None, :]) & (lane[:, None] < lane[None, :])
    rank = tl.sum(earlier.to(tl.int32), axis=0)  # among its expert's routes
    if before is not None:
        rank += tl.gather(before, expert, axis=0)
    position = tl.gather(tl.cumsum(total, axis=0) - total, expert, axis=0) + rank

    if plan is not None:
        tl.store(plan.order + position, index, kept)
        tl.store(plan.positions + index, tl.where(kept, position, -1), inside)
        tl.store(plan.weights + position, weights, kept)
        # The route that opens a tile records it.
        tiles = tl.cdiv(total, plan.BLOCK_M)
        tile = tl.gather(tl.cumsum(tiles, axis=0) - tiles, expert, axis=0) + rank // plan.BLOCK_M
        entry = Entry(expert, position, rank, tl.gather(total, expert, axis=0) - rank)
        store_entries(plan, tile, entry, kept & (rank % plan.BLOCK_M == 0))
        reset_counters(plan, tl.sum(tiles, axis=0))
    else:
        tl.store(listing.experts + position, expert - s.router.FIRST, kept)
        tl.store(listing.tokens + position, index // s.router.TOP_K, kept)
        if listing.weights is not None:
            tl.store(listing.weights + position, weights, kept)
        if tl.program_id(0) == 0:
            bins = tl.arange(0, total.shape[0])
            tl.store(listing.counts + bins, total, bins < listing.EXPERTS)
            tl.store(listing.counts + listing.EXPERTS, tokens)
            tl.store(listing.counts + listing.EXPERTS + 1, tl.sum(total, axis=0))
