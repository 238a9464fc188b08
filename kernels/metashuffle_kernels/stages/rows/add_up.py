"""Add up: a token's results from several ranks summed in rank order, so the bits never vary."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous

BLOCK = tl.constexpr(1024)


def add_up(
    parts: torch.Tensor,
    positions: torch.Tensor | None,
    ranks: int,
    shared: torch.Tensor | None,
    out: torch.Tensor,
) -> Launch:
    """out [T, D] = `shared` [T, D] + the token's row of `parts` [rows, D] from each rank.

    `positions` [ranks, T] int32 names those rows, with -1 for none. Without it, `parts` is one
    equal block for each rank, which starts with its T rows.
    """
    tokens, hidden = out.shape
    stride = len(parts) // ranks if positions is None else tokens
    args = (parts, positions, stride, shared, out, ranks, hidden)
    return Launch(_add_up_kernel, (tokens, cdiv(hidden, BLOCK.value)), args, out)


@triton.jit(do_not_specialize=["stride"])
def _add_up_kernel(
    parts: tl.tensor,
    positions: tl.tensor,
    stride: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    RANKS: tl.constexpr,
    D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < D
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(RANKS):
        row = token + stride * rank
        if positions is not None:
            row = tl.load(positions + row).to(tl.int64)
        mask = tl.where(row >= 0, inside, False)
        total += tl.load(parts + row * D + columns, mask, other=0.0).to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * D + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + token * D + columns, total.to(out.dtype.element_ty), inside)
