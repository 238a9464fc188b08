"""A stage's scales and zero points, from global memory to the stage."""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.formats.codes import load_groups
from metashuffle_kernels.formats.tiles import as_float32, stored_row
from metashuffle_kernels.stages.gemm.packed.ring import Job, Ring, place_of
from metashuffle_kernels.stages.route.plan import Work


@gluon.constexpr_function
def _layout(groups: int, stride: int) -> gl.BlockedLayout:
    """A thread has as many groups as the channels' stride lets it load at once."""
    run = math.gcd(groups, stride)
    return gl.BlockedLayout([1, run], [32 * run // groups, groups // run], [4, 1], [1, 0])


@gluon.jit
def load_tables(job: Job, work: Work, column: gl.tensor, step: gl.tensor) -> gl.tuple:
    """A step's scales and zero points, and their channels' units."""
    GROUPS: gl.constexpr = job.tile.GROUPS
    ALL_GROUPS: gl.constexpr = job.g.w.INNER // job.codes.GROUP
    LAYOUT: gl.constexpr = _layout(GROUPS, job.codes.scale.CHANNEL_STRIDE)
    index = gl.arange(0, 2 * job.tile.PANEL, gl.SliceLayout(1, LAYOUT))[:, None]
    part, first = place_of(job, index // job.tile.PANEL)
    channel = first + index % job.tile.PANEL
    row, exists = stored_row(job.g.w, part, channel), channel < job.g.w.CHANNELS - column
    group = gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :]
    start = step * GROUPS if ALL_GROUPS > 1 else 0
    inside = exists & (group < ALL_GROUPS - start) if ALL_GROUPS % GROUPS else exists
    return (
        load_groups(job.codes.scale, work.expert, (column, row), (start, group), inside),
        load_groups(job.codes.zero, work.expert, (column, row), (start, group), inside),
        load_groups(job.units, work.expert, (column, row), (0, 0), exists),
    )


@gluon.jit
def store_tables(job: Job, ring: Ring, stage: gl.tensor, tables: gl.tuple) -> None:
    scales, zeros, units = tables
    if job.codes.scale.data is not None:
        if job.units.data is not None:
            scales = as_float32(scales) * _reciprocal(units)
        elif scales.dtype != ring.scales.dtype:
            scales = as_float32(scales)
        ring.scales.index(stage).store(scales.to(ring.scales.dtype))
    if job.codes.zero.data is not None:
        ring.zeros.index(stage).store(zeros.to(ring.zeros.dtype))


@gluon.jit
def _reciprocal(power_of_two: gl.tensor) -> gl.tensor:
    return (0x7F000000 - power_of_two.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
