"""Interleave: rows in the order in which 4-bit weights come out of their decoder.

A decoder takes a *quad*, four adjacent codes, and gives one weight for each of four products. So
in each 32 columns, column 4·i + j moves to place 8·j + i.
"""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous

BLOCK = tl.constexpr(4096)


def interleave(x: torch.Tensor, out: torch.Tensor) -> Launch:
    """Both are [T, D], and 32 divides D."""
    grid, args = (len(x), cdiv(x.shape[1], BLOCK.value)), (x, out, x.shape[1])
    return Launch(_interleave_kernel, grid, args, out, early=x, releases_early=True)


@triton.jit
def _interleave_kernel(
    x: tl.tensor, out: tl.tensor, D: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    release_next(CHAINED)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    offsets = tl.program_id(0).to(tl.int64) * D + columns
    tl.store(out + offsets, interleaved(tl.load(x + offsets, columns < D)), columns < D)
    if tl.program_id(0) == 0:  # only the end of the kernel has to follow the one before
        wait_for_previous(CHAINED)


@triton.jit
def interleaved(rows: tl.tensor) -> tl.tensor:
    quads = rows.reshape(rows.shape[0], rows.shape[1] // 32, 8, 4)
    return quads.permute(0, 1, 3, 2).reshape(rows.shape)
