"""The warning on a GPU that has no tuning rules. torch is told of one, since none is at hand."""

from types import SimpleNamespace

import pytest
import torch

import metashuffle_kernels as ms
from metashuffle_kernels import providers
from metashuffle_kernels.tuning import target


@pytest.fixture(autouse=True)
def _forget_devices():
    caches = (target.capability, target.target_of, providers._warn_if_untuned)
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()


@pytest.mark.parametrize(("capability", "warnings"), [((8, 0), 1), ((10, 0), 1), ((9, 0), 0)])
def test_a_gpu_without_rules_is_named_once(capability, warnings, monkeypatch, caplog):
    card = SimpleNamespace(multi_processor_count=100)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    for device in ("cuda:0", "cuda:0", "cpu"):
        providers._warn_if_untuned(torch.device(device))
    assert caplog.text.count("never tuned for the Card (compute capability") == warnings
    assert caplog.text.count("metashuffle check") == warnings


def test_every_layer_asks(monkeypatch):
    asked = []
    monkeypatch.setattr(providers, "_warn_if_untuned", asked.append)
    weights = ms.ExpertWeights(torch.ones(3, 48, 40), torch.ones(3, 40, 24))
    ms.MoELayer(weights, ms.Routing(1), provider="torch")
    assert asked == [torch.device("cpu")]
