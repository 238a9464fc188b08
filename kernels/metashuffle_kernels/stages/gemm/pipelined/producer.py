"""The warpgroup that claims tiles and loads their operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from metashuffle_kernels.formats.tiles import stored_row, sum_scale_pointer
from metashuffle_kernels.stages.gemm.gluon_names import copy_async, tma_load
from metashuffle_kernels.stages.gemm.grouped import Gemm, source_rows
from metashuffle_kernels.stages.gemm.pipelined import relay
from metashuffle_kernels.stages.gemm.pipelined.notes import announce
from metashuffle_kernels.stages.gemm.pipelined.ring import (
    ROWS,
    Cursor,
    Ring,
    Tile,
    advance,
    wait_until_free,
)
from metashuffle_kernels.stages.operands import row_pointers, row_scale_pointer
from metashuffle_kernels.stages.route.plan import Work, band_start, in_bands, load_entry

_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))  # of [64, 2]


@gluon.jit
def produce(
    g: Gemm,
    ring: Ring,
    notes: gl.shared_memory_descriptor,
    tile: Tile,
    a_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
) -> None:
    SPANS: gl.constexpr = (tile.COLUMN_TILES + tile.SPAN - 1) // tile.SPAN
    at = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    tile_count, claimed = gl.load(g.plan.counters), g.plan.counters + tile.COUNTER
    item, nth, ready = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    while item < tile_count * SPANS:
        entry = load_entry(g.plan, item // SPANS, tile_count)
        span = in_bands(entry, item, SPANS, tile.BAND, g.plan.BLOCK_M)
        # A leader reports in its last two waves.
        late = item + 2 * gl.num_programs(0) >= tile_count * SPANS
        progress = gl.where(late, band_start(entry, tile.BAND, g.plan.BLOCK_M), 0)
        start = span.column_tile * tile.SPAN
        for n in range(gl.minimum(tile.COLUMN_TILES - start, tile.SPAN) if tile.SPAN > 1 else 1):
            work = Work(span.expert, span.first, span.rows, start + n)
            # A block's first pair gets its weights ahead of all that its rows wait for.
            paired, ahead = work.rows <= tile.PAIRED_ROWS, nth == 0
            if tile.PAIRED_ROWS and paired & ahead:
                _open(g, ring, tile, w_map, (at.stage, advance(at, tile).stage), work, 0)
            if tile.LEADERS:
                ready = relay.wait_for(g.plan, work.first, ready, tile.LEADERS)
            announce(notes, nth, work)
            if tile.PAIRED_ROWS and paired:
                at = _fill(g, ring, tile, (a_map, w_map), at, work, progress, ahead, STEP=2)
            else:
                at = _fill(g, ring, tile, (a_map, w_map), at, work, progress, ahead, STEP=1)
            nth += 1
        item = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
    announce(notes, nth, Work(0, 0, 0, 0))  # a tile of no rows ends the consumers


@gluon.jit
def _fill(
    g: Gemm,
    ring: Ring,
    tile: Tile,
    maps: gl.tuple,
    at: Cursor,
    work: Work,
    progress: gl.tensor,
    ahead: gl.tensor,
    STEP: gl.constexpr,
) -> Cursor:
    """All the stages of a tile, STEP at a time. Returns the place in the ring afterwards.

    A leader reports `progress` on the way, unless that is 0. If `ahead`, a first pair is open.
    """
    TALL: gl.constexpr = _may_be_tall(STEP, tile.PAIRED_ROWS)
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, _BY_ROW))[:, None]
    lane += gl.arange(0, 2, gl.SliceLayout(0, _BY_ROW))[None, :] * ROWS
    # One load for each thread. The eight that its copies need would wait for each other.
    sources, halves = source_rows(g, work, lane), ()
    if g.access.GATHER:
        halves = gl.convert_layout(sources, _pairs_layout(tile.K * tile.ITEM_BYTES)).split()
    for k in range(0, g.w.INNER, STEP * tile.K):
        stages = (at.stage,) if STEP == 1 else (at.stage, advance(at, tile).stage)
        if STEP == 1 or (k > 0) | ~ahead:
            _open(g, ring, tile, maps[1], stages, work, k)
        for n in gl.static_range(STEP):
            inner = k + n * tile.K
            _complete(g, ring, tile, maps[0], at.stage, work, inner, sources, halves, TALL)
            # Both consumers have freed this tile's first stage, and so have stored the tile before.
            if tile.LEADS and (inner == tile.STAGES * tile.K) & (progress > 0):
                relay.report(g.plan, progress)
            at = advance(at, tile)
    return at


@gluon.constexpr_function
def _may_be_tall(step: int, paired_rows: int) -> bool:
    """Whether a tile whose stages open `step` at a time can have a lower half."""
    return step == 1 or paired_rows > ROWS.value


@gluon.jit
def _open(
    g: Gemm,
    ring: Ring,
    tile: Tile,
    w_map: tma.tensor_descriptor,
    stages: gl.tuple,
    work: Work,
    k: gl.tensor,
) -> None:
    """Once the stages are free, load their weights. Their barriers expect the rows' TMA too.

    Memory is quicker if two adjacent lines of a channel are requested together, as by a pair.
    """
    ROW_BYTES: gl.constexpr = tile.K * tile.ITEM_BYTES
    for n in gl.static_range(len(stages)):
        wait_until_free(stages[n])
        full = ring.full.index(stages[n])
        if g.access.GATHER:
            mbarrier.expect(full, 2 * tile.N * ROW_BYTES)
        elif not _may_be_tall(len(stages), tile.PAIRED_ROWS):
            mbarrier.expect(full, (2 * tile.N + ROWS) * ROW_BYTES)
        else:
            mbarrier.expect(full, (2 * tile.N + ROWS) * ROW_BYTES, pred=work.rows <= ROWS)
            mbarrier.expect(full, (2 * tile.N + 2 * ROWS) * ROW_BYTES, pred=work.rows > ROWS)
    for panel in gl.static_range(2):
        column = work.column_tile * tile.WIDTH + panel * tile.RIGHT
        row = work.expert * tile.EXPERT_ROWS + stored_row(g.w, panel * (g.w.PARTS - 1), column)
        for n in gl.static_range(len(stages)):
            buffer = ring.w.index(stages[n]).slice(panel * tile.N, tile.N)
            tma_load(w_map, [row, k + n * tile.K], ring.full.index(stages[n]), buffer)


@gluon.jit
def _complete(
    g: Gemm,
    ring: Ring,
    tile: Tile,
    a_map: tma.tensor_descriptor,
    stage: gl.tensor,
    work: Work,
    k: gl.tensor,
    sources: gl.tensor,
    halves: gl.tuple,
    TALL: gl.constexpr,
) -> None:
    """The rows and scales of an open stage. Only a tile that may be TALL has a lower half."""
    full = ring.full.index(stage)
    upper, lower = ring.a.index(2 * stage), ring.a.index(2 * stage + 1)
    if not g.access.GATHER:
        tma_load(a_map, [work.first, k], full, upper)
        if TALL:
            tma_load(a_map, [work.first + ROWS, k], full, lower, pred=work.rows > ROWS)
    if g.a.GROUP:
        gl.static_assert(tile.K <= g.a.GROUP, "a stage must lie under one scale")
        copy_async(ring.a_scales.index(stage), row_scale_pointer(g.a, sources, k))
    if g.w.SCALE_INNER:
        _copy_block_scales(g, ring, tile, stage, work, k)
    if g.access.GATHER:
        _gather(g, upper, halves[0], work.rows, k)
        if TALL and work.rows > ROWS:
            _gather(g, lower, halves[1], work.rows - ROWS, k)
    if tile.COPIES:
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _copy_block_scales(
    g: Gemm, ring: Ring, tile: Tile, stage: gl.tensor, work: Work, k: gl.tensor
) -> None:
    gl.static_assert(tile.K <= g.w.SCALE_INNER, "a stage must lie under one scale")
    block = gl.arange(0, 2 * tile.BLOCKS, gl.BlockedLayout([1], [32], [4], [0]))
    panel, column = block // tile.BLOCKS, work.column_tile * tile.WIDTH
    channel = column + panel * tile.RIGHT + block % tile.BLOCKS * (tile.N // tile.BLOCKS)
    pointers = sum_scale_pointer(g.w, work.expert, panel * (g.w.PARTS - 1), channel, k)
    copy_async(ring.w_scales.index(stage), pointers)


@gluon.constexpr_function
def _copy_layout(row_bytes: int, item_bytes: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes at a time."""
    runs = row_bytes // 16
    return gl.BlockedLayout([1, 16 // item_bytes], [32 // runs, runs], [4, 1], [1, 0])


@gluon.constexpr_function
def _pairs_layout(row_bytes: int) -> gl.SliceLayout:
    """Of [64, 2]: a thread has both values of each row from which it copies."""
    runs = row_bytes // 16
    return gl.SliceLayout(
        1, gl.BlockedLayout([1, 1, 2], [32 // runs, runs, 1], [4, 1, 1], [2, 1, 0])
    )


@gluon.jit
def _gather(
    g: Gemm, buffer: gl.shared_memory_descriptor, rows: gl.tensor, count: gl.tensor, k: gl.tensor
) -> None:
    ITEM_BYTES: gl.constexpr = buffer.dtype.primitive_bitwidth // 8
    COPY: gl.constexpr = _copy_layout(buffer.shape[1] * ITEM_BYTES, ITEM_BYTES)
    rows = gl.convert_layout(rows, gl.SliceLayout(1, COPY), assert_trivial=True)
    inner = k + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPY))[None, :]
    mask = gl.arange(0, ROWS, gl.SliceLayout(1, COPY))[:, None] < count
    if g.w.INNER % buffer.shape[1]:
        mask = mask & (inner < g.w.INNER)
    copy_async(buffer, row_pointers(g.a, rows)[:, None] + inner, mask)
