"""From a consumer's sums, [channels, rows], to the rows of the output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.formats.codes import load_groups
from metashuffle_kernels.formats.tiles import stored_row
from metashuffle_kernels.stages.gemm.epilogue import Outputs, channel_factor, finish
from metashuffle_kernels.stages.gemm.grouped import along, outputs, write
from metashuffle_kernels.stages.gemm.packed.ring import Job, place_of, swizzled
from metashuffle_kernels.stages.route.plan import Work
from metashuffle_kernels.stages.rows.interleave import interleaved


@gluon.jit
def rows_of(job: Job, work: Work, FIRST: gl.constexpr, COUNT: gl.constexpr) -> Outputs:
    """What `store` needs to know of some rows, at a register or two for all of them."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 1], [32, 1], [4, 1], [1, 0]))
    return outputs(job.g, work, FIRST + gl.arange(0, COUNT, LAYOUT))


@gluon.jit
def prefetch(job: Job, expert: gl.tensor, column: gl.tensor) -> None:
    """Have what `store` will read of these channels brought near, while they are multiplied."""
    thread = gl.arange(0, 2 * job.tile.SHARE, gl.BlockedLayout([1], [32], [4], [0]))
    part, first = place_of(job, thread // job.tile.SHARE)
    channel = gl.minimum(column + first + thread % job.tile.SHARE, job.g.w.CHANNELS - 1)
    row = stored_row(job.g.w, part, channel)
    if job.g.w.bias is not None:
        _prefetch(job.g.w.bias + (expert * job.g.w.BIAS_STRIDE + row))
    if job.units.data is not None:
        _prefetch(job.units.data + (expert * job.units.EXPERT_STRIDE + row))


@gluon.jit
def _prefetch(pointers: gl.tensor) -> None:
    PTX: gl.constexpr = "prefetch.global.L1 [$1];"
    gl.inline_asm_elementwise(PTX, "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@gluon.jit
def store(job: Job, rows: Outputs, column: gl.tensor, left: gl.tensor, right: gl.tensor) -> None:
    """A consumer's shares of both panels, the first of which starts at `column`."""
    left, right = left.permute(1, 0), right.permute(1, 0)
    RUN: gl.constexpr = 128 // job.g.out.data.dtype.element_ty.primitive_bitwidth
    LANES: gl.constexpr = job.tile.SHARE // RUN
    WIDE: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [4, 1], [1, 0])
    if job.g.out.scale is not None:  # a row's largest value is then found within a warp
        left, right = _transposed(left, WIDE), _transposed(right, WIDE)
    by_row, weight = _by_row(rows.by_row, left), _by_row(rows.weight, left)
    delta = _by_row(rows.delta, left)
    targets = gl.convert_layout(gl.where(rows.live, rows.rows, -1), gl.SliceLayout(1, WIDE))
    sums = (left, right)
    for panel in gl.static_range(job.g.w.PARTS - 1, 2):
        first = column + place_of(job, panel)[1]
        columns = first + gl.arange(0, job.tile.SHARE, gl.SliceLayout(0, left.type.layout))
        live = (targets >= 0) & (first < job.g.w.CHANNELS)
        at = Outputs(rows.expert, targets, live, by_row, weight, delta)
        gate = (left, _by_channel(job, rows.expert, 0, columns))
        up = (sums[panel], _by_channel(job, rows.expert, job.g.w.PARTS - 1, columns))
        values = finish(job.g, at, first, columns[None, :], gate, up)
        if job.tile.INTERLEAVE:
            values = interleaved(values, values.dtype)
        if job.g.out.scale is None:
            values = _transposed(values, WIDE)
        columns = first + gl.arange(0, job.tile.SHARE, gl.SliceLayout(0, WIDE))
        write(job.g, targets, columns, values, live)


@gluon.jit
def _transposed(values: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Left to convert the layout itself, the compiler takes up to sixteen rounds of barriers."""
    SHARED: gl.constexpr = swizzled(values.shape[1], values.dtype.primitive_bitwidth)
    return gl.allocate_shared_memory(values.dtype, values.shape, SHARED, values).load(LAYOUT)


@gluon.jit
def _by_row(factor: gl.tensor, like: gl.tensor) -> gl.tensor:
    if len(factor.shape) > 0:
        ROWS: gl.constexpr = gl.SliceLayout(1, like.type.layout)
        factor = gl.convert_layout(factor.reshape(like.shape[0]), ROWS)[:, None]
    return factor


@gluon.jit
def _by_channel(job: Job, expert: gl.tensor, part: gl.constexpr, columns: gl.tensor) -> gl.tensor:
    factor = channel_factor(job.g.w, expert, part, columns)
    if job.units.data is not None:
        row = stored_row(job.g.w, part, columns)
        factor *= load_groups(job.units, expert, (0, row), (0, 0), columns < job.g.w.CHANNELS)
    return along(factor, 1)
