"""Launch choices: a pure function of the problem, the GPU and the batch size.

Nothing is tuned at run time. Choices depend on T only through its bucket, so warm-up can list them
all. The thresholds count bytes, rows and blocks, and come from sweeps on an H200.
"""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

import torch

from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_kernels.problem import Problem
from metashuffle_kernels.stages.launch import cdiv, ceil_pow2
from metashuffle_kernels.target import Target
from metashuffle_kernels.tiling import Choice, Direct, Grouped, Shuffling, Slicing, Tiling

# 1, 2, 3, 4, 6, 8, 12, …
BUCKETS = sorted({n << s for n in (1, 3) for s in range(18) if n << s <= MAX_TOKENS})
_SHARED_BYTES = 224 << 10  # for the pipelined kernel's ring and epilogues


class Load(NamedTuple):
    """What a batch asks of the experts, if its tokens choose them evenly."""

    busy: float  # experts with a route
    rows: float  # of each of them


class GemmShape(NamedTuple):
    """One grouped GEMM, as far as tiling goes."""

    columns: int  # of the output
    inner: int
    item_bytes: int
    halves: int = 1  # 2 for gate and up
    scale_step: int = 0  # the inner columns between changes of scale; 0 if there are none
    regular: bool = True  # contiguous weights, in rows that are 16-byte aligned
    requantized: bool = False  # block_n becomes the next GEMM's scale_step
    scale_rows: int = 0  # of a block of weights under one scale; 0 if there are no blocks
    out_bytes: int = 2  # at most, of one output


def bucket(tokens: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, tokens)]


def choose(
    problem: Problem, target: Target, tokens: int, regular: bool = True, x_group: int = 0
) -> Choice:
    top_k, item_bytes = problem.routing.top_k, problem.weight_dtype.itemsize
    actual = _load(problem, tokens)
    if problem.batch_invariant:
        tokens = MAX_TOKENS  # every batch gets the arithmetic of the largest
    load = _load(problem, tokens)
    if _direct_pays(problem, target, tokens, load):
        select = Shuffling(2, 1, _bins(problem.experts), 1)
        return Direct(select, *_choose_slicings(problem, target, tokens))

    shuffling = choose_shuffling(tokens, problem.global_experts, problem.experts, top_k)
    block_m = choose_block_m(load, item_bytes, target)
    halves = 1 + problem.activation.gated
    requantized = problem.fp8 and not problem.static_intermediate
    rows, columns = problem.scale_block if problem.scale_block[1] else (0, 0)
    gemm = partial(GemmShape, item_bytes=item_bytes, regular=regular, scale_rows=rows)
    step = _smallest(columns, x_group)
    shape = gemm(
        problem.width, problem.hidden, halves=halves, scale_step=step, requantized=requantized
    )
    up = choose_tiling(shape, load, block_m, target)
    scaled = requantized or problem.weight_dtype == torch.float16
    step = _smallest(columns, up.block_n if scaled else 0)
    out_bytes = (problem.out_dtype if top_k == 1 else problem.dtype).itemsize
    shape = gemm(problem.hidden, problem.width, scale_step=step, out_bytes=out_bytes)
    down = choose_tiling(shape, load, block_m, target)
    return Grouped(shuffling, block_m, up, down, _spreading_pays(problem, actual, up))


def _load(problem: Problem, tokens: int) -> Load:
    share = min(problem.routing.top_k / problem.global_experts, 1)
    in_use = 1 - (1 - share) ** tokens
    return Load(problem.experts * in_use, tokens * share / in_use)


def _smallest(*steps: int) -> int:
    return min(filter(None, steps), default=0)


def _direct_pays(problem: Problem, target: Target, tokens: int, load: Load) -> bool:
    """Matrix-vector kernels save the sort, but multiply once for each route, on the CUDA cores."""
    if tokens > 8 or load.rows > 1.3:
        return False
    # Unpacking FP8 there is slower than the memory, so the saving lasts for so many bytes only.
    read = load.busy * load.rows * 3 * problem.hidden * problem.width
    return not problem.fp8 or read <= 750_000 * target.sms


def _spreading_pays(problem: Problem, load: Load, up: Tiling) -> bool:
    """Gathering slows a 16-bit GEMM where arithmetic is the limit. In FP8 no copy has paid."""
    columns = (1 + problem.activation.gated) * problem.width
    return up.pipelined and not problem.fp8 and load.rows >= 128 and columns >= 3072


def _choose_slicings(problem: Problem, target: Target, tokens: int) -> tuple[Slicing, Slicing]:
    if not target.hopper:
        return (Slicing(rows=32, runs=16, row_warps=4, run_warps=1),) * 2
    item_bytes = problem.weight_dtype.itemsize
    up_bytes, down_bytes = problem.hidden * item_bytes, problem.width * item_bytes
    if problem.fp8:
        # More rows share the cost of converting the vector, and of the final sum.
        up = _slicing(4, up_bytes, 128 if up_bytes <= 2048 else 64)
    else:
        up = _slicing(1, up_bytes, 128)
    rows = 8 if tokens * problem.hidden >= 32 * target.sms and down_bytes <= 4096 else 4
    return up, _slicing(rows, problem.routing.top_k * down_bytes, 128)


def _slicing(rows: int, row_bytes: int, most_runs: int) -> Slicing:
    """Blocks of four warps, which take more rows where the rows are short."""
    runs = min(max(ceil_pow2(cdiv(row_bytes, 16)), 32), most_runs)
    row_warps = 128 // runs
    return Slicing(max(rows, row_warps), runs, row_warps, 4 // row_warps)


def _bins(experts: int) -> int:
    return max(ceil_pow2(experts), 32)


def choose_shuffling(tokens: int, global_experts: int, experts: int, top_k: int) -> Shuffling:
    """A block's time grows with the square of its routes, so small blocks win until they queue."""
    bins = _bins(experts)
    # Every 32 logits of a token take as long as a route. Each of a block's four warps has a token.
    effort = max(ceil_pow2(top_k), ceil_pow2(global_experts) // 32)
    small, medium, large = (max(budget // effort, 4) for budget in (32, 64, 128))
    # A block passes over its logits once for each slot.
    if tokens <= min(medium, 16384 // (ceil_pow2(global_experts) * ceil_pow2(top_k))):
        return Shuffling(1, small if tokens <= small else medium, bins, 4)
    block = small if tokens <= 128 * small else large
    return Shuffling(2 if cdiv(tokens, block) * bins <= 16384 else 3, block, bins, 4)


def choose_block_m(load: Load, item_bytes: int, target: Target) -> int:
    """An expert with more rows than a tile reads its weights again, so leave room for busy ones."""
    if not target.hopper:
        return 16 if load.rows <= 16 else 64
    if load.rows <= 8.1:
        return 16
    return 32 if load.rows <= 20 and item_bytes == 1 else 128


def choose_tiling(shape: GemmShape, load: Load, block_m: int, target: Target) -> Tiling:
    line = 128 // shape.item_bytes  # the inner columns in one cache line
    if not target.hopper:
        return Tiling(64, min(line, shape.scale_step or line), stages=3, band=8)
    if block_m < 128:
        return _streaming_tiling(shape, load, target)
    block_k = min(line, shape.scale_step or line)
    if not shape.regular or 32 in (shape.scale_step, shape.scale_rows):
        return Tiling(128 // shape.halves, block_k, stages=4, warps=8, band=8, tma=True)
    # A band pays where one expert's weights would not stay in L2 from one tile to the next.
    matrix_bytes = shape.halves * shape.columns * shape.inner * shape.item_bytes
    band = 8 if matrix_bytes > 8 << 20 else 1
    panel = 64 if _narrow_panels_pay(shape, load) else 128
    ring_bytes = _SHARED_BYTES - block_m * 128 * shape.out_bytes
    stages = ring_bytes // ((block_m + 2 * panel) * block_k * shape.item_bytes)
    return Tiling(panel, block_k, stages, band=band, tma=True, pipelined=True)


def planning_pays(groups: int, tiling: Tiling) -> bool:
    """For rows that come sorted. Without a plan there is one launch, whose blocks each search."""
    return tiling.pipelined or groups > 256


def _narrow_panels_pay(shape: GemmShape, load: Load) -> bool:
    if shape.item_bytes == 1:
        return shape.scale_rows == 64  # a panel lies in one scale block
    # They spread the work more evenly while memory is the limit, and overhang the edge by less.
    wide = 256 // shape.halves
    overhangs = cdiv(shape.columns, wide) * wide >= 1.25 * shape.columns
    return overhangs or (load.rows <= 96 and shape.inner >= 256)


def _streaming_tiling(shape: GemmShape, load: Load, target: Target) -> Tiling:
    """For few rows, where all that counts is to keep loads in flight."""
    line = 128 // shape.item_bytes
    if shape.inner < 16 * line:
        # Small blocks, so that several are resident and hide one another's start and end.
        wide = shape.requantized or shape.inner <= 4 * line
        return Tiling(128 if wide else 64, min(line, shape.scale_step or line), stages=3, tma=True)
    # Memory is 3% faster if two adjacent lines of a row are requested together.
    if shape.requantized and shape.scale_step in (0, 128):
        return Tiling(128, 2 * line, stages=3, warps=8, tma=True)
    block_k = min(2 * line, 4 * (shape.scale_step or line))  # more products would spill registers
    blocks_per_sm = load.busy * cdiv(shape.columns, 64) / target.sms
    if blocks_per_sm <= 0.5:
        return Tiling(64, block_k, stages=5, tma=True)
    # An SM holds three such blocks of three stages, or two of four. Two full waves beat a thin one.
    thin_wave = shape.halves == 1 and 3 < blocks_per_sm <= 4
    return Tiling(64, block_k, stages=4 if thin_wave else 3, tma=True)
