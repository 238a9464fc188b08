"""Spread: each token's row copied to the positions of its routes, for TMA to load from there."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.stages.launch import Launch, cdiv, release_next, wait_for_previous

_BLOCK = 4096


def spread(x: torch.Tensor, positions: torch.Tensor, out: torch.Tensor, chained: bool) -> Launch:
    """Copy x [T, D] to the rows `positions` [T, K] of `out`. Never a call's first launch."""
    tokens, hidden = x.shape
    args = (x, positions, out, hidden, positions.shape[1], _BLOCK)
    return Launch(_spread_kernel, (tokens, cdiv(hidden, _BLOCK)), args, chained)


@triton.jit
def _spread_kernel(
    x: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * D + columns, columns < D)  # x was ready before the routing began
    wait_for_previous(CHAINED)
    for slot in tl.static_range(TOP_K):
        position = tl.load(positions + token * TOP_K + slot).to(tl.int64)
        tl.store(out + position * D + columns, values, tl.where(position >= 0, columns < D, False))
