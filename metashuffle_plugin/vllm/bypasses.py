"""Find the experts of a model that do not pass through vLLM's MoE layer, and so not through us."""

import logging

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from metashuffle_plugin.hosts.fallback import UnsupportedError, refuse_or_fall_back

logger = logging.getLogger(__name__)


def report(model: torch.nn.Module) -> None:
    """Raise or warn, unless all the experts of a model that was just built come to us."""
    title = type(model).__name__
    for module in model.modules():
        if reason := _own_decode_kernels(module):  # It is too late to leave the layers to vLLM.
            raise UnsupportedError(f"MetaShuffle cannot serve {title}: {reason}.")

    own = [
        f"{name} ({type(module).__name__})"
        for name, module in model.named_modules()
        if name.rpartition(".")[2] == "experts" and not _has_moe_layer(module)
    ]
    if own and not _has_moe_layer(model):
        reason = f"its experts, such as {own[0]}, do not use vLLM's MoE layer"
        refuse_or_fall_back(title, reason, engine="vLLM")
    elif own:
        logger.warning(
            "MetaShuffle serves the MoE layers of %s, but %d sets of experts, such as %s, "
            "run on the model's own kernels.",
            *(title, len(own), own[0]),
        )
    elif not _has_moe_layer(model) and not _others_have_experts():
        logger.warning("MetaShuffle serves no part of %s, which has no MoE layer here.", title)


def _has_moe_layer(module: torch.nn.Module) -> bool:
    return any(isinstance(part, RoutedExperts) for part in module.modules())


def _others_have_experts() -> bool:
    """A dense draft inherits the backend from its target, which is built first."""
    layers = get_current_vllm_config().compilation_config.static_forward_context
    return any(hasattr(layer, "routed_experts") for layer in layers.values())


def _own_decode_kernels(module: torch.nn.Module) -> str | None:
    """On Blackwell, some models run small batches past the layer, on FlashInfer's weight layout."""
    cause = "it runs small batches on kernels of its own, which need FlashInfer's weight layout"
    if getattr(module, "bf16_decode", None) is not None:  # Flint
        return f"{cause}; select another MoE backend"
    decode = getattr(module, "specialized_decode_config", None)
    if decode is None or getattr(decode, "boundary_only", False):
        return None
    if get_current_vllm_config().kernel_config.monokernel:
        return f"{cause}; drop --monokernel and decode_backend=latency_specialized"
    return f"""{cause}; pass --additional-config '{{"decode_backend": "stock"}}'"""  # GLM-5.3-Flash
