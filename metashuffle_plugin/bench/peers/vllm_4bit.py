"""vLLM's kernels for 4-bit weights and 16-bit activations, each on weights that it has repacked."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

import metashuffle_kernels as ms
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers import vllm_checkpoint, vllm_runner
from metashuffle_plugin.bench.peers.pytorch import Layer
from metashuffle_plugin.bench.peers.vllm_checkpoint import both
from metashuffle_plugin.bench.timing import Skip

_FORMATS = ("mxfp4", "nvfp4", "int4")
_OTHER_FORMAT = "it is timed on 4-bit weights without act-order"


def humming_refusal(case: Case) -> str | None:
    if case.stored.format not in _FORMATS:
        return _OTHER_FORMAT
    return "it cannot weigh the input, as top-1 routing does" if case.llama4 else None


def humming(case: Case, weights: ms.ExpertWeights, grouped: bool = False) -> Layer:
    """Rows are read through an index, or if `grouped` are first copied into expert order."""
    build = partial(_humming, grouped=grouped)
    if case.precision == "mxfp4":
        return _at_padded_sizes("HUMMING", build, case, weights)
    return build(case, weights)


def openai_refusal(case: Case) -> str | None:
    if case.precision == "mxfp4" and not case.llama4:
        return None
    return "it takes MXFP4, and softmax routing"


def openai(case: Case, weights: ms.ExpertWeights) -> Layer:
    """OpenAI's triton_kernels, which have the router and the activation fused in for gpt-oss."""
    backend = "TRITON" if case.activation == "swigluoai" else "TRITON_UNFUSED"
    return _at_padded_sizes(backend, partial(_mxfp4, backend), case, weights)


def wna16_refusal(case: Case) -> str | None:
    if case.stored.format == "int4" and case.stored.group and not case.biased:
        return None
    return "it takes INT4 in groups, without act-order or biases"


def wna16(case: Case, weights: ms.ExpertWeights) -> Layer:
    return _int4("TRITON", case, weights)


def marlin_refusal(case: Case) -> str | None:
    if case.stored.format not in _FORMATS:
        return _OTHER_FORMAT
    return "it gets biases in MXFP4 only" if case.biased and case.precision != "mxfp4" else None


def marlin(case: Case, weights: ms.ExpertWeights) -> Layer:
    if case.precision == "mxfp4":
        return _at_padded_sizes("MARLIN", partial(_mxfp4, "MARLIN"), case, weights)
    if case.precision == "nvfp4":
        return _nvfp4("MARLIN", case, weights)
    return _int4("MARLIN", case, weights)


def _humming(case: Case, weights: ms.ExpertWeights, grouped: bool) -> Layer:
    from vllm.forward_context import ForwardContext, override_forward_context
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe as kernels
    from vllm.model_executor.layers.quantization.utils import humming as conversions

    kind = kernels.HummingGroupedExperts if grouped else kernels.HummingIndexedExperts
    module = vllm_checkpoint.loaded(case, weights)
    vllm_runner.require(kind, module.moe_config)
    conversions.convert_to_humming_moe_kernel_format(
        module, vllm_checkpoint.quantization_config(case), allow_input_schema_fallback=False
    )
    experts = kind(module.moe_config, conversions.get_humming_moe_quant_config(module))
    layer = vllm_runner.layer(case, experts, module.w13_weight, module.w2_weight)

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        routes = len(x) * case.top_k
        experts.w13_tuning_config_str = _only_tuning(experts.w13_tuning_config, routes)
        experts.w2_tuning_config_str = _only_tuning(experts.w2_tuning_config, routes)
        with override_forward_context(ForwardContext({}, {}, {})):
            return layer(x, logits)

    return forward


def _only_tuning(table: list[Any], routes: int) -> str:
    """The one that Humming would pick, as a table of its own: it compiles all that it is given."""
    return json.dumps([[0, 2**30, tuning] for low, high, tuning in table if low < routes <= high])


def _at_padded_sizes(
    backend: str,
    build: Callable[[Case, ms.ExpertWeights], Layer],
    case: Case,
    weights: ms.ExpertWeights,
) -> Layer:
    """vLLM rounds the sizes of MXFP4 experts up for each backend, and pads the input to match."""
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle

    hidden, width = oracle.mxfp4_round_up_hidden_size_and_intermediate_size(
        oracle.Mxfp4MoeBackend[backend], case.hidden, case.width
    )
    if (larger := replace(case, hidden=hidden, width=width)) == case:
        return build(case, weights)
    layer = build(larger, vllm_checkpoint.widened(weights, larger))
    if hidden == case.hidden:
        return layer
    return lambda x, logits: layer(pad(x, (0, hidden - case.hidden)), logits)[:, : case.hidden]


def _mxfp4(name: str, case: Case, weights: ms.ExpertWeights) -> Layer:
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as oracle

    backend, module = oracle.Mxfp4MoeBackend[name], vllm_checkpoint.loaded(case, weights)
    kind, config = oracle.backend_to_kernel_cls(backend)[0], module.moe_config
    vllm_runner.require(kind, config)
    convert = oracle.convert_weight_to_mxfp4_moe_kernel_format
    if case.activation == "swigluoai":
        convert = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format
    tensors = (*both(module, "weight"), *both(module, "weight_scale"), *both(module, "bias"))
    w13, w2, w13_scale, w2_scale, w13_bias, w2_bias = convert(backend, module, *tensors)
    quant_config = oracle.make_mxfp4_moe_quant_config(
        *(backend, w13_scale, w2_scale),
        gemm1_alpha=config.swiglu_alpha,
        gemm1_beta=config.swiglu_beta,
        swiglu_limit=config.swiglu_limit,
        w1_bias=w13_bias,
        w2_bias=w2_bias,
    )
    return vllm_runner.layer(case, kind(config, quant_config), w13, w2)


def _int4(name: str, case: Case, weights: ms.ExpertWeights) -> Layer:
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16 as oracle

    backend, module = oracle.WNA16MoEBackend[name], vllm_checkpoint.loaded(case, weights)
    kind, config = oracle.backend_to_kernel_cls(backend)[0], module.moe_config
    vllm_runner.require(kind, config)
    stored = oracle.WNA16WeightFormat(num_bits=4, group_size=case.stored.group or -1)
    if reason := oracle._backend_incompatibility_reason(
        backend, config, stored, case.stored.zero_points, case.biased, allow_tile_padding=True
    ):
        raise Skip(reason)
    w13, w2, w13_scale, w2_scale, w13_zero, w2_zero, *_ = oracle.convert_to_wna16_moe_kernel_format(
        *(backend, module, stored, *both(module, "weight_packed")),
        *(*both(module, "weight_scale"), *both(module, "weight_zero_point")),
    )
    quant_config = oracle.make_wna16_moe_quant_config(
        w13_scale, w2_scale, stored.group_size, stored.num_bits, w13_zero, w2_zero
    )
    return vllm_runner.layer(case, kind(config, quant_config), w13, w2)


def _nvfp4(name: str, case: Case, weights: ms.ExpertWeights) -> Layer:
    from vllm.model_executor.layers.fused_moe.oracle import nvfp4 as oracle

    backend, module = oracle.NvFp4MoeBackend[name], vllm_checkpoint.loaded(case, weights)
    kind, config = oracle.backend_to_kernel_cls(backend)[0], module.moe_config
    vllm_runner.require(kind, config)
    converted = oracle.convert_to_nvfp4_moe_kernel_format(
        *(backend, module),
        *(module.w13_weight, module.w13_weight_scale, module.w13_weight_scale_2, None),
        *(module.w2_weight, module.w2_weight_scale, module.w2_weight_scale_2, None),
        is_act_and_mul=case.gated,
    )
    w13, w13_scale, w13_global_scale, _, w2, w2_scale, w2_global_scale, _ = converted
    quant_config = oracle.make_nvfp4_moe_quant_config(
        *(backend, w13_scale, w2_scale, w13_global_scale, w2_global_scale),
        a13_scale=None,
        a2_scale=None,
    )
    return vllm_runner.layer(case, kind(config, quant_config), w13, w2)
