"""The rules for any GPU that has none of its own. They need 99 KiB of shared memory at most."""

from metashuffle_kernels.problem import Problem
from metashuffle_kernels.tuning.choice import GemmShape, Load, Slicing, Tiling


def slicings(problem: Problem, tokens: int) -> tuple[Slicing, Slicing]:
    depth = 2 if problem.format.NATIVE else 1  # decoding takes the registers
    return (
        Slicing(channels=32, runs=16, channel_warps=4, run_warps=1, pinned=False, depth=depth),
    ) * 2


def block_m(load: Load, item_bytes: int) -> int:
    return 16 if load.rows <= 16 else 64


def tiling(shape: GemmShape, load: Load, block_m: int, sms: int) -> Tiling:
    line = 128 // shape.item_bytes  # the inner values in one cache line
    return Tiling(64, min(line, shape.scale_inner or line), stages=3, band=8)


def gemv_keeps_up(problem: Problem, load: Load, sms: int) -> bool:
    """Unpacking narrow weights is slower than the memory, so the saving lasts for so many only."""
    weights = load.busy * load.rows * 3 * problem.hidden * problem.width
    return problem.format.bytes_per_weight >= 2 or weights <= 750_000 * sms


def scouted_mib(problem: Problem, tokens: int) -> int:
    return 0
