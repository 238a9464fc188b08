"""How to launch the stages of adapters, on any GPU. They need 99 KiB of shared memory at most."""

from metashuffle_kernels.problem import Problem
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.tuning.choice import Adapting, Load, Tiling

_LEAST = 16  # of each dimension of a product on the tensor cores
_STAGE_BYTES = 16 << 10


def adapting(problem: Problem, load: Load) -> Adapting:
    """Few strips are cut finely, to occupy the GPU. Many take all of A, to read their rows once."""
    rank, parts = cdiv(problem.adapter_rank, _LEAST) * _LEAST, 1 + problem.spec.activation.gated
    item_bytes, few = problem.spec.wide_dtype.itemsize, load.busy * load.rows <= 128
    height = _LEAST if load.rows <= 32 else 32 if load.rows <= 256 or item_bytes > 2 else 64

    thin = height == _LEAST and item_bytes == 2  # two warps are enough for its products

    def shrink(columns: int, inner: int) -> Tiling:
        n = _LEAST if few else min(ceil_pow2(columns), 128 // item_bytes)
        k = min(_STAGE_BYTES // (max(n, 2 * height) * item_bytes), ceil_pow2(inner))
        return Tiling(n, max(k, 32), 6 if few else 3, warps=2 if thin and few else 4)

    expand = Tiling(256 // item_bytes, 64, stages=2, warps=2 if thin and not few else 4)
    if rank >= 64 and height == 32 and item_bytes == 2:
        expand = Tiling(256, 64, stages=1, warps=2)
    ups, downs = shrink(parts * rank, problem.hidden), shrink(rank, problem.width)
    return Adapting(rank, height, ups, downs, expand)
