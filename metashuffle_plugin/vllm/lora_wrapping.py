"""Keep what vLLM's LoRA wrapper would cost a MoE layer: its router's adapters, and its reloads."""

import functools
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts


def before_construction(layer: RoutedExperts) -> None:
    """The wrapper hides the layer's method, by whose name and fields the loader reads a format."""
    load = type(layer).weight_loader

    @functools.wraps(load)
    def weight_loader(layer: RoutedExperts, *args: Any, **kwargs: Any) -> Any:
        if (method := getattr(layer.quant_method, "old_quant_method", None)) is None:
            return load(layer, *args, **kwargs)
        vars(layer)["quant_method"] = method  # It shadows the wrapper's, which is a submodule.
        try:
            return load(layer, *args, **kwargs)
        finally:
            del vars(layer)["quant_method"]

    layer.weight_loader = MethodType(weight_loader, layer)  # Each parameter keeps it from now on.


def after_wrapping(wrapper: FusedMoEWithLoRA) -> None:
    runner, layer = wrapper.base_layer, wrapper.routed_experts
    # vLLM leaves the adapted router on the wrapper, while the runner goes on calling the bare one.
    for name, module in wrapper.named_children():
        if isinstance(module, BaseLayerWithLoRA):
            setattr(runner, name, module)
    layer.lora_base_layer_prefix = ""
    layer.load_weights = MethodType(_load_by_either_name, layer)


def _load_by_either_name(
    layer: RoutedExperts, weights: Iterable[tuple[str, torch.Tensor]]
) -> Iterable[str]:
    """A wrapped layer takes only PEFT's names for its weights, and would skip a checkpoint's."""
    plain = ((name.replace("base_layer.", ""), weight) for name, weight in weights)
    return type(layer).load_weights(layer, plain)
