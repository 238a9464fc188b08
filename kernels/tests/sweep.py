"""Time other launch choices beside the one that `choices` makes. Needs an idle Hopper GPU.

python kernels/tests/sweep.py E K D F PRECISION T [T ...]
"""

import sys
from collections.abc import Iterator

import torch
from cases import capture, dtype_of, randn, random_weights

import metashuffle_kernels as ms
from metashuffle_kernels import choices, pipeline
from metashuffle_kernels.problem import Batch, describe
from metashuffle_kernels.stages import launch
from metashuffle_kernels.target import target_of
from metashuffle_kernels.tiling import Choice, Direct, Grouped, Slicing, Tiling

SLICINGS = [(1, 128, 1, 4), (4, 128, 1, 4), (8, 128, 1, 4), (4, 256, 1, 8), (8, 32, 4, 1)]
# Columns, cache lines of the inner dimension, stages and warps.
SMALL_TILES = [(64, 1, 4, 4), (64, 2, 3, 4), (64, 2, 5, 4), (128, 1, 3, 4), (128, 2, 3, 8)]
ROUTINGS = 4  # in one graph, so that weights come from memory and not from L2


def candidates(problem, target, tokens) -> Iterator[Choice]:
    """Each family of kernels that could suit, with one stage varied at a time."""
    line = 128 // problem.weight_dtype.itemsize
    top_k, experts = problem.routing.top_k, problem.experts
    rows, families = tokens * top_k / experts, []
    if rows <= 1 and isinstance(direct := choices.choose(problem, target, 1), Direct):
        families.append((direct, [Slicing(*s) for s in SLICINGS]))
    shuffling = choices.choose_shuffling(tokens, experts, experts, top_k)
    small = [Tiling(n, k * line, stages, warps, tma=True) for n, k, stages, warps in SMALL_TILES]
    for block_m in (16, 32):
        if rows <= block_m and (block_m == 16 or rows >= 4):
            families.append((Grouped(shuffling, block_m, small[3], small[0]), small))
    if rows >= 4:
        large = [Tiling(128, line, 4, band=band, tma=True, pipelined=True) for band in (1, 8)]
        large += [] if problem.fp8 else [large[0]._replace(block_n=64, stages=6)]
        families.append((Grouped(shuffling, 128, large[0], large[0]), large))
        if not problem.fp8:
            yield Grouped(shuffling, 128, large[0], large[0], spread=True)
    for base, options in families:
        for option in options:
            yield from (base._replace(up=option), base._replace(down=option))


def sweep(experts, top_k, hidden, width, precision, sizes):
    """For each T: the choice made, and the microseconds of every choice tried."""
    weights, dtype = random_weights(experts, hidden, width, precision), dtype_of(precision)
    problem = describe(weights, ms.Routing(top_k, renormalize=True), dtype, ms.Activation())
    target = target_of(problem.device)
    for tokens in sizes:
        made = choices.choose(problem, target, choices.bucket(tokens))
        tried = dict.fromkeys([made, *candidates(problem, target, tokens)])
        x = randn(tokens, hidden, dtype=dtype)
        out, logits = torch.empty_like(x), randn(ROUTINGS, tokens, experts, dtype=dtype)
        steps = {
            choice: [
                step
                for scores in logits
                for step in pipeline.forward(
                    problem, target, choice, weights, Batch(x, out, scores)
                )
            ]
            for choice in tried
        }
        launch.compile_all(step for listed in steps.values() for step in listed[:6])
        graphs = {choice: capture(lambda s=s: launch.run(s))[0] for choice, s in steps.items()}
        rounds = [{choice: replay_us(graph) for choice, graph in graphs.items()} for _ in range(3)]
        yield made, {choice: min(times[choice] for times in rounds) for choice in tried}


def replay_us(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    graph.replay()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / 2 / ROUTINGS


if __name__ == "__main__":
    shape, sizes = map(int, sys.argv[1:5]), [int(size) for size in sys.argv[6:]]
    for tokens, (made, times) in zip(sizes, sweep(*shape, sys.argv[5], sizes), strict=True):
        print(f"T = {tokens}")
        for choice in sorted(times, key=times.get):
            print(f"{times[choice]:9.1f} µs {'*' if choice == made else ' '} {choice}")
