"""The grouped GEMM for many rows on Hopper, in Gluon: persistent and warp-specialised.

Each SM runs one block of three warpgroups, which work through the plan's tiles:

    producer ── fills ──> ring of stages in shared memory ── read by ──> two consumers

The producer loads weights by TMA, and input rows by TMA or, to gather them, by cp.async. It runs
ahead across tiles, so an epilogue hides the next tile's first loads. Each consumer takes one *half*
of a tile's 128 rows, and sits out a tile that ends before it. They swap halves from tile to tile,
so with short tiles one stores while the other multiplies. The consumers never wait for each other,
so one scales its FP8 partial sums while the other has the tensor cores.

Blocks claim tiles from a counter as they come free. That evens out tiles of different heights, and
tiles that share an operand start together and find it in L2. A tile's bits do not depend on who
takes it. The producer passes each tile's description on with its first stage.

A stage holds two *panels* of weights: gate and up, or else adjacent columns of the output.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from metashuffle_kernels.stages.activation import activate
from metashuffle_kernels.stages.fusion import (
    Gemm,
    bias,
    column_factor,
    finish,
    row_factor,
    source_rows,
    target_rows,
    write,
)
from metashuffle_kernels.stages.launch import (
    Launch,
    cdiv,
    constants,
    release_next,
    wait_for_previous,
)
from metashuffle_kernels.stages.operands import row_pointers, row_scale, weight_scale
from metashuffle_kernels.stages.plan import load_work
from metashuffle_kernels.stages.quantize import to_stored
from metashuffle_kernels.tiling import Tiling

_ROWS = gl.constexpr(64)  # of one consumer
_THREADS = gl.constexpr(128)  # of one warpgroup
_NOTE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))  # every thread has all four fields

# Triton 3.8 renamed these.
_sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class _Tile(NamedTuple):
    N: gl.constexpr  # of one panel
    K: gl.constexpr
    STAGES: gl.constexpr
    BAND: gl.constexpr
    WIDTH: gl.constexpr  # of the output that a tile's two panels give
    RIGHT: gl.constexpr  # where the second panel's columns start in that output
    COLUMN_TILES: gl.constexpr
    EXPERT_ROWS: gl.constexpr  # from one expert's weights to the next one's
    ITEM_BYTES: gl.constexpr
    ARRIVALS: gl.constexpr  # that fill a stage: one for TMA, and one for each thread that gathers


class _Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # [2·STAGES, 64, K]: a stage's rows, by half
    w: gl.shared_memory_descriptor  # [STAGES, 2·N, K]
    notes: gl.shared_memory_descriptor  # [STAGES, 4]: expert, first position, rows, column tile
    full: gl.shared_memory_descriptor  # [STAGES] barriers: the stage's data has arrived
    free: gl.shared_memory_descriptor  # [STAGES] barriers: both consumers are done with it


def pipelined_gemm(g: Gemm, tiling: Tiling, sms: int, chained: bool) -> Launch:
    """The weights must be contiguous, with rows that are 16-byte aligned."""
    n, k, w = tiling.block_n, tiling.block_k, g.w.data
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * w.itemsize)

    def tensor_map(matrix: torch.Tensor, rows: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, [rows, k], layout)

    a_map = None if g.fusion.GATHER else tensor_map(g.a.data, _ROWS.value)
    width = 2 * n // g.w.HALVES.value
    column_tiles = cdiv(g.w.ROWS.value, width)
    shape = (n, k, tiling.stages, tiling.band, width, width - n, column_tiles)
    sizes = (w.shape[1], w.itemsize, 1 + _THREADS.value * (a_map is None))
    args = (g, a_map, tensor_map(w.flatten(0, 1), n), _Tile(*constants(*shape, *sizes)))
    grid = (min(sms, len(g.plan.tiles) * column_tiles),)
    return Launch(_pipelined_gemm_kernel, grid, args, chained)


@gluon.jit
def _pipelined_gemm_kernel(
    g: Gemm,
    a_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
    tile: _Tile,
    CHAINED: gl.constexpr,
) -> None:
    gl.static_assert(g.plan.BLOCK_M <= 2 * _ROWS)
    ring = _Ring(
        gl.allocate_shared_memory(w_map.dtype, [2 * tile.STAGES, _ROWS, tile.K], w_map.layout),
        gl.allocate_shared_memory(w_map.dtype, [tile.STAGES, 2 * tile.N, tile.K], w_map.layout),
        gl.allocate_shared_memory(
            gl.int32, [tile.STAGES, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
        gl.allocate_shared_memory(gl.int64, [tile.STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [tile.STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(tile.STAGES):
        mbarrier.init(ring.full.index(stage), count=tile.ARRIVALS)
        mbarrier.init(ring.free.index(stage), count=2)
    hopper.fence_async_shared()
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    gl.warp_specialize(
        [
            (_consume, (g, ring, tile, gl.constexpr(0))),
            (_consume, (g, ring, tile, gl.constexpr(1))),
            (_produce, (g, ring, tile, a_map, w_map)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor, tile: _Tile) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == tile.STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _before(stage: gl.tensor, tile: _Tile) -> gl.tensor:
    return gl.where(stage == 0, tile.STAGES, stage) - 1


@gluon.jit
def _produce(
    g: Gemm,
    ring: _Ring,
    tile: _Tile,
    a_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
) -> None:
    ROW_BYTES: gl.constexpr = tile.K * tile.ITEM_BYTES
    COPY: gl.constexpr = gl.BlockedLayout([1, 16 // tile.ITEM_BYTES], [4, 8], [4, 1], [1, 0])
    lane = gl.arange(0, _ROWS, gl.SliceLayout(1, COPY))
    inner = gl.arange(0, tile.K, gl.SliceLayout(0, COPY))[None, :]
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)  # every stage starts out free
    tile_count, claimed = gl.load(g.plan.counters), g.plan.counters + 1 + (g.activation is None)
    work = gl.program_id(0)
    while work < tile_count * tile.COLUMN_TILES:
        expert, first, rows, column_tile = load_work(
            g.plan, work, tile_count, tile.COLUMN_TILES, tile.BAND
        )
        w_row = expert * tile.EXPERT_ROWS + column_tile * tile.WIDTH
        second_panel = w_row + (g.w.ROWS if g.w.HALVES == 2 else tile.N)
        if a_map is None:
            upper = source_rows(g, first + lane, lane < rows)
            lower = source_rows(g, first + _ROWS + lane, _ROWS + lane < rows)
        _announce(ring, stage, phase, expert, first, rows, column_tile)
        for k in range(0, g.w.COLUMNS, tile.K):
            full, panels = ring.full.index(stage), ring.w.index(stage)
            a_upper, a_lower = ring.a.index(2 * stage), ring.a.index(2 * stage + 1)
            mbarrier.wait(ring.free.index(stage), phase)
            if a_map is None:
                mbarrier.expect(full, 2 * tile.N * ROW_BYTES)
            else:
                mbarrier.expect(full, (2 * tile.N + _ROWS) * ROW_BYTES, pred=rows <= _ROWS)
                mbarrier.expect(full, (2 * tile.N + 2 * _ROWS) * ROW_BYTES, pred=rows > _ROWS)
            _tma_load(w_map, [w_row, k], full, panels.slice(0, tile.N))
            _tma_load(w_map, [second_panel, k], full, panels.slice(tile.N, tile.N))
            if a_map is None:
                _gather(g, a_upper, upper, lane < rows, k + inner)
                if rows > _ROWS:
                    _gather(g, a_lower, lower, _ROWS + lane < rows, k + inner)
                async_copy.mbarrier_arrive(full, increment_count=False)
            else:
                _tma_load(a_map, [first, k], full, a_upper)
                _tma_load(a_map, [first + _ROWS, k], full, a_lower, pred=rows > _ROWS)
            stage, phase = _advance(stage, phase, tile)
        work = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    _announce(ring, stage, phase, 0, 0, 0, 0)  # a tile of no rows ends the consumers
    mbarrier.arrive(ring.full.index(stage), count=tile.ARRIVALS)


@gluon.jit
def _announce(
    ring: _Ring,
    stage: gl.tensor,
    phase: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    rows: gl.tensor,
    column_tile: gl.tensor,
) -> None:
    field = gl.arange(0, 4, _NOTE)
    note = gl.where(
        field < 2, gl.where(field == 0, expert, first), gl.where(field == 2, rows, column_tile)
    )
    mbarrier.wait(ring.free.index(stage), phase)
    ring.notes.index(stage).store(note)
    _sync_warpgroup()


@gluon.jit
def _announced(ring: _Ring, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, ...]:
    mbarrier.wait(ring.full.index(stage), phase)
    note = ring.notes.index(stage).load(_NOTE)
    return _field(note, 0), _field(note, 1), _field(note, 2), _field(note, 3)


@gluon.jit
def _field(note: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 4, _NOTE) == INDEX, note, 0), axis=0)


@gluon.jit
def _gather(
    g: Gemm, buffer: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor, inner: gl.tensor
) -> None:
    pointers, mask = row_pointers(g.a, rows)[:, None] + inner, live[:, None]
    if g.w.COLUMNS % inner.shape[1]:
        mask = mask & (inner < g.w.COLUMNS)
    _copy_async(buffer, pointers, mask)


@gluon.constexpr_function
def _sums_layout(columns: int, item_bytes: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // item_bytes])


@gluon.jit
def _consume(g: Gemm, ring: _Ring, tile: _Tile, ME: gl.constexpr) -> None:
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    half = gl.to_tensor(ME)
    expert, first, rows, column_tile = _announced(ring, stage, phase)
    while rows > 0:
        if rows <= half * _ROWS:
            for _ in range(0, g.w.COLUMNS, tile.K):
                mbarrier.wait(ring.full.index(stage), phase)
                mbarrier.arrive(ring.free.index(stage))
                stage, phase = _advance(stage, phase, tile)
        else:
            column = column_tile * tile.WIDTH
            stage, phase = _compute(g, ring, tile, stage, phase, expert, first, rows, column, half)
        half ^= 1
        expert, first, rows, column_tile = _announced(ring, stage, phase)


@gluon.jit
def _compute(
    g: Gemm,
    ring: _Ring,
    tile: _Tile,
    stage: gl.tensor,
    phase: gl.tensor,
    expert: gl.tensor,
    first: gl.tensor,
    rows: gl.tensor,
    column: gl.tensor,
    half: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    """One half of a tile. Returns the consumer's place in the ring afterwards."""
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    lane = gl.arange(0, _ROWS, gl.SliceLayout(1, SUMS)) + half * _ROWS
    position, live = first + lane, lane < rows
    # What the epilogue needs is requested now, the column factors at one register for a panel.
    factor, target = row_factor(g, position, live), target_rows(g, position, live)
    columns = column + gl.arange(0, tile.N, gl.BlockedLayout([1], [32], [4], [0]))
    left_factor = column_factor(g, expert, 0, columns)
    right_factor = column_factor(g, expert, g.w.HALVES - 1, columns + tile.RIGHT)

    if g.a.GROUP or g.w.SCALE_COLUMNS or (g.fusion.PRECISE and g.w.scale is not None):
        source = source_rows(g, position, live)
        left, right, stage, phase = _multiply_in_steps(
            g, ring, tile, stage, phase, expert, source, column, half
        )
    else:
        left, right, stage, phase = _multiply(g, ring, tile, stage, phase, half)

    left = finish(g, left, factor, gl.convert_layout(left_factor, gl.SliceLayout(0, SUMS)))
    if g.w.bias is not None:
        columns = column + gl.arange(0, tile.N, gl.SliceLayout(0, SUMS))
        left += bias(g, expert, 0, columns, position, live)
    if g.w.HALVES == 1:
        _store(g, left, left, target, live, column)
    right = finish(g, right, factor, gl.convert_layout(right_factor, gl.SliceLayout(0, SUMS)))
    if g.w.bias is not None:
        right += bias(g, expert, g.w.HALVES - 1, columns + tile.RIGHT, position, live)
    _store(g, left, right, target, live, column + tile.RIGHT)
    return stage, phase


@gluon.jit
def _multiply(
    g: Gemm, ring: _Ring, tile: _Tile, stage: gl.tensor, phase: gl.tensor, half: gl.tensor
) -> tuple[gl.tensor, ...]:
    """Both panels' sums, kept in the tensor cores throughout with one product always in flight."""
    acc = gl.zeros([_ROWS, 2 * tile.N], gl.float32, _sums_layout(2 * tile.N, tile.ITEM_BYTES))
    acc = hopper.warpgroup_mma_init(acc)
    for k in range(0, g.w.COLUMNS, tile.K):
        a, w = _take(ring, stage, phase, half)
        acc = hopper.warpgroup_mma(a, w.permute((1, 0)), acc, is_async=True)
        acc = _keep_one_in_flight(acc)
        mbarrier.arrive(ring.free.index(_before(stage, tile)), pred=k > 0)
        stage, phase = _advance(stage, phase, tile)
    sums = hopper.warpgroup_mma_wait(0, deps=[acc])
    mbarrier.arrive(ring.free.index(_before(stage, tile)))
    left, right = sums.reshape(_ROWS, 2, tile.N).permute(0, 2, 1).split()
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    left = gl.convert_layout(left, SUMS, assert_trivial=True)
    return left, gl.convert_layout(right, SUMS, assert_trivial=True), stage, phase


@gluon.jit
def _keep_one_in_flight(acc: gl.tensor) -> gl.tensor:
    return hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))


@gluon.jit
def _multiply_in_steps(
    g: Gemm,
    ring: _Ring,
    tile: _Tile,
    stage: gl.tensor,
    phase: gl.tensor,
    expert: gl.tensor,
    source: gl.tensor,
    column: gl.tensor,
    half: gl.tensor,
) -> tuple[gl.tensor, ...]:
    """Both panels' sums, with each stage's FP8 product scaled and added in float32."""
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    zeros = gl.zeros([_ROWS, tile.N], gl.float32, SUMS)
    left, right, product = zeros, zeros, zeros
    ahead = _scales(g, tile, expert, source, column, gl.to_tensor(0))
    for k in range(0, g.w.COLUMNS, tile.K):
        a_scale, left_scale, right_scale = ahead
        ahead = _scales(g, tile, expert, source, column, gl.minimum(k + tile.K, g.w.COLUMNS - 1))
        a, w = _take(ring, stage, phase, half)
        product = _product(a, w.slice(0, tile.N), product)
        left += product * (a_scale * left_scale)[:, None]
        # Without this pin the compiler delays the sum, and two products do not fit the registers.
        left = hopper.warpgroup_mma_wait(0, deps=[left])
        product = _product(a, w.slice(tile.N, tile.N), product)
        mbarrier.arrive(ring.free.index(stage))
        right += product * (a_scale * right_scale)[:, None]
        stage, phase = _advance(stage, phase, tile)
    return left, right, stage, phase


@gluon.jit
def _scales(
    g: Gemm, tile: _Tile, expert: gl.tensor, source: gl.tensor, column: gl.tensor, k: gl.tensor
) -> tuple[gl.tensor, ...]:
    """The scales that change along the inner dimension: of the rows, and of each panel."""
    rows = gl.full(source.shape, 1.0, gl.float32, source.type.layout)
    left, right = gl.to_tensor(1.0), gl.to_tensor(1.0)
    if g.a.GROUP:
        rows = row_scale(g.a, source, k)
    if g.w.SCALE_COLUMNS:
        gl.static_assert(tile.N <= g.w.SCALE_ROWS, "a panel must lie in one scale block")
        left = weight_scale(g.w, expert, 0, column, k)
        right = weight_scale(g.w, expert, g.w.HALVES - 1, column + tile.RIGHT, k)
    return rows, left, right


@gluon.jit
def _take(
    ring: _Ring, stage: gl.tensor, phase: gl.tensor, half: gl.tensor
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    mbarrier.wait(ring.full.index(stage), phase)
    return ring.a.index(2 * stage + half), ring.w.index(stage)


@gluon.jit
def _product(
    a: gl.shared_memory_descriptor, panel: gl.shared_memory_descriptor, like: gl.tensor
) -> gl.tensor:
    product = hopper.warpgroup_mma(a, panel.permute((1, 0)), like, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def _store(
    g: Gemm, gate: gl.tensor, values: gl.tensor, rows: gl.tensor, live: gl.tensor, column: gl.tensor
) -> None:
    """Store one panel's results, regrouped so that each thread writes 16 adjacent bytes."""
    N: gl.constexpr = values.shape[1]
    if g.activation is not None:
        values = activate(gate, values, g.activation)
    if g.out.GROUP and g.w.HALVES == 1:
        live = live & (column < g.w.ROWS)  # a panel past the edge has no scales to store
    if g.out.GROUP and g.w.ROWS % N:
        columns = column + gl.arange(0, N, gl.SliceLayout(0, values.type.layout))
        values = gl.where((columns < g.w.ROWS)[None, :], values, 0.0)
    values = to_stored(values, g.out, rows, live, column)

    RUN: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    WIDE: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // N, N // RUN], [4, 1], [1, 0])
    rows = gl.convert_layout(gl.where(live, rows, -1), gl.SliceLayout(1, WIDE))
    columns = column + gl.arange(0, N, gl.SliceLayout(0, WIDE))
    write(g, rows, columns, gl.convert_layout(values, WIDE), rows >= 0)
