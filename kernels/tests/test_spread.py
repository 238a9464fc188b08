"""Spreading the input to expert order gives the bits that gathering it gives."""

import pytest
import torch
from cases import (
    DEVICE,
    PRECISIONS,
    assert_rows_close,
    dtype_of,
    forced_layer,
    poisoned,
    randn,
    random_weights,
    reference_experts,
    reference_moe,
)

import metashuffle_kernels as ms
from metashuffle_kernels import tuning
from metashuffle_kernels.problem import Parameters, Spec, describe
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.route.plan import Plan
from metashuffle_kernels.stages.rows.spread import spread
from metashuffle_kernels.tuning.target import Target


def test_rows_reach_their_positions():
    x, out = randn(3, 4100), torch.zeros(6, 4100, device=DEVICE)
    positions = torch.tensor([[2, 0], [-1, -1], [1, 4]], dtype=torch.int32, device=DEVICE)
    launch.run([spread(x, Plan(None, positions, None, None, None, None), out)])
    assert torch.equal(out[[0, 1, 2, 4]], x[[0, 2, 0, 2]])
    assert not out[[3, 5]].any()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden"), [(21, 208), (1500, 208), (700, 4160)])
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_both_ways_agree(precision, top_k, tokens, hidden):
    weights, routing = random_weights(3, hidden, 128, precision), ms.Routing(top_k)
    x, scores = randn(tokens, hidden, dtype=dtype_of(precision)), randn(tokens, top_k).sigmoid()
    ids = torch.randint(-1, 3, (tokens, top_k), dtype=torch.int32, device=DEVICE)
    ids[1] = -1
    want = reference_experts(x, ids, scores, weights)
    x[1] = torch.nan

    outputs = []
    for spreads in (0, 1):
        force = f"path=pipelined,spread={spreads}"
        layer = forced_layer(force, weights, routing, precision, tokens, ids.dtype)
        outputs.append(layer.experts(x, ids, scores, **poisoned(layer, x)))
    assert_rows_close(outputs[1], want, precision)
    assert torch.equal(*outputs)
    assert torch.equal(layer.experts(x, ids, scores, out=x), outputs[0])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_only_wide_16_bit_layers_spread_their_long_batches(precision):
    def spreads(width, tokens, **options):
        weights = random_weights(2, 128, width, precision)
        problem = describe(Spec(ms.Routing(1), dtype_of(precision), **options), Parameters(weights))
        return tuning.choose(problem, Target(90, sms=132), tokens).spread

    assert spreads(2048, 1024) == (not precision.startswith("fp8"))
    assert not spreads(512, 1024)
    assert not spreads(2048, 64)
    assert not spreads(2048, 1, batch_invariant=True)


@pytest.mark.gpu
def test_offsets_past_int32():
    weights, routing = random_weights(8, 8192, 64, "bf16"), ms.Routing(8)
    row, logits = (randn(1, n, dtype=torch.bfloat16) for n in (8192, 8))
    layer = forced_layer("path=pipelined,spread=1", weights, routing, "bf16", 32769, logits.dtype)
    out = layer(row.repeat(32769, 1), logits.repeat(32769, 1))
    assert torch.equal(out[-1], out[0])
    assert_rows_close(out[-1:], reference_moe(row, logits, weights, routing), "bf16")
