"""The two warpgroups that multiply, and store the results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from metashuffle_kernels.formats.tiles import decode, sum_scale
from metashuffle_kernels.stages.gemm.epilogue import Outputs, channel_factor, finish
from metashuffle_kernels.stages.gemm.grouped import (
    Gemm,
    along,
    routing_weight,
    row_factor,
    source_rows,
    target_rows,
    write,
)
from metashuffle_kernels.stages.gemm.pipelined.notes import announced
from metashuffle_kernels.stages.gemm.pipelined.ring import ROWS, Ring, Tile, advance, before
from metashuffle_kernels.stages.operands import row_scale


@gluon.constexpr_function
def _sums_layout(columns: int, item_bytes: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // item_bytes])


@gluon.jit
def consume(
    g: Gemm, ring: Ring, notes: gl.shared_memory_descriptor, tile: Tile, ME: gl.constexpr
) -> None:
    stage, phase, nth = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    expert, first, rows, column_tile = announced(notes, nth, ME)
    while rows > 0:
        half = (nth + ME) & 1
        if rows <= half * ROWS:
            for _ in range(0, g.w.INNER, tile.K):
                mbarrier.wait(ring.full.index(stage), phase)
                mbarrier.arrive(ring.free.index(stage))
                stage, phase = advance(stage, phase, tile)
        else:
            column = column_tile * tile.WIDTH
            stage, phase = _compute(g, ring, tile, stage, phase, expert, first, rows, column, half)
        nth += 1
        expert, first, rows, column_tile = announced(notes, nth, ME)


@gluon.jit
def _compute(
    g: Gemm,
    ring: Ring,
    tile: Tile,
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
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, SUMS)) + half * ROWS
    position, live = first + lane, lane < rows
    # What the epilogue needs is requested now, the channels' factors at one register for a panel.
    by_row, target = row_factor(g, position, live), target_rows(g, position, live)
    channels = column + gl.arange(0, tile.N, gl.BlockedLayout([1], [32], [4], [0]))
    by_left = channel_factor(g.w, expert, 0, channels)
    by_right = channel_factor(g.w, expert, g.w.PARTS - 1, channels + tile.RIGHT)

    if g.a.GROUP or g.w.SCALE_INNER or (g.access.PRECISE and g.w.scale is not None):
        source = source_rows(g, position, live)
        left, right, stage, phase = _multiply_in_steps(
            g, ring, tile, stage, phase, expert, source, column, half
        )
    else:
        left, right, stage, phase = _multiply(g, ring, tile, stage, phase, half)

    weight = along(routing_weight(g, position, live), 0)
    at = Outputs(expert, target, live, column, None, along(by_row, 0), weight)
    if g.w.PARTS == 1:
        _store(g, left, by_left, left, by_left, at, 0)
    _store(g, left, by_left, right, by_right, at, tile.RIGHT)
    return stage, phase


@gluon.jit
def _multiply(
    g: Gemm, ring: Ring, tile: Tile, stage: gl.tensor, phase: gl.tensor, half: gl.tensor
) -> tuple[gl.tensor, ...]:
    """Both panels' sums, kept in the tensor cores throughout with one product always in flight."""
    acc = gl.zeros([ROWS, 2 * tile.N], gl.float32, _sums_layout(2 * tile.N, tile.ITEM_BYTES))
    acc = hopper.warpgroup_mma_init(acc)
    for k in range(0, g.w.INNER, tile.K):
        a, w = _take(g, ring, stage, phase, half)
        acc = hopper.warpgroup_mma(a, w.permute((1, 0)), acc, is_async=True)
        acc = _keep_one_in_flight(acc)
        mbarrier.arrive(ring.free.index(before(stage, tile)), pred=k > 0)
        stage, phase = advance(stage, phase, tile)
    sums = hopper.warpgroup_mma_wait(0, deps=[acc])
    mbarrier.arrive(ring.free.index(before(stage, tile)))
    left, right = _by_panel(sums, tile)
    return left, right, stage, phase


@gluon.jit
def _by_panel(both: gl.tensor, tile: Tile) -> tuple[gl.tensor, gl.tensor]:
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    left, right = both.reshape(ROWS, 2, tile.N).permute(0, 2, 1).split()
    left = gl.convert_layout(left, SUMS, assert_trivial=True)
    return left, gl.convert_layout(right, SUMS, assert_trivial=True)


@gluon.jit
def _keep_one_in_flight(acc: gl.tensor) -> gl.tensor:
    return hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[acc]))


@gluon.jit
def _multiply_in_steps(
    g: Gemm,
    ring: Ring,
    tile: Tile,
    stage: gl.tensor,
    phase: gl.tensor,
    expert: gl.tensor,
    source: gl.tensor,
    column: gl.tensor,
    half: gl.tensor,
) -> tuple[gl.tensor, ...]:
    """Both panels' sums, with each stage's product scaled and added in float32."""
    zeros = gl.zeros([ROWS, tile.N], gl.float32, _sums_layout(tile.N, tile.ITEM_BYTES))
    left, right, product = zeros, zeros, zeros
    ahead = _scales(g, tile, expert, source, column, gl.to_tensor(0))
    for k in range(0, g.w.INNER, tile.K):
        a_scale, left_scale, right_scale = ahead
        ahead = _scales(g, tile, expert, source, column, gl.minimum(k + tile.K, g.w.INNER - 1))
        a, w = _take(g, ring, stage, phase, half)
        if tile.N <= 64:
            BOTH: gl.constexpr = _sums_layout(2 * tile.N, tile.ITEM_BYTES)
            both = gl.zeros([ROWS, 2 * tile.N], gl.float32, BOTH)
            first, product = _by_panel(_product(a, w, both), tile)
            left += first * (a_scale * left_scale)[:, None]
        else:
            product = _product(a, w.slice(0, tile.N), product)
            left += product * (a_scale * left_scale)[:, None]
            # Without this pin the sum is delayed, and two wide products do not fit the registers.
            left = hopper.warpgroup_mma_wait(0, deps=[left])
            product = _product(a, w.slice(tile.N, tile.N), product)
        mbarrier.arrive(ring.free.index(stage))
        right += product * (a_scale * right_scale)[:, None]
        stage, phase = advance(stage, phase, tile)
    return left, right, stage, phase


@gluon.jit
def _scales(
    g: Gemm, tile: Tile, expert: gl.tensor, source: gl.tensor, column: gl.tensor, k: gl.tensor
) -> tuple[gl.tensor, ...]:
    """The scales that change along the inner dimension: of the rows, and of each panel."""
    rows = gl.full(source.shape, 1.0, gl.float32, source.type.layout)
    left, right = gl.to_tensor(1.0), gl.to_tensor(1.0)
    if g.a.GROUP:
        gl.static_assert(tile.K <= g.a.GROUP, "a stage must lie under one scale")
        rows = row_scale(g.a, source, k)
    if g.w.SCALE_INNER:
        INSIDE: gl.constexpr = tile.N <= g.w.SCALE_CHANNELS and tile.K <= g.w.SCALE_INNER
        gl.static_assert(INSIDE, "a panel must lie in one scale block")
        left = sum_scale(g.w, expert, 0, column, k)
        right = sum_scale(g.w, expert, g.w.PARTS - 1, column + tile.RIGHT, k)
    return rows, left, right


@gluon.jit
def _take(
    g: Gemm, ring: Ring, stage: gl.tensor, phase: gl.tensor, half: gl.tensor
) -> tuple[gl.shared_memory_descriptor, gl.shared_memory_descriptor]:
    mbarrier.wait(ring.full.index(stage), phase)
    return ring.a.index(2 * stage + half), decode(g.w, ring.w.index(stage), None, ring.a.dtype)


@gluon.jit
def _product(
    a: gl.shared_memory_descriptor, w: gl.shared_memory_descriptor, like: gl.tensor
) -> gl.tensor:
    product = hopper.warpgroup_mma(a, w.permute((1, 0)), like, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def _store(
    g: Gemm,
    gate: gl.tensor,
    by_gate: gl.tensor,
    up: gl.tensor,
    by_up: gl.tensor,
    tile_at: Outputs,
    OFFSET: gl.constexpr,
) -> None:
    """Finish one panel of outputs and store it, with 16 adjacent bytes for each thread."""
    N: gl.constexpr = up.shape[1]
    ACROSS: gl.constexpr = gl.SliceLayout(0, up.type.layout)
    column, live = tile_at.first + OFFSET, tile_at.live
    if g.out.GROUP and g.w.PARTS == 1:
        live = live & (column < g.w.CHANNELS)  # a panel past the edge has no scales to store
    columns = (column + gl.arange(0, N, ACROSS))[None, :]
    at = Outputs(
        tile_at.expert, tile_at.rows, live, column, columns, tile_at.by_row, tile_at.weight
    )
    values = finish(g, gate, _across(by_gate, ACROSS), up, _across(by_up, ACROSS), at)

    RUN: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    WIDE: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // N, N // RUN], [4, 1], [1, 0])
    rows = gl.convert_layout(gl.where(live, at.rows, -1), gl.SliceLayout(1, WIDE))
    columns = column + gl.arange(0, N, gl.SliceLayout(0, WIDE))
    write(g, rows, columns, gl.convert_layout(values, WIDE), rows >= 0)


@gluon.jit
def _across(factor: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return factor if len(factor.shape) == 0 else gl.convert_layout(factor, LAYOUT)[None, :]
