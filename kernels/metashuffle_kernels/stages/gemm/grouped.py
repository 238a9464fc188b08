"""A grouped GEMM, and how its two kernels find the rows of a tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.tiles import Weights
from metashuffle_kernels.stages.deltas import NO_DELTAS, Deltas, delta_row
from metashuffle_kernels.stages.gemm.epilogue import Epilogue, Outputs
from metashuffle_kernels.stages.operands import Rows, row_pointers, row_scale
from metashuffle_kernels.stages.route.plan import Plan, Work


class Access(NamedTuple):
    GATHER: tl.constexpr  # K, if input rows are tokens; 0 if they are positions
    SCATTER: tl.constexpr  # output rows are routes, and not positions
    ACCUMULATE: tl.constexpr  # add to the output, atomically; a negative row is skipped
    PRECISE: tl.constexpr  # sum FP8 products in float32, at most 128 terms at a time


def access(
    gather: int = 0, *, scatter: bool = False, accumulate: bool = False, precise: bool = False
) -> Access:
    return Access(*constants(gather, scatter, accumulate, precise))


class Gemm(NamedTuple):
    """out[position] = epilogue(a[position] @ w[its expert].T), for every position of the plan."""

    a: Rows
    w: Weights
    out: Rows
    plan: Plan
    epilogue: Epilogue
    access: Access
    deltas: Deltas = NO_DELTAS


@triton.jit
def source_rows(g: Gemm, work: Work, lane: tl.tensor) -> tl.tensor:
    """The rows of `a` for these lanes of a tile, and row 0 past the tile's end."""
    position, live = work.first + lane, lane < work.rows
    if g.access.GATHER:
        rows = tl.load(g.plan.order + position, live, other=0) // g.access.GATHER
    else:
        rows = tl.where(live, position, 0)
    return rows


@triton.jit
def outputs(g: Gemm, work: Work, lane: tl.tensor) -> Outputs:
    """What the epilogue needs to know of these lanes. A row's factor includes its scale."""
    position, live, weight = work.first + lane, lane < work.rows, tl.cast(1.0, tl.float32)
    if g.epilogue.WEIGHTED:
        weight = tl.load(g.plan.weights + position, live, other=0.0)
    factor = weight
    if g.a.scale is not None and not g.a.GROUP:
        factor = weight * row_scale(g.a, source_rows(g, work, lane), 0)
    rows = tl.load(g.plan.order + position, live, other=0) if g.access.SCATTER else position
    delta = tl.cast(-1, tl.int32)
    if g.deltas.data is not None:
        delta = along(delta_row(g.deltas, tl.load(g.plan.order + position, live, other=0), live), 0)
    return Outputs(work.expert, rows, live, along(factor, 0), along(weight, 0), delta)


@triton.jit
def along(factor: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A vector that runs along one axis of a tile, or a scalar, ready to broadcast."""
    if len(factor.shape) == 1:
        factor = factor[None, :] if AXIS else factor[:, None]
    return factor


@triton.jit
def write(g: Gemm, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    pointers = row_pointers(g.out, rows)[:, None] + columns[None, :]
    mask = live[:, None] & (columns < g.w.CHANNELS)[None, :]
    if g.access.ACCUMULATE:
        tl.atomic_add(pointers, values, mask & (rows >= 0)[:, None], sem="relaxed")
    else:
        tl.store(pointers, values, mask)
