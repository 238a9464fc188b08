"""The building blocks on the layer's own kernels. Each variant compiles at its first use."""

import torch
import triton.language as tl

from metashuffle_kernels import choices
from metashuffle_kernels.options import Routing
from metashuffle_kernels.providers.triton import kernel_refusal
from metashuffle_kernels.stages import dispatch, gemm, launch, regroup, shuffle
from metashuffle_kernels.stages.fusion import Gemm, fuse
from metashuffle_kernels.stages.groups import as_groups, plan_groups
from metashuffle_kernels.stages.operands import as_rows, as_weights, dense
from metashuffle_kernels.stages.plan import COUNTERS, TILE_FIELDS, Plan, max_tiles
from metashuffle_kernels.stages.routing import as_router
from metashuffle_kernels.target import on_device, target_of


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
    valid: torch.Tensor | None,
    top_k: int,
    result: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
) -> None:
    tokens, experts = scores.shape
    how = choices.choose_shuffling(tokens, experts, experts, top_k)
    router = as_router(Routing(top_k), experts, kept, logits=dense(scores), valid_tokens=valid)
    ids = scores.new_empty((tokens, top_k), dtype=torch.int32)
    routes = shuffle.Routes(ids, torch.empty_like(ids, dtype=torch.float32))
    counts = ids.new_empty((launch.cdiv(tokens, how.tokens) + 1, how.bins))
    listing, chained = shuffle.as_listing(*result), target_of(scores.device).hopper
    with on_device(scores.device):
        launch.run(shuffle.shuffle(router, tokens, None, routes, counts, listing, how, chained))


def grouped_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    sizes: torch.Tensor,
    x_scale: torch.Tensor | None,
    w_scale: torch.Tensor | None,
    out: torch.Tensor,
    indices: torch.Tensor | None,
    precise: bool,
    specialize: bool,
) -> None:
    """x is [M, inner] and w is [G, N, inner]; their scales are [M, 1] and [G, N, 1]."""
    (rows, inner), (count, columns, _) = x.shape, w.shape
    target = target_of(x.device, x.dtype != torch.float32)
    regular = specialize and w.is_contiguous() and gemm.tma_can_read(w)
    shape = choices.GemmShape(columns, inner, x.itemsize, regular=regular, out_bytes=out.itemsize)
    load = choices.Load(min(count, rows), max(rows / count, 1))
    block_m = choices.choose_block_m(load, x.itemsize, target)

    tiles = x.new_empty((max_tiles(rows, count, block_m), TILE_FIELDS), dtype=torch.int32)
    order = None if indices is None else dense(indices.where(indices < len(out), -1))
    plan = Plan(order, None, None, tiles, tiles.new_empty(COUNTERS), tl.constexpr(block_m))
    g = Gemm(
        as_rows(dense(x), None if x_scale is None else dense(x_scale)),
        as_weights(w, w_scale, (0, 0) if w_scale is None else (1, 0)),
        as_rows(out),
        plan,
        fuse(scatter=order is not None, accumulate=order is not None, precise=precise),
        None,
    )
    tiling = choices.choose_tiling(shape, load, block_m, target)
    groups, chained = as_groups(dense(sizes)), target.hopper
    if choices.planning_pays(count, tiling):
        launches = [plan_groups(groups, rows, plan, chained), dispatch.gemm(g, tiling, target)]
    else:
        launches = [gemm.grouped_gemm(g, tiling, chained, groups)]
    with on_device(x.device):
        launch.run(launches)


def regroup_rows(
    rows: torch.Tensor,
    counts: torch.Tensor,
    kept: range,
    rank_rows: int,
    to_experts: bool,
    out: torch.Tensor,
    totals: torch.Tensor,
) -> None:
    chained, size = target_of(rows.device).hopper, len(kept) * len(counts)
    segments = regroup.Segments(*(counts.new_empty(size, dtype=torch.int64) for _ in range(2)))
    launches = [regroup.lay_out(dense(counts), kept, rank_rows, segments, totals, chained)]
    if rows.numel():
        source, target = (t.view(-1).view(torch.uint8).view(len(t), -1) for t in (dense(rows), out))
        launches.append(regroup.move(source, segments, target, to_experts, chained))
    with on_device(rows.device):
        launch.run(launches)
