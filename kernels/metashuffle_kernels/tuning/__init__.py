"""Launch choices: a pure function of the problem, the GPU and the batch size.

Nothing is tuned at run time. Choices depend on T only through its bucket, so warm-up can list them
all. What differs between GPUs is in a module of rules for each, such as `sm90`.
"""

from bisect import bisect_left
from functools import partial

import torch

from metashuffle_kernels.limits import PIECE_TOKENS, SCALED_RANGE
from metashuffle_kernels.problem import Problem
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.tuning.choice import Choice, Direct, GemmShape, Load, Shuffling, Sorted
from metashuffle_kernels.tuning.force import Force
from metashuffle_kernels.tuning.lora import adapting
from metashuffle_kernels.tuning.target import Target

# 1, 2, 3, 4, 6, 8, 12, …
BUCKETS = sorted({n << s for n in (1, 3) for s in range(18) if n << s <= PIECE_TOKENS})
# The rows of an expert that the batched layout is tiled for. Hopper then takes tall tiles, whose
# kernels skip most of the rows that one lacks; short tiles would read a busy expert many times.
_BATCHED_ROWS = 48


def bucket(tokens: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, tokens)]


def buckets(tokens: int) -> list[int]:
    """Those of every batch of up to `tokens` tokens, or of its pieces."""
    return BUCKETS[: bisect_left(BUCKETS, tokens) + 1]


def choose(
    problem: Problem,
    target: Target,
    tokens: int,
    regular: bool = True,
    x_group: int = 0,
    starved: bool = False,
) -> Choice:
    """`regular` is `GemmShape`'s, and `starved` is `Load`'s. What is forced is not chosen."""
    rules, force, actual = target.rules, Force(problem.spec.force), _load(problem, tokens)
    if problem.spec.batch_invariant:
        tokens = PIECE_TOKENS  # every batch gets the arithmetic of the largest
    load, path = _load(problem, tokens)._replace(starved=starved), force.take("path", "")
    unpacks = _can_unpack(problem, target, regular)
    packs = unpacks and problem.format.scales_fit(problem.spec.dtype)
    if not packs and (path == "packed" or problem.spec.fp8_activations):
        raise ValueError(
            "the packed path, which fp8_activations takes, needs Hopper, contiguous 4-bit weights "
            "whose widths 32 divides, and a 16-bit dtype that holds their scales"
        )
    if path == "few_tokens" or (not path and _few_tokens_pay(problem, target, tokens, unpacks)):
        slicings = rules.packed_slicings if unpacks else rules.slicings
        up, down = map(force.apply, ("up", "down"), slicings(problem, tokens))
        scouted = force.take("scouted_mib", rules.scouted_mib(problem, tokens)) if regular else 0
        force.check_used("few_tokens")
        return Direct("few_tokens", Shuffling(2, 1, _bins(problem.experts), 1), up, down, scouted)
    if packs and path in ("", "packed"):
        return _packed(problem, target, tokens, load, force)

    operand, (scale_channels, scale_inner) = problem.operand_dtype, problem.format.scale_block
    block_m = 128 if path == "pipelined" else rules.block_m(load, operand.itemsize)
    block_m = force.take("block_m", block_m)
    shape = partial(GemmShape, item_bytes=operand.itemsize, scale_channels=scale_channels)
    scaled = operand in SCALED_RANGE and not problem.static_intermediate
    up_shape = shape(
        problem.width,
        problem.hidden,
        parts=1 + problem.spec.activation.gated,
        scale_inner=_smallest(scale_inner, x_group),
        regular=regular and problem.format.NATIVE and path != "grouped",
        requantized=scaled and problem.quantizes,
    )
    up = force.apply("up", rules.tiling(up_shape, load, block_m, target.sms))
    down_shape = shape(
        problem.hidden,
        problem.width,
        scale_inner=_smallest(scale_inner, up.block_n if scaled else 0),
        regular=up.pipelined,
        out_bytes=(problem.spec.out_dtype if problem.top_k == 1 else problem.spec.dtype).itemsize,
    )
    down = force.apply("down", rules.tiling(down_shape, load, block_m, target.sms))
    if path == "pipelined" and not up.pipelined:
        raise ValueError("the pipelined path cannot serve these weights on this GPU")
    spread = up.pipelined and not problem.quantizes
    spread = spread and force.take("spread", rules.spreading_pays(up_shape, actual))
    if up.pipelined and problem.top_k > 1 and not spread:
        up = up._replace(held_mib=force.take("held_mib", rules.HELD_MIB))
    relay = up.pipelined and force.take("relay", rules.relay_pays(up_shape, actual, spread))
    force.check_used(path := "pipelined" if up.pipelined else "grouped")
    how = choose_shuffling(tokens, problem.global_experts, problem.experts, problem.top_k)
    return Sorted(path, how, block_m, up, down, spread, relay=relay)


def with_adapters(choice: Choice, problem: Problem, tokens: int) -> Choice:
    """The same launches, so that a token without an adapter keeps its result, and some more."""
    load = _load(problem, PIECE_TOKENS if problem.spec.batch_invariant else tokens)
    return choice._replace(lora=adapting(problem, load))


def choose_batched(
    problem: Problem, target: Target, regular: bool = True, x_group: int = 0
) -> Sorted:
    """One choice for every M, which says nothing of the counts. `problem` has K = 1."""
    x_group *= problem.quantizes  # other weights get rows without scales
    tokens = _BATCHED_ROWS * problem.experts
    choice = choose(problem, target, tokens, regular, x_group, starved=target.slow_memory)
    if isinstance(choice, Direct) or choice.spread or choice.fp8:
        raise ValueError("the batched layout has no few_tokens path, spread or fp8 to force")
    return choice


def _can_unpack(problem: Problem, target: Target, regular: bool) -> bool:
    spec, whole = problem.spec, problem.hidden % 32 == problem.width % 32 == 0
    able = hasattr(target.rules, "packed_tiling") and spec.dtype != torch.float32
    return able and regular and whole and problem.format.expand is not None


def _packed(problem: Problem, target: Target, tokens: int, load: Load, force: Force) -> Sorted:
    rules, spec = target.rules, problem.spec
    block_m = force.take("block_m", rules.packed_block_m(load))
    fp8 = force.take("fp8", spec.fp8_activations and rules.fp8_pays(problem, load))
    if fp8 and block_m < 64:
        raise ValueError(f"FP8 needs a block_m of 64 or 128, got {block_m}")
    shape = partial(GemmShape, item_bytes=1 if fp8 else 2, out_bytes=spec.wide_dtype.itemsize)
    shapes = shape(problem.width, problem.hidden), shape(problem.hidden, problem.width)
    tilings = (rules.packed_tiling(each, block_m, target.sms) for each in shapes)
    up, down = map(force.apply, ("up", "down"), tilings)
    force.check_used("packed")
    how = choose_shuffling(tokens, problem.global_experts, problem.experts, problem.top_k)
    return Sorted("packed", how, block_m, up, down, fp8=fp8)


def _load(problem: Problem, tokens: int) -> Load:
    share = min(problem.top_k / problem.global_experts, 1)
    in_use = 1 - (1 - share) ** tokens
    return Load(problem.experts * in_use, tokens * share / in_use)


def _smallest(*steps: int) -> int:
    return min(filter(None, steps), default=0)


def _few_tokens_pay(problem: Problem, target: Target, tokens: int, unpacks: bool) -> bool:
    """Matrix-vector kernels save the sort, but multiply once for each route, on the CUDA cores."""
    load = _load(problem, tokens)
    if unpacks:
        return tokens <= 16 and target.rules.packed_few_tokens_pay(problem, load)
    # Beyond 8 tokens even routing would still gain, but skewed routing loses as much.
    few = tokens <= 8 and load.rows <= 1.3
    return few and target.rules.gemv_keeps_up(problem, load, target.sms)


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
