"""From a panel in shared memory to the left operand of a product. No value changes threads."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from metashuffle_kernels.stages.gemm.packed.ring import Job, Ring
from metashuffle_kernels.stages.rows.interleave import interleaved


@gluon.constexpr_function
def _fragments(channels: int, width: int) -> gl.BlockedLayout | gl.DotOperandLayout:
    """As a product wants its left operand: four threads take turns of `width` inner values."""
    if channels < 64:
        return gl.BlockedLayout([1, width], [8, 4], [4, 1], [1, 0])
    return gl.DotOperandLayout(0, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]), width)


@gluon.jit
def read_share(
    job: Job, ring: Ring, stage: gl.tensor, PANEL_INDEX: gl.constexpr, ME: gl.constexpr
) -> gl.tuple:
    """For each *line*, 128 bytes of the rows: the quads, and each quad's scale and zero point."""
    FIRST: gl.constexpr = PANEL_INDEX * job.tile.PANEL + ME * job.tile.SHARE
    quads = ring.quads.index(2 * stage + PANEL_INDEX).slice(ME * job.tile.SHARE, job.tile.SHARE)
    quads = quads.load(_fragments(job.tile.SHARE, 2))
    scales, zeros = quads, quads  # unless there are some
    if job.codes.scale.data is not None:
        scales = _by_quad(ring.scales.index(stage).slice(FIRST, job.tile.SHARE), quads)
    if job.codes.zero.data is not None:
        zeros = _by_quad(ring.zeros.index(stage).slice(FIRST, job.tile.SHARE), quads)
    return _cut((quads, scales, zeros), 256 // ring.rows.dtype.primitive_bitwidth)


@gluon.jit
def _cut(tensors: gl.tuple, LENGTH: gl.constexpr) -> gl.tuple:
    """Cut tensors of one shape into pieces of LENGTH columns, and give those piece by piece."""
    if tensors[0].shape[1] == LENGTH:
        pieces = (tensors,)
    else:
        halves = [_halves(each) for each in tensors]
        pieces = _cut([each[0] for each in halves], LENGTH)
        pieces += _cut([each[1] for each in halves], LENGTH)
    return pieces


@gluon.jit
def _by_quad(table: gl.shared_memory_descriptor, quads: gl.tensor) -> gl.tensor:
    grouped = quads.reshape(table.shape[0], table.shape[1], quads.shape[1] // table.shape[1])
    values = table.load(gl.SliceLayout(2, grouped.type.layout))
    values = values[:, :, None].broadcast_to(grouped.shape).reshape(quads.shape)
    return gl.convert_layout(values, quads.type.layout, assert_trivial=True)


@gluon.jit
def _halves(values: gl.tensor) -> gl.tuple:
    early, late = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
    early = gl.convert_layout(early, values.type.layout, assert_trivial=True)
    return early, gl.convert_layout(late, values.type.layout, assert_trivial=True)


@gluon.jit
def decode(job: Job, ring: Ring, line: gl.tuple) -> gl.tensor:
    """A line's weights in the rows' dtype, interleaved."""
    quads, scales, zeros = line
    if job.codes.zero.data is None:
        values = job.codes.EXPAND.value.function(quads, None, ring.scales.dtype)
    else:
        values = job.codes.EXPAND.value.function(quads, zeros, ring.scales.dtype)
    if job.codes.scale.data is not None:
        values = [_times(each, scales) for each in values]
    first, second, third, fourth = values
    weights = gl.join(gl.join(first, third), gl.join(second, fourth))
    weights = weights.reshape(job.tile.SHARE, 4 * quads.shape[1])
    OPERAND: gl.constexpr = ring.rows.dtype
    LEFT: gl.constexpr = _fragments(job.tile.SHARE, 32 // OPERAND.primitive_bitwidth)
    return gl.convert_layout(interleaved(weights, OPERAND), LEFT, assert_trivial=True).to(OPERAND)


@gluon.jit
def _times(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Two at a time, which the compiler does not always see for itself."""
    PTX: gl.constexpr = (
        "mul.rn.bf16x2 $0, $1, $2;" if a.dtype.is_bf16() else "mul.rn.f16x2 $0, $1, $2;"
    )
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], a.dtype, is_pure=True, pack=2)
