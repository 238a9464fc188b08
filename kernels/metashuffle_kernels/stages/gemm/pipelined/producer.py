"""The warpgroup that claims tiles and loads their operands."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from metashuffle_kernels.formats.tiles import stored_row
from metashuffle_kernels.stages.gemm.gluon_names import copy_async, tma_load
from metashuffle_kernels.stages.gemm.grouped import Gemm, source_rows
from metashuffle_kernels.stages.gemm.pipelined.notes import announce
from metashuffle_kernels.stages.gemm.pipelined.ring import ROWS, Cursor, Ring, Tile, advance
from metashuffle_kernels.stages.operands import row_pointers
from metashuffle_kernels.stages.route.plan import Work, load_work


@gluon.jit
def produce(
    g: Gemm,
    ring: Ring,
    notes: gl.shared_memory_descriptor,
    tile: Tile,
    a_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
) -> None:
    ROW_BYTES: gl.constexpr = tile.K * tile.ITEM_BYTES
    RUNS: gl.constexpr = ROW_BYTES // 16  # of one row, each copied by one thread
    COPY: gl.constexpr = gl.BlockedLayout([1, tile.K // RUNS], [32 // RUNS, RUNS], [4, 1], [1, 0])
    lane = gl.arange(0, ROWS, gl.SliceLayout(1, COPY))
    inner = gl.arange(0, tile.K, gl.SliceLayout(0, COPY))[None, :]
    at = Cursor(gl.to_tensor(0), gl.to_tensor(1))  # every stage starts out free
    tile_count, claimed = gl.load(g.plan.counters), g.plan.counters + tile.COUNTER
    item, nth = gl.program_id(0), gl.to_tensor(0)
    while item < tile_count * tile.COLUMN_TILES:
        work = load_work(g.plan, item, tile_count, tile.COLUMN_TILES, tile.BAND)
        announce(notes, nth, work)
        w_row, column = work.expert * tile.EXPERT_ROWS, work.column_tile * tile.WIDTH
        left = w_row + stored_row(g.w, 0, column)
        right = w_row + stored_row(g.w, g.w.PARTS - 1, column + tile.RIGHT)
        if a_map is None:
            upper, lower = source_rows(g, work, lane), source_rows(g, work, lane + ROWS)
        for k in range(0, g.w.INNER, tile.K):
            full, panels = ring.full.index(at.stage), ring.w.index(at.stage)
            a_upper, a_lower = ring.a.index(2 * at.stage), ring.a.index(2 * at.stage + 1)
            mbarrier.wait(ring.free.index(at.stage), at.phase)
            if a_map is None:
                mbarrier.expect(full, 2 * tile.N * ROW_BYTES)
            else:
                mbarrier.expect(full, (2 * tile.N + ROWS) * ROW_BYTES, pred=work.rows <= ROWS)
                mbarrier.expect(full, (2 * tile.N + 2 * ROWS) * ROW_BYTES, pred=work.rows > ROWS)
            tma_load(w_map, [left, k], full, panels.slice(0, tile.N))
            tma_load(w_map, [right, k], full, panels.slice(tile.N, tile.N))
            if a_map is None:
                _gather(g, a_upper, upper, lane < work.rows, k + inner)
                if work.rows > ROWS:
                    _gather(g, a_lower, lower, ROWS + lane < work.rows, k + inner)
                async_copy.mbarrier_arrive(full, increment_count=False)
            else:
                tma_load(a_map, [work.first, k], full, a_upper)
                tma_load(a_map, [work.first + ROWS, k], full, a_lower, pred=work.rows > ROWS)
            at = advance(at, tile)
        item = gl.num_programs(0) + gl.atomic_add(claimed, 1, sem="relaxed")
        nth += 1
    announce(notes, nth, Work(0, 0, 0, 0))  # a tile of no rows ends the consumers


@gluon.jit
def _gather(
    g: Gemm, buffer: gl.shared_memory_descriptor, rows: gl.tensor, live: gl.tensor, inner: gl.tensor
) -> None:
    pointers, mask = row_pointers(g.a, rows)[:, None] + inner, live[:, None]
    if g.w.INNER % inner.shape[1]:
        mask = mask & (inner < g.w.INNER)
    copy_async(buffer, pointers, mask)
