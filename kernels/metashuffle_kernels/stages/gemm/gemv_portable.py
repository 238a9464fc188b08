"""The matrix-vector kernel with the layout left to the compiler."""

import triton
import triton.language as tl

from metashuffle_kernels.stages.gemm.gemv import Gemv, multiply


@triton.jit
def gemv_kernel(
    g: Gemv, CHANNELS: tl.constexpr, RUNS: tl.constexpr, RUN: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    channels, runs = tl.arange(0, CHANNELS)[:, None, None], tl.arange(0, RUNS)[None, :, None]
    multiply(g, channels, runs, tl.arange(0, RUN)[None, None, :], CHAINED)
