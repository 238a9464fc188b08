"""What the paths that sort their routes share: the buffers, and the stages around the GEMMs."""

from typing import NamedTuple

import torch

from metashuffle_kernels.paths import inputs, lora
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.gemm.epilogue import epilogues
from metashuffle_kernels.stages.gemm.grouped import Gemm, access
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import Rows, as_rows, dense, with_static_scale
from metashuffle_kernels.stages.route.plan import Plan, new_plan
from metashuffle_kernels.stages.route.shuffle import Listing, Routes, shuffle
from metashuffle_kernels.stages.rows.combine import clear_dropped, combine
from metashuffle_kernels.tuning import bucket, choose_shuffling
from metashuffle_kernels.tuning.choice import Sorted


class Buffers(NamedTuple):
    routes: Routes
    counts: torch.Tensor
    plan: Plan
    x: Rows | None  # [T, D], quantised
    spread: torch.Tensor | None  # [T·K, D], the input by position
    hidden: Rows  # [T·K, F], by position
    results: Rows | None  # [T·K, D], by route; with K = 1 the down GEMM writes the output
    lora: lora.Buffers | None


def buffers(
    problem: Problem, choice: Sorted, tokens: int, scratch: Scratch, hidden: Rows | None = None
) -> Buffers:
    top_k, operand, dtype = problem.top_k, problem.operand_dtype, problem.spec.dtype
    routes, results, spread = tokens * top_k, None, None
    if top_k > 1:
        results = scratch.rows(routes, problem.hidden, dtype, choice.down.block_n)
    if choice.spread and results and not choice.relay:
        spread = results.data  # the up GEMM is done with it before the down GEMM writes a result
    elif choice.spread:
        spread = scratch.take(routes, problem.hidden, dtype=dtype)
    plan = new_plan(scratch.take, routes, problem.experts, choice.block_m)._replace(
        order=scratch.take(routes),
        positions=scratch.take(tokens, top_k),
        weights=scratch.take(routes, dtype=torch.float32),
    )
    x = scratch.rows(tokens, problem.hidden, operand) if problem.quantizes else None
    hidden = hidden or scratch.rows(routes, problem.width, operand, choice.up.block_n)
    counts = scratch.counts(tokens, choice.shuffle)
    chosen = scratch.routes(tokens, top_k)
    adapting = lora.buffers(problem, choice.lora, chosen, plan, scratch)
    return Buffers(chosen, counts, plan, x, spread, hidden, results, adapting)


def sort(problem: Problem, choice: Sorted, call: Call, b: Buffers) -> list[Launch]:
    router = inputs.router(problem, call)
    return shuffle(router, call.batch, b.routes, b.counts, b.plan, choice.shuffle)


def gemms(problem: Problem, call: Call, b: Buffers, x: Rows, gather: bool) -> tuple[Gemm, Gemm]:
    (w13, w2), (up, down) = inputs.matrices(problem, call), epilogues(problem.spec)
    hidden = with_static_scale(b.hidden, call.parameters.weights.intermediate_scale)
    results, precise = b.results or as_rows(dense(call.out)), problem.spec.precise
    deltas = lora.up_deltas(problem, call, b.lora)
    return (
        Gemm(x, w13, hidden, b.plan, up, access(problem.top_k * gather, precise=precise), deltas),
        Gemm(hidden, w2, results, b.plan, down, access(scatter=True, precise=precise)),
    )


def sum_routes(call: Call, b: Buffers) -> list[Launch]:
    if b.results is not None:
        return [combine(b.results, b.routes.ids, dense(call.out))]
    causes = (call.batch.ids, call.batch.padding_mask, call.parameters.expert_map)
    may_drop = any(cause is not None for cause in causes)
    return [clear_dropped(b.routes.ids, dense(call.out))] if may_drop else []


def list_routes(problem: Problem, call: Call, listing: Listing) -> list[Launch]:
    """Route and sort alone, on any GPU, for GEMMs other than ours."""
    tokens, scratch, top_k = len(call.out), Scratch(call.out.device), problem.top_k
    how = choose_shuffling(bucket(tokens), problem.global_experts, problem.experts, top_k)
    buffers = scratch.routes(tokens, top_k), scratch.counts(tokens, how)
    return shuffle(inputs.router(problem, call), call.batch, *buffers, listing, how)
