"""SGLang's description of a MoE layer, put into the terms of `metashuffle_kernels`."""

from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import is_expert_remapping_enabled
from sglang.srt.runtime_context import get_parallel, get_server_args

import metashuffle_kernels as ms
from metashuffle_kernels import support
from metashuffle_plugin.sglang import arguments

# By exact name, because a model's own subclass may add steps that we would skip.
_METHODS = (
    "UnquantizedFusedMoEMethod",
    "Fp8MoEMethod",
    "W8A8FP8MoEMethod",
    "ModelOptFp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
)

# Blocks that hand their router's output to the experts and to nothing else, with its scoring.
_PLAIN_BLOCKS = {
    "sglang.srt.models.llama4.Llama4MoE": "sigmoid",
    "sglang.srt.models.mixtral.MixtralMoE": "softmax",
    "sglang.srt.models.qwen3_moe.Qwen3MoeSparseMoeBlock": "softmax",
}

# Models that build SGLang's MoE layer and, for some batches, pass its weights to another kernel.
_BYPASSING_MODELS = (
    "sglang.srt.models.beam",
    "sglang.srt.models.inkling",
)

Tensors = tuple[torch.Tensor | None, ...]


def refusal(layer: FusedMoE) -> str | None:
    """Why we cannot serve `layer`, whose weights need not be loaded yet, or None if we can."""
    return (
        arguments.refusal(resolved_view(get_server_args()))
        or _method_refusal(layer)
        or _option_refusal(layer)
        or support.refusal(
            experts=layer.num_experts,
            top_k=layer.top_k,
            hidden=layer.hidden_size,
            width=layer.intermediate_size_per_partition,
            dtype=layer.params_dtype,
            weight_dtype=layer.w2_weight.dtype,
            device=layer.w2_weight.device,
            activation=layer.moe_runner_config.activation,
            block_shape=_block_shape(layer),
        )
    )


def block_refusal(block: torch.nn.Module) -> str | None:
    """Why the module that owns a MoE layer would not always call it, or None."""
    if type(block).__module__.startswith(_BYPASSING_MODELS):
        return f"{type(block).__name__} can run these experts on a kernel of its own"
    return None


def quantization(layer: FusedMoE) -> Any:
    """The object that lays out the layer's weights, and holds its runner."""
    return layer.scheme or layer.quant_method


def _method_refusal(layer: FusedMoE) -> str | None:
    method = quantization(layer)
    if type(layer) is not FusedMoE:
        return f"the model runs its experts through its own {type(layer).__name__}"
    if type(method).__name__ not in _METHODS:
        return f"SGLang loads it with {type(method).__name__}, and not as {arguments.FORMATS}"
    if getattr(method, "use_mxfp8", False) or getattr(method, "is_fp4_expert", False):
        return f"its weights are in MXFP8 or FP4, and not in {arguments.FORMATS}"
    if layer.runner_backend is None or not layer.runner_backend.is_triton():
        return "SGLang lays out its weights for a kernel that it picks by itself"
    if getattr(method, "w13_swiglu_interleaved", False):
        return "its gate and up rows are interleaved; unset SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
    down_block = getattr(method, "w2_weight_block_size", None)
    if down_block is not None and tuple(down_block) != _block_shape(layer):
        return (
            f"a shard of {layer.intermediate_size_per_partition} columns splits its FP8 scale "
            "blocks; raise --ep-size until the shards hold whole blocks"
        )
    return None


def _option_refusal(layer: FusedMoE) -> str | None:
    config = layer.moe_runner_config
    if layer.top_k is None:
        return "the model does not declare its top-k"
    if layer.with_bias:
        return "expert biases are not supported"
    if not config.is_gated:
        return "experts without a gate are not supported"
    if config.no_combine or config.no_combine_rows:
        return "the model wants each expert's output apart, and we return only their sum"
    for option in ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"):
        if (value := getattr(config, option)) is not None:
            return f"SwiGLU with {option}={value} is not supported"
    return None


def routing_rule(block: Any, layer: FusedMoE) -> ms.Routing | None:
    """The rule that turns the block's logits into routes, or None if SGLang must apply it."""
    scoring = _PLAIN_BLOCKS.get(f"{type(block).__module__}.{type(block).__name__}")
    if scoring is None or _needs_sglang_router():
        return None
    return ms.Routing(
        layer.top_k,
        scoring=scoring,
        renormalize=bool(block.topk.topk_config.renormalize),
        weight_on_input=layer.moe_runner_config.apply_router_weight_on_input,
    )


def _needs_sglang_router() -> bool:
    """Whether SGLang's router has more to do than to pick experts.

    It also maps ids to ranks and replicas, marks padding, and records or replaces the ids.
    """
    options, parallel = resolved_view(get_server_args()), get_parallel()
    return bool(
        max(parallel.moe_ep_size, parallel.attn_dp_size) > 1
        or is_expert_remapping_enabled()
        or options.ep_dispatch_algorithm
        or options.expert_distribution_recorder_mode
        or options.enable_return_routed_experts
        or options.enable_two_batch_overlap
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )


def tensors(layer: FusedMoE) -> Tensors:
    """The layer's own tensors, not copies: SGLang rewrites them on reloads and in rebalancing."""
    scale = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
    kinds = ("weight", scale, "input_scale")
    return tuple(
        getattr(layer, f"{matrix}_{kind}", None) for kind in kinds for matrix in ("w13", "w2")
    )


def expert_weights(layer: FusedMoE) -> ms.ExpertWeights:
    _, _, w13_scale, w2_scale, input_scale, intermediate_scale = tensors(layer)
    return ms.ExpertWeights(
        layer.w13_weight,
        layer.w2_weight,
        w13_scale,
        w2_scale,
        block_shape=_block_shape(layer),
        input_scale=input_scale,
        intermediate_scale=intermediate_scale,
    )


def activation(layer: FusedMoE) -> ms.Activation:
    config = layer.moe_runner_config
    return ms.Activation(config.activation, limit=config.swiglu_limit)


def _block_shape(layer: FusedMoE) -> tuple[int, int] | None:
    block = getattr(quantization(layer), "weight_block_size", None)
    return None if block is None else (block[0], block[1])
