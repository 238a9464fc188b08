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
    rules = routing(case), activation(case)
    out = reference.moe(x.repeat(len(logits), 1), logits.flatten(0, 1), weights, *rules)
    return out.view(len(logits), *x.shape)


def row_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error of the worst row; NaN if any row holds one."""
    return float(((got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
