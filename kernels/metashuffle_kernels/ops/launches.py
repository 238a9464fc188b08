"""The building blocks on the layer's own kernels. Each variant compiles at its first use."""

import torch

from metashuffle_kernels import formats, tuning
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.base import Projection
from metashuffle_kernels.formats.tiles import as_weights
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Batch
from metashuffle_kernels.providers.triton import kernel_refusal
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.activation import as_nonlinearity
from metashuffle_kernels.stages.gemm.epilogue import UNWEIGHTED
from metashuffle_kernels.stages.gemm.grouped import Gemm, access
from metashuffle_kernels.stages.gemm.tiled import tiled_gemm
from metashuffle_kernels.stages.operands import Rows, as_rows, dense, tma_can_read
from metashuffle_kernels.stages.route import shuffle
from metashuffle_kernels.stages.route.groups import as_groups, plan_groups
from metashuffle_kernels.stages.route.plan import new_plan
from metashuffle_kernels.stages.route.top_k import as_router
from metashuffle_kernels.stages.rows import regroup
from metashuffle_kernels.stages.rows.make_rows import Peak, Recipe, make_rows
from metashuffle_kernels.stages.rows.scatter_add import scatter_add
from metashuffle_kernels.tuning.choice import GemmShape, Load
from metashuffle_kernels.tuning.target import target_of

MaybeTensor = torch.Tensor | None

# With more groups, a launch that plans the tiles costs less than a search in every block.
_SEARCHED_GROUPS = 256


def run(operand: torch.Tensor, *launches: launch.Launch) -> None:
    with torch.cuda.device_of(operand):
        launch.run(launches, target_of(operand.device).chained)


def uses_kernels(device: torch.device, fp8: bool) -> bool:
    """False for CPU tensors outside the interpreter, which plain PyTorch serves."""
    if device.type == "cpu":
        return launch.INTERPRETED
    if (refusal := kernel_refusal(device, fp8)) is not None:
        raise ValueError(f"this operation cannot run: {refusal}")
    return True


def index_shuffling(
    scores: torch.Tensor,
    kept: range,
    valid: MaybeTensor,
    top_k: int,
    result: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
) -> None:
    (tokens, experts), scratch, batch = scores.shape, Scratch(scores.device), Batch(scores, scores)
    how = tuning.choose_shuffling(tokens, experts, experts, top_k)
    router = as_router(Routing(top_k), experts, kept, batch, valid_tokens=valid)
    buffers = scratch.routes(tokens, top_k), scratch.counts(tokens, how)
    run(scores, *shuffle.shuffle(router, batch, *buffers, shuffle.as_listing(*result), how))


def grouped_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    sizes: torch.Tensor,
    x_scale: MaybeTensor,
    w_scale: MaybeTensor,
    out: torch.Tensor,
    indices: MaybeTensor,
    precise: bool,
    specialize: bool,
) -> None:
    """x is [M, inner] and w is [G, N, inner]; their scales are [M, 1] and [G, N, 1]."""
    (rows, inner), (count, channels, _) = x.shape, w.shape
    target = target_of(x.device, x.dtype != torch.float32)
    regular = specialize and w.is_contiguous() and tma_can_read(w)
    shape = GemmShape(channels, inner, x.itemsize, regular=regular, out_bytes=out.itemsize)
    load = Load(min(count, rows), max(rows / count, 1))
    block_m = target.rules.block_m(load, x.itemsize)
    tiling = target.rules.tiling(shape, load, block_m, target.sms)

    order = None if indices is None else dense(indices.where(indices < len(out), -1))
    plan = new_plan(Scratch(x.device).take, rows, count, block_m)._replace(order=order)
    format = formats.find(None, w.dtype)(w.dtype, (int(w_scale is not None), 0))
    g = Gemm(
        as_rows(dense(x), _dense(x_scale)),
        as_weights(format, Projection("w", w, w_scale, None, None, parts=1)),
        *(as_rows(out), plan, UNWEIGHTED),
        access(scatter=order is not None, accumulate=order is not None, precise=precise),
    )
    groups = as_groups(dense(sizes))
    if tiling.pipelined:
        from metashuffle_kernels.stages.gemm.pipelined.kernel import pipelined_gemm  # Gluon

        run(x, plan_groups(groups, rows, plan), pipelined_gemm(g, tiling, counter=1))
    elif count > _SEARCHED_GROUPS:
        run(x, plan_groups(groups, rows, plan), tiled_gemm(g, tiling))
    else:
        run(x, tiled_gemm(g, tiling, groups))


def regroup_rows(
    rows: torch.Tensor,
    counts: torch.Tensor,
    kept: range,
    rank_rows: int,
    to_experts: bool,
    out: torch.Tensor,
    totals: torch.Tensor,
) -> None:
    size = len(kept) * len(counts)
    segments = regroup.Segments(*(counts.new_empty(size, dtype=torch.int64) for _ in range(2)))
    launches = [regroup.lay_out(dense(counts), kept, rank_rows, segments, totals)]
    if rows.numel():
        source, target = (t.view(-1).view(torch.uint8).view(len(t), -1) for t in (dense(rows), out))
        launches.append(regroup.move(source, segments, target, to_experts))
    run(rows, *launches)


def make(
    x: torch.Tensor,
    up: MaybeTensor,
    routes: tuple[MaybeTensor, MaybeTensor, MaybeTensor],
    counts: MaybeTensor,
    clear: bool,
    peaks: tuple[float, MaybeTensor],
    out: torch.Tensor,
    scale: MaybeTensor,
) -> None:
    """`routes` are the tokens, experts and scores, and `peaks` the floor and the ceiling."""
    (floor, ceiling), (tokens, experts, scores) = peaks, map(_dense, routes)
    recipe = Recipe(
        _in_place(x),
        tokens,
        experts,
        scores,
        None if up is None else _in_place(up),
        None if up is None else as_nonlinearity(Activation("silu")),
        *constants(x.shape[1], 0 if scores is None else scores.shape[1]),
    )
    peak = Peak(ceiling, *constants(floor))
    target = as_rows(out, None if scale is None else scale[:, None])
    run(x, make_rows(recipe, _dense(counts), clear, peak, target))


def add(parts: torch.Tensor, counts: MaybeTensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    run(out, scatter_add(dense(parts), _dense(counts), dense(tokens), as_rows(out)))


def _dense(tensor: MaybeTensor) -> MaybeTensor:
    return None if tensor is None else dense(tensor)


def _in_place(matrix: torch.Tensor) -> Rows:
    """Gate and up are usually the two parts of one matrix, and need no copy."""
    return as_rows(matrix if matrix.stride(1) == 1 else dense(matrix))
