"""The two projections at a few tokens: one matrix-vector product for each route, and no sort.

A tensor-core tile is at least 64 weight rows, too coarse to spread one expert over all SMs. These
kernels cut the weights as finely as needed and multiply in float32, so FP8 weights need no
quantised activations. The down kernel sums a token's routes itself.

A weight tile is [rows, runs, RUN]: a *run* is what a thread loads at once and sums by itself, so
threads exchange nothing before the end. Each tile is loaded one step ahead of its use.
"""

import math

import triton
import triton.language as tl

from metashuffle_kernels.stages.activation import Gate, activate
from metashuffle_kernels.stages.launch import Launch, cdiv, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import (
    Rows,
    Weights,
    row_pointers,
    row_scale,
    weight_pointers,
    weight_scale,
)
from metashuffle_kernels.stages.quantize import to_stored
from metashuffle_kernels.stages.shuffle import Routes
from metashuffle_kernels.tiling import Slicing


def up_gemv(
    x: Rows,
    w: Weights,
    out: Rows,
    routes: Routes,
    weighted: bool,
    gate: Gate,
    how: Slicing,
    chained: bool,
) -> Launch:
    """out[route] = activation(w13[its expert] @ x[its token]), for the kept routes."""
    grid = (routes.ids.numel() * cdiv(w.ROWS.value, how.rows),)
    args = (x, w, out, routes, gate, routes.ids.shape[1], weighted, *_tile(w, how))
    return Launch(_up_gemv_kernel, grid, args, chained, how.warps)


def down_gemv(
    h: Rows, w: Weights, out: Rows, routes: Routes, weighted: bool, how: Slicing, chained: bool
) -> Launch:
    """out[token] = the sum of w2[expert] @ h[route] over its kept routes. It follows `up_gemv`."""
    tokens, top_k = routes.ids.shape
    grid = (tokens * cdiv(w.ROWS.value, how.rows),)
    args = (h, w, out, routes, top_k, weighted, *_tile(w, how))
    return Launch(_down_gemv_kernel, grid, args, chained, how.warps)


def _tile(w: Weights, how: Slicing) -> tuple[int, int, int]:
    run = math.gcd(16 // w.data.itemsize, w.COLUMNS.value)
    return how.rows, how.runs, run


@triton.jit
def _up_gemv_kernel(
    x: Rows,
    w: Weights,
    out: Rows,
    routes: Routes,
    gate: Gate,
    TOP_K: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    route, row, rows = _slice(w, ROWS)
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    expert = tl.load(routes.ids + route)
    if expert < 0:
        return
    weight = tl.load(routes.weights + route) if WEIGHTED else 1.0
    columns = tl.arange(0, RUNS)[None, :, None] * RUN
    next_gate = _load_weights(w, expert, 0, rows, columns, columns < w.COLUMNS, RUN)
    next_up = _load_weights(w, expert, 1, rows, columns, columns < w.COLUMNS, RUN)
    gates, ups = tl.zeros([ROWS, RUNS, 1], tl.float32), tl.zeros([ROWS, RUNS, 1], tl.float32)
    for first in range(0, w.COLUMNS, RUNS * RUN):
        w_gate, w_up, here = next_gate, next_up, columns + first
        ahead, inside = here + RUNS * RUN, here < w.COLUMNS
        next_gate = _load_weights(w, expert, 0, rows, ahead, ahead < w.COLUMNS, RUN)
        next_up = _load_weights(w, expert, 1, rows, ahead, ahead < w.COLUMNS, RUN)
        values = _load_vector(x, route // TOP_K, here, inside, RUN)
        here = tl.where(inside, here, 0)
        gates += _block_scaled(w, expert, 0, row, here, _dot(w_gate, values))
        ups += _block_scaled(w, expert, 1, row, here, _dot(w_up, values))

    gates, ups = tl.sum(gates, axis=1, keep_dims=True), tl.sum(ups, axis=1, keep_dims=True)
    gates = _channel_scaled(w, expert, 0, rows, gates) * weight
    ups = _channel_scaled(w, expert, 1, rows, ups) * weight
    values = to_stored(activate(gates, ups, gate), out, route, None, 0)
    tl.store(row_pointers(out, route) + rows, values, rows < w.ROWS)


@triton.jit
def _down_gemv_kernel(
    h: Rows,
    w: Weights,
    out: Rows,
    routes: Routes,
    TOP_K: tl.constexpr,
    WEIGHTED: tl.constexpr,
    ROWS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    # The inner dimension is the token's K experts, one after the other.
    token, row, rows = _slice(w, ROWS)
    inner = tl.arange(0, RUNS)[None, :, None] * RUN
    # The up kernel has waited for the routes, so weights can be on their way while it runs.
    route, columns, expert = _locate(w, routes, token, inner, TOP_K)
    tile = _load_weights(w, expert, 0, rows, columns, expert >= 0, RUN)
    wait_for_previous(CHAINED)
    release_next(CHAINED)

    sums = tl.zeros([ROWS, RUNS, 1], tl.float32)
    for first in range(0, TOP_K * w.COLUMNS, RUNS * RUN):
        ahead = _locate(w, routes, token, inner + first + RUNS * RUN, TOP_K)
        next_tile = _load_weights(w, ahead[2], 0, rows, ahead[1], ahead[2] >= 0, RUN)
        kept, expert = expert >= 0, tl.maximum(expert, 0)
        terms = _dot(tile, _load_vector(h, route, columns, kept, RUN))
        terms = _channel_scaled(w, expert, 0, rows, terms)
        terms = _block_scaled(w, expert, 0, row, columns, terms)
        if WEIGHTED:
            terms *= tl.load(routes.weights + route)
        sums += tl.where(kept, terms, 0.0)
        tile = next_tile
        route, columns, expert = ahead
    values = to_stored(tl.sum(sums, axis=1, keep_dims=True), out, token, None, 0)
    tl.store(row_pointers(out, token) + rows, values, rows < w.ROWS)


@triton.jit
def _slice(w: Weights, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This block's vector, its first weight row, and all its weight rows as [ROWS, 1, 1]."""
    SLICES: tl.constexpr = (w.ROWS + ROWS - 1) // ROWS
    row = tl.program_id(0) % SLICES * ROWS
    return tl.program_id(0) // SLICES, row, row + tl.arange(0, ROWS)[:, None, None]


@triton.jit
def _locate(
    w: Weights, routes: Routes, token: tl.tensor, inner: tl.tensor, TOP_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The route, column and expert at each offset into the inner dimension; -1 past its end."""
    slot = inner // w.COLUMNS
    route = token * TOP_K + tl.minimum(slot, TOP_K - 1)
    return route, inner - slot * w.COLUMNS, tl.load(routes.ids + route, slot < TOP_K, other=-1)


@triton.jit
def _load_weights(
    w: Weights,
    expert: tl.tensor,
    half: tl.constexpr,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    RUN: tl.constexpr,
) -> tl.tensor:
    pointers = weight_pointers(w, expert, half, tl.minimum(rows, w.ROWS - 1)) + columns
    return tl.load(pointers + tl.arange(0, RUN)[None, None, :], mask, other=0.0)


@triton.jit
def _load_vector(
    v: Rows, row: tl.tensor, columns: tl.tensor, mask: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    pointers = row_pointers(v, row) + columns + tl.arange(0, RUN)[None, None, :]
    values = tl.load(pointers, mask, other=0.0).to(tl.float32)
    if v.scale is not None:
        values *= row_scale(v, row, tl.where(mask, columns, 0))
    return values


@triton.jit
def _dot(tile: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tile.to(tl.float32) * values, axis=2, keep_dims=True)


@triton.jit
def _block_scaled(
    w: Weights,
    expert: tl.tensor,
    half: tl.constexpr,
    row: tl.tensor,
    columns: tl.tensor,
    terms: tl.tensor,
) -> tl.tensor:
    """A slice's rows lie in one scale block, so its first `row` stands for them all."""
    if w.SCALE_COLUMNS:
        tl.static_assert(terms.shape[0] <= w.SCALE_ROWS)
        terms *= weight_scale(w, expert, half, row, columns)
    return terms


@triton.jit
def _channel_scaled(
    w: Weights, expert: tl.tensor, half: tl.constexpr, rows: tl.tensor, terms: tl.tensor
) -> tl.tensor:
    if w.scale is not None and not w.SCALE_COLUMNS:
        terms *= weight_scale(w, expert, half, rows, 0)
    return terms
