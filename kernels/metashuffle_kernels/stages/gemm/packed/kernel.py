"""The launch, and the split of a block into its three warpgroups."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.codes import Codes, as_groups
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.gemm.grouped import Gemm
from metashuffle_kernels.stages.gemm.packed.consumer import consume
from metashuffle_kernels.stages.gemm.packed.producer import produce
from metashuffle_kernels.stages.gemm.packed.ring import (
    Job,
    Tile,
    new_ring,
    swizzled,
)
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.tuning.choice import Tiling

_SHAPES = ((32, 16), (32, 32), (64, 64), (64, 128))


def packed_gemm(
    g: Gemm,
    codes: Codes,
    units: torch.Tensor | None,
    tiling: Tiling,
    counter: int,
    interleave: bool,
) -> Launch:
    """The weights must be regular, and the input interleaved. With `interleave` the output is."""
    if (tiling.block_n, g.plan.BLOCK_M.value) not in _SHAPES:
        raise ValueError(f"the packed GEMM's block_n and block_m must be one of {_SHAPES}")

    def tensor_map(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor:
        layout = swizzled(columns, 8 * matrix.itemsize)
        return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)

    rows, inner, group = g.plan.BLOCK_M.value, g.w.INNER.value, codes.GROUP.value
    share, step, box = tiling.block_n, tiling.block_k, min(rows, 64)
    width = 4 * share // g.w.PARTS.value
    shape = (2 * share, share, step, box, rows // box, width)
    steps = (step // group if group < inner else 1, cdiv(inner, step))
    order = (tiling.stages, tiling.band, tiling.span, counter)
    tile = Tile(*constants(*shape, *steps, *order, interleave))
    a_map = None if g.access.GATHER else tensor_map(g.a.data, box, step)
    w_map = tensor_map(g.w.data.flatten(0, 1).view(torch.int16), 2 * share, step // 4)
    spans = len(g.plan.tiles) * cdiv(g.w.CHANNELS.value, width * tiling.span)
    grid, args = (min(tiling.blocks, spans),), (Job(g, codes, as_groups(units), tile), a_map, w_map)
    registers = 80 if share < 64 else 168  # an SM holds two blocks with narrow tiles
    return Launch(_packed_gemm_kernel, grid, args, (g.out, g.plan.counters), registers=registers)


@gluon.jit
def _packed_gemm_kernel(
    job: Job, a_map: tma.tensor_descriptor, w_map: tma.tensor_descriptor, CHAINED: gl.constexpr
) -> None:
    ring = new_ring(job, job.tile, w_map, a_map is None)
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    REGISTERS: gl.constexpr = 96 if job.tile.SHARE < 64 else 216  # the producer has what is left
    gl.warp_specialize(
        [
            (produce, (job, ring, a_map, w_map)),
            (consume, (job, ring, gl.constexpr(0))),
            (consume, (job, ring, gl.constexpr(1))),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[REGISTERS, REGISTERS],
    )
