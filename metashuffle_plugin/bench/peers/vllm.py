"""vLLM's kernels for BF16 and FP8 weights, each behind the router that vLLM gives it."""

import contextlib
import importlib
from typing import Any
from unittest.mock import Mock, patch

import torch

import metashuffle_kernels as ms
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers import vllm_runner
from metashuffle_plugin.bench.peers.pytorch import Layer


def load() -> None:
    """Import the kernels, which takes ten seconds. If that fails, so will building a layer."""
    with contextlib.suppress(Exception):
        importlib.import_module("vllm.model_executor.layers.fused_moe.experts.triton_moe")


def triton_refusal(case: Case) -> str | None:
    if case.stored.bits > 4 and not case.biased:
        return None
    return "it is timed on BF16 and FP8 weights, without biases"


def triton(case: Case, weights: ms.ExpertWeights) -> Layer:
    """What `--moe-backend triton` serves with, under vLLM's own tunings."""
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    moe_config = vllm_runner.moe_config(case, weights.w2.device)
    vllm_runner.require(TritonExperts, moe_config)
    quant_config = config.FUSED_MOE_UNQUANTIZED_CONFIG
    if case.precision != "bf16":
        quant_config = config.fp8_w8a8_moe_quant_config(
            weights.w13_scale,
            weights.w2_scale,
            per_act_token_quant=case.precision == "fp8-row",
            per_out_ch_quant=case.precision == "fp8-row",
            block_shape=list(weights.block_shape) if weights.block_shape else None,
        )
    return vllm_runner.layer(case, TritonExperts(moe_config, quant_config), weights.w13, weights.w2)


def tma_refusal(case: Case) -> str | None:
    if case.precision == "fp8-block" and case.block == 128 and case.hidden >= 4096:
        return triton_refusal(case)
    return "it takes FP8 in 128 × 128 blocks, with D of 4,096 or more"


def triton_tma(case: Case, weights: ms.ExpertWeights) -> Layer:
    """`triton` as vLLM runs it beside DeepGEMM: with a TMA down GEMM where its tunings say so."""
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    beside_deep_gemm = patch.object(triton_moe, "is_deep_gemm_e8m0_used", Mock(return_value=True))
    return beside_deep_gemm(triton(case, weights))


def cutlass_refusal(case: Case) -> str | None:
    if case.precision == "fp8-row" and case.activation in ("silu", "gelu", "gelu_tanh"):
        return None
    return "it takes plain SwiGLU or GeGLU in per-channel FP8"


def cutlass(case: Case, weights: ms.ExpertWeights) -> Layer:
    from vllm._custom_ops import scaled_fp8_quant
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import run_cutlass_moe_fp8

    def per_expert(stride: int) -> torch.Tensor:
        return torch.full((case.experts,), stride, dtype=torch.int64, device=weights.w2.device)

    constants: dict[str, Any] = {
        "w1": weights.w13,
        "w2": weights.w2,
        "w1_scale": weights.w13_scale,
        "w2_scale": weights.w2_scale,
        "ab_strides1": per_expert(case.hidden),
        "ab_strides2": per_expert(case.width),
        "c_strides1": per_expert(2 * case.width),
        "c_strides2": per_expert(case.hidden),
        "activation": MoEActivation(case.activation),
        "global_num_experts": case.experts,
        "per_act_token": True,
        "per_out_ch": True,
        "use_batched_format": False,
        **dict.fromkeys(("expert_map", "a2_scale", "expert_num_tokens", "permute_scratch")),
    }

    def layer(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores, ids = vllm_runner.routes(case, x, logits)
        if case.llama4:
            x, scores = x * scores.to(x.dtype), torch.ones_like(scores)
        quantized, scale = scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        out = torch.empty_like(x)
        run_cutlass_moe_fp8(
            output=out,
            hidden_states=quantized,
            a1q_scale=scale,
            topk_ids=ids,
            topk_weights=scores,
            workspace13=x.new_empty(ids.numel(), 2 * case.width),
            workspace2=x.new_empty(ids.numel(), max(case.hidden, case.width)),
            out_dtype=x.dtype,
            **constants,
        )
        return out

    return layer
