"""Regroup rows that arrived from several ranks: from rank order to expert order, or back.

A *segment* is the rows of one rank for one expert. One launch lays the segments out, and another
moves one row in each block, so the work is even however skewed the counts are.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous

_SEARCH_BLOCK = 512
_COPY_BYTES = 8192


class Segments(NamedTuple):
    """One int64 for each segment of the kept experts, in expert order."""

    ends: torch.Tensor  # the row after its last, in expert order
    shifts: torch.Tensor  # a row's place in rank order, less its place in expert order


def lay_out(
    counts: torch.Tensor,
    kept: range,
    rank_rows: int,
    segments: Segments,
    totals: torch.Tensor,
) -> Launch:
    """Fill in `segments`, and `totals` [kept + 1], from `counts` [ranks, E].

    In rank order each rank has `rank_rows` rows, or if that is 0, just those that it counts.
    """
    ranks, experts = counts.shape
    shape = (ranks, experts, kept.start, kept.stop, ceil_pow2(experts))
    args = (counts, rank_rows, segments, totals, *shape)
    return Launch(_lay_out_kernel, (1,), args, (segments, totals))


def move(rows: torch.Tensor, segments: Segments, out: torch.Tensor, to_experts: bool) -> Launch:
    """Copy `rows` to their places in `out`. Both are [T, bytes] uint8."""
    count, width = len(segments.ends), rows.shape[1]
    blocks = (min(ceil_pow2(count), _SEARCH_BLOCK), min(ceil_pow2(width), _COPY_BYTES))
    args = (rows, segments, out, count, width, to_experts, *blocks)
    return Launch(_move_kernel, (len(rows),), args, out, releases_early=True)


@triton.jit(do_not_specialize=["rank_rows"])
def _lay_out_kernel(
    counts: tl.tensor,
    rank_rows: tl.tensor,
    segments: Segments,
    totals: tl.tensor,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    expert = tl.arange(0, BLOCK)
    kept = (expert >= FIRST) & (expert < END)
    total = tl.zeros([BLOCK], tl.int64)
    for rank in range(RANKS):
        total += tl.maximum(tl.load(counts + rank * EXPERTS + expert, kept, other=0), 0)
    tl.store(totals + (expert - FIRST), total, kept)
    tl.store(totals + (END - FIRST), tl.sum(total, axis=0))

    by_expert = tl.cumsum(total, axis=0) - total  # where each expert's next segment starts
    rank_start = tl.zeros([1], tl.int64)
    for rank in range(RANKS):
        count = tl.load(counts + rank * EXPERTS + expert, expert < EXPERTS, other=0)
        count = tl.maximum(count, 0).to(tl.int64)
        by_rank = rank_start + tl.cumsum(count, axis=0) - count
        segment = (expert - FIRST) * RANKS + rank
        tl.store(segments.shifts + segment, by_rank - by_expert, kept)
        by_expert += count
        tl.store(segments.ends + segment, by_expert, kept)
        rank_start += tl.where(rank_rows > 0, rank_rows, tl.sum(count, axis=0))


@triton.jit
def _move_kernel(
    rows: tl.tensor,
    segments: Segments,
    out: tl.tensor,
    SEGMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TO_EXPERTS: tl.constexpr,
    SEARCH_BLOCK: tl.constexpr,
    COPY_BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    wait_for_previous(CHAINED)
    by_expert = tl.program_id(0).to(tl.int64)
    passed = tl.zeros([SEARCH_BLOCK], tl.int32)
    for first in range(0, SEGMENTS, SEARCH_BLOCK):
        index = first + tl.arange(0, SEARCH_BLOCK)
        end = tl.load(segments.ends + index, index < SEGMENTS, other=0)
        passed += ((index < SEGMENTS) & (end <= by_expert)).to(tl.int32)
    segment = tl.sum(passed, axis=0)
    by_rank = by_expert + tl.load(segments.shifts + segment, segment < SEGMENTS, other=0)

    if (segment < SEGMENTS) & (by_rank < tl.num_programs(0)):
        source = rows + (by_rank if TO_EXPERTS else by_expert) * WIDTH
        target = out + (by_expert if TO_EXPERTS else by_rank) * WIDTH
        for first in range(0, WIDTH, COPY_BLOCK):
            byte = first + tl.arange(0, COPY_BLOCK)
            tl.store(target + byte, tl.load(source + byte, byte < WIDTH), byte < WIDTH)
