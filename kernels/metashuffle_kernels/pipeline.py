"""The layer's forward pass, as the list of launches for one batch under one launch choice."""

import torch
import triton.language as tl

from metashuffle_kernels import scratch
from metashuffle_kernels.choices import bucket, choose_shuffling
from metashuffle_kernels.problem import Batch, Problem, scale_group
from metashuffle_kernels.scratch import Buffers
from metashuffle_kernels.stages import combine, dispatch, quantize, shuffle, spread
from metashuffle_kernels.stages.activation import as_nonlinearity
from metashuffle_kernels.stages.fusion import Gemm, fuse
from metashuffle_kernels.stages.gemv import Gemv
from metashuffle_kernels.stages.launch import Launch, constants
from metashuffle_kernels.stages.operands import (
    Rows,
    Weights,
    as_rows,
    as_static_rows,
    as_weights,
    dense,
)
from metashuffle_kernels.stages.plan import Plan
from metashuffle_kernels.stages.routing import Router, as_router
from metashuffle_kernels.target import Target
from metashuffle_kernels.tiling import Choice, Direct, Grouped
from metashuffle_kernels.weights import ExpertWeights


def forward(
    problem: Problem, target: Target, choice: Choice, weights: ExpertWeights, batch: Batch
) -> list[Launch]:
    buffers = scratch.for_layer(problem, choice, batch)
    if isinstance(choice, Direct):
        return _direct(problem, target, choice, weights, batch, buffers)
    return _grouped(problem, target, choice, weights, batch, buffers)


def _direct(
    problem: Problem,
    target: Target,
    choice: Direct,
    weights: ExpertWeights,
    batch: Batch,
    buffers: Buffers,
) -> list[Launch]:
    chained, on_input = target.hopper, problem.routing.weight_on_input
    router, padding, routes = _routing(problem, batch, buffers)
    w13, w2 = _matrices(problem, weights)
    x, quantizing = _input(problem, weights, batch, buffers, chained)
    h, out = _intermediate(problem, weights, buffers, 0), as_rows(dense(batch.out))
    top_k, activation = problem.routing.top_k, as_nonlinearity(problem.activation)
    up = Gemv(x, w13, h, routes, activation, *constants(top_k, on_input))
    down = Gemv(h, w2, out, routes, None, *constants(top_k, not on_input))
    return [
        shuffle.select(router, len(batch.x), padding, routes, None, choice.select, chained),
        *quantizing,
        dispatch.gemv(up, choice.up, target),
        dispatch.gemv(down, choice.down, target),
    ]


def _grouped(
    problem: Problem,
    target: Target,
    choice: Grouped,
    weights: ExpertWeights,
    batch: Batch,
    buffers: Buffers,
) -> list[Launch]:
    chained, precise, out = target.hopper, problem.precise, dense(batch.out)
    top_k, on_input = problem.routing.top_k, problem.routing.weight_on_input
    router, padding, routes = _routing(problem, batch, buffers)
    lists = (
        buffers[name] for name in ("order", "positions", "sorted_weights", "tiles", "counters")
    )
    plan = Plan._make((*lists, tl.constexpr(choice.block_m)))
    w13, w2 = _matrices(problem, weights)
    x, preparing = _input(problem, weights, batch, buffers, chained)
    if choice.spread:
        preparing = [spread.spread(x.data, buffers["positions"], buffers["spread"], chained)]
        x = as_rows(buffers["spread"])
    h = _intermediate(problem, weights, buffers, choice.up.block_n)
    y = as_rows(buffers.get("results", out))
    if "results_scale" in buffers:
        y = as_rows(y.data, buffers["results_scale"], choice.down.block_n)
    up = fuse(gather=0 if choice.spread else top_k, weighted=on_input, precise=precise)
    down = fuse(scatter=True, weighted=not on_input, precise=precise)
    activation = as_nonlinearity(problem.activation)

    launches = [
        *shuffle.shuffle(
            router, len(out), padding, routes, buffers["counts"], plan, choice.shuffle, chained
        ),
        *preparing,
        dispatch.gemm(Gemm(x, w13, h, plan, up, activation), choice.up, target),
        dispatch.gemm(Gemm(h, w2, y, plan, down, None), choice.down, target),
    ]
    if top_k > 1:
        launches.append(combine.combine(y, routes.ids, out, chained))
    elif any(cause is not None for cause in (batch.ids, batch.expert_map, batch.padding_mask)):
        launches.append(combine.clear_dropped(routes.ids, out, chained))
    return launches


def list_routes(problem: Problem, batch: Batch, listing: shuffle.Listing) -> list[Launch]:
    """Route and sort alone, on any GPU, for GEMMs other than ours."""
    tokens, top_k = len(batch.x), problem.routing.top_k
    how = choose_shuffling(bucket(tokens), problem.global_experts, problem.experts, top_k)
    buffers = scratch.for_shuffle(top_k, how, batch)
    router, padding, routes = _routing(problem, batch, buffers)
    return shuffle.shuffle(router, tokens, padding, routes, buffers["counts"], listing, how, False)


def _routing(
    problem: Problem, batch: Batch, buffers: Buffers
) -> tuple[Router, torch.Tensor | None, shuffle.Routes]:
    given = {"logits": batch.logits, "ids": batch.ids, "weights": batch.weights}
    router = as_router(
        problem.routing,
        problem.global_experts,
        range(problem.experts),
        bias=batch.correction_bias,
        expert_map=batch.expert_map,
        **{name: dense(tensor) for name, tensor in given.items() if tensor is not None},
    )
    padding = None if batch.padding_mask is None else batch.padding_mask.contiguous()
    return router, padding, shuffle.Routes(buffers["ids"], buffers["weights"])


def _matrices(problem: Problem, weights: ExpertWeights) -> tuple[Weights, Weights]:
    block, halves = problem.scale_block, 1 + weights.gated
    w13 = as_weights(weights.w13, weights.w13_scale, block, weights.w13_bias, halves)
    return w13, as_weights(weights.w2, weights.w2_scale, block, weights.w2_bias)


def _input(
    problem: Problem, weights: ExpertWeights, batch: Batch, buffers: Buffers, chained: bool
) -> tuple[Rows, list[Launch]]:
    """The up projection's input, and the launch that quantises it if one is needed."""
    x = dense(batch.x)
    if batch.x_scale is not None:
        return as_rows(x, dense(batch.x_scale), scale_group(problem.hidden, batch.x_scale)), []
    if "x" not in buffers:
        return as_rows(x), []
    if weights.input_scale is not None:
        rows = as_static_rows(buffers["x"], weights.input_scale)
    else:
        rows = as_rows(buffers["x"], buffers["x_scale"])
    return rows, [quantize.quantize(x, rows, chained)]


def _intermediate(problem: Problem, weights: ExpertWeights, buffers: Buffers, group: int) -> Rows:
    if weights.intermediate_scale is not None:
        return as_static_rows(buffers["h"], weights.intermediate_scale)
    if "h_scale" in buffers:
        return as_rows(buffers["h"], buffers["h_scale"], group)
    return as_rows(buffers["h"])
