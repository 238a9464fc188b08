"""Who picks a layer's experts: we, from the logits, or SGLang's router."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.topk import TopK, is_expert_remapping_enabled
from sglang.srt.runtime_context import get_parallel, get_server_args

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.fields import has_values
from metashuffle_plugin.sglang import deepep, fields


class Router(NamedTuple):
    """The arguments of `ms.MoELayer` that depend on who routes."""

    rule: ms.Routing
    dtype: torch.dtype
    correction_bias: torch.Tensor | None = None


def given_ids(layer: FusedMoE) -> Router:
    if deepep.dispatches(layer):  # The model then applies the scaling factor, after combining.
        return Router(ms.Routing(layer.top_k), torch.int64)
    config = layer.moe_runner_config
    rule = ms.Routing(
        layer.top_k,
        weight_on_input=config.apply_router_weight_on_input,
        scaling_factor=config.routed_scaling_factor or 1.0,
    )
    return Router(rule, torch.int32)


def from_logits(block: Any, layer: FusedMoE) -> Router | None:
    """What turns the block's logits into routes, or None if SGLang must do that.

    Models borrow each other's blocks and change the router, so its config has the last word.
    """
    translate = _BLOCKS.get(f"{type(block).__module__}.{type(block).__name__}")
    if translate is None or type(block.topk) is not TopK or _needs_sglang_router(layer):
        return None
    config = block.topk.topk_config
    parts = ((fields.ROUTING, config), (fields.SHARED_ROUTES, config.shared_experts))
    if not (
        all(known.cover(part) and not known.refusal(part) for known, part in parts)
        and fields.RUNNER.cover(layer.moe_runner_config)
        and fields.QUANTIZATION.cover(TritonMoeQuantInfo)
        and config.top_k == layer.top_k
    ):
        return None
    rule = replace(given_ids(layer).rule, renormalize=bool(config.renormalize))
    return translate(block, config, Router(rule, layer.params_dtype))


def _softmax(block: Any, config: Any, plain: Router) -> Router | None:
    fits = has_values(config, **_UNGROUPED, custom_routing_function=None, scoring_func="softmax")
    return plain if fits else None


def _llama4(block: Any, config: Any, plain: Router) -> Router | None:
    sigmoid = type(block).custom_routing_function
    if not has_values(config, **_UNGROUPED, custom_routing_function=sigmoid, renormalize=False):
        return None
    return plain._replace(rule=replace(plain.rule, scoring="sigmoid"))


def _deepseek(block: Any, config: Any, plain: Router) -> Router | None:
    """With groups and a bias, SGLang scores by sigmoid whatever `scoring_func` says."""
    routes_images = getattr(block.gate, "e_score_correction_bias_vl", None) is not None
    if config.custom_routing_function or config.correction_bias is None or routes_images:
        return None
    if config.use_grouped_topk:
        groups, top_groups = config.num_expert_group, config.topk_group
        rule = replace(plain.rule, scoring="sigmoid", groups=groups, top_groups=top_groups)
    elif config.scoring_func == "sqrtsoftplus":
        rule = replace(plain.rule, scoring="sqrtsoftplus")
    else:
        return None
    return Router(rule, torch.float32, config.correction_bias)


_UNGROUPED = {"use_grouped_topk": False, "correction_bias": None}
# Blocks that hand their router's output to the experts and to nothing else, and their usual rule.
_BLOCKS = {
    "sglang.srt.models.mixtral.MixtralMoE": _softmax,
    "sglang.srt.models.qwen3_moe.Qwen3MoeSparseMoeBlock": _softmax,
    "sglang.srt.models.gpt_oss.GptOssSparseMoeBlock": _softmax,
    "sglang.srt.models.llama4.Llama4MoE": _llama4,
    "sglang.srt.models.deepseek_v2.DeepseekV2MoE": _deepseek,
    "sglang.srt.models.glm4_moe.Glm4MoeSparseMoeBlock": _deepseek,
}


def _needs_sglang_router(layer: FusedMoE) -> bool:
    """Whether SGLang's router has more to do than to pick experts.

    It also maps ids to ranks and replicas, marks padding, records or replaces the ids, and sends
    them to other ranks.
    """
    options, parallel = resolved_view(get_server_args()), get_parallel()
    return bool(
        max(parallel.moe_ep_size, parallel.attn_dp_size) > 1
        or deepep.dispatches(layer)
        or parallel.enable_prefill_cp
        or is_expert_remapping_enabled()
        or options.ep_dispatch_algorithm
        or options.expert_distribution_recorder_mode
        or options.enable_return_routed_experts
        or options.enable_two_batch_overlap
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )
