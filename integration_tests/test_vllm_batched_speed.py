"""The batched layout beside DeepGEMM's masked GEMMs and vLLM's batched Triton experts."""

import os
import statistics
from functools import partial
from itertools import product

import pytest
import torch

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_plugin.bench import timing
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.layer_suite import FP8_TOLERANCE
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers import vllm, vllm_runner
from metashuffle_plugin.bench.reference import row_error

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it needs the GPU to itself"),
]

HIDDEN, WIDTH = 7168, 2048  # DeepSeek-V3's
EXPERTS, SLABS, MEANS, CALLS = (8, 32), (1024, 4096), (4, 32, 128), 4


def vllms_experts(kind, case, weights, slab, mean):
    """A function like `MoELayer.batched`."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.modular_kernel import ExpertTokensMetadata

    config = vllm_runner.moe_config(case, "auto", weights.w2.device)
    scales = fp8_w8a8_moe_quant_config(weights.w13_scale, weights.w2_scale, block_shape=[128, 128])
    experts, local, rule = kind(config, scales, slab, 1), case.experts, config.activation
    experts.estimate_expected_m = lambda **_: -(-mean // 16) * 16  # As from the ranks' batches.
    shapes = experts.workspace_shapes(slab, 2 * WIDTH, HIDDEN, case.top_k, local, local, None, rule)
    scratch = [weights.w2.new_empty(shape, dtype=torch.bfloat16) for shape in shapes[:2]]
    ids = weights.w2.new_zeros((1, case.top_k), dtype=torch.int32)
    fixed = (weights.w13, weights.w2, ids.float(), ids, rule, local, None)

    def batched(x, counts, x_scale, out):
        counted = ExpertTokensMetadata(counts, None)
        experts.apply(out, x, *fixed, x_scale, None, *scratch, counted, False)
        return out

    return batched


def skewed_counts(experts, mean, slab):
    """By Zipf's law, over the experts in a random order."""
    chosen = torch.multinomial(1 / (torch.randperm(experts) + 1.0), mean * experts, True)
    return chosen.bincount(minlength=experts).clamp(max=slab).int().cuda()


def measure(peers, experts, slab, mean):
    case, source = Case("v3", "fp8-block", experts, 8, HIDDEN, WIDTH), Source(torch.device("cuda"))
    weights, x = source.weights(case), source.fp8(experts, slab, HIDDEN)
    x_scale = source.scales(experts, HIDDEN // 128, slab).mT  # As DeepEP lays them out.
    counts = [skewed_counts(experts, mean, slab) for _ in range(CALLS)]
    outs = [torch.empty_like(x, dtype=torch.bfloat16) for _ in counts]

    def error_of(call, y):
        at = (torch.arange(slab, device=x.device) < counts[call][:, None]).nonzero(as_tuple=True)
        rows, ids = reference.dequantize(x[at], x_scale[at], 128), at[0][:, None]
        return row_error(y[at], reference.experts(rows, ids, torch.ones_like(ids), weights))

    def calls(batched):
        pairs = zip(counts, outs, strict=True)
        return [partial(batched, x, each, x_scale=x_scale, out=out) for each, out in pairs]

    ours = ms.MoELayer(weights, ms.Routing(1), dtype=torch.bfloat16, max_tokens=1).batched
    layers = {name: vllms_experts(kind, case, weights, slab, mean) for name, kind in peers.items()}
    entrants = {name: partial(calls, layer) for name, layer in ({"ours": ours} | layers).items()}
    return timing.compare(entrants, error_of, FP8_TOLERANCE, x.device)


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    vllm.load()
    if missing := vllm.BACKENDS["vllm-deep-gemm"].missing():
        pytest.skip(f"DeepGEMM: {missing}")
    from vllm.model_executor.layers.fused_moe.experts import batched_deep_gemm_moe as deep_gemm
    from vllm.model_executor.layers.fused_moe.experts import fused_batched_moe as triton
    from vllm.utils.deep_gemm import DeepGemmQuantScaleFMT

    DeepGemmQuantScaleFMT.init_oracle_cache()
    monkeypatch.setattr(triton, "_is_capturing_or_compiling", lambda: True)  # It needs a new torch.
    return {"deep_gemm": deep_gemm.BatchedDeepGemmExperts, "triton": triton.BatchedTritonExperts}


def test_we_are_ahead_in_every_cell(peers):
    torch.manual_seed(0)
    ratios = []
    for cell in product(EXPERTS, SLABS, MEANS):
        outcomes = measure(peers, *cell)
        assert {outcome.status for outcome in outcomes.values()} == {"ok"}, outcomes
        times = {who: outcome.us for who, outcome in outcomes.items()}
        ratios.append(min(times[peer] for peer in peers) / times["ours"])
        print(f"\nE, M and mean rows {cell}, µs: {times}, {ratios[-1]:.3f}", end="")
    print(f"\ngeometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")
    assert min(ratios) > 1
