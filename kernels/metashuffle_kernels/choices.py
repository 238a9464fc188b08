"""Launch choices: a pure function of the problem, the GPU and the batch size.

Nothing is tuned at run time. Choices depend on T only through its bucket, so warm-up can list them
all.
"""

from bisect import bisect_left
from typing import NamedTuple

from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_kernels.problem import Problem
from metashuffle_kernels.stages.launch import cdiv, ceil_pow2
from metashuffle_kernels.target import Target
from metashuffle_kernels.tiling import Choice, Direct, Grouped, Shuffling, Slicing, Tiling

# 1, 2, 3, 4, 6, 8, 12, …
BUCKETS = sorted({n << s for n in (1, 3) for s in range(18) if n << s <= MAX_TOKENS})


class GemmShape(NamedTuple):
    """One grouped GEMM, as far as tiling goes."""

    columns: int  # of the output
    inner: int
    item_bytes: int
    gated: bool = False
    scale_step: int = 0  # the inner columns between changes of scale; 0 if there are none
    regular: bool = True  # contiguous weights, 16-byte-aligned rows, scale blocks of 128 rows


def bucket(tokens: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, tokens)]


def choose(
    problem: Problem, target: Target, tokens: int, regular: bool = True, x_group: int = 0
) -> Choice:
    top_k, item_bytes = problem.routing.top_k, problem.weight_dtype.itemsize
    if tokens <= 8 and _routes_per_busy_expert(problem, tokens) <= 1.3:
        return Direct(
            Shuffling(2, 1, bins_for(problem.experts), 1),
            _slicing(tokens * top_k * problem.width, problem.hidden * item_bytes, 4, target),
            _slicing(tokens * problem.hidden, top_k * problem.width * item_bytes, 8, target),
        )
    regular = regular and problem.scale_block[0] in (0, 1, 128)
    block_m = choose_block_m(tokens * top_k / problem.global_experts, target)
    step = min(filter(None, (problem.scale_block[1], x_group)), default=0)
    up_shape = GemmShape(problem.width, problem.hidden, item_bytes, True, step, regular)
    up = choose_tiling(up_shape, block_m, target)
    group = up.block_n if problem.fp8 and not problem.static_intermediate else 0
    step = min(filter(None, (problem.scale_block[1], group)), default=0)
    down_shape = GemmShape(problem.hidden, problem.width, item_bytes, False, step, regular)
    shuffling = choose_shuffling(tokens, problem.global_experts, problem.experts, top_k)
    return Grouped(shuffling, block_m, up, choose_tiling(down_shape, block_m, target))


def _routes_per_busy_expert(problem: Problem, tokens: int) -> float:
    """Expected, if tokens choose their experts evenly."""
    share = min(problem.routing.top_k / problem.global_experts, 1)
    return tokens * share / (1 - (1 - share) ** tokens)


def _slicing(outputs: int, row_bytes: int, most_rows: int, target: Target) -> Slicing:
    """Cut `outputs` dot products with weight rows of `row_bytes` into blocks of four warps."""
    if not target.hopper:
        return Slicing(rows=32, runs=16, row_warps=4, run_warps=1)
    runs = min(max(ceil_pow2(cdiv(row_bytes, 16)), 32), 128)
    row_warps = 128 // runs
    rows = most_rows if outputs >= 4 * target.sms * most_rows else most_rows // 2
    return Slicing(max(rows, row_warps), runs, row_warps, 4 // row_warps)


def bins_for(experts: int) -> int:
    return max(ceil_pow2(experts), 32)


def choose_shuffling(tokens: int, global_experts: int, experts: int, top_k: int) -> Shuffling:
    slots, bins, row = ceil_pow2(top_k), bins_for(experts), ceil_pow2(global_experts)
    for routes, logits, warps in ((64, 4096, 8), (256, 16384, 16)):
        if tokens <= (block := min(routes // slots, logits // row)):
            return Shuffling(1, block, bins, warps)
    block = min(128 // slots, 4096 // row)
    return Shuffling(2 if cdiv(tokens, block) * bins <= 16384 else 3, block, bins, 8)


def choose_block_m(rows: float, target: Target) -> int:
    if not target.hopper:
        return 16 if rows <= 16 else 64
    return 16 if rows <= 8 else 32 if rows <= 20 else 128


def choose_tiling(shape: GemmShape, block_m: int, target: Target) -> Tiling:
    block_k = min(128 // shape.item_bytes, shape.scale_step or 128)
    if not target.hopper:
        return Tiling(64, block_k, stages=3, band=8)
    if block_m < 128:
        return Tiling(64, block_k, stages=4, tma=True)
    if shape.regular and shape.scale_step in (0, 128):
        return Tiling(128, block_k, stages=4, band=8, tma=True, pipelined=True)
    return Tiling(64 if shape.gated else 128, block_k, stages=4, warps=8, band=8, tma=True)
