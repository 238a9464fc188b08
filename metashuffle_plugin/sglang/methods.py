"""Which of SGLang's methods loads a layer's weights for us."""

import contextlib
from typing import Any

import msgspec
from sglang.srt.layers.moe import MoeRunnerBackend
from sglang.srt.layers.moe.utils import bound_moe_backends, moe_backends_from_flags
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.fp8 import Fp8MoEMethod
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.quantization.utils import get_dynamic_override
from sglang.srt.runtime_context import get_model


class WeightOnlyFp8MoE(compressed_tensors.CompressedTensorsW8A8Fp8MoE):
    """SGLang has no scheme for these, but the one with dynamic activations has the same tensors."""

    def __init__(self, weights: Any) -> None:
        super().__init__(weights, weights.model_copy(update={"strategy": "token", "dynamic": True}))


class Mxfp8MoE(Fp8MoEMethod):
    """With the scales under the checkpoint's name. Under SGLang's, loaders pass them over."""

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        super().create_weights(layer, **arguments)
        for name in ("w13_weight_scale", "w2_weight_scale"):
            layer.register_parameter(name, getattr(layer, f"{name}_inv"))
            delattr(layer, f"{name}_inv")


def pick(layer: Any) -> Any:
    if (config := layer.quant_config) is None or _exempt_from_gptq(layer):
        return UnquantizedFusedMoEMethod()
    if weights := _weight_only_fp8(layer):
        layer.scheme = WeightOnlyFp8MoE(weights)
        return compressed_tensors.CompressedTensorsFusedMoEMethod(config)
    # SGLang would give compressed-tensors' MXFP4 names that most models' loaders pass over in
    # silence. Only Kimi-K3's needs them.
    layer.serves_fused_mxfp4 &= layer.moe_runner_config.activation == "situ"
    try:
        method = config.get_quant_method(layer, layer.layer_name)
    except ValueError:  # NVFP4, and some kinds of INT4 and INT8, are loaded only for Marlin.
        with under_runner("marlin"):
            method = config.get_quant_method(layer, layer.layer_name)
    if config.get_name() == "modelopt_mixed" and getattr(method, "use_mxfp8", False):
        return Mxfp8MoE(method.quant_config)
    return method or UnquantizedFusedMoEMethod()


def under_runner(name: str) -> contextlib.AbstractContextManager[Any]:
    """A scope in which SGLang builds layers as if the user had named this runner."""
    backends = bound_moe_backends() or moe_backends_from_flags()
    backends = msgspec.structs.replace(backends, runner_backend=MoeRunnerBackend(name))
    scope: contextlib.AbstractContextManager[Any] = get_model().override(moe_backends=backends)
    return scope


def _exempt_from_gptq(layer: Any) -> bool:
    """SGLang heeds a checkpoint's `dynamic` rules only for linear layers."""
    if layer.quant_config.get_name() != "gptq_marlin":
        return False
    names = (layer.layer_name, f"{layer.layer_name}.0.down_proj")
    return any(get_dynamic_override(layer.quant_config, name) is False for name in names)


def _weight_only_fp8(layer: Any) -> Any:
    if not isinstance(layer.quant_config, compressed_tensors.CompressedTensorsConfig):
        return None
    scheme = layer.quant_config._get_moe_scheme_dict(layer, layer.layer_name)
    if not scheme or scheme.get("input_activations") or not (weights := scheme.get("weights")):
        return None
    by_channel = (weights.type, weights.num_bits, weights.strategy) == ("float", 8, "channel")
    return weights if by_channel else None
