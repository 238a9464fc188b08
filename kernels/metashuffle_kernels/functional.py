"""The short way to the layer: one function call, with the preparation cached by shape."""

import torch

from metashuffle_kernels.checks import check_tensor, check_type
from metashuffle_kernels.layer import serve
from metashuffle_kernels.limits import FLOAT_DTYPES, INDEX_DTYPES
from metashuffle_kernels.options import SWIGLU, Activation, Routing
from metashuffle_kernels.problem import Batch, Parameters, Spec
from metashuffle_kernels.weights import ExpertWeights


def moe(
    x: torch.Tensor,
    router_logits: torch.Tensor,
    weights: ExpertWeights,
    routing: Routing,
    *,
    activation: Activation = SWIGLU,
    expert_map: torch.Tensor | None = None,
    correction_bias: torch.Tensor | None = None,
    shared_expert: ExpertWeights | None = None,
    provider: str | None = None,
) -> torch.Tensor:
    """Route `x` [T, D] by `router_logits` [T, E] and return the experts' output, [T, D].

    The first call for a shape of layer compiles the kernels for every T. `MoELayer` describes the
    options, and has more.
    """
    check_tensor("router_logits", router_logits, ("T", "E"), FLOAT_DTYPES)
    spec = Spec(routing, _dtype(x, weights), activation, provider=provider)
    parameters = Parameters(weights, shared_expert, expert_map, correction_bias)
    return serve(spec, parameters, Batch(x, router_logits))


def experts(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    weights: ExpertWeights,
    *,
    weight_on_input: bool = False,
    activation: Activation = SWIGLU,
    expert_map: torch.Tensor | None = None,
    shared_expert: ExpertWeights | None = None,
    provider: str | None = None,
) -> torch.Tensor:
    """Like `moe`, on the caller's `topk_ids` and `topk_weights`, each [T, K]."""
    check_tensor("topk_ids", topk_ids, ("T", "K"), INDEX_DTYPES)
    routing = Routing(int(topk_ids.shape[1]), weight_on_input=weight_on_input)
    spec = Spec(routing, _dtype(x, weights), activation, provider=provider)
    parameters = Parameters(weights, shared_expert, expert_map)
    return serve(spec, parameters, Batch(x, ids=topk_ids, weights=topk_weights))


def _dtype(x: torch.Tensor, weights: ExpertWeights) -> torch.dtype:
    """The layer's dtype, which is that of x. A wrong x is refused ahead of any compilation."""
    check_type("weights", weights, ExpertWeights)
    w2 = weights.w2
    dtypes = (w2.dtype,) if w2.dtype in FLOAT_DTYPES else FLOAT_DTYPES
    check_tensor("x", x, ("T", w2.shape[1]), dtypes, w2.device)
    return x.dtype
