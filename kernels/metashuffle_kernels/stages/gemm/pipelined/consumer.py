"""The two warpgroups that multiply, and store the results."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from metashuffle_kernels.formats.tiles import decode
from metashuffle_kernels.stages.gemm import handover
from metashuffle_kernels.stages.gemm.epilogue import Outputs, channel_factor, finish
from metashuffle_kernels.stages.gemm.grouped import Gemm, outputs, write
from metashuffle_kernels.stages.gemm.pipelined.notes import announced
from metashuffle_kernels.stages.gemm.pipelined.ring import (
    ROWS,
    Cursor,
    Ring,
    Tile,
    advance,
    mark_free,
)
from metashuffle_kernels.stages.route.plan import Work


@gluon.constexpr_function
def _sums_layout(columns: int, item_bytes: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32 // item_bytes])


@gluon.jit
def consume(
    g: Gemm, ring: Ring, notes: gl.shared_memory_descriptor, tile: Tile, ME: gl.constexpr
) -> None:
    for stage in gl.static_range(tile.STAGES):
        mark_free(gl.to_tensor(stage))
    at, nth = Cursor(gl.to_tensor(0), gl.to_tensor(0)), gl.to_tensor(0)
    work = announced(notes, nth, ME)
    while work.rows > 0:
        half = (nth + ME) & 1
        if work.rows <= half * ROWS:
            for _ in range(0, g.w.INNER, tile.K):
                mbarrier.wait(ring.full.index(at.stage), at.phase)
                mark_free(at.stage)
                at = advance(at, tile)
        else:
            at = _compute(g, ring, tile, at, work, half)
        nth += 1
        work = announced(notes, nth, ME)


@gluon.jit
def _compute(g: Gemm, ring: Ring, tile: Tile, at: Cursor, work: Work, half: gl.tensor) -> Cursor:
    """One half of a tile. Returns the consumer's place in the ring afterwards."""
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, SUMS)) + half * ROWS
    # What the epilogue needs is requested now, the channels' factors at one register for a panel.
    rows, column = outputs(g, work, lane), work.column_tile * tile.WIDTH
    channels = column + gl.arange(0, tile.N, gl.BlockedLayout([1], [32], [4], [0]))
    by_left = channel_factor(g.w, work.expert, 0, channels)
    by_right = channel_factor(g.w, work.expert, g.w.PARTS - 1, channels + tile.RIGHT)

    if g.a.GROUP or g.w.SCALE_INNER or (g.access.PRECISE and g.w.scale is not None):
        left, right, at = _multiply_in_steps(g, ring, tile, at, half)
    else:
        left, right, at = _multiply(g, ring, tile, at, half)
    if g.w.PARTS == 1:
        _store(g, rows, column, (left, by_left), (left, by_left))
    _store(g, rows, column + tile.RIGHT, (left, by_left), (right, by_right))
    return at


@gluon.jit
def _multiply(g: Gemm, ring: Ring, tile: Tile, at: Cursor, half: gl.tensor) -> gl.tuple:
    """Both panels' sums, kept in the tensor cores throughout with one product always in flight."""
    acc = gl.zeros([ROWS, 2 * tile.N], gl.float32, _sums_layout(2 * tile.N, tile.ITEM_BYTES))
    a, w = _take(g, ring, at, half)
    acc = hopper.warpgroup_mma(a, w.permute((1, 0)), acc, use_acc=False, is_async=True)
    held, at = at.stage, advance(at, tile)
    for _ in range(tile.K, g.w.INNER, tile.K):
        a, w = _take(g, ring, at, half)
        acc = _keep_one_in_flight(hopper.warpgroup_mma(a, w.permute((1, 0)), acc, is_async=True))
        mark_free(held)
        held, at = at.stage, advance(at, tile)
    sums = hopper.warpgroup_mma_wait(0, deps=[acc])
    mark_free(held)
    left, right = _by_panel(sums, tile)
    return left, right, at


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
def _multiply_in_steps(g: Gemm, ring: Ring, tile: Tile, at: Cursor, half: gl.tensor) -> gl.tuple:
    """Both panels' sums, with each stage's product scaled and added in float32."""
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    zeros = gl.zeros([ROWS, tile.N], gl.float32, SUMS)
    # One starts at minus zero. With equal scales, the panels' first sums would otherwise be the
    # same expression in the same registers, and ptxas drops the product between the two.
    right = gl.full(zeros.shape, 1 << 31, gl.uint32, SUMS).to(gl.float32, bitcast=True)
    left, product = zeros, zeros
    for _ in range(0, g.w.INNER, tile.K):
        a, w = _take(g, ring, at, half)
        left_scale, right_scale = _scales(g, ring, tile, at.stage, half)
        if tile.N <= 64:
            BOTH: gl.constexpr = _sums_layout(2 * tile.N, tile.ITEM_BYTES)
            both = gl.zeros([ROWS, 2 * tile.N], gl.float32, BOTH)
            first, product = _by_panel(_product(a, w, both), tile)
            left += first * left_scale
        else:
            product = _product(a, w.slice(0, tile.N), product)
            left += product * left_scale
            # Without this pin the sum is delayed, and two wide products do not fit the registers.
            left = hopper.warpgroup_mma_wait(0, deps=[left])
            product = _product(a, w.slice(tile.N, tile.N), product)
        mark_free(at.stage)
        right += product * right_scale
        at = advance(at, tile)
    return left, right, at


@gluon.jit
def _scales(g: Gemm, ring: Ring, tile: Tile, stage: gl.tensor, half: gl.tensor) -> gl.tuple:
    """What multiplies a stage's product with each panel."""
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    left, right = gl.to_tensor(1.0), gl.to_tensor(1.0)
    if g.w.SCALE_INNER:
        blocks = ring.w_scales.index(stage).load(
            gl.BlockedLayout([2 * tile.BLOCKS], [32], [4], [0])
        )
        left, right = _by_column(blocks, 0, tile), _by_column(blocks, tile.BLOCKS, tile)
    if g.a.GROUP:
        upper, lower = ring.a_scales.index(stage).load(_row_pairs_layout()).split()
        rows = gl.where(half == 0, upper, lower)
        rows = gl.convert_layout(rows, gl.SliceLayout(1, SUMS), assert_trivial=True)[:, None]
        left, right = rows * left, rows * right
    return left, right


@gluon.constexpr_function
def _row_pairs_layout() -> gl.DistributedLinearLayout:
    """Of [64, 2]: a thread has both values of each row whose sums it holds."""
    lanes = [[0, 0], [0, 0], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1], [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, 2])


@gluon.jit
def _by_column(blocks: gl.tensor, FIRST: gl.constexpr, tile: Tile) -> gl.tensor:
    """One panel's entries of `blocks`, ready to broadcast against its sums."""
    scale = handover.element(blocks, FIRST)
    SUMS: gl.constexpr = _sums_layout(tile.N, tile.ITEM_BYTES)
    block = gl.arange(0, tile.N, gl.SliceLayout(0, SUMS))[None, :] // (tile.N // tile.BLOCKS)
    for n in gl.static_range(1, tile.BLOCKS):
        scale = gl.where(block == n, handover.element(blocks, FIRST + n), scale)
    return scale


@gluon.jit
def _take(g: Gemm, ring: Ring, at: Cursor, half: gl.tensor) -> gl.tuple:
    mbarrier.wait(ring.full.index(at.stage), at.phase)
    return ring.a.index(2 * at.stage + half), decode(
        g.w, ring.w.index(at.stage), None, ring.a.dtype
    )


@gluon.jit
def _product(
    a: gl.shared_memory_descriptor, w: gl.shared_memory_descriptor, like: gl.tensor
) -> gl.tensor:
    product = hopper.warpgroup_mma(a, w.permute((1, 0)), like, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def _store(g: Gemm, rows: Outputs, column: gl.tensor, gate: gl.tuple, up: gl.tuple) -> None:
    """Finish one panel of outputs and store it, with 16 adjacent bytes for each thread."""
    N: gl.constexpr = up[0].shape[1]
    if g.out.GROUP and g.w.PARTS == 1:  # a panel past the edge has no scales to store
        live = rows.live & (column < g.w.CHANNELS)
        rows = Outputs(rows.expert, rows.rows, live, rows.by_row, rows.weight, rows.delta)
    columns = column + gl.arange(0, N, gl.SliceLayout(0, up[0].type.layout))
    values = finish(g, rows, column, columns[None, :], _across(*gate), _across(*up))

    RUN: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    WIDE: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // N, N // RUN], [4, 1], [1, 0])
    targets = gl.convert_layout(gl.where(rows.live, rows.rows, -1), gl.SliceLayout(1, WIDE))
    columns = column + gl.arange(0, N, gl.SliceLayout(0, WIDE))
    write(g, targets, columns, gl.convert_layout(values, WIDE), targets >= 0)


@gluon.jit
def _across(sums: gl.tensor, factor: gl.tensor) -> gl.tuple:
    if len(factor.shape) == 1:
        factor = gl.convert_layout(factor, gl.SliceLayout(0, sums.type.layout))[None, :]
    return sums, factor
