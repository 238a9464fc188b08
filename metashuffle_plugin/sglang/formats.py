"""The weight formats and activations that we serve in SGLang. It imports without SGLang."""

from typing import Any

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.table import FP8, PLAIN, Format, Table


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
    return BY_METHOD[type(method(layer)).__name__]


def _in_place(layer: Any) -> ms.ExpertWeights:
    gated = layer.moe_runner_config.is_gated
    return ms.ExpertWeights(**tensors(layer), block_shape=block_shape(layer), gated=gated)


# A `loader` names SGLang's methods exactly: a model's subclass may add steps that we would skip.
TABLE = Table(
    formats={
        "BF16, FP16": Format("plain", (PLAIN,), (None,), _in_place, ["UnquantizedFusedMoEMethod"]),
        "FP8 with FP8 activations": Format(
            "fp8",
            (FP8,),
            ("fp8", "w8a8_fp8", "modelopt", "modelopt_fp8", "compressed-tensors"),
            _in_place,
            [
                "Fp8MoEMethod",
                "W8A8FP8MoEMethod",
                "ModelOptFp8MoEMethod",
                "CompressedTensorsW8A8Fp8MoE",
            ],
        ),
    },
    activations={name: name for name in ("silu", "gelu", "gelu_tanh", "relu2")},
)
NAMES = " or ".join(TABLE.formats)
BY_METHOD = {name: entry for entry in TABLE.formats.values() for name in entry.loader}
QUANTIZATIONS = {name for entry in TABLE.formats.values() for name in entry.quantizations}
