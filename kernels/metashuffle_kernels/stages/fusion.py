"""What a grouped GEMM does besides multiplying, shared by its two kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.stages.activation import Nonlinearity
from metashuffle_kernels.stages.launch import constants
from metashuffle_kernels.stages.operands import (
    Rows,
    Weights,
    row_pointers,
    row_scale,
    weight_bias,
    weight_scale,
)
from metashuffle_kernels.stages.plan import Plan


class Fusion(NamedTuple):
    GATHER: tl.constexpr  # K, if input rows are tokens; 0 if they are positions
    WEIGHTED: tl.constexpr  # multiply by the routing weight, ahead of any activation
    SCATTER: tl.constexpr  # output rows are routes, and not positions
    ACCUMULATE: tl.constexpr  # add to the output, atomically; a negative row is skipped
    PRECISE: tl.constexpr  # sum FP8 products in float32, at most 128 terms at a time


def fuse(
    *,
    gather: int = 0,
    weighted: bool = False,
    scatter: bool = False,
    accumulate: bool = False,
    precise: bool = False,
) -> Fusion:
    return Fusion(*constants(gather, weighted, scatter, accumulate, precise))


class Gemm(NamedTuple):
    """out[position] = a[position] @ w[its expert].T, for every position of the plan."""

    a: Rows
    w: Weights
    out: Rows
    plan: Plan
    fusion: Fusion
    activation: Nonlinearity | None  # it joins the products of w's halves, if there are two


@triton.jit
def source_rows(g: Gemm, position: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The rows of `a` at these positions, and row 0 where they are not live."""
    if g.fusion.GATHER:
        rows = tl.load(g.plan.order + position, live, other=0) // g.fusion.GATHER
    else:
        rows = tl.where(live, position, 0)
    return rows


@triton.jit
def target_rows(g: Gemm, position: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(g.plan.order + position, live, other=0) if g.fusion.SCATTER else position


@triton.jit
def row_factor(g: Gemm, position: tl.tensor, live: tl.tensor) -> tl.tensor:
    """What multiplies a whole row of the product: its routing weight and its scale."""
    factor = live.to(tl.float32)
    if g.fusion.WEIGHTED:
        factor = tl.load(g.plan.weights + position, live, other=0.0)
    if g.a.scale is not None and not g.a.GROUP:
        factor *= row_scale(g.a, source_rows(g, position, live), 0)
    return factor


@triton.jit
def column_factor(g: Gemm, expert: tl.tensor, half: tl.constexpr, columns: tl.tensor) -> tl.tensor:
    """What multiplies a whole column of the product: the weights' channel or tensor scale."""
    factor = (columns * 0 + 1).to(tl.float32)
    if g.w.scale is not None and not g.w.SCALE_COLUMNS:
        factor *= weight_scale(g.w, expert, half, columns, 0)
    return factor


@triton.jit
def finish(g: Gemm, product: tl.tensor, by_row: tl.tensor, by_column: tl.tensor) -> tl.tensor:
    """Apply `row_factor` and `column_factor` to `product`, where they are not simply 1."""
    if g.w.scale is not None and not g.w.SCALE_COLUMNS:
        product *= by_column[None, :]
    if g.fusion.WEIGHTED or (g.a.scale is not None and not g.a.GROUP):
        product *= by_row[:, None]
    return product


@triton.jit
def bias(
    g: Gemm,
    expert: tl.tensor,
    half: tl.constexpr,
    columns: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """What to add to a finished product. A weight on the expert's output scales it too."""
    values = weight_bias(g.w, expert, half, columns)[None, :]
    if g.fusion.WEIGHTED and g.activation is None:
        values = values * tl.load(g.plan.weights + position, live, other=0.0)[:, None]
    return values


@triton.jit
def write(g: Gemm, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    pointers = row_pointers(g.out, rows)[:, None] + columns[None, :]
    mask = live[:, None] & (columns < g.w.ROWS)[None, :]
    if g.fusion.ACCUMULATE:
        tl.atomic_add(pointers, values, mask & (rows >= 0)[:, None], sem="relaxed")
    else:
        tl.store(pointers, values, mask)
