"""vLLM's description of a MoE layer, put into the terms of `metashuffle_kernels`."""

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

import metashuffle_kernels as ms
from metashuffle_kernels import support
from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.vllm import fields, formats, ranks
from metashuffle_plugin.vllm.formats import NAMES, TABLE


def refusal(
    layer: RoutedExperts, weight_key: QuantKey | None, activation_key: QuantKey | None
) -> str | None:
    """Why we cannot serve `layer`, whose weights need not exist yet, or None if we can."""
    config = layer.moe_config
    if (format := formats.find(weight_key, activation_key)) is None:
        return f"it has {weight_key} weights and {activation_key} activations, not {NAMES}"
    return (
        _option_refusal(layer)
        or fields.layer_refusal(config, weight_key, activation_key)
        or ranks.refusal(config)
        or support.refusal(
            experts=config.num_experts,
            top_k=config.experts_per_token,
            hidden=config.hidden_dim,
            width=config.intermediate_size_per_partition,
            dtype=config.in_dtype,
            weight_dtype=layer.params_dtype if weight_key is None else weight_key.dtype,
            format=format.name,
            device=torch.device(config.device),
            activation=TABLE.activations[config.activation.value],
            limit=config.swiglu_limit or None,
            block_shape=_block_shape(weight_key),
            static_scales=activation_key is not None and activation_key.scale.static,
            biased=config.has_bias,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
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
    name = config.activation.value
    if reason := TABLE.activation_refusal(name):
        return reason
    if config.swiglu_limit and name != "silu":
        return f"a limit on the activation {name} is not supported"
    if config.swiglu_alpha not in (None, 1.0) or config.swiglu_beta not in (None, 0.0):
        return (
            f"SwiGLU with alpha {config.swiglu_alpha} and beta {config.swiglu_beta} "
            "is not supported"
        )
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts fused into the routed ones are not supported"
    # It builds experts without showing them the layer and its weights.
    if get_current_vllm_config().load_config.load_format == "ipc_cache":
        return "weights from vLLM's weight cache are not supported; pass another --load-format"
    return None


def expert_weights(layer: RoutedExperts, quant: FusedMoEQuantConfig) -> ms.ExpertWeights:
    if reason := fields.weights_refusal(quant):  # It is too late to leave the layer to vLLM.
        raise UnsupportedError(
            f"MetaShuffle cannot serve {layer.layer_name}: {reason}. Select another MoE backend."
        )
    return layer.metashuffle_format.weights(layer, quant)


def activation(config: FusedMoEConfig) -> ms.Activation:
    # Model configurations write a limit of 0 for "none".
    return ms.Activation(TABLE.activations[config.activation.value], config.swiglu_limit or None)
