"""The choice of a provider."""

import logging

import pytest
import torch
from cases import DEVICE, assert_rows_close, make_layer, randn, random_weights, reference_moe

import metashuffle_kernels as ms
from metashuffle_kernels.providers.triton import PortableProvider
from metashuffle_kernels.tuning import sm90
from metashuffle_kernels.tuning.target import capability


def test_the_setting_forces_a_provider_and_the_argument_overrides_it(monkeypatch):
    weights = random_weights(2, 16, 16, "fp32")
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton-portable")
    assert make_layer(weights, ms.Routing(1), "fp32", 1, None).provider == "triton-portable"
    assert make_layer(weights, ms.Routing(1), "fp32", 1, "torch").provider == "torch"


def test_the_choice_is_logged_once_for_layers_of_one_shape(caplog):
    logger = logging.getLogger("metashuffle_kernels")
    with caplog.at_level(logging.INFO, logger.name), caplog.filtering(logging.Filter(logger.name)):
        for _ in range(3):
            make_layer(random_weights(3, 24, 8, "fp32"), ms.Routing(1), "fp32", 1, "torch")
    assert len(caplog.messages) == 1
    assert "provider torch (plain PyTorch; requested) serves E=3 K=1 D=24 F=8" in caplog.text


def test_a_shared_provider_warms_up_for_each_kind_of_router(monkeypatch):
    build, kinds = PortableProvider._build, []

    def recorded(provider, example):
        kinds.append("ids" if example.batch.logits is None else "logits")
        build(provider, example)

    monkeypatch.setattr(PortableProvider, "_build", recorded)
    weights = random_weights(2, 40, 16, "fp32")
    for dtype in (torch.float32, torch.int32, torch.int32):
        layer = make_layer(weights, ms.Routing(1), "fp32", 1, router_dtype=dtype)
    assert kinds == ["logits", "ids"]
    layer.experts(randn(1, 40), randn(1, 1).int() * 0, randn(1, 1))
    assert len(kinds) == 2


@pytest.mark.gpu
def test_portable_kernels_take_over_if_the_tuned_ones_fail_to_build(monkeypatch, caplog):
    if capability(torch.device("cuda")) != (9, 0):
        pytest.skip("needs a Hopper GPU")
    choose = sm90.tiling

    def choose_too_many_stages(*arguments):
        tiling = choose(*arguments)
        return tiling._replace(block_n=128, stages=6) if tiling.pipelined else tiling

    monkeypatch.setattr(sm90, "tiling", choose_too_many_stages)
    weights, routing = random_weights(3, 320, 128, "bf16"), ms.Routing(2)
    layer = make_layer(weights, routing, "bf16", 4096)
    assert layer.provider == "triton-portable"
    assert "tuned for Hopper failed to build" in caplog.text
    assert "shared memory" in caplog.text
    caplog.clear()
    x, logits = randn(4096, 320, dtype=torch.bfloat16), randn(4096, 3, dtype=torch.bfloat16)
    assert_rows_close(layer(x, logits), reference_moe(x, logits, weights, routing), "bf16")


@pytest.mark.gpu
def test_strides_that_vary_with_the_batch_do_not_make_a_provider_grow():
    layer = ms.MoELayer(
        random_weights(2, 32, 32, "bf16"), ms.Routing(1), max_tokens=16, provider="triton"
    )
    for tokens in range(13, 17):
        x = torch.ones(32, tokens, dtype=torch.bfloat16, device=DEVICE).T
        layer(x, x[:, :2])
    assert len(layer._prepared.provider._launcher._loaded) == 1


def test_calls_of_the_function_share_one_preparation(monkeypatch):
    weights, (x, logits) = random_weights(2, 24, 16, "fp32"), (randn(3, n) for n in (24, 2))
    want = ms.moe(x, logits, weights, ms.Routing(1))
    monkeypatch.delattr("metashuffle_kernels.prepared.Prepared")
    monkeypatch.setattr(ms.MoELayer, "__init__", None)
    assert torch.equal(ms.moe(x, logits, weights, ms.Routing(1)), want)
