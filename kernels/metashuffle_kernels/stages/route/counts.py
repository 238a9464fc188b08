"""The plan of the batched layout, in which each expert's rows open a slab of M, and are counted."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.route.plan import Entry, Plan, reset_counters, store_entries

_BLOCKS = 512  # which the experts share evenly
_ROWS = tl.constexpr(32)  # of one step


class Counted(NamedTuple):
    """The counted rows. Row m of expert e stands for route e·M + m."""

    plan: Plan  # with `order`, but no other list
    total: torch.Tensor  # [1] int32, the positions
    scale: torch.Tensor | None  # [E·M, groups] float32: their scales, as the GEMMs read them


class _Sizes(NamedTuple):
    EXPERTS: tl.constexpr
    BINS: tl.constexpr  # EXPERTS, rounded up to a power of two
    SHARES: tl.constexpr  # the blocks of one expert
    GROUPS: tl.constexpr  # the scales of one row
    GROUP_BLOCK: tl.constexpr  # GROUPS, rounded up likewise


def plan_counts(counts: torch.Tensor, scale: torch.Tensor | None, result: Counted) -> Launch:
    """Fill in `result`, from `counts` [E] and `scale` [E, M, groups], each in any strides."""
    assert result.plan.order is not None
    experts, groups = len(counts), 1 if scale is None else scale.shape[2]
    shares, slab = cdiv(_BLOCKS, experts), len(result.plan.order) // experts
    sizes = _Sizes(*constants(experts, ceil_pow2(experts), shares, groups, ceil_pow2(groups)))
    strides = (0, 0, 0) if scale is None else scale.stride()
    args = (counts.contiguous(), slab, scale, *strides, *result, sizes)
    return Launch(_plan_counts_kernel, (experts * shares,), args, result)


@triton.jit(do_not_specialize=["counts", "slab", "scale", "by_expert", "by_row", "by_group"])
def _plan_counts_kernel(
    counts: tl.tensor,
    slab: tl.tensor,
    scale: tl.tensor,
    by_expert: tl.int64,
    by_row: tl.int64,
    by_group: tl.int64,
    plan: Plan,
    total: tl.tensor,
    dense_scale: tl.tensor,
    s: _Sizes,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    expert, share = tl.program_id(0) // s.SHARES, tl.program_id(0) % s.SHARES
    bins = tl.arange(0, s.BINS)
    rows = tl.minimum(tl.maximum(tl.load(counts + bins, bins < s.EXPERTS, other=0), 0), slab)
    tiles = tl.cdiv(rows, plan.BLOCK_M)
    reset_counters(plan, tl.sum(tiles, axis=0))
    first, first_tile = _sum_before(rows, expert), _sum_before(tiles, expert)
    count = _sum_before(rows, expert + 1) - first
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(total, first + count)

    for start in range(share * _ROWS, count, s.SHARES * _ROWS):
        rank = start + tl.arange(0, _ROWS)
        live, route = rank < count, expert * slab + rank
        tl.store(plan.order + first + rank, route, live)
        tile, opens = first_tile + rank // plan.BLOCK_M, rank % plan.BLOCK_M == 0
        store_entries(plan, tile, Entry(expert, first + rank, rank, count - rank), live & opens)
        if scale is not None:
            group = tl.arange(0, s.GROUP_BLOCK)[:, None]
            mask = live[None, :] & (group < s.GROUPS)
            values = tl.load(
                scale + expert * by_expert + rank[None, :] * by_row + group * by_group, mask
            )
            tl.store(dense_scale + route[None, :] * s.GROUPS + group, values, mask)


@triton.jit
def _sum_before(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) < index, values, 0), axis=0)
