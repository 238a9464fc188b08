"""The weight formats that we serve, and how vLLM's tensors become `ms.ExpertWeights`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

import metashuffle_kernels as ms

NAMES = "BF16, FP16 or FP8 with FP8 activations"


class _Code(NamedTuple):
    """A `QuantKey`, apart from how many values share a scale."""

    dtype: object
    scale_dtype: torch.dtype
    has_global_scale: bool = False
    symmetric: bool = True


class Format(NamedTuple):
    name: str  # of ours
    weights: Callable[[RoutedExperts, FusedMoEQuantConfig], ms.ExpertWeights]  # of a loaded layer


def _in_place(layer: RoutedExperts, quant: FusedMoEQuantConfig) -> ms.ExpertWeights:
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
        gated=layer.moe_config.is_act_and_mul,
        w13_bias=quant.w1_bias,
        w2_bias=quant.w2_bias,  # Under TP, vLLM loads it on the first rank and zeros on the rest.
    )


_FP8 = _Code(torch.float8_e4m3fn, torch.float32)
# By the code of the weights and that of the activations. None is unquantized.
_FORMATS = {
    (None, None): Format("plain", _in_place),
    (_FP8, _FP8): Format("fp8", _in_place),
}


def find(weights: QuantKey | None, activations: QuantKey | None) -> Format | None:
    return _FORMATS.get((_code(weights), _code(activations)))


def _code(key: QuantKey | None) -> _Code | None:
    return key and _Code(key.dtype, key.scale.dtype, key.scale2 is not None, key.symmetric)
