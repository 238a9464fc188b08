"""The float32 result that a case should give, and the distance from it."""

import torch

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_plugin.bench.cases import ACTIVATIONS, Case


def routing(case: Case) -> ms.Routing:
    if case.llama4:
        return ms.Routing(1, scoring="sigmoid", weight_on_input=True)
    return ms.Routing(case.top_k, renormalize=True)


def activation(case: Case) -> ms.Activation:
    return ms.Activation(**ACTIVATIONS[case.activation])


def layer_output(
    case: Case, weights: ms.ExpertWeights, x: torch.Tensor, logits: torch.Tensor
) -> torch.Tensor:
    """[R, T, D] float32: the layer's output for `x` [T, D] under each of `logits` [R, T, E]."""
    rule = routing(case)
    ids, scores = reference.route(logits.flatten(0, 1), rule)
    rows, local_ids = x.repeat(len(logits), 1), ids.where(ids < case.local, -1)
    out = reference.experts(
        rows, local_ids, scores, weights, rule.weight_on_input, activation(case)
    )
    return out.view(len(logits), *x.shape)


def expert_map(case: Case, device: torch.device) -> torch.Tensor | None:
    """[E] int32, from an expert's id to its place on this rank, or -1. None if all are here."""
    ids = torch.arange(case.experts, dtype=torch.int32, device=device)
    return ids.where(ids < case.local, -1) if case.ep > 1 else None


def row_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error of the worst row; NaN if any holds one. Zeros must be exact."""
    return float(((got.float() - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-20)).max())
