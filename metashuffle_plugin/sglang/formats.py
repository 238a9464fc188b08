"""The weight formats that we serve, and how SGLang's tensors become `ms.ExpertWeights`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import metashuffle_kernels as ms

NAMES = "BF16, FP16 or FP8 with FP8 activations"


class Format(NamedTuple):
    name: str  # Of ours.
    quantizations: tuple[str | None, ...]  # The values of `--quantization` that lead to it.
    weights: Callable[[Any], ms.ExpertWeights]  # From a loaded layer.


def method(layer: Any) -> Any:
    """The object that lays out the layer's weights, and holds its runner."""
    return layer.scheme or layer.quant_method


def block_shape(layer: Any) -> tuple[int, int] | None:
    block = getattr(method(layer), "weight_block_size", None)
    return None if block is None else (block[0], block[1])


def tensors(layer: Any) -> dict[str, Any]:
    """The layer's own tensors, not copies: SGLang rewrites them on reloads and in rebalancing."""
    scale = "weight_scale_inv" if hasattr(layer, "w2_weight_scale_inv") else "weight_scale"
    names = {"w13": "w13_weight", "w13_scale": f"w13_{scale}", "w13_bias": "w13_weight_bias"}
    names |= {"w2": "w2_weight", "w2_scale": f"w2_{scale}", "w2_bias": "w2_weight_bias"}
    names |= {"input_scale": "w13_input_scale", "intermediate_scale": "w2_input_scale"}
    return {ours: getattr(layer, theirs, None) for ours, theirs in names.items()}


def find(layer: Any) -> Format:
    return FORMATS[type(method(layer)).__name__]


def _in_place(layer: Any) -> ms.ExpertWeights:
    gated = layer.moe_runner_config.is_gated
    return ms.ExpertWeights(**tensors(layer), block_shape=block_shape(layer), gated=gated)


# By the method's exact name, because a model's own subclass may add steps that we would skip.
FORMATS = {
    "UnquantizedFusedMoEMethod": Format("plain", (None,), _in_place),
    "Fp8MoEMethod": Format("fp8", ("fp8",), _in_place),
    "W8A8FP8MoEMethod": Format("fp8", ("w8a8_fp8",), _in_place),
    "ModelOptFp8MoEMethod": Format("fp8", ("modelopt", "modelopt_fp8"), _in_place),
    "CompressedTensorsW8A8Fp8MoE": Format("fp8", ("compressed-tensors",), _in_place),
}
QUANTIZATIONS = {name for entry in FORMATS.values() for name in entry.quantizations}
