"""The launch, and the split of a block into its three warpgroups."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.gemm.grouped import Gemm
from metashuffle_kernels.stages.gemm.handover import new_notes
from metashuffle_kernels.stages.gemm.pipelined import l2, relay
from metashuffle_kernels.stages.gemm.pipelined.consumer import consume
from metashuffle_kernels.stages.gemm.pipelined.producer import produce
from metashuffle_kernels.stages.gemm.pipelined.ring import ROWS, Tile, new_ring
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.tuning.choice import Sorted, Tiling


def pipelined_gemms(up: Gemm, down: Gemm, choice: Sorted) -> list[Launch]:
    """Two on one plan, of which the second reads what the first writes."""
    if not choice.relay:
        return [pipelined_gemm(up, choice.up, 1), pipelined_gemm(down, choice.down, 2)]
    if choice.up.blocks > relay.MOST_LEADERS:
        raise ValueError(
            f"a relay has {relay.MOST_LEADERS} leaders at most, got {choice.up.blocks}"
        )
    leader = pipelined_gemm(up, choice.up, 1, leads=True)
    follower = pipelined_gemm(down, choice.down, 2, leaders=choice.up.blocks)
    # All else that it reads early is guarded by the relay.
    early = (down.w, down.plan.tiles, down.plan.order, down.plan.weights)
    return [
        leader._replace(grid=(choice.up.blocks,)),
        follower._replace(early=early, releases_early=True),
    ]


def pipelined_gemm(
    g: Gemm, tiling: Tiling, counter: int, leads: bool = False, leaders: int = 0
) -> Launch:
    """The weights must be regular, as `GemmShape` says. `counter` is this GEMM's in the plan."""
    n, k, w = tiling.block_n, tiling.block_k, g.w.data
    layout = gl.NVMMASharedLayout(
        swizzle_byte_width=k * w.itemsize, element_bitwidth=8 * w.itemsize
    )

    def tensor_map(matrix: torch.Tensor, rows: int) -> TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, [rows, k], layout)

    a_map = None if g.access.GATHER else tensor_map(g.a.data, ROWS.value)
    width = 2 * n // g.w.PARTS.value
    column_tiles = cdiv(g.w.CHANNELS.value, width)
    shape = (n, k, tiling.stages, tiling.band, width, width - n, column_tiles)
    # Pairs take a ring of three, since a consumer may hold one stage until the next is full.
    pairs = tiling.stages > 2 and cdiv(g.w.INNER.value, k) % 2 == 0
    order = (tiling.span, tiling.paired_rows if pairs else 0)
    blocks = cdiv(n, g.w.SCALE_CHANNELS.value) if g.w.SCALE_INNER else 1
    copies = bool(g.access.GATHER or g.a.GROUP or g.w.SCALE_INNER)
    operands = (w.shape[1], w.itemsize, blocks, copies)
    tile = Tile(*constants(*shape, *order, *operands, counter, leads, leaders))
    held_lines = l2.lines_of(g.a, tiling.held_mib) if tiling.held_mib else None
    args = (g, a_map, tensor_map(w.flatten(0, 1), n), tile, held_lines)
    grid = (min(tiling.blocks, len(g.plan.tiles) * cdiv(column_tiles, tiling.span)),)
    return Launch(_pipelined_gemm_kernel, grid, args, (g.out, g.plan.counters))


@gluon.jit(do_not_specialize=["held_lines"])
def _pipelined_gemm_kernel(
    g: Gemm,
    a_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
    tile: Tile,
    held_lines: gl.tensor,
    CHAINED: gl.constexpr,
) -> None:
    gl.static_assert(g.plan.BLOCK_M <= 2 * ROWS)
    ring, notes = new_ring(tile, w_map), new_notes()
    wait_for_previous(CHAINED and not tile.LEADERS)
    release_next(CHAINED)
    if held_lines is not None:
        l2.hold(g.a, held_lines)
    gl.warp_specialize(
        [
            (consume, (g, ring, notes, tile, gl.constexpr(0))),
            (consume, (g, ring, notes, tile, gl.constexpr(1))),
            (produce, (g, ring, notes, tile, a_map, w_map)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )
    if tile.LEADS:
        relay.report(g.plan, gl.to_tensor(relay.PAST_ALL))
    if held_lines is not None:
        l2.let_go(g.a, held_lines)
    if tile.LEADERS:
        wait_for_previous(CHAINED)
