"""The warpgroup that claims spans and loads their operands.

It has to be quicker than memory, and Gluon puts a barrier between any two operations on shared
memory. So a step has as few of them as can be.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from metashuffle_kernels.formats.tiles import stored_row
from metashuffle_kernels.stages.gemm import handover
from metashuffle_kernels.stages.gemm.gluon_names import copy_async, tma_load
from metashuffle_kernels.stages.gemm.grouped import source_rows
from metashuffle_kernels.stages.gemm.packed.ring import Job, Ring, columns_of, place_of
from metashuffle_kernels.stages.gemm.packed.tables import load_tables, store_tables
from metashuffle_kernels.stages.gemm.pipelined.ring import Cursor, advance
from metashuffle_kernels.stages.operands import row_pointers
from metashuffle_kernels.stages.route.plan import Work, load_work

_BATCH = gl.constexpr(4)  # steps


@gluon.jit
def produce(
    job: Job, ring: Ring, a_map: tma.tensor_descriptor, w_map: tma.tensor_descriptor
) -> None:
    at, tile_count = Cursor(gl.to_tensor(0), gl.to_tensor(0)), gl.load(job.g.plan.counters)
    work = _find(job, gl.program_id(0), tile_count)
    while work.rows > 0:
        following = work
        for boxes in gl.static_range(1, job.tile.BOXES + 1):
            if (work.rows > job.tile.BOX) == (boxes == 2):
                at, following = _span(job, ring, (a_map, w_map), at, work, tile_count, boxes)
        work = following
    handover.wait_until_read(at.stage)
    ring.notes.index(at.stage).store(handover.as_note(work))  # no rows, which ends the consumers
    handover.mark_written(at.stage)


@gluon.jit
def _find(job: Job, nth: gl.tensor, tile_count: gl.tensor) -> Work:
    SPANS: gl.constexpr = (job.g.w.CHANNELS - 1) // (job.tile.SPAN * job.tile.WIDTH) + 1
    work = load_work(job.g.plan, nth, tile_count, SPANS, job.tile.BAND)
    if SPANS == 1:
        # Column tile 0, but not as a constant, which would leave dead steps in `_span`.
        work = Work(work.expert, work.first, work.rows, gl.minimum(work.rows, 0))
    return work


@gluon.jit
def _span(
    job: Job,
    ring: Ring,
    maps: gl.tuple,
    at: Cursor,
    work: Work,
    tile_count: gl.tensor,
    BOXES: gl.constexpr,
) -> tuple[Cursor, Work]:
    """Fill the stages of a span, and claim the next.

    The producer waits longer for a load of its own than a stage lasts. So it makes them once for a
    batch of steps, all together: the tables, its claim, and a batch later the work that it got.
    """
    column, tiles = columns_of(job, work)
    following, claimed, steps = work, gl.to_tensor(0), tiles * job.tile.STEPS
    sources = _sources(job, work, BOXES) if job.g.access.GATHER else ()
    for first in range(0, steps, _BATCH):
        tables: gl.tuple = ()
        for n in gl.static_range(_BATCH):
            tables += (load_tables(job, work, *_locate(job, column, first + n)),)
        if first == gl.maximum((steps - 1) // _BATCH - 1, 0) * _BATCH:
            claimed = gl.atomic_add(job.g.plan.counters + job.tile.COUNTER, 1, sem="relaxed")
        if first + _BATCH >= steps:
            following = _find(job, gl.num_programs(0) + claimed, tile_count)
        for n in gl.static_range(_BATCH):
            if first + n < steps:
                place = _locate(job, column, first + n)
                handover.wait_until_read(at.stage)
                _start_copies(job, ring, maps, at.stage, work, *place, BOXES)
                if job.g.access.GATHER:
                    _gather(job, ring, at.stage, work, sources, place[1])
                store_tables(job, ring, at.stage, tables[n])
                if n == 0 and first == 0:
                    ring.notes.index(at.stage).store(handover.as_note(work))
                handover.mark_written(at.stage)
                at = advance(at, job.tile)
    return at, following


@gluon.jit
def _locate(job: Job, column: gl.tensor, nth: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """For the nth step of a span that starts at `column`: its tile's column, and its step there."""
    tile = (nth.to(gl.uint32) // job.tile.STEPS).to(gl.int32)
    return column + tile * job.tile.WIDTH, nth - tile * job.tile.STEPS


@gluon.jit
def _start_copies(
    job: Job,
    ring: Ring,
    maps: gl.tuple,
    stage: gl.tensor,
    work: Work,
    column: gl.tensor,
    step: gl.tensor,
    BOXES: gl.constexpr,
) -> None:
    """What TMA brings: the quads, and the rows unless they are gathered."""
    BOX_BYTES: gl.constexpr = job.tile.BOX * job.tile.STEP * ring.rows.dtype.primitive_bitwidth // 8
    COPIED: gl.constexpr = 0 if job.g.access.GATHER else BOXES
    full = ring.full.index(stage)
    mbarrier.expect(full, job.tile.PANEL * job.tile.STEP + COPIED * BOX_BYTES)
    for panel in gl.static_range(2):
        part, first = place_of(job, panel)
        row = work.expert * (job.g.w.PARTS * job.g.w.CHANNELS)
        row += stored_row(job.g.w, part, column + first)
        tma_load(
            maps[1], [row, step * (job.tile.STEP // 4)], full, ring.quads.index(2 * stage + panel)
        )
    for box in gl.static_range(COPIED):
        buffer = ring.rows.index(job.tile.BOXES * stage + box)
        tma_load(maps[0], [work.first + box * job.tile.BOX, step * job.tile.STEP], full, buffer)


@gluon.constexpr_function
def _copy_layout(bits: int) -> gl.BlockedLayout:
    """A thread copies 16 bytes at a time, and eight threads a cache line."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _sources(job: Job, work: Work, BOXES: gl.constexpr) -> gl.tuple:
    """The rows of the input that a tile gathers, box by box."""
    COPY: gl.constexpr = _copy_layout(job.g.a.data.dtype.element_ty.primitive_bitwidth)
    lane = gl.arange(0, job.tile.BOX, gl.SliceLayout(1, COPY))
    sources: gl.tuple = ()
    for box in gl.static_range(BOXES):
        sources += (source_rows(job.g, work, lane + box * job.tile.BOX),)
    return sources


@gluon.jit
def _gather(
    job: Job, ring: Ring, stage: gl.tensor, work: Work, sources: gl.tuple, step: gl.tensor
) -> None:
    COPY: gl.constexpr = _copy_layout(ring.rows.dtype.primitive_bitwidth)
    lane = gl.arange(0, job.tile.BOX, gl.SliceLayout(1, COPY))[:, None]
    inner = gl.arange(0, job.tile.STEP, gl.SliceLayout(0, COPY))[None, :]
    for box in gl.static_range(len(sources)):
        mask = lane + box * job.tile.BOX < work.rows
        if job.g.w.INNER % job.tile.STEP:
            mask &= inner < job.g.w.INNER - step * job.tile.STEP
        pointers = row_pointers(job.g.a, sources[box])[:, None] + step * job.tile.STEP + inner
        copy_async(
            ring.rows.index(job.tile.BOXES * stage + box), pointers, mask, cache_modifier=".cg"
        )
    async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
