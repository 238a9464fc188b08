"""From a projection's sums to the values that are stored, for every kernel."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.tiles import Weights, channel_bias, sum_scale
from metashuffle_kernels.problem import Spec
from metashuffle_kernels.stages.activation import LINEAR, Nonlinearity, activate, as_nonlinearity
from metashuffle_kernels.stages.deltas import load_deltas
from metashuffle_kernels.stages.rows.quantize import to_stored


class Epilogue(NamedTuple):
    activation: Nonlinearity  # it joins the parts, if there are two
    WEIGHTED: tl.constexpr  # the routing weight multiplies the sums
    WEIGHTED_BIAS: tl.constexpr  # and the bias too


class Outputs(NamedTuple):
    """The rows of a tile of sums. The last three fields broadcast against the sums."""

    expert: tl.tensor  # None if the sums have their biases already
    rows: tl.tensor  # in the output
    live: tl.tensor  # which of them exist
    by_row: tl.tensor  # multiplies the sums
    weight: tl.tensor  # the routing weight, for the bias
    delta: tl.tensor  # the row among the adapters' deltas, or -1


UNWEIGHTED = Epilogue(LINEAR, *constants(False, False))


@cache
def epilogues(spec: Spec) -> tuple[Epilogue, Epilogue]:
    """Of the up projection and the down one. One of them applies the routing weight."""
    on_input = spec.routing.weight_on_input
    up = Epilogue(as_nonlinearity(spec.activation), *constants(on_input, False))
    return up, Epilogue(LINEAR, *constants(not on_input, not on_input))


@triton.jit
def channel_factor(
    w: Weights, expert: tl.tensor, part: tl.constexpr, channels: tl.tensor
) -> tl.tensor:
    """The weights' scale, if it multiplies whole sums; otherwise 1, which compiles away."""
    BY_CHANNEL: tl.constexpr = w.scale is not None and not w.SCALE_INNER
    return sum_scale(w, expert, part, channels, 0) if BY_CHANNEL else tl.cast(1.0, tl.float32)


@triton.jit
def finish(
    g: tl.tuple, at: Outputs, first: tl.tensor, columns: tl.tensor, gate: tl.tuple, up: tl.tuple
) -> tl.tensor:
    """Scale, add biases and deltas, activate and convert the tile whose `columns` start at `first`.

    `g` is a Gemm or a Gemv. Each part is its sums and their factor by channel. With one part,
    `gate` is not read.
    """
    gating = _project(g, at, 0, columns, *gate) if g.w.PARTS == 2 else None
    values = _project(g, at, g.w.PARTS - 1, columns, *up)
    values = activate(gating if g.w.PARTS == 2 else values, values, g.epilogue.activation)
    if g.out.GROUP and g.w.CHANNELS % g.out.GROUP:
        values = tl.where(columns < g.w.CHANNELS, values, 0.0)  # or they would set the scale
    return to_stored(values, g.out, at.rows, at.live, first)


@triton.jit
def _project(
    g: tl.tuple, at: Outputs, part: tl.constexpr, columns: tl.tensor, sums: tl.tensor, by: tl.tensor
) -> tl.tensor:
    sums = sums * by * at.by_row
    if g.w.bias is not None and at.expert is not None:
        bias = channel_bias(g.w, at.expert, part, columns)
        sums += bias * at.weight if g.epilogue.WEIGHTED_BIAS else bias
    if g.deltas.data is not None:
        sums += load_deltas(
            g.deltas, at.delta, part * g.w.CHANNELS + columns, columns < g.w.CHANNELS
        )
    return sums
