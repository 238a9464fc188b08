"""The short way to the layer: one function call, with the preparation cached by shape."""

from typing import Any

import torch

from metashuffle_kernels import torch_op
from metashuffle_kernels.checks import check_tensor, check_type
from metashuffle_kernels.layer import MoELayer
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, INDEX_DTYPES
from metashuffle_kernels.options import SWIGLU, Activation, Routing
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
    options = _options(x, weights, expert_map, shared_expert, provider)
    options["correction_bias"] = correction_bias
    if torch.compiler.is_compiling():
        router = (router_logits, None, None)
        return torch_op.call(x, router, weights, routing, activation, **options)
    options |= {"router_dtype": router_logits.dtype, "activation": activation}
    return MoELayer(weights, routing, **options)(x, router_logits)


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
    options = _options(x, weights, expert_map, shared_expert, provider)
    if torch.compiler.is_compiling():
        router = (None, topk_ids, topk_weights)
        return torch_op.call(x, router, weights, routing, activation, **options)
    options |= {"router_dtype": topk_ids.dtype, "activation": activation}
    return MoELayer(weights, routing, **options).experts(x, topk_ids, topk_weights)


def _options(
    x: torch.Tensor,
    weights: ExpertWeights,
    expert_map: torch.Tensor | None,
    shared_expert: ExpertWeights | None,
    provider: str | None,
) -> dict[str, Any]:
    """Check `x` ahead of any compilation, and gather the layer's keyword arguments."""
    check_type("weights", weights, ExpertWeights)
    w2 = weights.w2
    dtypes = FLOAT_DTYPES if w2.dtype == FP8 else (w2.dtype,)
    check_tensor("x", x, ("T", w2.shape[1]), dtypes, w2.device)
    return {
        "dtype": x.dtype,
        "expert_map": expert_map,
        "shared_expert": shared_expert,
        "provider": provider,
    }
