"""Who picks a layer's experts: we, from the logits, or vLLM's router."""

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

import metashuffle_kernels as ms
from metashuffle_kernels.limits import MAX_GROUPS
from metashuffle_plugin.hosts.fields import has_values, names
from metashuffle_plugin.vllm import fields, ranks

# By exact name, because a model's own router may claim a rule that it does not quite follow.
_ROUTERS = (
    "CPURouter",
    "CustomRoutingRouter",
    "FusedTopKBiasRouter",
    "FusedTopKRouter",
    "GroupedTopKRouter",
)
_RULE = set(fields.ROUTING_RULE.split())
# The softmax rules, and whether each renormalises the chosen weights.
_RENORMALIZES = {
    RoutingMethodType.Default: False,
    RoutingMethodType.Renormalize: True,
    RoutingMethodType.RenormalizeNaive: True,
}
# The renormalised scores with a correction bias.
_BIASED = {
    RoutingMethodType.DeepSeekV3: "sigmoid",
    RoutingMethodType.MiniMax2: "sigmoid",
    RoutingMethodType.DeepseekV4: "sqrtsoftplus",
}


def can_replace(router: object, layer: RoutedExperts) -> bool:
    """Whether all that `router` does for `layer` is to follow a rule that we implement."""
    repeated = {name: getattr(router, name) for name in names(router) & _RULE}
    return (
        type(router).__name__ in _ROUTERS
        and fields.cover(layer.moe_config)
        and fields.ROUTER.cover(router)
        and not fields.ROUTER.refusal(router)
        and has_values(layer, **repeated)
        and not _needs_vllm_router(layer.moe_config)
        and rule(layer) is not None
    )


def _needs_vllm_router(config: FusedMoEConfig) -> bool:
    """Whether vLLM's router has more to do than to pick experts.

    It also maps ids to replicas, marks padding before rows leave the rank, and records the ids.
    """
    return (
        config.moe_parallel_config.enable_eplb
        or ranks.rows_travel(config)
        or get_current_vllm_config().aux_output_config.enable_return_routed_experts
        or config.require_decomposed_backend
    )


def rule(layer: RoutedExperts) -> ms.Routing | None:
    """The rule that turns the layer's logits into routes, or None to leave it to vLLM."""
    config = layer.moe_config
    # `config.routing_method` does not always tell of the parts that are read from the layer.
    if config.has_hash_routing:
        return None
    if layer.e_score_correction_bias is not None:
        return _biased_rule(layer)
    if layer.use_grouped_topk or layer.routed_scaling_factor != 1.0:
        return None

    top_k, on_input = config.experts_per_token, layer.apply_router_weight_on_input
    if layer.custom_routing_function is not None:
        from vllm.model_executor.models.llama4 import Llama4MoE

        if layer.custom_routing_function is not Llama4MoE.custom_routing_function:
            return None
        return ms.Routing(top_k, scoring="sigmoid", weight_on_input=on_input)
    if config.routing_method not in _RENORMALIZES:
        return None
    renormalize = _RENORMALIZES[config.routing_method]
    return ms.Routing(top_k, scoring="softmax", renormalize=renormalize, weight_on_input=on_input)


def _biased_rule(layer: RoutedExperts) -> ms.Routing | None:
    config = layer.moe_config
    experts, top_k = config.num_experts, config.experts_per_token
    groups, top_groups = (
        (layer.num_expert_group, layer.topk_group) if layer.use_grouped_topk else (1, 1)
    )
    size, rest = divmod(experts, groups)
    if (
        config.routing_method not in _BIASED
        or layer.custom_routing_function is not None
        or layer.e_score_correction_bias.shape != (experts,)  # It also scores weightless experts.
        or rest  # With groups like these two kinds, vLLM's router picks among all experts.
        or size < 2
        or groups > MAX_GROUPS
    ):
        return None
    return ms.Routing(
        top_k,
        scoring=_BIASED[config.routing_method],
        renormalize=True,
        weight_on_input=layer.apply_router_weight_on_input,
        groups=groups,
        top_groups=top_groups,
        scaling_factor=layer.routed_scaling_factor,  # It is 1 where vLLM scales the output itself.
    )
