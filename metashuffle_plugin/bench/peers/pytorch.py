"""Layers in plain PyTorch: its grouped GEMM, and the two designs that MetaShuffling replaces."""

from collections.abc import Callable

import torch

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_kernels.weights import format_of, projections
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.timing import Skip

# The form that every timed layer has.
Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Padding is tried only if it needs no more than this: a share of a GPU's memory, or on the CPU.
_PADDING_GPU_SHARE = 0.3
_PADDING_CPU_BYTES = 2**31


def route(case: Case, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The routes' weights in float32 and their experts in int64, both [T, K], in few kernels."""
    best, ids = logits.max(-1, keepdim=True) if case.llama4 else logits.topk(case.top_k)
    return best.float().sigmoid() if case.llama4 else best.float().softmax(-1), ids


def activate(case: Case, x: torch.Tensor) -> torch.Tensor:
    return reference.activate(x, ms.Activation(case.activation))


def grouped_mm_refusal(case: Case) -> str | None:
    return None if case.precision == "bf16" else "torch._grouped_mm takes BF16 only"


def grouped_mm(case: Case, weights: ms.ExpertWeights) -> Layer:
    """Rows sorted by expert, through `torch._grouped_mm`."""
    next_ids = torch.arange(1, case.experts + 1, device=weights.w2.device)

    def experts(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ends = torch.searchsorted(ids, next_ids, out_int32=True)
        inner = activate(case, torch._grouped_mm(rows, weights.w13.mT, offs=ends))
        return torch._grouped_mm(inner, weights.w2.mT, offs=ends)

    return _on_sorted_rows(case, experts)


def slicing(case: Case, weights: ms.ExpertWeights) -> Layer:
    """Read the counts back to the host, and run dense GEMMs on each expert's slice of rows."""
    w13, w2 = _in_bf16(weights)

    def experts(rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        slices = enumerate(rows.split(ids.bincount().tolist()))
        return torch.cat(
            [activate(case, part @ w13[e].T) @ w2[e].T for e, part in slices if len(part)]
        )

    return _on_sorted_rows(case, experts)


def padding(case: Case, weights: ms.ExpertWeights) -> Layer:
    """Give every expert T rows, the static size that drops no token, and run batched GEMMs."""
    w13, w2 = _in_bf16(weights)
    limit = _PADDING_CPU_BYTES
    if w2.is_cuda:
        limit = int(_PADDING_GPU_SHARE * torch.cuda.get_device_properties(w2.device).total_memory)

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        needed = 2 * case.experts * len(x) * (2 * case.hidden + 4 * case.width)
        if needed > limit:
            raise Skip(f"its padded rows would take {needed / 2**30:.0f} GiB")
        scores, ids = route(case, logits)
        scores, tokens = scores.to(x.dtype).unsqueeze(2), torch.arange(len(x), device=x.device)
        places = ids, tokens.unsqueeze(1)
        padded = x.new_zeros(case.experts, *x.shape)
        padded[places] = x.unsqueeze(1) * scores if case.llama4 else x.unsqueeze(1)
        routes = (activate(case, padded @ w13.mT) @ w2.mT)[places]
        return routes.squeeze(1) if case.llama4 else (routes * scores).sum(1)

    return layer


def _on_sorted_rows(case: Case, experts: Layer) -> Layer:
    """The layer around `experts`, which takes the routes' rows and their ids, sorted by id."""

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores, ids = route(case, logits)
        scores = scores.to(x.dtype)
        sorted_ids, order = ids.flatten().sort()
        y = experts((x * scores if case.llama4 else x)[order // case.top_k], sorted_ids)
        routes = torch.empty_like(y).index_copy_(0, order, y)
        if case.llama4:
            return routes
        return (scores.unsqueeze(1) @ routes.view(len(x), case.top_k, -1)).squeeze(1)

    return layer


def _in_bf16(weights: ms.ExpertWeights) -> list[torch.Tensor]:
    if weights.w2.dtype == torch.bfloat16:
        return [weights.w13, weights.w2]
    format, experts = format_of(weights), range(len(weights.w2))
    return [
        torch.stack([format.dequantize(each, expert, torch.bfloat16) for expert in experts])
        for each in projections(weights)
    ]
