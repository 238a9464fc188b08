"""Spreading the input to expert order gives the bits that gathering it gives."""

import pytest
import torch
from cases import (
    DEVICE,
    PRECISIONS,
    assert_rows_close,
    dtype_of,
    make_layer,
    on_gpu,
    poisoned,
    randn,
    random_weights,
    reference_experts,
    reference_moe,
)

import metashuffle_kernels as ms
from metashuffle_kernels import choices, providers
from metashuffle_kernels.problem import describe
from metashuffle_kernels.stages import spread
from metashuffle_kernels.target import Target


@pytest.fixture
def forced(monkeypatch):
    """Makes layers that always or never spread, and lists the spreading launches since."""
    launches, real = [], spread.spread
    monkeypatch.setattr(spread, "spread", lambda *args: launches.append(args) or real(*args))

    def make(spreads, *args, **options):
        monkeypatch.setattr(choices, "_spreading_pays", lambda *_: spreads)
        monkeypatch.setattr(providers, "_prepared", {})
        layer = make_layer(*args, **options)
        launches.clear()
        return layer, launches

    return make


@pytest.mark.parametrize(("tokens", "hidden"), [(21, 208), *on_gpu((1500, 208), (700, 4160))])
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_both_ways_agree(precision, top_k, tokens, hidden, forced):
    weights, routing = random_weights(3, hidden, 128, precision), ms.Routing(top_k)
    x, scores = randn(tokens, hidden, dtype=dtype_of(precision)), randn(tokens, top_k).sigmoid()
    ids = torch.randint(-1, 3, (tokens, top_k), dtype=torch.int32, device=DEVICE)
    ids[1] = -1
    want = reference_experts(x, ids, scores, weights)
    x[1] = torch.nan

    outputs = []
    for spreads in (False, True):
        layer, launches = forced(
            spreads, weights, routing, precision, tokens, router_dtype=ids.dtype
        )
        outputs.append(layer.experts(x, ids, scores, **poisoned(layer, x)))
        assert len(launches) == spreads
    assert_rows_close(outputs[1], want, precision)
    assert torch.equal(*outputs)
    assert torch.equal(layer.experts(x, ids, scores, out=x), outputs[0])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_only_wide_16_bit_layers_spread_their_long_batches(precision):
    def spreads(width, tokens, **options):
        weights = random_weights(2, 128, width, precision)
        problem = describe(weights, ms.Routing(1), dtype_of(precision), ms.Activation(), **options)
        return choices.choose(problem, Target(hopper=True, sms=132), tokens).spread

    assert spreads(2048, 1024) == (not precision.startswith("fp8"))
    assert not spreads(512, 1024)
    assert not spreads(2048, 64)
    assert not spreads(2048, 1, batch_invariant=True)


@pytest.mark.gpu
def test_offsets_past_int32(forced):
    weights, routing = random_weights(8, 8192, 64, "bf16"), ms.Routing(8)
    row, logits = (randn(1, n, dtype=torch.bfloat16) for n in (8192, 8))
    layer, launches = forced(True, weights, routing, "bf16", 32769)
    out = layer(row.repeat(32769, 1), logits.repeat(32769, 1))
    assert launches
    assert torch.equal(out[-1], out[0])
    assert_rows_close(out[-1:], reference_moe(row, logits, weights, routing), "bf16")
