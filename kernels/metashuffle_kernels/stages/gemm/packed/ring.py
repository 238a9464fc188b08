"""The shape of a tile, and the ring of stages in shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from metashuffle_kernels.formats.codes import Codes, Groups
from metashuffle_kernels.stages.gemm import handover
from metashuffle_kernels.stages.gemm.grouped import Gemm
from metashuffle_kernels.stages.route.plan import Work


class Tile(NamedTuple):
    PANEL: gl.constexpr  # channels
    SHARE: gl.constexpr  # those of one consumer
    STEP: gl.constexpr  # the inner values of a stage
    BOX: gl.constexpr  # the rows that are loaded together, and that one product takes at most
    BOXES: gl.constexpr  # 1 or 2
    WIDTH: gl.constexpr  # of the output that a tile's two panels give
    GROUPS: gl.constexpr  # of a channel in one step
    STEPS: gl.constexpr
    STAGES: gl.constexpr
    BAND: gl.constexpr
    SPAN: gl.constexpr
    COUNTER: gl.constexpr  # the plan's counter from which blocks claim spans
    INTERLEAVE: gl.constexpr  # the output, for the next GEMM


class Job(NamedTuple):
    g: Gemm
    codes: Codes
    units: Groups  # in FP8, a channel's weights are counted in its unit; see `rows.units`
    tile: Tile


class Ring(NamedTuple):
    quads: gl.shared_memory_descriptor  # [2·STAGES, PANEL, STEP/4] int16
    rows: gl.shared_memory_descriptor  # [BOXES·STAGES, BOX, STEP]
    scales: gl.shared_memory_descriptor  # [STAGES, 2·PANEL, GROUPS], 16-bit floats
    zeros: gl.shared_memory_descriptor  # likewise
    notes: gl.shared_memory_descriptor  # a span's first stage has its `Work`
    full: gl.shared_memory_descriptor  # [STAGES] barriers: the quads and rows have arrived


@gluon.constexpr_function
def swizzled(columns: int, bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * bits // 8, 128), element_bitwidth=bits)


@gluon.jit
def new_ring(job: Job, tile: Tile, w_map: tma.tensor_descriptor, GATHERS: gl.constexpr) -> Ring:
    gl.static_assert(tile.STAGES <= handover.SLOTS)
    OPERAND: gl.constexpr = job.g.a.data.dtype.element_ty
    DECODED: gl.constexpr = gl.bfloat16 if OPERAND.is_bf16() else gl.float16
    ROWS: gl.constexpr = swizzled(tile.STEP, OPERAND.primitive_bitwidth)
    ring = Ring(
        gl.allocate_shared_memory(
            gl.int16, [2 * tile.STAGES, tile.PANEL, tile.STEP // 4], w_map.layout
        ),
        gl.allocate_shared_memory(OPERAND, [tile.BOXES * tile.STAGES, tile.BOX, tile.STEP], ROWS),
        _new_table(job.codes.scale, tile, DECODED),
        _new_table(job.codes.zero, tile, DECODED),
        handover.new_notes(),
        gl.allocate_shared_memory(gl.int64, [tile.STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(tile.STAGES):
        mbarrier.init(ring.full.index(stage), count=1 + handover.THREADS * GATHERS)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def _new_table(table: Groups, tile: Tile, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    CHANNELS: gl.constexpr = 1 if table.data is None else 2 * tile.PANEL
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.allocate_shared_memory(DTYPE, [tile.STAGES, CHANNELS, tile.GROUPS], PLAIN)


@gluon.jit
def columns_of(job: Job, work: Work) -> tuple[gl.tensor, gl.tensor]:
    """The first column of a span, and its tiles."""
    first = work.column_tile * (job.tile.SPAN * job.tile.WIDTH)
    return first, gl.minimum(gl.cdiv(job.g.w.CHANNELS - first, job.tile.WIDTH), job.tile.SPAN)


@gluon.jit
def place_of(job: Job, panel: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The part that a panel belongs to, and its first column in the tile."""
    return panel % job.g.w.PARTS, panel // job.g.w.PARTS * job.tile.PANEL
