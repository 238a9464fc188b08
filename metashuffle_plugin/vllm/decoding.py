"""Take over from one of vLLM's methods once it has loaded: convert its tensors, and run them.

vLLM reloads by restoring the checkpoint's layout and calling `process_weights_after_loading` again.
Its load balancer moves each parameter by its first dimension. So all that we read is a parameter.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.utils import move_parameter, replace_parameter
from vllm.utils.math_utils import round_up

from metashuffle_plugin import layouts
from metashuffle_plugin.vllm import translation
from metashuffle_plugin.vllm.sources import Stored

_PROJECTIONS = ("w13", "w2")


def adopt(method: Any, stored: Stored, experts: type) -> None:
    method.__class__ = _decoding_twin(method.__class__)
    method.stored, method.experts_cls = stored, experts


@functools.cache
def _decoding_twin(loader: type) -> type:
    """It keeps the name, by which vLLM's weight loaders tell the methods apart."""
    return type(loader.__name__, (_Decoding, loader), {"__module__": loader.__module__})


class _Decoding(FusedMoEMethodBase):
    accepts_quantized_input = supports_pre_processed_weights = False
    supports_eplb = True
    # These only hand the layer's `w13_weight` and `w2_weight` to the kernel.
    apply = UnquantizedFusedMoEMethod.forward_native
    apply_monolithic = UnquantizedFusedMoEMethod.apply_monolithic

    stored: Stored
    experts_cls: type
    moe_kernel: Any

    def maybe_roundup_sizes(self, hidden: int, width: int, *ranks: Any) -> tuple[int, int]:
        hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(self, hidden, width, *ranks)
        return hidden, round_up(width, self.stored.group) if self.stored.whole_groups else width

    def create_weights(self, layer: RoutedExperts, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        if overall := self.stored.global_scales:
            getattr(layer, f"w13_{overall.name}").data.zero_()  # To see what the load leaves out.

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> FusedMoEQuantConfig:
        """To vLLM the layer is unquantized from here on, since rows reach us as they are."""
        # GPTQ's method makes room for biases whether the model has any or not.
        if self.moe.has_bias or layer._loaded_expert_biases:
            return FusedMoEQuantConfig.make(w1_bias=layer.w13_bias, w2_bias=layer.w2_bias)
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        for projection in _PROJECTIONS:
            _convert(layer, projection, self.stored)
        if translation.is_interleaved(self.moe):
            for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
                if hasattr(layer, name):
                    layouts.convert(getattr(layer, name), layouts.INTERLEAVED.to_ours)
        if self.moe_kernel is None:  # A reload ends with the same tensors, at the same addresses.
            self.moe_quant_config = quant = self.get_fused_moe_quant_config(layer)
            tables = layer._expert_routing_tables()
            self.moe_kernel = make_moe_kernel(quant, self.moe, self.experts_cls, tables)
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _convert(layer: RoutedExperts, projection: str, stored: Stored) -> None:
    """Leave the tensors under the names that `formats.py` reads."""
    for part, ours in ((stored.codes, "weight"), (stored.scales, "weight_scale")):
        if part is None:
            continue
        parameter: torch.Tensor = getattr(layer, f"{projection}_{part.name}")
        if part.to_ours:
            parameter.data = layouts.convert(parameter, part.to_ours)
        move_parameter(layer, f"{projection}_{part.name}", f"{projection}_{ours}")
    # Zero points grow, so they cannot stay where a reload expects the checkpoint's.
    for part, ours in ((stored.zeros, "zero"), (stored.global_scales, "global_scale")):
        if part is not None and part.to_ours:
            converted = part.to_ours(getattr(layer, f"{projection}_{part.name}").data)
            copy = converted.clone(memory_format=torch.contiguous_format)
            replace_parameter(layer, f"{projection}_{ours}", copy)
