"""vLLM's description of a MoE layer, put into the terms of `metashuffle_kernels`."""

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEQuantConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

import metashuffle_kernels as ms
from metashuffle_kernels import support
from metashuffle_kernels.limits import MAX_TOKENS

# The softmax rules, and whether each renormalises the chosen weights.
_RENORMALIZES = {
    RoutingMethodType.Default: False,
    RoutingMethodType.Renormalize: True,
    RoutingMethodType.RenormalizeNaive: True,
}


def refusal(
    layer: RoutedExperts, weight_key: QuantKey | None, activation_key: QuantKey | None
) -> str | None:
    """Why we cannot serve `layer`, whose weights need not exist yet, or None if we can."""
    config = layer.moe_config
    if not is_supported_scheme(weight_key, activation_key):
        return (
            f"it has {weight_key} weights and {activation_key} activations, "
            "and FP8 must be e4m3 on both sides, with float32 scales"
        )
    return (
        _option_refusal(layer)
        or _deployment_refusal(config)
        or support.refusal(
            experts=config.num_experts,
            top_k=config.experts_per_token,
            hidden=config.hidden_dim,
            width=config.intermediate_size_per_partition,
            dtype=config.in_dtype,
            weight_dtype=layer.params_dtype if weight_key is None else weight_key.dtype,
            device=torch.device(config.device),
            activation=config.activation.value,
            block_shape=_block_shape(weight_key),
        )
    )


def is_supported_scheme(weight_key: QuantKey | None, activation_key: QuantKey | None) -> bool:
    """Whether weights and activations are both unquantized, or both plain FP8."""
    keys = (weight_key, activation_key)
    return keys == (None, None) or all(
        key is not None
        and key.dtype == torch.float8_e4m3fn
        and key.scale.dtype == torch.float32
        and key.scale2 is None
        and key.symmetric
        for key in keys
    )


def _block_shape(weight_key: QuantKey | None) -> tuple[int, int] | None:
    if weight_key is None:
        return None
    rows, inner = weight_key.scale.group_shape  # -1 stands for a whole dimension.
    return (rows, inner) if min(rows, inner) > 0 else None


def _option_refusal(layer: RoutedExperts) -> str | None:
    config = layer.moe_config
    if config.is_lora_enabled:
        return "LoRA on experts is not supported; drop --enable-lora"
    if envs.VLLM_BATCH_INVARIANT:
        return "batch invariance is not supported; unset VLLM_BATCH_INVARIANT"
    if config.has_bias:
        return "expert biases are not supported"
    if config.swiglu_alpha not in (None, 1.0) or config.swiglu_beta not in (None, 0.0):
        return (
            f"SwiGLU with alpha {config.swiglu_alpha} and beta {config.swiglu_beta} "
            "is not supported"
        )
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts fused into the routed ones are not supported"
    return None


def _deployment_refusal(config: FusedMoEConfig) -> str | None:
    engine = get_current_vllm_config()
    parallel = config.moe_parallel_config
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        return (
            f"the all2all backend {parallel.all2all_backend} is not supported; "
            "pass --all2all-backend allgather_reducescatter"
        )
    if (tokens := _gathered_tokens(config)) > MAX_TOKENS:
        return (
            f"a batch can reach {tokens} tokens, and the limit is {MAX_TOKENS}; "
            "lower --max-num-batched-tokens"
        )
    # These two build experts without showing them the layer and its weights.
    if engine.parallel_config.enable_elastic_ep:
        return "elastic expert parallelism is not supported; drop --enable-elastic-ep"
    if engine.load_config.load_format == "ipc_cache":
        return "weights from vLLM's weight cache are not supported; pass another --load-format"
    return None


def needs_vllm_router(config: FusedMoEConfig) -> bool:
    """Whether vLLM's router has more to do than to pick experts.

    It also maps ids to replicas, marks padding before rows leave the rank, and records the ids.
    """
    return (
        config.moe_parallel_config.enable_eplb
        or max(config.dp_size, config.pcp_size, config.sp_size) > 1
        or get_current_vllm_config().aux_output_config.enable_return_routed_experts
        or config.require_decomposed_backend
    )


def routing_rule(layer: RoutedExperts) -> ms.Routing | None:
    """The rule that turns the layer's logits into routes, or None if we do not implement it."""
    config = layer.moe_config
    # `config.routing_method` does not always tell of these parts of a rule.
    if (
        config.has_hash_routing
        or layer.use_grouped_topk
        or layer.e_score_correction_bias is not None
        or layer.routed_scaling_factor != 1.0
    ):
        return None

    top_k, on_input = config.experts_per_token, layer.apply_router_weight_on_input
    if layer.custom_routing_function is not None:
        from vllm.model_executor.models.llama4 import Llama4MoE

        if layer.custom_routing_function is not Llama4MoE.custom_routing_function:
            return None
        return ms.Routing(top_k, scoring="sigmoid", weight_on_input=on_input)
    if config.routing_method not in _RENORMALIZES:
        return None
    renormalize = _RENORMALIZES[config.routing_method]
    return ms.Routing(top_k, scoring="softmax", renormalize=renormalize, weight_on_input=on_input)


def expert_weights(layer: RoutedExperts, quant: FusedMoEQuantConfig) -> ms.ExpertWeights:
    """The layer's own tensors, not copies: vLLM rewrites them on reloads and in load balancing."""
    block = quant.block_shape
    return ms.ExpertWeights(
        layer.w13_weight,
        layer.w2_weight,
        quant.w1_scale,
        quant.w2_scale,
        block_shape=None if block is None else (block[0], block[1]),
        input_scale=quant.a1_scale,
        intermediate_scale=quant.a2_scale,
    )


def activation(config: FusedMoEConfig) -> ms.Activation:
    # Model configurations write a limit of 0 for "none".
    return ms.Activation(config.activation.value, limit=config.swiglu_limit or None)


def max_tokens(config: FusedMoEConfig) -> int:
    """The most rows that we prepare for, with room for padding and for drafted tokens."""
    return min(2 * _gathered_tokens(config), MAX_TOKENS)


def _gathered_tokens(config: FusedMoEConfig) -> int:
    return config.max_num_tokens * config.dp_size * config.pcp_size
