"""SGLang's description of a MoE layer, put into the terms of `metashuffle_kernels`."""

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

import metashuffle_kernels as ms
from metashuffle_kernels import support
from metashuffle_kernels.formats import find as find_format
from metashuffle_plugin.hosts.table import Format
from metashuffle_plugin.sglang import arguments, deepep, fields, formats, loaders
from metashuffle_plugin.sglang.loaders import Loader
from metashuffle_plugin.sglang.repacking import MXFP4_GROUP, Repacked

_SITU_GATE_CAP = 4.0  # SGLang's default.


def name(layer: FusedMoE) -> str:
    return str(layer.layer_name or f"the experts of layer {layer.layer_id}")


def refusal(layer: FusedMoE) -> str | None:
    """Why we cannot serve `layer`, whose weights need not exist yet, or None if we can."""
    return (
        arguments.refusal(resolved_view(get_server_args()))
        or _method_refusal(layer)
        or _option_refusal(layer)
        or deepep.refusal(layer)
        or _group_refusal(layer)
        or _kernels_refusal(layer)
    )


def layout_refusal(layer: FusedMoE) -> str | None:
    """Why the weights that SGLang has created will not end up in our layout, or None."""
    method = loaders.method(layer)
    on_triton = layer.runner_backend is not None and layer.runner_backend.is_triton()
    if not on_triton or needs_repacking(layer) != isinstance(layer.quant_method, Repacked):
        return "SGLang lays out its weights for a kernel that it picks by itself"
    if layer.with_bias and not hasattr(layer, "w2_weight_bias"):
        return f"{type(method).__name__} does not load the experts' biases"
    if getattr(method, "w13_swiglu_interleaved", False):
        return "its gate and up rows are interleaved; unset SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"
    block, width = loaders.block_shape(layer), layer.intermediate_size_per_partition
    if block is not None and width % block[0]:
        return (
            f"the model keeps one FP8 scale block across the gate and up rows of a shard of {width}"
            " columns; raise --ep-size until the shards hold whole blocks"
        )
    return _kernels_refusal(layer, block)


def block_refusal(block: torch.nn.Module) -> str | None:
    """Why the module that owns a MoE layer would not always call it, or None."""
    module = type(block).__module__.removeprefix("sglang.srt.models.")
    if module.startswith(arguments.BYPASSING_MODELS):
        return f"{type(block).__name__} can run these experts on a kernel of its own"
    return None


def weights_refusal(layer: FusedMoE) -> str | None:
    """Why the loaded weights are not ones that we compute with, or None."""
    method = layer.quant_method
    if isinstance(method, Repacked) and not method.in_our_layout:
        return "its loader skipped the step that finishes the weights; use --load-format auto"
    try:
        weights(layer)
        return fields.QUANTIZATION.refusal(method.get_triton_quant_info(layer))
    except NotImplementedError:  # Not all methods show what a kernel would get.
        return None
    except (TypeError, ValueError) as error:
        return str(error)


def format_of(layer: FusedMoE) -> tuple[Format, Loader]:
    found = formats.find(layer)
    assert found is not None
    return found


def needs_repacking(layer: FusedMoE) -> bool:
    return format_of(layer)[1].parts is not None or loaders.is_interleaved(layer)


def tensors(layer: FusedMoE) -> dict[str, torch.Tensor | None]:
    """The layer's own tensors, not copies: SGLang rewrites them on reloads and in rebalancing."""
    if isinstance(layer.quant_method, Repacked):
        names = layer.quant_method.names
    else:
        scale = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
        names = {"w13": "w13_weight", "w13_scale": f"w13_{scale}", "w13_bias": "w13_weight_bias"}
        names |= {"w2": "w2_weight", "w2_scale": f"w2_{scale}", "w2_bias": "w2_weight_bias"}
        names |= {"input_scale": "w13_input_scale", "intermediate_scale": "w2_input_scale"}
    return {ours: getattr(layer, theirs, None) for ours, theirs in names.items()}


def weights(layer: FusedMoE) -> ms.ExpertWeights:
    entry, _ = format_of(layer)
    made: ms.ExpertWeights = entry.weights(entry.name, layer, tensors(layer))
    return made


def shard(layer: FusedMoE) -> slice:
    """The columns of an expert's activation that this rank holds. The last may end past them."""
    width = layer.intermediate_size_per_partition
    if _loads_like_gpt_oss(layer):
        width += -width % MXFP4_GROUP
    return slice(layer.moe_tp_rank * width, (layer.moe_tp_rank + 1) * width)


def _kernels_refusal(layer: FusedMoE, block_shape: tuple[int, int] | None = None) -> str | None:
    return support.refusal(
        experts=layer.num_experts,
        top_k=layer.top_k,
        hidden=layer.hidden_size,
        width=layer.intermediate_size_per_partition,
        dtype=layer.params_dtype,
        weight_dtype=layer.params_dtype,
        format=format_of(layer)[0].name,
        device=next(layer.parameters(), torch.empty(0)).device,
        block_shape=block_shape,
        biased=bool(layer.with_bias),
        batch_invariant=batch_invariant(),
    )


def _method_refusal(layer: FusedMoE) -> str | None:
    if type(layer) is not FusedMoE and not deepep.dispatches(layer):
        return f"the model runs its experts through its own {type(layer).__name__}"
    if (found := formats.find(layer)) is None:
        method = type(loaders.method(layer)).__name__
        return f"SGLang loads it with {method}, and not as one of ours ({formats.NAMES})"
    plain_rows = found[0].name == "plain" or _loads_like_gpt_oss(layer)
    if loaders.is_interleaved(layer) and not plain_rows:
        return "interleaved gate and up rows are supported only in BF16, FP16 and gpt-oss's MXFP4"
    return None


def _loads_like_gpt_oss(layer: FusedMoE) -> bool:
    """Its loader gives each rank whole groups, and pads the last."""
    config = layer.quant_config
    return loaders.is_interleaved(layer) and config is not None and config.get_name() == "mxfp4"


def _group_refusal(layer: FusedMoE) -> str | None:
    entry, loader = format_of(layer)
    if not (group := loader.group(loaders.method(layer))):
        return None
    sizes = [size for size in getattr(find_format(entry.name, torch.uint8), "GROUPS", ()) if size]
    if group not in sizes:
        return f"{group} of its weights share a scale, and not {' or '.join(map(str, sizes))}"
    width = layer.intermediate_size_per_partition
    if width % group == 0 or _loads_like_gpt_oss(layer):
        return None
    cause = f"a shard of {width} columns cuts a group of {group} weights that share a scale"
    if width * layer.moe_tp_size % group:
        return cause
    return f"{cause}; raise --ep-size until the shards hold whole groups"


def _option_refusal(layer: FusedMoE) -> str | None:
    config = layer.moe_runner_config
    if layer.top_k is None:
        return "the model does not declare its top-k"
    if reason := formats.TABLE.activation_refusal(config.activation):
        return reason
    try:
        if config.is_gated != activation(layer).gated:
            gate = "with" if config.is_gated else "without"
            return f"the activation {config.activation} {gate} a gate is not supported"
    except (TypeError, ValueError) as error:
        return str(error)
    if config.apply_router_weight_on_input and config.routed_scaling_factor not in (None, 1):
        return "a scaling factor on the output, with routing weights on the input, is not supported"
    if config.no_combine or config.no_combine_rows:
        return "the model wants each expert's output apart, and we return only their sum"
    return fields.RUNNER.refusal(config)


def activation(layer: FusedMoE) -> ms.Activation:
    """What SGLang's `triton` runner makes of the layer's options. Raises where it drops one."""
    config = layer.moe_runner_config
    names = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")
    given = {option: value for option in names if (value := getattr(config, option)) is not None}
    take = given.pop
    if config.activation == "situ":
        caps = take("gemm1_alpha", _SITU_GATE_CAP), take("gemm1_clamp_limit", None)
        result = ms.Activation("situ", gate_cap=caps[0], up_cap=caps[1])
    elif config.activation != "silu":
        result = ms.Activation(formats.TABLE.activations[config.activation])
    elif "gemm1_alpha" in given:
        alpha, beta = take("gemm1_alpha"), take("gemm1_beta", 1.0)
        result = ms.Activation("silu", take("gemm1_clamp_limit", None), alpha=alpha, beta=beta)
    elif "gemm1_clamp_limit" in given:
        result = ms.Activation("swiglustep", take("gemm1_clamp_limit"))
    else:
        result = ms.Activation("silu", take("swiglu_limit", None))
    for option, value in given.items():
        raise ValueError(
            f"the activation {config.activation} with {option}={value} is not supported"
        )
    return result


def may_get_fp8_rows(layer: FusedMoE) -> bool:
    """Whether the model may quantise the experts' input itself, once or to send it as FP8."""
    if deepep.dispatches(layer):
        return deepep.sends_fp8(layer)
    asked = envs.SGLANG_OPT_MOE_QUANT_ONCE.get() or get_parallel().enable_prefill_cp
    return bool(asked) and loaders.block_shape(layer) is not None


def batch_invariant() -> bool:
    return bool(get_exec().deterministic.enable_deterministic_inference)
