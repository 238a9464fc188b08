"""With adapters on the experts, our layer gives the rows of vLLM's own LoRA path, and sooner."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import random_adapters

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_plugin.bench import timing
from metashuffle_plugin.bench.cases import PRESETS
from metashuffle_plugin.bench.layer_suite import BF16_TOLERANCE, FP8_TOLERANCE
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers.vllm import BACKENDS
from metashuffle_plugin.bench.reference import activation, routing, row_error

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it needs the GPU to itself"),
]

# Of the benchmark. In these precisions vLLM runs adapters on its Triton experts.
CASES = ("qwen3-30b-bf16", "qwen3-30b-fp8-block", "glm-5.3-flash-tp4-fp8-block")
SLOTS, SIZES, ROUTINGS = 4, (1, 128, 2048), 8


def vllms_layer(name, weights, adapters, two_streams):
    """A layer, and the function that sets its tokens' adapters."""
    from vllm.config import LoRAConfig
    from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
    from vllm.model_executor.layers.fused_moe.experts.lora_context import MoELoRAContext

    case, device = PRESETS[name], weights.w2.device
    config = LoRAConfig(max_loras=SLOTS, max_lora_rank=adapters.up_a.shape[2])
    punica = PunicaWrapperGPU(max(SIZES), max(SIZES), device, lora_config=config)
    context = MoELoRAContext(
        w13_lora_a_stacked=(adapters.gate_a, adapters.up_a),
        w13_lora_b_stacked=(adapters.gate_b, adapters.up_b),
        w2_lora_a_stacked=(adapters.down_a,),
        w2_lora_b_stacked=(adapters.down_b,),
        adapter_enabled=torch.tensor([1] * SLOTS + [0], dtype=torch.int32, device=device),
        max_loras=SLOTS,
        top_k=case.top_k,
        w13_num_slices=2,
        fully_sharded=False,
        tp_rank=0,
        tp_size=1,
        local_num_experts=case.experts,
        punica_wrapper=punica,
        use_tuned_config=False,
        aux_stream=torch.cuda.Stream() if two_streams else None,
        events=tuple(torch.cuda.Event() for _ in range(4)) if two_streams else None,
    )

    def with_adapters(layer, experts):
        experts.set_lora_context(context)
        return layer

    layer = replace(BACKENDS["vllm-triton"], around=with_adapters).build(case, weights)
    return layer, punica.token_mapping_meta.prepare_tensors


def measure(name, rank, sizes=SIZES):
    """Each layer's outcome, by T. Every token has one of the adapters, at random."""
    case, source = PRESETS[name], Source(torch.device("cuda"))
    weights, rule = source.weights(case), activation(case)
    adapters = random_adapters(SLOTS, case.experts, rank, case.hidden, case.width)
    adapters = adapters._replace(enabled=torch.ones(SLOTS, dtype=torch.int32, device="cuda"))
    options = {"activation": rule, "adapters": adapters, "max_tokens": max(SIZES)}
    ours = ms.MoELayer(weights, routing(case), dtype=torch.bfloat16, **options)
    theirs = {
        peer: vllms_layer(name, weights, adapters, two_streams)
        for peer, two_streams in (("vllm", False), ("vllm, two streams", True))
    }

    def at(tokens):
        x = source.normal(tokens, case.hidden).bfloat16()
        routings = [t.clone() for t in source.logits(ROUTINGS, tokens, case.experts, case.top_k, 0)]
        ids = (source.uniform(tokens) * SLOTS).int()
        layers = {"ours": partial(ours, adapter_ids=ids)}
        for peer, (layer, set_adapters) in theirs.items():
            layers[peer] = layer
            set_adapters(ids)
        routes = reference.route(torch.cat(routings), routing(case))
        given = (x.repeat(ROUTINGS, 1), *routes, weights, False, rule, None, adapters)
        wanted = reference.experts(*given, ids.repeat(ROUTINGS)).view(ROUTINGS, *x.shape)
        entrants = {
            who: lambda layer=layer: [partial(layer, x, logits) for logits in routings]
            for who, layer in layers.items()
        }
        tolerance = FP8_TOLERANCE if case.stored.in_fp8 else BF16_TOLERANCE
        return timing.compare(entrants, lambda i, y: row_error(y, wanted[i]), tolerance, x.device)

    return {tokens: at(tokens) for tokens in sizes}


@pytest.mark.parametrize("rank", [16, 64])
@pytest.mark.parametrize("name", CASES)
def test_we_are_ahead(name, rank):
    found = measure(name, rank)
    for tokens, outcomes in found.items():
        times = {who: outcome.us or outcome.reason for who, outcome in outcomes.items()}
        print(f"\n{name}, rank {rank}, T = {tokens}, µs: {times}", end="")
    for outcomes in found.values():
        assert {outcome.status for outcome in outcomes.values()} == {"ok"}, outcomes
        assert min(outcomes, key=lambda who: outcomes[who].us) == "ours"
