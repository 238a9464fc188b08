"""Layers in plain PyTorch: its grouped GEMM, and the two designs that MetaShuffling replaces."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.functional import pad

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_kernels.weights import format_of, projections
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.reference import activation
from metashuffle_plugin.bench.timing import Skip

# The form that every timed layer has.
Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The most that padded rows or a BF16 copy of the weights may take: a share of a GPU's memory, or
# on the CPU.
_GPU_SHARE = 0.3
_CPU_BYTES = 2**31


def route(case: Case, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The routes' weights in float32 and their experts in int64, both [T, K], in few kernels."""
    best, ids = logits.max(-1, keepdim=True) if case.llama4 else logits.topk(case.top_k)
    return best.float().sigmoid() if case.llama4 else best.float().softmax(-1), ids


def activate(case: Case, x: torch.Tensor) -> torch.Tensor:
    return reference.activate(x, activation(case))


def grouped_mm_refusal(case: Case) -> str | None:
    if case.precision != "bf16":
        return "torch._grouped_mm takes BF16 only"
    return "torch._grouped_mm takes no biases" if case.biased else None


def grouped_mm(case: Case, weights: ms.ExpertWeights) -> Layer:
    """Rows sorted by expert, through `torch._grouped_mm`."""
    next_ids = torch.arange(1, case.local + 1, device=weights.w2.device)

    def experts(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ends = torch.searchsorted(ids, next_ids, out_int32=True)
        inner = activate(case, torch._grouped_mm(rows, weights.w13.mT, offs=ends))
        return torch._grouped_mm(inner, weights.w2.mT, offs=ends)

    return _on_sorted_rows(case, experts)


def slicing(case: Case, weights: ms.ExpertWeights) -> Layer:
    """Read the counts back to the host, and run dense GEMMs on each expert's slice of rows."""
    feed_forward = _dense_experts(case, weights)

    def experts(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        counts = ids.bincount().tolist()[: case.local]
        *parts, foreign = rows.split([*counts, len(rows) - sum(counts)])
        done = [feed_forward(part, expert) for expert, part in enumerate(parts) if len(part)]
        return torch.cat([*done, foreign])

    return _on_sorted_rows(case, experts)


def padding(case: Case, weights: ms.ExpertWeights) -> Layer:
    """Give every expert T rows, the static size that drops no token, and run batched GEMMs."""
    feed_forward, limit = _dense_experts(case, weights), _room(weights.w2.device)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        needed = 2 * case.local * len(x) * (2 * case.hidden + 4 * case.width)
        if needed > limit:
            raise Skip(f"its padded rows would take {needed / 2**30:.0f} GiB")
        scores, ids = route(case, logits)
        scores, tokens = scores.to(x.dtype).unsqueeze(2), torch.arange(len(x), device=x.device)
        spare = case.ep > 1  # One more slot takes the routes to other ranks.
        places = ids.clamp(max=case.local) if spare else ids, tokens.unsqueeze(1)
        padded = x.new_zeros(case.local + spare, *x.shape)
        padded[places] = x.unsqueeze(1) * scores if case.llama4 else x.unsqueeze(1)
        done = feed_forward(padded[: case.local], slice(None))
        routes = (pad(done, (0, 0, 0, 0, 0, 1)) if spare else done)[places]
        return routes.squeeze(1) if case.llama4 else (routes * scores).sum(1)

    return layer


def _on_sorted_rows(case: Case, experts: Layer) -> Layer:
    """The layer around `experts`, which takes the routes' rows and their ids, sorted by id.

    What it gives for the routes to other ranks, which come last, is dropped.
    """

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores, ids = route(case, logits)
        scores = scores.to(x.dtype)
        sorted_ids, order = ids.flatten().sort()
        y = experts((x * scores if case.llama4 else x)[order // case.top_k], sorted_ids)
        routes = torch.empty_like(y).index_copy_(0, order, y)
        if case.ep > 1:
            routes.masked_fill_(ids.view(-1, 1) >= case.local, 0)
        if case.llama4:
            return routes
        return (scores.unsqueeze(1) @ routes.view(len(x), case.top_k, -1)).squeeze(1)

    return layer


def _dense_experts(
    case: Case, weights: ms.ExpertWeights
) -> Callable[[torch.Tensor, int | slice], torch.Tensor]:
    """A function of rows and their expert, or of a batch of rows for each of some experts."""
    (w13, w2), b13, b2 = _in_bf16(case, weights), weights.w13_bias, weights.w2_bias

    def feed_forward(rows: torch.Tensor, which: int | slice) -> torch.Tensor:
        both = rows @ w13[which].mT
        out = activate(case, both if b13 is None else both + b13[which, None]) @ w2[which].mT
        return out if b2 is None else out + b2[which, None]

    return feed_forward


def _room(device: torch.device) -> float:
    if device.type != "cuda":
        return _CPU_BYTES
    return _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory


def _in_bf16(case: Case, weights: ms.ExpertWeights) -> list[torch.Tensor]:
    if weights.w2.dtype == torch.bfloat16:
        return [weights.w13, weights.w2]
    needed = case.local * replace(case, precision="bf16").expert_bytes
    if needed > _room(weights.w2.device):
        raise Skip(f"its BF16 copy of the weights would take {needed / 2**30:.0f} GiB")
    format, experts = format_of(weights), range(len(weights.w2))
    return [
        torch.stack([format.dequantize(each, expert, torch.bfloat16) for expert in experts])
        for each in projections(weights)
    ]
