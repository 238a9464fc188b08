"""SGLang's description of a MoE layer, put into the terms of `metashuffle_kernels`."""

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

import metashuffle_kernels as ms
from metashuffle_kernels import support
from metashuffle_plugin.sglang import arguments, fields, formats

# Models that build SGLang's MoE layer and, for some batches, pass its weights to another kernel.
_BYPASSING_MODELS = (
    "sglang.srt.models.beam",
    "sglang.srt.models.inkling",
)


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
            format=formats.find(layer).name,
            device=layer.w2_weight.device,
            activation=layer.moe_runner_config.activation,
            limit=layer.moe_runner_config.swiglu_limit,
            block_shape=formats.block_shape(layer),
            static_scales=getattr(layer, "w2_input_scale", None) is not None,
            biased=bool(layer.with_bias),
            batch_invariant=batch_invariant(),
        )
        or _activation_refusal(layer)
    )


def block_refusal(block: torch.nn.Module) -> str | None:
    """Why the module that owns a MoE layer would not always call it, or None."""
    if type(block).__module__.startswith(_BYPASSING_MODELS):
        return f"{type(block).__name__} can run these experts on a kernel of its own"
    return None


def weights_refusal(layer: FusedMoE) -> str | None:
    """Why the loaded weights are not ones that we compute with, or None."""
    try:
        formats.find(layer).weights(layer)
        return fields.QUANTIZATION.refusal(formats.method(layer).get_triton_quant_info(layer))
    except NotImplementedError:  # ModelOpt shows what its kernel gets only in the call itself.
        return None
    except (TypeError, ValueError) as error:
        return str(error)


def _method_refusal(layer: FusedMoE) -> str | None:
    method = formats.method(layer)
    if type(layer) is not FusedMoE:
        return f"the model runs its experts through its own {type(layer).__name__}"
    if type(method).__name__ not in formats.BY_METHOD:
        return f"SGLang loads it with {type(method).__name__}, and not as {formats.NAMES}"
    if getattr(method, "use_mxfp8", False) or getattr(method, "is_fp4_expert", False):
        return f"its weights are in MXFP8 or FP4, and not in {formats.NAMES}"
    if layer.runner_backend is None or not layer.runner_backend.is_triton():
        return "SGLang lays out its weights for a kernel that it picks by itself"
    if getattr(method, "w13_swiglu_interleaved", False):
        return "its gate and up rows are interleaved; unset SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
    block, width = formats.block_shape(layer), layer.intermediate_size_per_partition
    if block is not None and width % block[0]:
        return (
            f"the model keeps one FP8 scale block across the gate and up rows of a shard of {width}"
            " columns; raise --ep-size until the shards hold whole blocks"
        )
    return None


def _option_refusal(layer: FusedMoE) -> str | None:
    config = layer.moe_runner_config
    if layer.top_k is None:
        return "the model does not declare its top-k"
    if reason := formats.TABLE.activation_refusal(config.activation):
        return reason
    if layer.with_bias and not hasattr(layer, "w2_weight_bias"):
        return f"{type(formats.method(layer)).__name__} does not load the experts' biases"
    if config.apply_router_weight_on_input and config.routed_scaling_factor not in (None, 1):
        return "a scaling factor on the output, with routing weights on the input, is not supported"
    if config.no_combine or config.no_combine_rows:
        return "the model wants each expert's output apart, and we return only their sum"
    for option in ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"):
        if (value := getattr(config, option)) is not None:
            return f"an activation with {option}={value} is not supported"
    return fields.RUNNER.refusal(config)


def _activation_refusal(layer: FusedMoE) -> str | None:
    config = layer.moe_runner_config
    if config.is_gated != ms.Activation(config.activation).gated:
        gate = "with" if config.is_gated else "without"
        return f"the activation {config.activation} {gate} a gate is not supported"
    if config.swiglu_limit is not None and config.activation != "silu":
        return f"swiglu_limit with the activation {config.activation} is not supported"
    return None


def may_get_fp8_rows(layer: FusedMoE) -> bool:
    """Whether the model may quantise the experts' input itself, once or to send it as FP8."""
    asked = envs.SGLANG_OPT_MOE_QUANT_ONCE.get() or get_parallel().enable_prefill_cp
    return bool(asked) and formats.block_shape(layer) is not None


def activation(layer: FusedMoE) -> ms.Activation:
    config = layer.moe_runner_config
    return ms.Activation(config.activation, limit=config.swiglu_limit)


def batch_invariant() -> bool:
    return bool(get_exec().deterministic.enable_deterministic_inference)
