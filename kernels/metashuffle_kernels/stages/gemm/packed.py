"""The grouped GEMM for 4-bit weights on Hopper, in Gluon, with one warpgroup for each tile.

WGMMA takes its left operand from registers, so the weights go there, and the sums are [channels,
rows]. Codes are read as the checkpoint stores them: a thread's 32-bit word decodes to its own
fragments, if the rows' columns are in the order that `interleave` gives them.

An SM holds two or more blocks, so that one decodes while another has the tensor cores. A tile's
product is only as wide as its rows need, since the tensor cores' time grows with that width. Where
the inner dimension is short, a block takes a *span* of tiles, and its loads run on across them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from metashuffle_kernels.compile_time import constants, linked
from metashuffle_kernels.formats.base import Unpacking
from metashuffle_kernels.formats.tiles import Place, stored_row
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.gemm.epilogue import Outputs, channel_factor, finish
from metashuffle_kernels.stages.gemm.gluon_names import barrier, copy_async
from metashuffle_kernels.stages.gemm.grouped import Gemm, along, outputs, source_rows, write
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import row_pointers
from metashuffle_kernels.stages.route.plan import Work, load_work
from metashuffle_kernels.stages.rows.interleave import interleaved
from metashuffle_kernels.tuning.choice import Tiling


class _Tile(NamedTuple):
    N: gl.constexpr  # output columns
    C: gl.constexpr  # channels of all parts, which take turns of eight: a thread has both of a pair
    K: gl.constexpr
    STAGES: gl.constexpr
    BAND: gl.constexpr
    SPAN: gl.constexpr
    STEPS: gl.constexpr  # of one tile
    GROUP: gl.constexpr  # the weights that share their factors
    FACTORS: gl.constexpr
    EXPAND: gl.constexpr
    INTERLEAVE: gl.constexpr  # the output, for the next GEMM


class _Ring(NamedTuple):
    quads: gl.shared_memory_descriptor  # [STAGES, C, K/4] int16, of four codes each
    rows: gl.shared_memory_descriptor  # [STAGES, M, K]
    sources: gl.tensor  # [M, 1] pointers to those rows
    live: gl.tensor  # [M, 1]


def packed_gemm(g: Gemm, tiling: Tiling, unpacking: Unpacking, interleave_output: bool) -> Launch:
    """Activations are bfloat16, and the weights' channels are 16-byte aligned."""
    n, k = tiling.block_n, tiling.block_k
    sizes = (n, n * g.w.PARTS.value, k, tiling.stages, tiling.band, tiling.span)
    steps = (cdiv(g.w.INNER.value, k), min(unpacking.group, k))
    decoder = (linked(unpacking.factors), linked(unpacking.expand))
    tile = _Tile._make(constants(*sizes, *steps) + decoder + constants(interleave_output))
    grid = (len(g.plan.tiles) * cdiv(g.w.CHANNELS.value, n * tiling.span),)
    return Launch(_packed_gemm_kernel, grid, (g, tile), g.out)


@gluon.constexpr_function
def _along_rows(columns: int, run: int) -> gl.BlockedLayout:
    """Each thread has `run` adjacent columns, and adjacent threads adjacent runs."""
    lanes = min(columns // run, 32)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(2 * columns, 128), element_bitwidth=16)


@gluon.jit
def _packed_gemm_kernel(g: Gemm, tile: _Tile, CHAINED: gl.constexpr) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    COLUMN_TILES: gl.constexpr = (g.w.CHANNELS - 1) // (tile.N * tile.SPAN) + 1
    work = load_work(g.plan, gl.program_id(0), gl.load(g.plan.counters), COLUMN_TILES, tile.BAND)
    M: gl.constexpr = g.plan.BLOCK_M
    for halvings in gl.static_range(3 if M > 32 else 1):
        fewest = 0 if halvings == 2 or M <= 32 else M >> (halvings + 1)
        if (work.rows > fewest) & (work.rows <= M >> halvings):
            _multiply(g, tile, work, M >> halvings)


@gluon.jit
def _multiply(g: Gemm, tile: _Tile, work: Work, M: gl.constexpr) -> None:
    """The block's tiles. Their steps are numbered through, and step n has stage n % STAGES."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, k_width=2)
    ring = _new_ring(g, tile, work, M)
    for stage in gl.static_range(tile.STAGES - 1):
        _fetch(g, tile, work, ring, stage)
    # What the epilogue needs of the rows is requested now, at a register or two for all of them.
    rows = outputs(g, work, gl.arange(0, M, gl.SliceLayout(1, _along_rows(1, 1))))
    ahead = _factors(g, tile, work, 0)

    first = work.column_tile * tile.SPAN
    tiles = 1 if tile.SPAN == 1 else gl.minimum(tile.SPAN, gl.cdiv(g.w.CHANNELS, tile.N) - first)
    for nth in range(tiles):
        sums = gl.zeros([tile.C, M], gl.float32, SUMS)
        for step in range(nth * tile.STEPS, (nth + 1) * tile.STEPS):
            async_copy.wait_group(tile.STAGES - 2)
            barrier()  # the stage has arrived for all threads, and all are done with the last one
            codes = ring.quads.index(step % tile.STAGES).load(LEFT)
            factors = _by_quad(ahead, codes, tile)
            _fetch(g, tile, work, ring, step + (tile.STAGES - 1))
            ahead = _factors(g, tile, work, step + 1)
            weights = gl.convert_layout(_decode(tile, codes, factors), LEFT, assert_trivial=True)
            right = ring.rows.index(step % tile.STAGES).permute((1, 0))
            sums = hopper.warpgroup_mma(weights, right, sums)
        if tile.SPAN == 1:  # the epilogue can then have the ring's memory
            _release(ring)
        _store(g, tile, rows, (first + nth) * tile.N, sums)
    if tile.SPAN > 1:
        _release(ring)


@gluon.jit
def _new_ring(g: Gemm, tile: _Tile, work: Work, M: gl.constexpr) -> _Ring:
    QUADS: gl.constexpr = tile.K // 4
    lane = gl.arange(0, M, gl.SliceLayout(1, _along_rows(tile.K, 8)))
    return _Ring(
        gl.allocate_shared_memory(gl.int16, [tile.STAGES, tile.C, QUADS], _swizzled(QUADS)),
        gl.allocate_shared_memory(gl.bfloat16, [tile.STAGES, M, tile.K], _swizzled(tile.K)),
        row_pointers(g.a, source_rows(g, work, lane))[:, None],
        (lane < work.rows)[:, None],
    )


@gluon.jit
def _release(ring: _Ring) -> None:
    """Copies past the end still write zeros, so the ring's memory is in use until they land."""
    async_copy.wait_group(0)
    barrier()
    ring.quads._keep_alive()
    ring.rows._keep_alive()


@gluon.jit
def _locate(g: Gemm, tile: _Tile, work: Work, step: gl.tensor, index: gl.tensor) -> gl.tuple:
    """A step's part and channel at each `index` of its tile, and its first inner value.

    Past the matrix's edge the last channel repeats. Past the span, that value is out of range.
    """
    nth = 0 if tile.SPAN == 1 else gl.minimum(step // tile.STEPS, tile.SPAN - 1)
    part, channel = 0, index
    if g.w.PARTS == 2:
        part, channel = index // 8 % 2, index // 16 * 8 + index % 8
    channel += (work.column_tile * tile.SPAN + nth) * tile.N
    return part, gl.minimum(channel, g.w.CHANNELS - 1), (step - nth * tile.STEPS) * tile.K


@gluon.jit
def _fetch(g: Gemm, tile: _Tile, work: Work, ring: _Ring, step: gl.tensor) -> None:
    """Start to fill a step's stage. Whatever lies outside the operands becomes zeros."""
    COPY: gl.constexpr = _along_rows(tile.K // 4, 8)
    index, stage = gl.arange(0, tile.C, gl.SliceLayout(1, COPY))[:, None], step % tile.STAGES
    part, channel, k = _locate(g, tile, work, step, index)
    offset = work.expert.to(gl.int64) * (g.w.EXPERT_STRIDE // 2)
    offset += stored_row(g.w, part, channel).to(gl.int64) * (g.w.CHANNEL_STRIDE // 2)
    quad = gl.arange(0, tile.K // 4, gl.SliceLayout(0, COPY))[None, :] + k // 4
    codes = g.w.data.to(gl.pointer_type(gl.int16)) + offset + quad
    copy_async(ring.quads.index(stage), codes, quad < g.w.INNER // 4, cache_modifier=".cg")
    inner = gl.arange(0, tile.K, gl.SliceLayout(0, ring.live.type.layout))[None, :] + k
    inside = ring.live & (inner < g.w.INNER)
    copy_async(ring.rows.index(stage), ring.sources + inner, inside, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _factors(g: Gemm, tile: _Tile, work: Work, step: gl.tensor) -> gl.tensor:
    """Those of a step, [C, groups], each loaded by one thread. Past the end the last repeat."""
    GROUPS: gl.constexpr = tile.K // tile.GROUP
    LAYOUT: gl.constexpr = _along_rows(GROUPS, 1)
    index = gl.arange(0, tile.C, gl.SliceLayout(1, LAYOUT))[:, None]
    part, channel, k = _locate(g, tile, work, step, index)
    inner = gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :] * tile.GROUP + k
    at = Place(work.expert, part, channel, gl.minimum(inner, g.w.INNER - 1), None)
    return tile.FACTORS.value.function(g.w, at)


@gluon.jit
def _by_quad(factors: gl.tensor, codes: gl.tensor, tile: _Tile) -> gl.tensor:
    """The factors of each quad of `codes`, in the thread that holds it."""
    grouped = codes.reshape(tile.C, tile.K // tile.GROUP, tile.GROUP // 4)
    factors = gl.convert_layout(factors, gl.SliceLayout(2, grouped.type.layout))
    factors = factors[:, :, None].broadcast_to(grouped.shape).reshape(codes.shape)
    return gl.convert_layout(factors, codes.type.layout, assert_trivial=True)


@gluon.jit
def _decode(tile: _Tile, codes: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """[C, K] bfloat16, interleaved. No value changes threads."""
    first, second, third, fourth = tile.EXPAND.value.function(codes, factors)
    weights = gl.join(gl.join(first, third), gl.join(second, fourth))
    return interleaved(weights.reshape(tile.C, tile.K))


@gluon.jit
def _store(g: Gemm, tile: _Tile, rows: Outputs, column: gl.tensor, sums: gl.tensor) -> None:
    M: gl.constexpr = sums.shape[1]
    up = sums.permute(1, 0)
    if g.w.PARTS == 2:
        pairs = up.reshape(M, tile.N // 8, 2, 8).permute(0, 1, 3, 2)
        gate, up = pairs.reshape(M, tile.N, 2).split()
    else:
        gate = up
    at = Outputs(rows.expert, None, None, _by_row(rows.by_row, up), _by_row(rows.weight, up))
    columns = column + gl.arange(0, tile.N, gl.SliceLayout(0, up.type.layout))
    by_gate = along(channel_factor(g.w, rows.expert, 0, columns), 1)
    by_up = along(channel_factor(g.w, rows.expert, g.w.PARTS - 1, columns), 1)
    values = finish(g, at, column, columns[None, :], (gate, by_gate), (up, by_up))
    if tile.INTERLEAVE:
        values = interleaved(values)

    # Left to convert the layout itself, the compiler takes up to sixteen rounds of barriers.
    WIDE: gl.constexpr = _along_rows(tile.N, 8)
    values = gl.allocate_shared_memory(gl.bfloat16, [M, tile.N], _swizzled(tile.N), values).load(
        WIDE
    )
    targets = gl.convert_layout(gl.where(rows.live, rows.rows, -1), gl.SliceLayout(1, WIDE))
    write(g, targets, column + gl.arange(0, tile.N, gl.SliceLayout(0, WIDE)), values, targets >= 0)


@gluon.jit
def _by_row(factor: gl.tensor, like: gl.tensor) -> gl.tensor:
    if len(factor.shape) > 0:
        ROWS: gl.constexpr = gl.SliceLayout(1, like.type.layout)
        factor = gl.convert_layout(factor.reshape(like.shape[0]), ROWS)[:, None]
    return factor
