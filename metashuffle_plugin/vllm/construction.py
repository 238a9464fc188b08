"""Build one vLLM MoE layer on our experts, or else refuse it or leave it to vLLM."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from metashuffle_plugin.hosts.fallback import UnsupportedError, refuse_or_fall_back
from metashuffle_plugin.vllm import (
    admission,
    decoding,
    formats,
    lora,
    lora_wrapping,
    oracles,
    ranks,
    routing,
    sources,
    translation,
)
from metashuffle_plugin.vllm.experts import (
    MetaShuffleAdaptedExperts,
    MetaShuffleBatchedExperts,
    MetaShuffleExperts,
    MetaShuffleRoutedExperts,
)


def build_layer(
    layer: RoutedExperts,
    name: str,
    config: FusedMoEConfig,
    quantized: bool,
    initialize: Callable[[], None],
) -> None:
    """Run `initialize`, which is vLLM's constructor for `layer`, with our experts on offer."""
    before = [(target, dict(vars(target))) for target in (layer, config)]
    config.is_lora_enabled = False  # Or vLLM's oracles would decide what `lora.py` does.
    if lora.is_on():
        lora_wrapping.before_construction(layer)
    reason = _initialize_with_our_experts(layer, config, initialize, quantized)
    if reason is None:
        # vLLM clears a padded layer before a reload, but not before the first load.
        for parameter in layer.parameters(recurse=False):
            if getattr(parameter, "fill_on_reload", False):
                parameter.data.zero_()
        return
    refuse_or_fall_back(name, reason, engine="vLLM")

    # Undo the first attempt, so that the layer comes out exactly as it does without us.
    for target, attributes in before:
        vars(target).clear()
        vars(target).update(attributes)
    config.moe_backend = "auto"
    initialize()


def choose_experts(layer: RoutedExperts, router: object) -> None:
    """Take adapters, or else route from the logits if that changes no route.

    vLLM builds the experts after the load, and gives adapters to none that route by themselves.
    """
    layer.metashuffle_lora_obstacle = lora.obstacle(layer) if lora.is_on() else None
    layer.metashuffle_on_many_hosts = ranks.may_span_hosts()
    if lora.is_on() and layer.metashuffle_lora_obstacle is None:
        layer.quant_method.experts_cls = MetaShuffleAdaptedExperts
    elif routing.can_replace(router, layer):
        layer.quant_method.experts_cls = MetaShuffleRoutedExperts


def _initialize_with_our_experts(
    layer: RoutedExperts, config: FusedMoEConfig, initialize: Callable[[], None], quantized: bool
) -> str | None:
    """Return None if the layer now runs on our experts, or else the reason why it does not."""
    if reason := oracles.changed_internal(quantized):
        return reason
    batched = config.use_batched_activation_format
    experts = MetaShuffleBatchedExperts if batched else MetaShuffleExperts

    def admit(weight_key: QuantKey | None, activation_key: QuantKey | None) -> None:
        layer.metashuffle_format = admission.by_keys(layer, weight_key, activation_key)

    def get_method(*args: Any) -> FusedMoEMethodBase:
        method = type(layer)._get_quant_method(layer, *args)
        if stored := _to_decode(method):
            layer.metashuffle_format = admission.as_stored(layer, stored)
            decoding.adopt(method, stored, experts)
        return method

    try:
        with (
            oracles.redirect(experts, admit, quantized),
            patch.object(layer, "_get_quant_method", get_method),
        ):
            initialize()
    except UnsupportedError as error:
        return str(error)
    except NotImplementedError as error:
        if hasattr(layer, "quant_method"):
            raise
        return f'its method needs a kernel of its own (vLLM says: "{error}")'
    except ValueError as error:
        # The oracles of the other formats reject every backend that they do not know.
        if hasattr(layer, "quant_method") or "backend" not in str(error):
            raise
        return f'its weights are in a format other than {formats.NAMES} (vLLM says: "{error}")'

    method = type(layer.quant_method)
    # Some formats pick a kernel without reading the backend's name.
    if getattr(layer.quant_method, "experts_cls", None) is not experts:
        return f"vLLM loads it with {method.__name__}, which picks its own kernel"
    # A model's own method may hook further steps into the experts, which we would skip.
    in_layers = method.__module__.startswith("vllm.model_executor.layers.")
    if not in_layers and method.__name__ not in formats.SOURCES:
        return f"the model runs its experts through its own {method.__name__}"
    if translation.is_interleaved(layer.moe_config) and not hasattr(layer.quant_method, "stored"):
        return admission.INTERLEAVED
    if layer.moe_config.has_bias and not hasattr(layer, "w2_bias"):
        return f"{method.__name__} drops the experts' biases; use a BF16 or native FP8 checkpoint"
    return lora.refusal(layer)


def _to_decode(method: FusedMoEMethodBase) -> sources.Stored | None:
    """What `method` will load, if we are to take over from it."""
    if source := formats.SOURCES.get(method.method_name):
        return source.read(method)
    if type(method) is UnquantizedFusedMoEMethod and translation.is_interleaved(method.moe):
        return sources.UNQUANTIZED
    return None
