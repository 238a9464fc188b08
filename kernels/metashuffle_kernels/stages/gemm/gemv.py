"""The two projections at a few tokens: one matrix-vector product for each route, and no sort.

A tensor-core tile is at least 64 channels, too coarse to spread one expert over all SMs. These
kernels cut the weights as finely as needed and multiply in float32, so FP8 weights need no
quantised activations. The down kernel sums a token's routes itself.

A weight tile is [channels, runs, RUN]: a *run* is what a thread loads at once and sums by itself,
so threads exchange nothing before the end. A *round* is several steps, whose tiles are loaded
together. None lives on into the next round, where the compiler would give each byte a register.

This is the body of two kernels; `gemv_launch` and `gemv_pinned` give it its axes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.formats.tiles import (
    Place,
    Weights,
    channel_bias,
    decode,
    inner_scale,
    load_stored,
)
from metashuffle_kernels.stages.deltas import Deltas, delta_row
from metashuffle_kernels.stages.gemm.epilogue import Epilogue, Outputs, channel_factor, finish
from metashuffle_kernels.stages.launch import release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers, row_scale
from metashuffle_kernels.stages.route.shuffle import Routes


class Gemv(NamedTuple):
    """out[route] = epilogue(w[its expert] @ a[its token]), for the kept routes."""

    a: Rows
    w: Weights
    out: Rows
    routes: Routes
    epilogue: Epilogue
    deltas: Deltas  # none if BY_TOKEN
    TOP_K: tl.constexpr
    BY_TOKEN: tl.constexpr  # instead, out[token] = the sum of w[expert] @ a[route] over its routes


class _Axes(NamedTuple):
    first: tl.tensor  # the block's first channel
    channels: tl.tensor  # [channels, 1, 1]
    runs: tl.tensor  # [1, runs, 1], where each starts in a step
    run: tl.tensor  # [1, 1, RUN]


@triton.jit
def multiply(
    g: Gemv,
    channels: tl.tensor,
    runs: tl.tensor,
    run: tl.tensor,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One block's work. The three tensors count from 0 along one axis each of a weight tile."""
    # Rows vary fastest, so routes to one expert read its weights together, and share them in L2.
    row, first = tl.program_id(0), tl.program_id(1) * channels.shape[0]
    axes = _Axes(first, channels + first, runs * run.shape[2], run)
    if g.BY_TOKEN:
        _by_token(g, row, axes, DEPTH, CHAINED)
    else:
        _by_route(g, row, axes, DEPTH, CHAINED)


@triton.jit
def _by_route(
    g: Gemv, route: tl.tensor, axes: _Axes, DEPTH: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    STEP: tl.constexpr = axes.runs.shape[1] * axes.run.shape[2]
    UP: tl.constexpr = g.w.PARTS - 1  # without a gate, the compiler drops the gate's work
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    expert = tl.load(g.routes.ids + route)
    weight = tl.load(g.routes.weights + route) if g.epilogue.WEIGHTED else 1.0
    delta = -1 if g.deltas.data is None else delta_row(g.deltas, route, True)
    if expert >= 0:
        by_gate = channel_factor(g.w, expert, 0, axes.channels)
        by_up = channel_factor(g.w, expert, UP, axes.channels)
        gate, up = _zeros(axes), _zeros(axes)
        for first in range(0, g.w.INNER, DEPTH * STEP):
            steps: tl.tuple = ()
            for n in tl.static_range(DEPTH):
                steps += (_fetch_parts(g.w, expert, axes, axes.runs + (first + n * STEP)),)
            _end_round()
            for n in tl.static_range(DEPTH):
                inner, w_gate, gate_scale, w_up, up_scale = steps[n]
                values = _load_vector(g.a, route // g.TOP_K, inner, axes.run, inner < g.w.INNER)
                gate += _dot(g.w, w_gate, values) * gate_scale
                up += _dot(g.w, w_up, values) * up_scale

        gate, up = tl.sum(gate, axis=1, keep_dims=True), tl.sum(up, axis=1, keep_dims=True)
        at = Outputs(expert, route, None, 1.0, weight, delta)
        _store(g, at, axes, (gate, by_gate * weight), (up, by_up * weight))


@triton.jit
def _fetch_parts(w: Weights, expert: tl.tensor, axes: _Axes, inner: tl.tensor) -> tl.tuple:
    """`inner` again, and the weights and scales there: of the first part, and of the last."""
    inside = inner < w.INNER
    fetched: tl.tuple = (inner,)
    for n in tl.static_range(2):
        tile = _load_weights(w, expert, n * (w.PARTS - 1), axes, inner, inside)
        scale = _inner_scale(w, expert, n * (w.PARTS - 1), axes, tl.where(inside, inner, 0))
        fetched += (tile, scale)
    return fetched


@triton.jit
def _end_round() -> None:
    """Or the assembler would save registers, by putting each load off until the last is used."""
    tl.debug_barrier()


@triton.jit
def _by_token(
    g: Gemv, token: tl.tensor, axes: _Axes, DEPTH: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """The inner dimension is the token's K experts, one after the other."""
    ROUND: tl.constexpr = DEPTH * axes.runs.shape[1] * axes.run.shape[2]
    # The up kernel has waited for the routes, so weights can be on their way while it runs.
    earliest = _fetch_round(g, token, axes, 0, DEPTH)
    wait_for_previous(CHAINED)
    release_next(CHAINED)

    sums = _add_round(g, axes, earliest, _zeros(axes))
    for first in range(ROUND, g.TOP_K * g.w.INNER, ROUND):
        steps = _fetch_round(g, token, axes, first, DEPTH)
        _end_round()
        sums = _add_round(g, axes, steps, sums)
    total = tl.sum(sums, axis=1, keep_dims=True)
    if g.w.bias is not None:
        for slot in tl.static_range(g.TOP_K):
            total += _weighted_bias(g, token * g.TOP_K + slot, axes.channels)
    _store(g, Outputs(None, token, None, 1.0, 1.0, -1), axes, None, (total, 1.0))


@triton.jit
def _fetch_round(
    g: Gemv, token: tl.tensor, axes: _Axes, first: tl.tensor, DEPTH: tl.constexpr
) -> tl.tuple:
    STEP: tl.constexpr = axes.runs.shape[1] * axes.run.shape[2]
    steps: tl.tuple = ()
    for n in tl.static_range(DEPTH):
        steps += (_fetch(g, token, axes, axes.runs + (first + n * STEP)),)
    return steps


@triton.jit
def _add_round(g: Gemv, axes: _Axes, steps: tl.tuple, sums: tl.tensor) -> tl.tensor:
    for n in tl.static_range(len(steps)):
        route, inner, kept, tile, factor = steps[n]
        values = _load_vector(g.a, route, inner, axes.run, kept)
        sums += tl.where(kept, _dot(g.w, tile, values) * factor, 0.0)
    return sums


@triton.jit
def _weighted_bias(g: Gemv, route: tl.tensor, channels: tl.tensor) -> tl.tensor:
    expert = tl.load(g.routes.ids + route)
    values = channel_bias(g.w, tl.maximum(expert, 0), 0, channels)
    if g.epilogue.WEIGHTED_BIAS:
        values *= tl.load(g.routes.weights + route)
    return tl.where(expert >= 0, values, 0.0)


@triton.jit
def _fetch(g: Gemv, token: tl.tensor, axes: _Axes, runs: tl.tensor) -> tuple[tl.tensor, ...]:
    """For `runs`: their route, their place in its expert, whether they count, weights, factors."""
    slot = runs // g.w.INNER
    route, inner = token * g.TOP_K + tl.minimum(slot, g.TOP_K - 1), runs - slot * g.w.INNER
    expert = tl.load(g.routes.ids + route, slot < g.TOP_K, other=-1)
    kept, expert = expert >= 0, tl.maximum(expert, 0)
    tile = _load_weights(g.w, expert, 0, axes, inner, kept)
    factor = channel_factor(g.w, expert, 0, axes.channels)
    factor = factor * _inner_scale(g.w, expert, 0, axes, inner)
    if g.epilogue.WEIGHTED:
        factor *= tl.load(g.routes.weights + route)
    return route, inner, kept, tile, factor


@triton.jit
def _zeros(axes: _Axes) -> tl.tensor:
    """[channels, runs, 1], made from the axes so that it inherits their layout."""
    return ((axes.channels + axes.runs) * 0).to(tl.float32)


@triton.jit
def _store(g: Gemv, at: Outputs, axes: _Axes, gate: tl.tuple, up: tl.tuple) -> None:
    values = finish(g, at, axes.first, axes.channels, gate, up)
    # Axes of length 1 would still hold a run's worth of copies, and store each of them.
    columns = tl.max(tl.max(axes.channels, axis=2), axis=1)
    values = tl.sum(tl.sum(values, axis=2), axis=1)
    tl.store(row_pointers(g.out, at.rows) + columns, values, columns < g.w.CHANNELS)


@triton.jit
def _load_weights(
    w: Weights, expert: tl.tensor, part: tl.constexpr, axes: _Axes, k: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    """A tile as it is stored, so that nothing waits for it yet, and its place."""
    at = Place(expert, part, tl.minimum(axes.channels, w.CHANNELS - 1), k + axes.run, mask)
    return load_stored(w, at, ONCE=True), at


@triton.jit
def _load_vector(
    a: Rows, row: tl.tensor, columns: tl.tensor, run: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    values = tl.load(row_pointers(a, row) + columns + run, mask, other=0.0).to(tl.float32)
    if a.scale is not None:
        values *= row_scale(a, row, tl.where(mask, columns, 0))
    return values


@triton.jit
def _dot(w: Weights, tile: tl.tuple, values: tl.tensor) -> tl.tensor:
    weights = decode(w, tile[0], Place(*tile[1]), tl.float32).to(tl.float32)
    return tl.sum(weights * values, axis=2, keep_dims=True)


@triton.jit
def _inner_scale(
    w: Weights, expert: tl.tensor, part: tl.constexpr, axes: _Axes, inner: tl.tensor
) -> tl.tensor:
    tl.static_assert(w.SCALE_INNER % axes.run.numel == 0, "a run must lie under one scale")
    at = Place(expert, part, axes.channels, inner, None)
    return inner_scale(w, at, axes.first) if w.SCALE_INNER else 1.0
