"""The ways to launch each stage. `choices` picks among them, and tests can force any."""

from typing import NamedTuple


class Shuffling(NamedTuple):
    """How to route and sort."""

    launches: int  # 1 if one block takes the whole batch; 2; or 3 to sum the counts apart
    tokens: int  # of one block
    bins: int  # the local experts, rounded up to a power of two and to at least 32
    warps: int


class Slicing(NamedTuple):
    """How to cut a matrix-vector product."""

    rows: int  # weight rows of one block; at most 32
    runs: int  # 16-byte pieces of each row in one step
    row_warps: int
    run_warps: int


class Tiling(NamedTuple):
    """How to cut a grouped GEMM. The rows of a tile belong to the plan, which both GEMMs share."""

    block_n: int  # output columns; in the pipelined kernel, those of one panel
    block_k: int  # inner columns in one step
    stages: int
    warps: int = 4
    band: int = 1  # see plan.in_bands
    tma: bool = False  # use Hopper's TMA and WGMMA
    pipelined: bool = False  # use the warp-specialised kernel


class Direct(NamedTuple):
    """Route, then multiply route by route."""

    select: Shuffling
    up: Slicing
    down: Slicing


class Grouped(NamedTuple):
    """Route and sort, then multiply expert by expert."""

    shuffle: Shuffling
    block_m: int
    up: Tiling
    down: Tiling
    spread: bool = False  # copy the input to expert order, and do not gather it; never in FP8


Choice = Direct | Grouped
