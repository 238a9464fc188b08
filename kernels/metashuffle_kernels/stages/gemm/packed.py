"""The grouped GEMM for 4-bit weights on Hopper, in Gluon, with one warpgroup for each tile.

WGMMA takes its left operand from registers, so the weights go there, and the sums are [channels,
rows]. Codes are read as the checkpoint stores them: a thread's 32-bit word decodes to its own
fragments, if the rows' columns are in the order that `interleave` gives them.

An SM holds two or more blocks, so that one decodes while another has the tensor cores. A tile's
product is only as wide as its rows need, since the tensor cores' time grows with that width.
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
from metashuffle_kernels.stages.gemm.epilogue import channel_factor, finish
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
    GROUP: gl.constexpr  # the weights that share their factors
    FACTORS: gl.constexpr
    EXPAND: gl.constexpr
    INTERLEAVE: gl.constexpr  # the output, for the next GEMM


def packed_gemm(g: Gemm, tiling: Tiling, unpacking: Unpacking, interleave_output: bool) -> Launch:
    """Activations are bfloat16, and the weights' channels are 16-byte aligned."""
    n, k = tiling.block_n, tiling.block_k
    sizes = (n, n * g.w.PARTS.value, k, tiling.stages, tiling.band, min(unpacking.group, k))
    decoder = (linked(unpacking.factors), linked(unpacking.expand))
    tile = _Tile(*constants(*sizes), *decoder, *constants(interleave_output))
    grid = (len(g.plan.tiles) * cdiv(g.w.CHANNELS.value, n),)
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
    COLUMN_TILES: gl.constexpr = (g.w.CHANNELS + tile.N - 1) // tile.N
    work = load_work(g.plan, gl.program_id(0), gl.load(g.plan.counters), COLUMN_TILES, tile.BAND)
    M: gl.constexpr = g.plan.BLOCK_M
    for halvings in gl.static_range(3 if M > 32 else 1):
        fewest = 0 if halvings == 2 or M <= 32 else M >> (halvings + 1)
        if (work.rows > fewest) & (work.rows <= M >> halvings):
            _store(g, tile, work, _multiply(g, tile, work, M >> halvings))


@gluon.jit
def _multiply(g: Gemm, tile: _Tile, work: Work, M: gl.constexpr) -> gl.tensor:
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, M, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, k_width=2)
    QUADS: gl.constexpr = tile.K // 4
    quads = gl.allocate_shared_memory(gl.int16, [tile.STAGES, tile.C, QUADS], _swizzled(QUADS))
    rows = gl.allocate_shared_memory(gl.bfloat16, [tile.STAGES, M, tile.K], _swizzled(tile.K))
    sources = _sources(g, tile, work, M)
    for stage in gl.static_range(tile.STAGES - 1):
        _fetch(g, tile, sources, quads.index(stage), rows.index(stage), stage * tile.K)

    sums, ahead = gl.zeros([tile.C, M], gl.float32, SUMS), _factors(g, tile, work, 0)
    stage, free = gl.to_tensor(0), gl.to_tensor(tile.STAGES - 1)
    for k in range(0, g.w.INNER, tile.K):
        async_copy.wait_group(tile.STAGES - 2)
        barrier()  # this stage has arrived for all threads, and all are done with the last one
        codes = quads.index(stage).load(LEFT)
        factors = _by_quad(ahead, codes, tile)
        _fetch(
            g, tile, sources, quads.index(free), rows.index(free), k + (tile.STAGES - 1) * tile.K
        )
        ahead = _factors(g, tile, work, k + tile.K)
        weights = gl.convert_layout(_decode(tile, codes, factors), LEFT, assert_trivial=True)
        sums = hopper.warpgroup_mma(weights, rows.index(stage).permute((1, 0)), sums)
        stage, free = gl.where(stage == tile.STAGES - 1, 0, stage + 1), stage + 0
    async_copy.wait_group(0)  # copies past the end write zeros, to memory that the epilogue reuses
    barrier()
    quads._keep_alive()
    rows._keep_alive()
    return sums


@gluon.jit
def _channels(g: Gemm, tile: _Tile, work: Work, index: gl.tensor) -> gl.tuple:
    """The part and channel at each `index` of a tile. Past the matrix's edge the last repeats."""
    part, channel = 0, index
    if g.w.PARTS == 2:
        part, channel = index // 8 % 2, index // 16 * 8 + index % 8
    return part, gl.minimum(channel + work.column_tile * tile.N, g.w.CHANNELS - 1)


@gluon.jit
def _sources(g: Gemm, tile: _Tile, work: Work, M: gl.constexpr) -> gl.tuple:
    """Where the tile's codes and rows start, as columns of pointers, and which rows exist."""
    index = gl.arange(0, tile.C, gl.SliceLayout(1, _along_rows(tile.K // 4, 8)))[:, None]
    part, channel = _channels(g, tile, work, index)
    offset = work.expert.to(gl.int64) * (g.w.EXPERT_STRIDE // 2)
    offset += stored_row(g.w, part, channel).to(gl.int64) * (g.w.CHANNEL_STRIDE // 2)
    codes = g.w.data.to(gl.pointer_type(gl.int16)) + offset
    lane = gl.arange(0, M, gl.SliceLayout(1, _along_rows(tile.K, 8)))
    rows = row_pointers(g.a, source_rows(g, work, lane))
    return codes, rows[:, None], (lane < work.rows)[:, None]


@gluon.jit
def _fetch(
    g: Gemm,
    tile: _Tile,
    sources: gl.tuple,
    quads: gl.shared_memory_descriptor,
    rows: gl.shared_memory_descriptor,
    k: gl.tensor,
) -> None:
    """Start to fill a stage. Whatever lies outside the operands becomes zeros."""
    codes, activations, live = sources
    quad = gl.arange(0, tile.K // 4, gl.SliceLayout(0, codes.type.layout))[None, :] + k // 4
    copy_async(quads, codes + quad, quad < g.w.INNER // 4, cache_modifier=".cg")
    inner = gl.arange(0, tile.K, gl.SliceLayout(0, activations.type.layout))[None, :] + k
    copy_async(rows, activations + inner, live & (inner < g.w.INNER), cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _factors(g: Gemm, tile: _Tile, work: Work, k: gl.tensor) -> gl.tensor:
    """Those of a stage, [C, groups], each loaded by one thread. Past the end the last repeat."""
    GROUPS: gl.constexpr = tile.K // tile.GROUP
    LAYOUT: gl.constexpr = _along_rows(GROUPS, 1)
    index = gl.arange(0, tile.C, gl.SliceLayout(1, LAYOUT))[:, None]
    inner = gl.arange(0, GROUPS, gl.SliceLayout(0, LAYOUT))[None, :] * tile.GROUP + k
    part, channel = _channels(g, tile, work, index)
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
def _store(g: Gemm, tile: _Tile, work: Work, sums: gl.tensor) -> None:
    M: gl.constexpr = sums.shape[1]
    up = sums.permute(1, 0)
    if g.w.PARTS == 2:
        pairs = up.reshape(M, tile.N // 8, 2, 8).permute(0, 1, 3, 2)
        gate, up = pairs.reshape(M, tile.N, 2).split()
    else:
        gate = up
    column = work.column_tile * tile.N
    at = outputs(g, work, gl.arange(0, M, gl.SliceLayout(1, up.type.layout)))
    columns = column + gl.arange(0, tile.N, gl.SliceLayout(0, up.type.layout))
    by_gate = along(channel_factor(g.w, work.expert, 0, columns), 1)
    by_up = along(channel_factor(g.w, work.expert, g.w.PARTS - 1, columns), 1)
    values = finish(g, at, column, columns[None, :], (gate, by_gate), (up, by_up))
    if tile.INTERLEAVE:
        values = interleaved(values)

    WIDE: gl.constexpr = _along_rows(tile.N, 8)
    at = outputs(g, work, gl.arange(0, M, gl.SliceLayout(1, WIDE)))
    columns = column + gl.arange(0, tile.N, gl.SliceLayout(0, WIDE))
    write(g, at.rows, columns, gl.convert_layout(values, WIDE), at.live)
