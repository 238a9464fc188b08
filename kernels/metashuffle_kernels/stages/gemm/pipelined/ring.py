"""The ring of stages in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

ROWS = gl.constexpr(64)  # of one consumer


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
    COUNTER: gl.constexpr  # the plan's counter from which blocks claim tiles


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # [2·STAGES, 64, K]: a stage's rows, by half
    w: gl.shared_memory_descriptor  # [STAGES, 2·N, K]
    full: gl.shared_memory_descriptor  # [STAGES] barriers: the stage's data has arrived
    free: gl.shared_memory_descriptor  # [STAGES] barriers: both consumers are done with it


class Cursor(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor  # of the stage's barriers; it flips in each round


@gluon.jit
def new_ring(tile: Tile, w_map: tma.tensor_descriptor) -> Ring:
    ring = Ring(
        gl.allocate_shared_memory(w_map.dtype, [2 * tile.STAGES, ROWS, tile.K], w_map.layout),
        gl.allocate_shared_memory(w_map.dtype, [tile.STAGES, 2 * tile.N, tile.K], w_map.layout),
        gl.allocate_shared_memory(gl.int64, [tile.STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [tile.STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(tile.STAGES):
        mbarrier.init(ring.full.index(stage), count=tile.ARRIVALS)
        mbarrier.init(ring.free.index(stage), count=2)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def advance(at: Cursor, tile: Tile) -> Cursor:
    wraps = at.stage == tile.STAGES - 1
    return Cursor(gl.where(wraps, 0, at.stage + 1), gl.where(wraps, at.phase ^ 1, at.phase))


@gluon.jit
def before(at: Cursor, tile: Tile) -> gl.tensor:
    return gl.where(at.stage == 0, tile.STAGES, at.stage) - 1
