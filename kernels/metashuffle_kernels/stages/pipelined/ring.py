"""The ring of stages in shared memory, and the notes that describe each tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

ROWS = gl.constexpr(64)  # of one consumer
_NOTE = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))  # every thread has all four fields

_sync_warpgroup = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.8 renamed it.


class Tile(NamedTuple):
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


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # [2·STAGES, 64, K]: a stage's rows, by half
    w: gl.shared_memory_descriptor  # [STAGES, 2·N, K]
    notes: gl.shared_memory_descriptor  # [STAGES, 4]: expert, first position, rows, column tile
    full: gl.shared_memory_descriptor  # [STAGES] barriers: the stage's data has arrived
    free: gl.shared_memory_descriptor  # [STAGES] barriers: both consumers are done with it


@gluon.jit
def new_ring(tile: Tile, w_map: tma.tensor_descriptor) -> Ring:
    ring = Ring(
        gl.allocate_shared_memory(w_map.dtype, [2 * tile.STAGES, ROWS, tile.K], w_map.layout),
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
    return ring


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, tile: Tile) -> tuple[gl.tensor, gl.tensor]:
    wraps = stage == tile.STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def before(stage: gl.tensor, tile: Tile) -> gl.tensor:
    return gl.where(stage == 0, tile.STAGES, stage) - 1


@gluon.jit
def announce(
    ring: Ring,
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
def announced(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, ...]:
    mbarrier.wait(ring.full.index(stage), phase)
    note = ring.notes.index(stage).load(_NOTE)
    return _field(note, 0), _field(note, 1), _field(note, 2), _field(note, 3)


@gluon.jit
def _field(note: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 4, _NOTE) == INDEX, note, 0), axis=0)
