"""Every FP8 scale reaches its own weights, and the tolerances would notice if one did not."""

from dataclasses import replace

import pytest
import torch
from cases import (
    DEVICE,
    FP8_SCHEMES,
    on_gpu,
    randn,
    random_weights,
    reference_experts,
    reference_moe,
    run_experts,
    run_moe,
)
from tolerances import assert_exact, assert_rows_close

import metashuffle_kernels as ms

SIZE = 256


def probe(precision, tokens):
    """Weights and a batch on which FP8 rounds nothing: each token wakes a single hidden unit.

    The first four tokens meet the four 128 × 128 blocks of the gate and up matrices.
    """
    weights, index = random_weights(2, SIZE, SIZE, precision), torch.arange(SIZE, device=DEVICE)
    unit = index ^ (index % 2 * 128)  # of each input column
    w13 = torch.zeros(2, 2, SIZE, SIZE, device=DEVICE)
    w13[:, :, unit, index] = 448
    weights = replace(weights, w13=w13.flatten(1, 2).to(weights.w13.dtype))
    token = torch.arange(tokens, device=DEVICE)
    x = torch.eye(SIZE, device=DEVICE)[(token // 4 * 2 + token % 2 + token // 2 % 2 * 128) % SIZE]
    ids = torch.arange(2, device=DEVICE).expand(tokens, 2)
    return weights, x.bfloat16(), ids


def assert_probe_passes(layer_weights, weights, x, ids, precision):
    for expert in ids.T[:, :, None]:
        batch = (x, expert, torch.ones(len(x), 1, device=DEVICE))
        got = run_experts(*batch, layer_weights, precision)
        assert_exact(got, reference_experts(*batch, weights))


@pytest.mark.parametrize("tokens", [1, 2, 24, *on_gpu(SIZE)])
@pytest.mark.parametrize("precision", [*FP8_SCHEMES, "fp8-block64", "fp8-block32"])
def test_each_scale_meets_its_weights(precision, tokens):
    weights, x, ids = probe(precision, tokens)
    assert_probe_passes(weights, weights, x, ids, precision)


@pytest.mark.parametrize(("name", "entry"), [("w13_scale", 0), ("w2_scale", 0), ("w2_scale", -1)])
@pytest.mark.parametrize("precision", FP8_SCHEMES)
def test_one_scale_that_is_off_by_a_twentieth_is_caught(precision, name, entry):
    weights, x, ids = probe(precision, 4)
    wrong = getattr(weights, name).clone()
    wrong.view(-1)[entry] *= 1.05
    with pytest.raises(AssertionError, match="not close"):
        assert_probe_passes(replace(weights, **{name: wrong}), weights, x, ids, precision)


@pytest.mark.parametrize("factor", [0.95, 1.05])
@pytest.mark.parametrize("precision", FP8_SCHEMES)
def test_a_wrong_gain_on_random_data_is_caught(precision, factor):
    weights, routing = random_weights(2, SIZE, SIZE, precision), ms.Routing(2)
    x, logits = randn(13, SIZE, dtype=torch.bfloat16), randn(13, 2)
    wrong = replace(weights, w2_scale=weights.w2_scale * factor)
    got = run_moe(x, logits, wrong, routing, precision, provider="torch")
    with pytest.raises(AssertionError, match="a gain of"):
        assert_rows_close(got, reference_moe(x, logits, weights, routing), precision)
