"""The matrix-vector kernel with the layout left to the compiler."""

import triton
import triton.language as tl

from metashuffle_kernels.stages.gemv import Gemv, multiply


@triton.jit
def gemv_kernel(
    g: Gemv, ROWS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    rows, runs = tl.arange(0, ROWS)[:, None, None], tl.arange(0, RUNS)[None, :, None]
    multiply(g, rows, runs, tl.arange(0, RUN)[None, None, :], CHAINED)
