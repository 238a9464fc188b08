"""From a launch choice to the kernel that carries it out.

Gluon is experimental, so its kernels are imported where they are used: if that fails, only the
Hopper provider is lost.
"""

import math

from metashuffle_kernels.stages import gemv_portable
from metashuffle_kernels.stages.fusion import Gemm
from metashuffle_kernels.stages.gemm import grouped_gemm
from metashuffle_kernels.stages.gemv import Gemv
from metashuffle_kernels.stages.launch import Launch, cdiv
from metashuffle_kernels.target import Target
from metashuffle_kernels.tiling import Slicing, Tiling


def gemm(g: Gemm, tiling: Tiling, target: Target) -> Launch:
    if not tiling.pipelined:
        return grouped_gemm(g, tiling, target.hopper)
    from metashuffle_kernels.stages.pipelined.kernel import pipelined_gemm

    return pipelined_gemm(g, tiling, target.sms, target.hopper)


def gemv(g: Gemv, how: Slicing, target: Target) -> Launch:
    grid = (len(g.out.data), cdiv(g.w.ROWS.value, how.rows))
    run = math.gcd(16 // g.w.data.itemsize, g.w.COLUMNS.value)
    args, warps = (g, how.rows, how.runs, run), (how.row_warps, how.run_warps)
    if not target.hopper:
        return Launch(gemv_portable.gemv_kernel, grid, args, False, math.prod(warps))
    from metashuffle_kernels.stages import gemv_hopper

    return Launch(gemv_hopper.gemv_kernel, grid, (*args, *warps), True, math.prod(warps))
