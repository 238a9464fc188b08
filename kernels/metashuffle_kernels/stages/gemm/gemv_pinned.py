"""The matrix-vector kernel in Gluon, which pins each run to one thread.

Left alone, the compiler gives weights, vector and scales a layout each, and converts between them
through shared memory in every step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.gemm.gemv import Gemv, multiply


@gluon.jit
def gemv_kernel(
    g: Gemv,
    CHANNELS: gl.constexpr,
    RUNS: gl.constexpr,
    RUN: gl.constexpr,
    DEPTH: gl.constexpr,
    CHANNEL_WARPS: gl.constexpr,
    RUN_WARPS: gl.constexpr,
    CHAINED: gl.constexpr,
) -> None:
    LANES: gl.constexpr = 32 if RUNS > 32 else RUNS
    TILE: gl.constexpr = gl.BlockedLayout(
        [1, 1, RUN], [32 // LANES, LANES, 1], [CHANNEL_WARPS, RUN_WARPS, 1], [2, 1, 0]
    )
    channels = gl.arange(0, CHANNELS, gl.SliceLayout(1, gl.SliceLayout(2, TILE)))[:, None]
    runs = gl.arange(0, RUNS, gl.SliceLayout(0, gl.SliceLayout(2, TILE)))[None, :][:, :, None]
    run = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, TILE)))[None, :][:, None, :]
    multiply(g, channels[:, :, None], runs, run, DEPTH, CHAINED)
