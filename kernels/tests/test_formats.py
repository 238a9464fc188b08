"""A weight format is one file: every provider and path serves it with no other change."""

from pathlib import Path

import pytest
import torch
from cases import DEVICE, assert_rows_close, on_gpu, randn, reference_moe, run_moe

import metashuffle_kernels as ms
from metashuffle_kernels import formats


@pytest.fixture
def weights(monkeypatch):
    """Each channel has scales of its own, so one channel's cannot stand for its tile's."""
    folder = str(Path(__file__).with_name("example_format"))
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, folder])
    codes = [torch.randint(-128, 128, (4, n, 64), device=DEVICE).to(torch.int8) for n in (128, 64)]
    scales = [(randn(4, n, 2).sigmoid() + 0.25) / 512 for n in (128, 64)]
    return ms.ExpertWeights(*codes, *scales, format="grouped_int8")


@pytest.mark.parametrize("provider", ["triton", "torch"])
@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(600)])
def test_a_format_in_a_file_of_its_own_is_served(weights, tokens, provider):
    x, logits, routing = randn(tokens, 64, dtype=torch.bfloat16), randn(tokens, 4), ms.Routing(2)
    got = run_moe(x, logits, weights, routing, "bf16", provider=provider)
    assert_rows_close(got, reference_moe(x, logits, weights, routing), "bf16")


def test_an_unknown_format_is_refused_with_the_known_ones(weights):
    with pytest.raises(ValueError, match=r"format must be one of .*'fp8'.*; got 'int3'"):
        ms.ExpertWeights(weights.w13, weights.w2, format="int3")
