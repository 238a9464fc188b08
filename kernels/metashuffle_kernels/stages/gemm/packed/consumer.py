"""The two warpgroups that decode and multiply."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from metashuffle_kernels.stages.gemm import handover
from metashuffle_kernels.stages.gemm.epilogue import Outputs
from metashuffle_kernels.stages.gemm.packed.decoder import decode, read_share
from metashuffle_kernels.stages.gemm.packed.results import prefetch, rows_of, store
from metashuffle_kernels.stages.gemm.packed.ring import Job, Ring, columns_of
from metashuffle_kernels.stages.gemm.pipelined.ring import Cursor, advance
from metashuffle_kernels.stages.route.plan import Work


@gluon.jit
def consume(job: Job, ring: Ring, ME: gl.constexpr) -> None:
    GRAIN: gl.constexpr = job.tile.BOX // 2  # of the heights
    for stage in gl.static_range(job.tile.STAGES):  # every stage starts out free
        handover.mark_read(gl.to_tensor(stage))
    at = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    handover.wait_until_written(at.stage, ME)
    work = handover.read_note(ring.notes, at.stage)
    while work.rows > 0:
        for height in gl.static_range(GRAIN, job.tile.BOXES * job.tile.BOX + 1, GRAIN):
            if (work.rows > height - GRAIN) & (work.rows <= height):
                at = _span(job, ring, at, work, ME, height)
        handover.wait_until_written(at.stage, ME)
        work = handover.read_note(ring.notes, at.stage)


@gluon.jit
def _span(
    job: Job, ring: Ring, at: Cursor, work: Work, ME: gl.constexpr, HEIGHT: gl.constexpr
) -> Cursor:
    """The consumer's share of a span. Returns its place in the ring afterwards."""
    zeros: gl.tuple = ()  # by box
    rows: gl.tuple = ()
    for row in gl.static_range(0, HEIGHT, job.tile.BOX):
        zeros += (_zeros(job, ring, min(HEIGHT - row, job.tile.BOX)),)
        rows += (rows_of(job, work, row, min(HEIGHT - row, job.tile.BOX)),)
    column, tiles = columns_of(job, work)
    for nth in range(tiles):
        left, right = zeros, zeros
        prefetch(job, work.expert, column + nth * job.tile.WIDTH + ME * job.tile.SHARE)
        for step in range(job.tile.STEPS):
            if nth + step > 0:  # the first was written when its note was read
                handover.wait_until_written(at.stage, ME)
            mbarrier.wait(ring.full.index(at.stage), at.phase)
            if job.tile.SHARE < 64:
                left = _narrow_step(job, ring, at.stage, left, ME)
            else:
                left, right = _wide_step(job, ring, at.stage, left, right, ME)
            handover.mark_read(at.stage)
            at = advance(at, job.tile)
        if job.tile.SHARE < 64:
            left, right = _by_panel(left[0])
        for box in gl.static_range(len(rows)):
            first = column + nth * job.tile.WIDTH + ME * job.tile.SHARE
            store(job, Outputs(*rows[box]), first, left[box], right[box])
    return at


@gluon.jit
def _zeros(job: Job, ring: Ring, ROWS: gl.constexpr) -> gl.tensor:
    DEPTH: gl.constexpr = 256 // ring.rows.dtype.primitive_bitwidth
    WGMMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, DEPTH])
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    return gl.zeros([64, ROWS], gl.float32, MMA if job.tile.SHARE < 64 else WGMMA)


@gluon.jit
def _narrow_step(
    job: Job, ring: Ring, stage: gl.tensor, sums: gl.tuple, ME: gl.constexpr
) -> gl.tuple:
    """Both panels in one product, in which they take turns of eight channels."""
    both = sums[0]
    LEFT: gl.constexpr = gl.DotOperandLayout(0, both.type.layout, k_width=2)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, both.type.layout, k_width=2)
    lines = (read_share(job, ring, stage, 0, ME), read_share(job, ring, stage, 1, ME))
    for line in gl.static_range(len(lines[0])):
        weights = gl.join(decode(job, ring, lines[0][line]), decode(job, ring, lines[1][line]))
        weights = weights.reshape(4, 8, 64, 2).permute(0, 3, 1, 2).reshape(64, 64)
        rows = ring.rows.index(stage).slice(0, both.shape[1]).slice(64 * line, 64, dim=1)
        rows = rows.permute((1, 0)).load(RIGHT)
        both = hopper.mma_v2(gl.convert_layout(weights, LEFT, assert_trivial=True), rows, both)
    return (both,)


@gluon.jit
def _by_panel(both: gl.tensor) -> gl.tuple:
    ROWS: gl.constexpr = both.shape[1]
    left, right = both.reshape(4, 2, 8, ROWS).permute(0, 2, 3, 1).reshape(32, ROWS, 2).split()
    return (left,), (right,)


@gluon.jit
def _wide_step(
    job: Job, ring: Ring, stage: gl.tensor, left: gl.tuple, right: gl.tuple, ME: gl.constexpr
) -> gl.tuple:
    """Line by line and panel by panel. A product runs while the next one's weights are decoded."""
    left_lines = read_share(job, ring, stage, 0, ME)
    right_lines = read_share(job, ring, stage, 1, ME)
    for line in gl.static_range(len(left_lines)):
        if line > 0:
            left = _finish(left, LATER=len(left))
        left = _start(job, ring, stage, line, decode(job, ring, left_lines[line]), left)
        if line > 0:
            right = _finish(right, LATER=len(left))
        right = _start(job, ring, stage, line, decode(job, ring, right_lines[line]), right)
    # Left in flight until the next stage, a product makes ptxas serialise them all.
    return _finish(left, LATER=0), _finish(right, LATER=0)


@gluon.jit
def _start(
    job: Job, ring: Ring, stage: gl.tensor, LINE: gl.constexpr, weights: gl.tensor, sums: gl.tuple
) -> gl.tuple:
    """One product for each box."""
    WIDTH: gl.constexpr = 32 // weights.dtype.primitive_bitwidth
    products: gl.tuple = ()
    for box in gl.static_range(len(sums)):
        left = gl.convert_layout(
            weights, gl.DotOperandLayout(0, sums[box].type.layout, WIDTH), assert_trivial=True
        )
        right = ring.rows.index(job.tile.BOXES * stage + box).slice(0, sums[box].shape[1])
        right = right.slice(LINE * weights.shape[1], weights.shape[1], dim=1).permute((1, 0))
        products += (hopper.warpgroup_mma(left, right, sums[box], is_async=True),)
    return products


@gluon.jit
def _finish(products: gl.tuple, LATER: gl.constexpr) -> gl.tuple:
    """Wait for all but the LATER products that were started last."""
    sums = hopper.warpgroup_mma_wait(LATER, deps=products)
    return sums if len(products) > 1 else (sums,)
