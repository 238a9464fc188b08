"""Who picks a layer's experts: we, from the logits, or SGLang's router."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.environ import envs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import is_expert_remapping_enabled
from sglang.srt.runtime_context import get_parallel, get_server_args

import metashuffle_kernels as ms

# Blocks that hand their router's output to the experts and to nothing else, with its scoring.
_PLAIN_BLOCKS = {
    "sglang.srt.models.llama4.Llama4MoE": "sigmoid",
    "sglang.srt.models.mixtral.MixtralMoE": "softmax",
    "sglang.srt.models.qwen3_moe.Qwen3MoeSparseMoeBlock": "softmax",
}
# Those that do so too, and may route as DeepSeek-V3 does. Their logits are float32.
_GROUPED_BLOCKS = (
    "sglang.srt.models.deepseek_v2.DeepseekV2MoE",
    "sglang.srt.models.glm4_moe.Glm4MoeSparseMoeBlock",
)


class Router(NamedTuple):
    """The arguments of `ms.MoELayer` that depend on who routes."""

    rule: ms.Routing
    dtype: torch.dtype
    correction_bias: torch.Tensor | None = None


def given_ids(layer: FusedMoE) -> Router:
    config = layer.moe_runner_config
    rule = ms.Routing(
        layer.top_k,
        weight_on_input=config.apply_router_weight_on_input,
        scaling_factor=config.routed_scaling_factor or 1.0,
    )
    return Router(rule, torch.int32)


def from_logits(block: Any, layer: FusedMoE) -> Router | None:
    """What turns the block's logits into routes, or None if SGLang must do that."""
    name = f"{type(block).__module__}.{type(block).__name__}"
    if name not in (*_PLAIN_BLOCKS, *_GROUPED_BLOCKS) or _needs_sglang_router():
        return None
    if name in _GROUPED_BLOCKS and not _routes_as_deepseek_v3(block):
        return None
    config = block.topk.topk_config
    rule = replace(given_ids(layer).rule, renormalize=bool(config.renormalize))
    if name in _PLAIN_BLOCKS:
        return Router(replace(rule, scoring=_PLAIN_BLOCKS[name]), layer.params_dtype)
    groups, top_groups = config.num_expert_group, config.topk_group
    rule = replace(rule, scoring="sigmoid", groups=groups, top_groups=top_groups)
    return Router(rule, torch.float32, config.correction_bias)


def _routes_as_deepseek_v3(block: Any) -> bool:
    """Not so for DeepSeek-V2 and V4, nor where the shared expert is one more route."""
    config = getattr(block.topk, "topk_config", None)
    return (
        config is not None
        and config.use_grouped_topk
        and config.correction_bias is not None
        and config.num_shared_topk_slots == 0
        and not config.apply_routed_scaling_factor_on_output
    )


def _needs_sglang_router() -> bool:
    """Whether SGLang's router has more to do than to pick experts.

    It also maps ids to ranks and replicas, marks padding, records or replaces the ids, and sends
    them to other ranks.
    """
    options, parallel = resolved_view(get_server_args()), get_parallel()
    return bool(
        max(parallel.moe_ep_size, parallel.attn_dp_size) > 1
        or parallel.enable_prefill_cp
        or is_expert_remapping_enabled()
        or options.ep_dispatch_algorithm
        or options.expert_distribution_recorder_mode
        or options.enable_return_routed_experts
        or options.enable_two_batch_overlap
        or envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get()
        or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )
