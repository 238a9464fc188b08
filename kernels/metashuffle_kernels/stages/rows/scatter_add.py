"""Scatter-add: rows added atomically to their tokens' rows."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers

_BLOCK = 2048


def scatter_add(
    parts: torch.Tensor, counts: torch.Tensor | None, tokens: torch.Tensor, out: Rows
) -> Launch:
    """Add row i of `parts` [ranks, rows, D] to row `tokens[i]` of `out` [T, D], if there is one.

    `counts` [E] has the rows of each expert, in order, and the ranks share the experts equally. A
    row is read from its expert's rank, and one past the last expert is left out. Without `counts`,
    rank 0 has every row.
    """
    ranks, rows, width = parts.shape
    experts = 1 if counts is None else len(counts)
    sizes = (experts, experts // ranks, width, ceil_pow2(experts), min(ceil_pow2(width), _BLOCK))
    args = (parts, counts, tokens, out, len(out.data), *sizes)
    return Launch(_scatter_add_kernel, (rows,), args, out)


@triton.jit(do_not_specialize=["out_rows"])
def _scatter_add_kernel(
    parts: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    out: Rows,
    out_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    RANK_EXPERTS: tl.constexpr,
    D: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    live = (token >= 0) & (token < out_rows)
    if counts is not None:
        index = tl.arange(0, EXPERT_BLOCK)
        count = tl.maximum(tl.load(counts + index, index < EXPERTS, other=0), 0)
        ends = tl.cumsum(count.to(tl.int64), axis=0)
        expert = tl.sum((ends <= row).to(tl.int64), axis=0)
        live &= expert < EXPERTS
        row += expert // RANK_EXPERTS * tl.num_programs(0)
    if live:
        for first in range(0, D, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            values = tl.load(parts + row * D + columns, columns < D)
            tl.atomic_add(row_pointers(out, token) + columns, values, columns < D, sem="relaxed")
