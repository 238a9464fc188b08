"""Spread: each token's row copied to the positions of its routes, for TMA to load from there."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.route.plan import Plan

BLOCK = tl.constexpr(4096)


def spread(x: torch.Tensor, plan: Plan, out: torch.Tensor) -> Launch:
    """Copy x [T, D] to the rows of `out` that are its routes' positions."""
    tokens, hidden = x.shape
    args = (x, plan.positions, out, hidden, len(out) // tokens)
    grid = (tokens, cdiv(hidden, BLOCK.value))
    return Launch(_spread_kernel, grid, args, out, early=x, releases_early=True)


@triton.jit
def _spread_kernel(
    x: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    TOP_K: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * D + columns, columns < D)
    wait_for_previous(CHAINED)
    for slot in tl.static_range(TOP_K):
        position = tl.load(positions + token * TOP_K + slot).to(tl.int64)
        tl.store(out + position * D + columns, values, tl.where(position >= 0, columns < D, False))
