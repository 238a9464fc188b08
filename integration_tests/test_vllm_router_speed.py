"""At decode, routing inside our layer beats vLLM's router followed by the same layer."""

import os
from functools import partial

import pytest
import torch
from cases import randn, random_weights, worst_row

import metashuffle_kernels as ms
from metashuffle_plugin.bench import timing

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it needs the GPU to itself"),
]

# One of eight GPUs: E, D, F, the precision, and the groups that there are and that are kept.
MODELS = {
    "deepseek-v3": (256, 7168, 256, "fp8-block", 8, 4),
    "kimi-k2": (384, 7168, 256, "fp8-block", 1, 1),
    "glm-4.5": (160, 5120, 192, "bf16", 1, 1),
}
TOP_K, FACTOR, SIZES, ROUTINGS = 8, 2.5, (1, 4, 16), 8


@pytest.mark.parametrize("name", MODELS)
def test_fused_routing_gives_the_same_rows_sooner(name):
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import fused_grouped_topk

    experts, hidden, width, precision, groups, kept = MODELS[name]
    weights, bias = random_weights(experts, hidden, width, precision), randn(experts) / 50
    layer = partial(ms.MoELayer, weights, dtype=torch.bfloat16, max_tokens=max(SIZES))
    rule = ms.Routing(TOP_K, "sigmoid", True, groups=groups, top_groups=kept, scaling_factor=FACTOR)
    fused = layer(rule, correction_bias=bias, router_dtype=torch.float32)
    given = layer(ms.Routing(TOP_K), router_dtype=torch.int32)

    def after_vllms_router(x, logits):
        scores, ids = fused_grouped_topk(
            x, logits, TOP_K, True, bias, groups, kept, "sigmoid", FACTOR
        )
        return given.experts(x, ids, scores)

    def microseconds(tokens):
        x = randn(tokens, hidden, dtype=torch.bfloat16)
        routings = [randn(tokens, experts) for _ in range(ROUTINGS)]
        wanted = [after_vllms_router(x, logits).float() for logits in routings]
        entrants = {
            who: lambda run=run: [partial(run, x, logits) for logits in routings]
            for who, run in (("fused", fused), ("vllm", after_vllms_router))
        }
        outcomes = timing.compare(entrants, lambda i, y: worst_row(y, wanted[i]), 0.01, x.device)
        assert {outcome.status for outcome in outcomes.values()} == {"ok"}, outcomes
        return outcomes["fused"].us, outcomes["vllm"].us

    times = {tokens: microseconds(tokens) for tokens in SIZES}
    print(f"\n{name}, µs by T, fused and after vLLM's router: {times}")
    assert all(ours < theirs for ours, theirs in times.values())
