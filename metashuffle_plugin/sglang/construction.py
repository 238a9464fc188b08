"""Check a loaded model's MoE layers once more, choose who routes, and compile."""

import logging
import time
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.runtime_context import get_parallel

from metashuffle_plugin.hosts.fallback import refuse, refuse_or_fall_back
from metashuffle_plugin.sglang import deepep, routing, translation
from metashuffle_plugin.sglang.experts import Experts
from metashuffle_plugin.sglang.repacking import Repacked

logger = logging.getLogger(__name__)


def finish(model: torch.nn.Module, *, draft: bool) -> None:
    """Check what only a loaded model shows, and compile all that its layers will need."""
    layers = [
        (block, child)
        for block in model.modules()
        for child in block.children()
        if isinstance(child, FusedMoE)
    ]
    if not layers:
        # A draft, or one stage of a pipeline, may well be dense.
        may_be_dense = draft or get_parallel().pp_size > 1
        if not may_be_dense or any(isinstance(module, TopK) for module in model.modules()):
            reason = "it builds no experts from SGLang's MoE layer, FusedMoE"
            refuse_or_fall_back(type(model).__name__, reason, engine="SGLang")
        return

    start = time.perf_counter()
    routed = sum(_finish_layer(block, layer) for block, layer in layers)
    logger.info(
        "MetaShuffle warmed up in %.1f s. It serves %d of %d MoE layers, and routes %d.",
        time.perf_counter() - start,
        sum(layer.metashuffle is not None for _, layer in layers),
        len(layers),
        routed,
    )


def _finish_layer(block: Any, layer: FusedMoE) -> bool:
    """Return whether we route the layer."""
    if getattr(layer, "metashuffle", True) is None:
        return False
    # Models and loaders go on changing a layer after it is built.
    if reason := (
        translation.block_refusal(block)
        or translation.refusal(layer)
        or translation.layout_refusal(layer)
        or translation.weights_refusal(layer)
    ):
        _leave(layer, reason)
        return False
    if not hasattr(layer, "metashuffle"):
        layer.metashuffle = Experts(layer)
    if not layer.metashuffle.attached:
        _leave(layer, f"{type(block).__name__} has put a kernel of its own in our place")
        return False

    scaled = layer.moe_runner_config.routed_scaling_factor is not None
    if deepep.dispatches(layer):
        deepep.attach(layer)
    elif (
        scaled and not next(layer.parameters()).is_cuda and hasattr(block, "routed_scaling_factor")
    ):
        # We apply it, as SGLang's CUDA runner does. Elsewhere the block would, again.
        block.routed_scaling_factor = 1.0
    router = routing.from_logits(block, layer)
    layer.metashuffle.warm_up(router or routing.given_ids(layer))
    if router is not None:
        block.topk.topk_config.output_format = TopKOutputFormat.BYPASSED
    return router is not None


def _leave(layer: FusedMoE, reason: str) -> None:
    name = translation.name(layer)
    # SGLang's `triton` runner reads neither these weights nor DeepEP's rows.
    if isinstance(layer.quant_method, Repacked) or deepep.dispatches(layer):
        refuse(name, reason)
    refuse_or_fall_back(name, reason, engine="SGLang")
    if hasattr(layer, "metashuffle"):
        layer.metashuffle.release()
    layer.metashuffle = None
