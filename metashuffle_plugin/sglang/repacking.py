"""Experts that SGLang's loader reads for us, and that we then bring into our layout."""

from typing import Any

import torch
from sglang.srt.layers.moe import MoeRunner, MoeRunnerBackend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase

from metashuffle_plugin import layouts
from metashuffle_plugin.sglang import loaders
from metashuffle_plugin.sglang.loaders import Part

MXFP4_GROUP = 32


class Repacked(FusedMoEMethodBase):
    """Stands in for the method that has created a layer's weights, and never lets it finish them.

    The parameters stay the same objects and, in our layout, at the same addresses. So captured
    graphs see a reload, and whole experts can be moved or their memory released.
    """

    def __init__(self, layer: Any, parts: dict[str, Part]) -> None:
        self.in_our_layout = False
        self.quant_config = getattr(layer.weight_load_method, "quant_config", None)
        if layer.with_bias:
            parts = parts | {"_bias": Part("weight_bias")}
        # The parameters that we compute with, by their fields in `ms.ExpertWeights`.
        self.names = {
            matrix + suffix: f"{matrix}_{part.name}"
            for matrix in ("w13", "w2")
            for suffix, part in parts.items()
            if hasattr(layer, f"{matrix}_{part.name}")
        }
        self._layouts = {
            f"{matrix}_{part.name}": part.layout
            for matrix in ("w13", "w2")
            for part in parts.values()
            if part.layout and hasattr(layer, f"{matrix}_{part.name}")
        }
        if loaders.is_interleaved(layer):
            rows = (name for name in self.names.values() if name.startswith("w13"))
            self._layouts |= dict.fromkeys(rows, layouts.INTERLEAVED)
        self._ours: dict[str, torch.Tensor] = {}
        # The rest serve other kernels, and take memory only while a checkpoint is read.
        self._idle = {
            name: parameter.shape
            for name, parameter in layer.named_parameters(recurse=False)
            if name not in self.names.values()
        }

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """Models ask the runner's name, to learn who applies the scaling factor."""
        layer.weight_load_method.moe_runner_config = moe_runner_config
        self.runner = MoeRunner(MoeRunnerBackend.TRITON, moe_runner_config)

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return layer.metashuffle.apply(layer, dispatch_output)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.in_our_layout:
            return
        _clear_padding(layer)
        for name, layout in self._layouts.items():
            parameter = getattr(layer, name)
            converted = layouts.convert(parameter, layout.to_ours)
            ours = self._ours.setdefault(name, converted)
            if ours.data_ptr() != converted.data_ptr():
                ours.copy_(converted)
            parameter.data = ours
        for name, shape in self._idle.items():
            parameter = getattr(layer, name)
            parameter.data = parameter.new_empty((shape[0], 0))
        self.in_our_layout = True

    def restore_weights_before_loading(self, layer: Any) -> None:
        """With their values, since an update may bring only some of the weights."""
        if not self.in_our_layout:
            return
        for name, layout in self._layouts.items():
            parameter = getattr(layer, name)
            parameter.data = layouts.convert(parameter, layout.to_checkpoint)
        for name, shape in self._idle.items():
            parameter = getattr(layer, name)
            parameter.data = parameter.new_ones(shape)
        self.in_our_layout = False

    def _stages_deepgemm_scales(self) -> bool:
        """An update over IPC restores only the methods that say so."""
        return True


def _clear_padding(layer: Any) -> None:
    """gpt-oss's loader skips it, and memory that was released comes back with any contents."""
    if (width := getattr(layer, "loaded_intermediate_size", None)) is None:
        return
    for rows in (layer.w13_weight, layer.w13_weight_scale, layer.w13_weight_bias):
        rows.data[:, 2 * width :] = 0
    layer.w2_weight.data[..., width // 2 :] = 0
    layer.w2_weight_scale.data[..., width // MXFP4_GROUP :] = 0
