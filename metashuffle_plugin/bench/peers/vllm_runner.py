"""What vLLM puts around any of its experts' kernels: their config, a router and a workspace."""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from metashuffle_plugin.bench.cases import ACTIVATIONS, Case
from metashuffle_plugin.bench.peers.pytorch import Layer, route
from metashuffle_plugin.bench.reference import expert_map

_ACTIVATION_NAMES = {"relu2": "relu2_no_mul", "silu_clamped": "silu"}


def moe_config(case: Case, backend: str, device: torch.device) -> Any:
    """That of the first rank, under `--moe-backend backend`."""
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    options = ACTIVATIONS[case.activation]
    alone = config.FusedMoEParallelConfig.make_no_parallel()
    return config.FusedMoEConfig(
        num_experts=case.experts,
        experts_per_token=case.top_k,
        hidden_dim=case.hidden,
        intermediate_size=case.width,
        num_local_experts=case.local,
        num_logical_experts=case.experts,
        activation=MoEActivation(_ACTIVATION_NAMES.get(case.activation, case.activation)),
        device=device,
        routing_method=config.RoutingMethodType["Llama4" if case.llama4 else "Renormalize"],
        moe_parallel_config=replace(alone, ep_size=case.ep, use_ep=case.ep > 1),
        moe_backend=backend,
        in_dtype=torch.bfloat16,
        has_bias=case.biased,
        swiglu_limit=options.get("limit"),
        swiglu_alpha=options.get("alpha"),
        swiglu_beta=options.get("beta"),
        activation_situ_beta=options.get("gate_cap"),
        activation_situ_linear_beta=options.get("up_cap"),
    )


def layer(case: Case, kernel: Any, w13: Any, w2: Any) -> Layer:
    """Monolithic experts route for themselves, and the others get vLLM's router."""
    from vllm.v1.worker import workspace

    config, monolithic = kernel.fused_experts.moe_config, kernel.fused_experts.is_monolithic()
    constants = {
        "w1": w13,
        "w2": w2,
        "activation": config.activation,
        "global_num_experts": case.experts,
        "expert_map": expert_map(case, config.device),
        "apply_router_weight_on_input": case.llama4,
    }
    # A workspace for this layer alone: its size then shows in the peak memory, and no other
    # layer can move it from under a captured graph.
    manager = workspace.WorkspaceManager(config.device)

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        with patch.object(workspace, "_manager", manager):
            if monolithic:
                return kernel.apply_monolithic(
                    x, router_logits=logits, routing_sink=None, **constants
                )
            scores, ids = _routes(case, x, logits)
            return kernel.apply(x, topk_weights=scores, topk_ids=ids, **constants)

    return forward


def _routes(case: Case, x: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if case.llama4:  # vLLM routes Llama 4 in plain PyTorch.
        scores, ids = route(case, logits)
        return scores, ids.int()
    from vllm.model_executor.layers.fused_moe import fused_topk

    scores, ids, _ = fused_topk(x, logits, case.top_k, renormalize=True)
    return scores, ids
