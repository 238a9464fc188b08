"""Time other launch choices beside the one that `tuning` makes. Needs an idle GPU.

    python kernels/tests/sweep.py E K D F PRECISION T [T ...]

Each line of the output can be given to `metashuffle bench --force`.
"""

import sys
from collections.abc import Iterator

import torch
from cases import dtype_of, randn, random_weights, reference_moe
from tolerances import assert_rows_close
from triton.testing import do_bench_cudagraph

import metashuffle_kernels as ms
from metashuffle_kernels import paths, tuning
from metashuffle_kernels.problem import Batch, Call, Parameters, Spec, describe
from metashuffle_kernels.stages import launch
from metashuffle_kernels.tuning.target import target_of

# Channels, runs, and the warps along each.
SLICINGS = [(1, 128, 1, 4), (4, 128, 1, 4), (8, 128, 1, 4), (4, 256, 1, 8), (8, 32, 4, 1)]
# Columns, cache lines of the inner dimension, stages and warps.
SMALL_TILES = [(64, 1, 4, 4), (64, 2, 3, 4), (64, 2, 5, 4), (128, 1, 3, 4), (128, 2, 3, 8)]
ROUTINGS = 4  # in one graph, so that weights come from memory and not from L2


def candidates(rows: float, item_bytes: int, hopper: bool) -> Iterator[str]:
    """Each path that could suit `rows` for each expert, with one GEMM varied at a time."""
    line, families = 128 // item_bytes, {}
    if rows <= 1:
        form = "@.channels={},@.runs={},@.channel_warps={},@.run_warps={}"
        families["path=few_tokens"] = [form.format(*slicing) for slicing in SLICINGS]
    form = "@.block_n={},@.block_k={},@.stages={},@.warps={}"
    for block_m in (16, 32) if hopper else (16, 64):
        if (rows <= block_m or block_m == 64) and (block_m == 16 or rows >= 4):
            small = [form.format(n, lines * line, *rest) for n, lines, *rest in SMALL_TILES]
            families[f"path=grouped,block_m={block_m}"] = small
    if rows >= 4 and hopper:
        families["path=pipelined"] = ["@.band=1", "@.band=8", "@.span=1", "@.span=2"]
        families["path=pipelined"] += ["@.paired_rows=0", "@.paired_rows=48"]
        if item_bytes == 2:
            panels = ["@.block_n=64,@.stages=6", "@.block_n=128,@.stages=4"]
            families["path=pipelined"] += [*panels, "spread=0", "spread=1"]
    for base, options in families.items():
        for option in options:
            yield from (f"{base},{option.replace('@', gemm)}" for gemm in ("up", "down"))


def sweep(experts, top_k, hidden, width, precision, sizes):
    """For each T, the microseconds by what was forced. "" is the choice that we make."""
    weights, dtype = random_weights(experts, hidden, width, precision), dtype_of(precision)
    parameters, routing = Parameters(weights), ms.Routing(top_k, renormalize=True)
    target = target_of(weights.w2.device)
    for tokens in sizes:
        x, logits = (
            randn(tokens, hidden, dtype=dtype),
            randn(ROUTINGS, tokens, experts, dtype=dtype),
        )
        out, want, chains = torch.empty_like(x), reference_moe(x, logits[-1], weights, routing), {}
        rows, hopper = tokens * top_k / experts, target.architecture == 90
        for force in ["", *candidates(rows, weights.w2.itemsize, hopper)]:
            problem = describe(Spec(routing, dtype, force=force), parameters)
            choice = tuning.choose(problem, target, tuning.bucket(tokens))
            calls = (Call(parameters, Batch(x, scores), out) for scores in logits)
            chains[force] = [paths.forward(problem, choice, call) for call in calls]
        launch.compile_all([s for first, *_ in chains.values() for s in first], target.chained)

        times = {}
        for force, rotation in chains.items():

            def rotate(rotation=rotation):
                for chain in rotation:
                    launch.run(chain, target.chained)

            out.fill_(torch.nan)
            rotate()
            assert_rows_close(out, want, precision)
            times[force] = do_bench_cudagraph(rotate, rep=2, return_mode="min") * 1000 / ROUTINGS
        yield times


if __name__ == "__main__":
    shape, sizes = map(int, sys.argv[1:5]), [int(size) for size in sys.argv[6:]]
    for tokens, times in zip(sizes, sweep(*shape, sys.argv[5], sizes), strict=True):
        print(f"T = {tokens}")
        for force in sorted(times, key=times.get):
            print(f"{times[force]:9.1f} µs  {force or '(our choice)'}")
