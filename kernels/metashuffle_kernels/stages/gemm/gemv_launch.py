"""The launch of a matrix-vector kernel."""

import math

from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.gemm import gemv_portable
from metashuffle_kernels.stages.gemm.gemv import Gemv
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.tuning.choice import Slicing


def gemv(g: Gemv, how: Slicing) -> Launch:
    grid = (len(g.out.data), cdiv(g.w.CHANNELS.value, how.channels))
    run = math.gcd(16 // g.w.data.itemsize, g.w.INNER.value)
    kernel, args = gemv_portable.gemv_kernel, [g, how.channels, how.runs, run]
    if how.pinned:
        from metashuffle_kernels.stages.gemm import gemv_pinned  # Gluon, which may not import

        kernel, args = gemv_pinned.gemv_kernel, [*args, how.channel_warps, how.run_warps]
    early = (g.routes, g.w) if g.BY_TOKEN.value else None
    return Launch(kernel, grid, args, g.out, how.channel_warps * how.run_warps, early=early)
