"""The launch of a matrix-vector product, and the kernel that leaves its layout to the compiler."""

import math

import triton
import triton.language as tl

from metashuffle_kernels.formats.codes import Codes
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.gemm.gemv import Gemv, multiply
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.tuning.choice import Slicing


def gemv(g: Gemv, how: Slicing, codes: Codes | None = None) -> Launch:
    """With `codes`, the kernel for 4-bit weights on Hopper."""
    grid = (len(g.out.data), cdiv(g.w.CHANNELS.value, how.channels))
    run = math.gcd(16 // g.w.data.itemsize, g.w.INNER.value)
    inner = g.w.INNER.value * (g.TOP_K.value if g.BY_TOKEN.value else 1)
    steps = cdiv(inner, how.runs * run)
    kernel, args = gemv_kernel, [g, how.channels, how.runs, run, min(how.depth, steps)]
    if codes is not None:
        from metashuffle_kernels.stages.gemm import gemv_packed  # Gluon, which may not import

        kernel, args = gemv_packed.gemv_packed_kernel, [g, codes, gemv_packed.cut(g, how)]
    elif how.pinned:
        from metashuffle_kernels.stages.gemm import gemv_pinned

        kernel, args = gemv_pinned.gemv_kernel, [*args, how.channel_warps, how.run_warps]
    early = (g.routes, g.w, codes) if g.BY_TOKEN.value else None
    return Launch(kernel, grid, args, g.out, how.channel_warps * how.run_warps, early=early)


@triton.jit
def gemv_kernel(
    g: Gemv,
    CHANNELS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    channels, runs = tl.arange(0, CHANNELS)[:, None, None], tl.arange(0, RUNS)[None, :, None]
    multiply(g, channels, runs, tl.arange(0, RUN)[None, None, :], DEPTH, CHAINED)
