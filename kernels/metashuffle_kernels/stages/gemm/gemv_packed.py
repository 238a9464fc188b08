"""The matrix-vector kernel for 4-bit weights on Hopper, in Gluon.

As in `gemv`, a thread loads *runs* of 16 bytes straight into its registers, and sums each by
itself. But the CUDA cores cannot convert and multiply 32 weights a run as fast as memory delivers
them, so a warp's MMA does the sums. Its right operand is block-diagonal: each of the warp's four
runs has two columns, with one half of its vector in each, and zeros in the others. That gives each
thread the sums of its own codes, to which it applies the scales in float32. No weight is rounded.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.codes import Codes, load_groups
from metashuffle_kernels.formats.tiles import as_float32, channel_bias, stored_row
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.stages.deltas import delta_row
from metashuffle_kernels.stages.gemm.epilogue import Outputs, channel_factor, finish
from metashuffle_kernels.stages.gemm.gemv import Gemv
from metashuffle_kernels.stages.launch import release_next, wait_for_previous
from metashuffle_kernels.stages.operands import row_pointers
from metashuffle_kernels.tuning.choice import Slicing

_RUN = gl.constexpr(32)  # weights


class _Cut(NamedTuple):
    CHANNELS: gl.constexpr  # of one part, in one block
    RUNS: gl.constexpr  # of one step: four for each warp
    STEP: gl.constexpr  # the inner values of a route in one step; routes share the runs evenly
    STEPS: gl.constexpr
    DEPTH: gl.constexpr  # the steps whose loads are in flight


class _Lanes(NamedTuple):
    """What a block's threads work on. The fields broadcast to [parts·channels, runs]."""

    expert: gl.tensor
    row: gl.tensor  # of the expert's matrix
    source: gl.tensor  # the row of the vector
    start: gl.tensor  # of the run in a step; past the inner dimension if the route is dropped


def cut(g: Gemv, how: Slicing) -> _Cut:
    routes = ceil_pow2(g.TOP_K.value) if g.BY_TOKEN.value else 1
    step = how.runs // routes * _RUN.value
    steps = cdiv(g.w.INNER.value, step)
    return _Cut(*constants(how.channels, how.runs, step, steps, min(how.depth, steps)))


@gluon.constexpr_function
def _by_run(runs: int, length: int) -> gl.BlockedLayout:
    """Of [channels, runs, length]: a warp has eight channels of four runs, as an MMA has."""
    return gl.BlockedLayout([1, 1, length], [8, 4, 1], [1, runs // 4, 1], [2, 1, 0])


@gluon.jit
def gemv_packed_kernel(g: Gemv, codes: Codes, cut: _Cut, CHAINED: gl.constexpr) -> None:
    TILE: gl.constexpr = gl.SliceLayout(2, _by_run(cut.RUNS, 1))
    # Rows vary fastest, so routes to one expert read its weights together, and share them in L2.
    row, first = gl.program_id(0), gl.program_id(1) * cut.CHANNELS
    index = gl.arange(0, g.w.PARTS * cut.CHANNELS, gl.SliceLayout(1, TILE))[:, None]
    part, channel = index // cut.CHANNELS, first + index % cut.CHANNELS
    runs = gl.arange(0, cut.RUNS, gl.SliceLayout(0, TILE))[None, :] * _RUN
    slot, start = runs // cut.STEP, runs % cut.STEP
    if g.BY_TOKEN:  # the up kernel has waited for the routes, and weights can load while it runs
        route, exists = row * g.TOP_K + gl.minimum(slot, g.TOP_K - 1), slot < g.TOP_K
        source = route
    else:
        wait_for_previous(CHAINED)
        release_next(CHAINED)
        route, exists, source = row + slot, True, row // g.TOP_K + slot
    expert = gl.load(g.routes.ids + route, exists, other=-1)
    kept, expert = expert >= 0, gl.maximum(expert, 0)
    if not g.BY_TOKEN and gl.load(g.routes.ids + row) < 0:
        return
    stored = stored_row(g.w, part, gl.minimum(channel, g.w.CHANNELS - 1))
    lanes = _Lanes(expert, stored, source, gl.where(kept, start, g.w.INNER))
    ahead: gl.tuple = ()
    for step in gl.static_range(cut.DEPTH):
        ahead += (_load_weights(g, codes, lanes, step * cut.STEP),)

    weight = gl.load(g.routes.weights + route) if g.epilogue.WEIGHTED else 1.0
    factor = channel_factor(g.w, expert, part, channel) * weight
    if g.w.bias is not None:
        bias = channel_bias(g.w, expert, part, channel)
        bias = gl.where(start == 0, bias * weight if g.epilogue.WEIGHTED_BIAS else bias, 0.0)
    if g.BY_TOKEN:
        wait_for_previous(CHAINED)
        release_next(CHAINED)
    sums = _sum_runs(g, codes, cut, lanes, ahead) * factor
    if g.w.bias is not None:
        sums += bias
    _store(g, cut, row, first, gl.sum(gl.where(kept, sums, 0.0), axis=1))


@gluon.jit
def _sum_runs(g: Gemv, codes: Codes, cut: _Cut, lanes: _Lanes, weights: gl.tuple) -> gl.tensor:
    """[parts·channels, runs]. `weights` are those of the first DEPTH steps."""
    ROUND: gl.constexpr = cut.DEPTH * cut.STEP
    ROUNDS: gl.constexpr = (cut.STEPS - 1) // cut.DEPTH
    vectors: gl.tuple = ()
    sums = ((lanes.row + lanes.start) * 0).to(gl.float32)
    for step in gl.static_range(cut.DEPTH):
        vectors += (_load_vector(g, lanes, step * cut.STEP),)
    for k in range(ROUND, (ROUNDS + 1) * ROUND, ROUND):
        for step in gl.static_range(cut.DEPTH):
            sums = _add_products(codes, weights[0], vectors[0], sums)
            weights, vectors = weights[1:], vectors[1:]
            weights += (_load_weights(g, codes, lanes, k + step * cut.STEP),)
            vectors += (_load_vector(g, lanes, k + step * cut.STEP),)
    for step in gl.static_range(cut.STEPS - ROUNDS * cut.DEPTH):
        sums = _add_products(codes, weights[step], vectors[step], sums)
    return sums


@gluon.jit
def _along_runs(values: gl.tensor, LENGTH: gl.constexpr) -> gl.tensor:
    """A tensor by channel and run, ready to broadcast over LENGTH values of each run."""
    LAYOUT: gl.constexpr = gl.SliceLayout(2, _by_run(4 * gl.num_warps(), LENGTH))
    return gl.convert_layout(values, LAYOUT, assert_trivial=True)[:, :, None]


@gluon.jit
def _within_run(LENGTH: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = _by_run(4 * gl.num_warps(), LENGTH)
    return gl.arange(0, LENGTH, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]


@gluon.jit
def _load_weights(g: Gemv, codes: Codes, lanes: _Lanes, k: gl.tensor) -> gl.tuple:
    """A step's quads, their scales and their zero points."""
    inner = lanes.start + k
    inside = inner < g.w.INNER
    offset = lanes.expert.to(gl.int64) * (g.w.EXPERT_STRIDE // 16)
    offset = offset + (lanes.row * (g.w.CHANNEL_STRIDE // 16) + lanes.start // _RUN) + k // _RUN
    pointers = g.w.data.to(gl.pointer_type(gl.int16)) + _along_runs(offset, 8) * 8 + _within_run(8)
    quads = gl.load(pointers, _along_runs(inside, 8), eviction_policy="evict_first")

    GROUPS: gl.constexpr = max(_RUN // codes.GROUP, 1)  # of a run
    expert, row = _along_runs(lanes.expert, GROUPS), _along_runs(lanes.row, GROUPS)
    group = _along_runs(inner // (codes.GROUP * GROUPS), GROUPS) * GROUPS + _within_run(GROUPS)
    scales = load_groups(codes.scale, expert, (0, row), (0, group), _along_runs(inside, GROUPS))
    zeros = load_groups(codes.zero, lanes.expert, (0, lanes.row), (0, inner // codes.GROUP), inside)
    return quads, scales, zeros


@gluon.jit
def _load_vector(g: Gemv, lanes: _Lanes, k: gl.tensor) -> gl.tensor:
    """[8, runs, RUN / 2]: a step of the vector, by column of the MMA."""
    HALF: gl.constexpr = _RUN // 2
    LAYOUT: gl.constexpr = gl.SliceLayout(2, _by_run(4 * gl.num_warps(), 1))
    column = gl.arange(0, 8, gl.SliceLayout(1, LAYOUT))[:, None]
    run = gl.arange(0, 4 * gl.num_warps(), gl.SliceLayout(0, LAYOUT))[None, :]
    mask = (column // 2 == run % 4) & (lanes.start + k < g.w.INNER)
    pointers = row_pointers(g.a, _along_runs(lanes.source, HALF)) + _within_run(HALF)
    pointers += _along_runs(lanes.start // HALF + column % 2, HALF) * HALF
    return gl.load(pointers + k // HALF * HALF, _along_runs(mask, HALF), other=0.0)


@gluon.jit
def _add_products(codes: Codes, weights: gl.tuple, vector: gl.tensor, sums: gl.tensor) -> gl.tensor:
    quads, scales, zeros = weights
    CHANNELS: gl.constexpr = quads.shape[0]
    RUNS: gl.constexpr = quads.shape[1]
    DTYPE: gl.constexpr = gl.float16 if vector.dtype.is_fp16() else gl.bfloat16
    if codes.zero.data is None:
        values = codes.EXPAND.value.function(quads, None, DTYPE)
    else:
        zeros = _along_runs(zeros.to(DTYPE), 8).broadcast_to(quads.shape)
        values = codes.EXPAND.value.function(quads, zeros, DTYPE)

    values = [each.reshape(CHANNELS, RUNS, 2, 4).permute(0, 1, 3, 2).split() for each in values]
    early = _multiply([each[0] for each in values], vector).split()[0]
    late = _multiply([each[1] for each in values], vector).split()[1]
    halves = gl.convert_layout(gl.join(early, late), _by_run(RUNS, 2), assert_trivial=True)
    if codes.GROUP < _RUN:
        halves *= as_float32(scales)
    products = gl.convert_layout(gl.sum(halves, axis=2), sums.type.layout, assert_trivial=True)
    if codes.GROUP >= _RUN and codes.scale.data is not None:
        products *= gl.sum(as_float32(scales), axis=2)
    return sums + products


@gluon.jit
def _multiply(values: gl.tuple, vector: gl.tensor) -> gl.tensor:
    """[channels, runs, 2]: one half of each run's weights, times both halves of its vector."""
    CHANNELS: gl.constexpr = values[0].shape[0]
    RUNS: gl.constexpr = values[0].shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [RUNS // 4, 1, 1], [1, 16, 8])
    sums = gl.zeros([RUNS // 4, CHANNELS, 8], gl.float32, SUMS)
    even, odd = vector.reshape(8, RUNS, 4, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    vectors = (first, second, third, fourth)
    for n in gl.static_range(4):
        left = _as_operand(values[n], 0, SUMS)
        sums = mma_v2(left, _as_operand(vectors[n].to(left.dtype), 1, SUMS), sums)
        if vector.dtype.is_fp32():  # and what that rounding left over
            rest = vectors[n] - vectors[n].to(left.dtype)
            sums = mma_v2(left, _as_operand(rest.to(left.dtype), 1, SUMS), sums)
    return sums.permute(1, 0, 2).reshape(CHANNELS, RUNS, 2)


@gluon.jit
def _as_operand(values: gl.tensor, NTH: gl.constexpr, SUMS: gl.constexpr) -> gl.tensor:
    """[rows, runs, 4] as one operand of an MMA for each warp. No value changes threads."""
    ROWS: gl.constexpr = values.shape[0]
    WARPS: gl.constexpr = values.shape[1] // 4
    values = values.reshape(ROWS, WARPS, 4, 2, 2).permute(1, 0, 3, 2, 4).reshape(WARPS, ROWS, 16)
    if NTH == 1:
        values = values.permute(0, 2, 1)
    return gl.convert_layout(values, gl.DotOperandLayout(NTH, SUMS, 2), assert_trivial=True)


@gluon.jit
def _store(g: Gemv, cut: _Cut, row: gl.tensor, first: gl.tensor, sums: gl.tensor) -> None:
    gate, up = sums, sums
    if g.w.PARTS == 2:
        gate, up = sums.reshape(2, cut.CHANNELS).permute(1, 0).split()
    columns = first + gl.arange(0, cut.CHANNELS, up.type.layout)
    delta = -1 if g.deltas.data is None else delta_row(g.deltas, row, True)
    at = Outputs(None, row, None, 1.0, 1.0, delta)
    values = finish(g, at, first, columns, (gate, 1.0), (up, 1.0))
    gl.store(row_pointers(g.out, row) + columns, values, columns < g.w.CHANNELS)
