"""Build SGLang's MoE layer on our experts, or else refuse it or leave it to SGLang."""

from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from metashuffle_plugin.hosts.fallback import refuse, refuse_or_fall_back
from metashuffle_plugin.sglang import deepep, formats, loaders, methods, translation
from metashuffle_plugin.sglang.experts import Experts
from metashuffle_plugin.sglang.loaders import Part
from metashuffle_plugin.sglang.repacking import Repacked


class _RefusedError(Exception):
    pass


def build(initialize: Callable[..., None], layer: FusedMoE, *args: Any, **kwargs: Any) -> None:
    """Run `FusedMoE.__init__`. Then `layer.metashuffle` is None if SGLang keeps the layer."""
    try:
        initialize(layer, *args, **kwargs | {"quant_method": _Choice(kwargs.get("quant_method"))})
        if reason := translation.layout_refusal(layer):
            raise _RefusedError(reason)
        layer.metashuffle = Experts(layer)
        return
    except _RefusedError as error:
        reason = str(error)
    name = translation.name(layer)
    if deepep.dispatches(layer):  # After the load, SGLang would convert for the wrong runner.
        refuse(name, reason)
    refuse_or_fall_back(name, reason, engine="SGLang")
    found = formats.find(layer)
    with methods.under_runner(found[1].runner if found else "auto"):
        initialize(layer, *args, **kwargs)
    layer.metashuffle = None


class _Choice:
    """Holds the place of a layer's method, to judge it before it creates any weight."""

    def __init__(self, given: Any) -> None:
        self._given = given

    def create_weights(self, layer: FusedMoE, **arguments: Any) -> None:
        method = layer.quant_method = self._given or methods.pick(layer)
        if reason := translation.refusal(layer):
            raise _RefusedError(reason)
        _, loader = translation.format_of(layer)
        loader.adjust(loaders.method(layer), arguments)
        method.create_weights(layer=layer, **arguments)
        if translation.needs_repacking(layer):
            del layer.quant_method  # It may be a submodule, which only a module can replace.
            layer.weight_load_method = method
            layer.quant_method = Repacked(layer, loader.parts or {"": Part("weight")})
