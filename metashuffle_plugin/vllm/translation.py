"""vLLM's description of a MoE layer, put into the terms of `metashuffle_kernels`."""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.fallback import UnsupportedError, refuse
from metashuffle_plugin.vllm import fields
from metashuffle_plugin.vllm.formats import TABLE

# The options that vLLM's activations read, and their values where the layer sets none.
_OPTIONS: dict[str, dict[str, float | None]] = {
    "silu": {"limit": None},
    "swigluoai": {"limit": 7.0, "alpha": 1.702, "beta": 1.0},
    "swigluoai_uninterleave": {"limit": None, "alpha": 1.0, "beta": 0.0},
    "swiglustep": {"limit": 7.0},
    "situ": {"gate_cap": None, "up_cap": None},
}


def expert_weights(layer: RoutedExperts, quant: FusedMoEQuantConfig) -> ms.ExpertWeights:
    if reason := fields.weights_refusal(quant):  # It is too late to leave the layer to vLLM.
        refuse(layer.layer_name, reason)
    return layer.metashuffle_format.weights(layer, quant)


def adapters(context: MoELoRAContext, config: FusedMoEConfig) -> ms.Adapters:
    """Views of vLLM's slots, which it rewrites in place. It has folded the scaling into B."""
    a, b = context.w13_lora_a_stacked, context.w13_lora_b_stacked
    down = context.w2_lora_a_stacked[0], context.w2_lora_b_stacked[0]
    enabled = context.adapter_enabled[: context.max_loras]
    if not config.is_act_and_mul:
        return ms.Adapters(a[0], b[0], *down, enabled=enabled)
    if len(b) == 2:
        gate_b, up_b = b
    elif is_interleaved(config):  # One A for both, and a B in the checkpoint's order.
        gate_b, up_b = b[0][:, :, 0::2], b[0][:, :, 1::2]
    else:
        width = config.intermediate_size_per_partition
        # vLLM pads the gate only as it cuts B for a rank. What the gate then overlaps meets zeros.
        start = width if config.tp_size > 1 else config.intermediate_size_per_partition_unpadded
        gate_b, up_b = b[0].narrow(2, 0, width), b[0].narrow(2, start, width)
    return ms.Adapters(a[-1], up_b, *down, a[0], gate_b, enabled)


def is_interleaved(config: FusedMoEConfig) -> bool:
    """Whether the rows of gate and up take turns in the checkpoint, as gpt-oss's do."""
    return config.activation.value == "swigluoai"


def activation(config: FusedMoEConfig) -> ms.Activation:
    """Raises `UnsupportedError` for an activation or an option that we would not follow."""
    name = config.activation.value
    if reason := TABLE.activation_refusal(name):
        raise UnsupportedError(reason)
    up_cap = config.activation_situ_linear_beta
    given = {
        "limit": config.swiglu_limit or None,  # Model configurations write 0 for "none".
        "alpha": config.swiglu_alpha,
        "beta": config.swiglu_beta,
        "gate_cap": config.activation_situ_beta,
        "up_cap": up_cap if up_cap is not None and up_cap > 0 else None,
    }
    options = dict(_OPTIONS.get(name, {}))
    for option, value in given.items():
        if value is None:
            continue
        if option in options:
            options[option] = value
        elif value != getattr(ms.Activation(), option):
            raise UnsupportedError(f"{option} {value} on the activation {name} is not supported")
    try:
        return ms.Activation(TABLE.activations[name], **options)  # type: ignore[arg-type]
    except ValueError as error:
        raise UnsupportedError(f"its activation {name} is not usable ({error})") from None
