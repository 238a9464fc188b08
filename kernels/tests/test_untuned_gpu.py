"""What tuning makes of other GPUs than the one at hand, which torch is told of."""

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


def card(kilohertz=2_619_000, bits=5120):
    """By default, as torch describes an H100."""
    return SimpleNamespace(
        multi_processor_count=132, memory_clock_rate=kilohertz, memory_bus_width=bits
    )


@pytest.mark.parametrize(("gpu", "slow"), [(card(), True), (card(3_201_000, 6016), False)])
def test_an_h100s_memory_is_slow_and_an_h200s_is_not(gpu, slow, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert target.target_of(torch.device("cuda")) == target.Target(90, 132, slow)


@pytest.mark.parametrize(("capability", "warnings"), [((8, 0), 1), ((10, 0), 1), ((9, 0), 0)])
def test_a_gpu_without_rules_is_named_once(capability, warnings, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card())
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
