"""The ring of stages in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from metashuffle_kernels.stages.gemm import handover
from metashuffle_kernels.stages.gemm.pipelined.notes import LAST_BARRIER

ROWS = gl.constexpr(64)  # of one consumer


class Tile(NamedTuple):
    N: gl.constexpr  # of one panel
    K: gl.constexpr
    STAGES: gl.constexpr
    BAND: gl.constexpr
    WIDTH: gl.constexpr  # of the output that a tile's two panels give
    RIGHT: gl.constexpr  # where the second panel's columns start in that output
    COLUMN_TILES: gl.constexpr
    SPAN: gl.constexpr  # the column tiles of one work item
    PAIRED_ROWS: gl.constexpr  # the most rows of a tile whose stages open in pairs; 0 if none do
    EXPERT_ROWS: gl.constexpr  # from one expert's weights to the next one's
    ITEM_BYTES: gl.constexpr
    BLOCKS: gl.constexpr  # the weights' scale blocks across one panel
    COPIES: gl.constexpr  # each thread of the producer copies some of a stage, besides TMA
    COUNTER: gl.constexpr  # the plan's counter from which blocks claim tiles
    LEADS: gl.constexpr  # in a `relay`
    LEADERS: gl.constexpr  # the blocks that it follows there, if any


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # [2·STAGES, 64, K]: a stage's rows, by half
    w: gl.shared_memory_descriptor  # [STAGES, 2·N, K]
    # Where scales change along the inner dimension, a stage has its own.
    a_scales: gl.shared_memory_descriptor  # [STAGES, 64, 2], by row and half
    w_scales: gl.shared_memory_descriptor  # [STAGES, 2·BLOCKS]
    full: gl.shared_memory_descriptor  # [STAGES] barriers: the stage's data has arrived


class Cursor(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor  # of the stage's barrier; it flips in each round


@gluon.jit
def new_ring(tile: Tile, w_map: tma.tensor_descriptor) -> Ring:
    gl.static_assert(LAST_BARRIER + tile.STAGES < handover.BARRIERS, "too many stages")
    BY_ROW: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        gl.allocate_shared_memory(w_map.dtype, [2 * tile.STAGES, ROWS, tile.K], w_map.layout),
        gl.allocate_shared_memory(w_map.dtype, [tile.STAGES, 2 * tile.N, tile.K], w_map.layout),
        gl.allocate_shared_memory(gl.float32, [tile.STAGES, ROWS, 2], BY_ROW),
        gl.allocate_shared_memory(gl.float32, [tile.STAGES, 2 * tile.BLOCKS], FLAT),
        gl.allocate_shared_memory(gl.int64, [tile.STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(tile.STAGES):
        mbarrier.init(ring.full.index(stage), count=1 + handover.THREADS * tile.COPIES)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def mark_free(stage: gl.tensor) -> None:
    handover.named_barrier("arrive", LAST_BARRIER + 1 + stage, WARPGROUPS=3)


@gluon.jit
def wait_until_free(stage: gl.tensor) -> None:
    """Until both consumers have marked it."""
    handover.named_barrier("sync", LAST_BARRIER + 1 + stage, WARPGROUPS=3)


@gluon.jit
def advance(at: Cursor, tile: Tile) -> Cursor:
    wraps = at.stage == tile.STAGES - 1
    return Cursor(gl.where(wraps, 0, at.stage + 1), gl.where(wraps, at.phase ^ 1, at.phase))
