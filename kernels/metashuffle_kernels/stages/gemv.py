"""The two projections at a few tokens: one matrix-vector product for each route, and no sort.

A tensor-core tile is at least 64 weight rows, too coarse to spread one expert over all SMs. These
kernels cut the weights as finely as needed and multiply in float32, so FP8 weights need no
quantised activations. The down kernel sums a token's routes itself.

A weight tile is [rows, runs, RUN]: a *run* is what a thread loads at once and sums by itself, so
threads exchange nothing before the end. Each tile is loaded one step ahead of its use.

This is the body of both kernels; `gemv_portable` and `gemv_hopper` give it its axes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.stages.activation import Nonlinearity, activate
from metashuffle_kernels.stages.launch import release_next, wait_for_previous
from metashuffle_kernels.stages.operands import (
    Rows,
    Weights,
    row_pointers,
    row_scale,
    weight_bias,
    weight_pointers,
    weight_scale,
)
from metashuffle_kernels.stages.quantize import to_stored
from metashuffle_kernels.stages.shuffle import Routes


class Gemv(NamedTuple):
    """Up: out[route] = activation(w[its expert] @ a[its token]) for the kept routes.

    Down, which has no activation: out[token] = the sum of w[expert] @ a[route] over its routes.
    """

    a: Rows
    w: Weights
    out: Rows
    routes: Routes
    activation: Nonlinearity | None
    TOP_K: tl.constexpr
    WEIGHTED: tl.constexpr  # multiply by the routing weight, ahead of any activation


@triton.jit
def multiply(
    g: Gemv, rows: tl.tensor, runs: tl.tensor, run: tl.tensor, CHAINED: tl.constexpr
) -> None:
    """One block's work. The three tensors count from 0 along one axis each of a weight tile."""
    # Vectors vary fastest, so routes to one expert read its weights together, and share them in L2.
    vector, row = tl.program_id(0), tl.program_id(1) * rows.shape[0]
    rows, columns = rows + row, runs * run.shape[2]
    if g.activation is not None:
        _up(g, vector, row, rows, columns, run, CHAINED)
    else:
        _down(g, vector, row, rows, columns, run, CHAINED)


@triton.jit
def _up(
    g: Gemv,
    route: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    run: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    STEP: tl.constexpr = columns.shape[1] * run.shape[2]
    UP: tl.constexpr = g.w.HALVES - 1  # without a gate, the compiler drops the gate's work
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    expert = tl.load(g.routes.ids + route)
    weight = tl.load(g.routes.weights + route) if g.WEIGHTED else 1.0
    if expert >= 0:
        w_gate = _load_weights(g.w, expert, 0, rows, columns, run, columns < g.w.COLUMNS)
        w_up = _load_weights(g.w, expert, UP, rows, columns, run, columns < g.w.COLUMNS)
        gate_scale = _channel_scale(g.w, expert, 0, rows)
        up_scale = _channel_scale(g.w, expert, UP, rows)
        gate, up = _zeros(rows, columns), _zeros(rows, columns)
        for first in range(0, g.w.COLUMNS, STEP):
            here, ahead = columns + first, columns + first + STEP
            values = _load_vector(g.a, route // g.TOP_K, here, run, here < g.w.COLUMNS)
            next_gate = _load_weights(g.w, expert, 0, rows, ahead, run, ahead < g.w.COLUMNS)
            next_up = _load_weights(g.w, expert, UP, rows, ahead, run, ahead < g.w.COLUMNS)
            here = tl.where(here < g.w.COLUMNS, here, 0)
            gate += _dot(w_gate, values) * _block_scale(g.w, expert, 0, row, here)
            up += _dot(w_up, values) * _block_scale(g.w, expert, UP, row, here)
            w_gate, w_up = next_gate, next_up

        gate = tl.sum(gate, axis=1, keep_dims=True) * (gate_scale * weight)
        up = tl.sum(up, axis=1, keep_dims=True) * (up_scale * weight)
        if g.w.bias is not None:
            gate += weight_bias(g.w, expert, 0, rows)
            up += weight_bias(g.w, expert, UP, rows)
        _store(g, route, rows, activate(gate, up, g.activation))


@triton.jit
def _down(
    g: Gemv,
    token: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    run: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    """The inner dimension is the token's K experts, one after the other."""
    STEP: tl.constexpr = inner.shape[1] * run.shape[2]
    # The up kernel has waited for the routes, so weights can be on their way while it runs.
    route, columns, kept, tile, factor = _fetch(g, token, row, rows, inner, run)
    wait_for_previous(CHAINED)
    release_next(CHAINED)

    sums = _zeros(rows, inner)
    for first in range(0, g.TOP_K * g.w.COLUMNS, STEP):
        values = _load_vector(g.a, route, columns, run, kept)
        ahead = _fetch(g, token, row, rows, inner + first + STEP, run)
        sums += tl.where(kept, _dot(tile, values) * factor, 0.0)
        route, columns, kept, tile, factor = ahead
    total = tl.sum(sums, axis=1, keep_dims=True)
    if g.w.bias is not None:
        for slot in tl.static_range(g.TOP_K):
            total += _weighted_bias(g, token * g.TOP_K + slot, rows)
    _store(g, token, rows, total)


@triton.jit
def _weighted_bias(g: Gemv, route: tl.tensor, rows: tl.tensor) -> tl.tensor:
    expert = tl.load(g.routes.ids + route)
    values = weight_bias(g.w, tl.maximum(expert, 0), 0, rows)
    if g.WEIGHTED:
        values *= tl.load(g.routes.weights + route)
    return tl.where(expert >= 0, values, 0.0)


@triton.jit
def _fetch(
    g: Gemv, token: tl.tensor, row: tl.tensor, rows: tl.tensor, inner: tl.tensor, run: tl.tensor
) -> tuple[tl.tensor, ...]:
    """For the runs at `inner`: their route and column, whether they count, weights and factors."""
    slot = inner // g.w.COLUMNS
    route, columns = token * g.TOP_K + tl.minimum(slot, g.TOP_K - 1), inner - slot * g.w.COLUMNS
    expert = tl.load(g.routes.ids + route, slot < g.TOP_K, other=-1)
    kept, expert = expert >= 0, tl.maximum(expert, 0)
    tile = _load_weights(g.w, expert, 0, rows, columns, run, kept)
    factor = _channel_scale(g.w, expert, 0, rows) * _block_scale(g.w, expert, 0, row, columns)
    if g.WEIGHTED:
        factor *= tl.load(g.routes.weights + route)
    return route, columns, kept, tile, factor


@triton.jit
def _zeros(rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """[rows, runs, 1], made from the axes so that it inherits their layout."""
    return ((rows + columns) * 0).to(tl.float32)


@triton.jit
def _store(g: Gemv, vector: tl.tensor, rows: tl.tensor, values: tl.tensor) -> None:
    values = to_stored(values, g.out, vector, None, 0)
    # Axes of length 1 would still hold a run's worth of copies, and store each of them.
    rows, values = tl.max(tl.max(rows, axis=2), axis=1), tl.sum(tl.sum(values, axis=2), axis=1)
    tl.store(row_pointers(g.out, vector) + rows, values, rows < g.w.ROWS)


@triton.jit
def _load_weights(
    w: Weights,
    expert: tl.tensor,
    half: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    run: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    pointers = weight_pointers(w, expert, half, tl.minimum(rows, w.ROWS - 1))
    return tl.load(pointers + columns + run, mask, other=0.0)


@triton.jit
def _load_vector(
    a: Rows, row: tl.tensor, columns: tl.tensor, run: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    values = tl.load(row_pointers(a, row) + columns + run, mask, other=0.0).to(tl.float32)
    if a.scale is not None:
        values *= row_scale(a, row, tl.where(mask, columns, 0))
    return values


@triton.jit
def _dot(tile: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tile.to(tl.float32) * values, axis=2, keep_dims=True)


@triton.jit
def _block_scale(
    w: Weights, expert: tl.tensor, half: tl.constexpr, row: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """A block's rows lie in one scale block, so its first `row` stands for them all."""
    return weight_scale(w, expert, half, row, columns) if w.SCALE_COLUMNS else 1.0


@triton.jit
def _channel_scale(w: Weights, expert: tl.tensor, half: tl.constexpr, rows: tl.tensor) -> tl.tensor:
    by_row: tl.constexpr = w.scale is not None and not w.SCALE_COLUMNS
    return weight_scale(w, expert, half, rows, 0) if by_row else 1.0
