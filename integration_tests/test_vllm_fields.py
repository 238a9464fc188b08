"""We route only where vLLM's own router and configs say what we compute, field by field."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from checkpoints import Model, write_config
from host_fields import add_field
from vllm.model_executor.layers.fused_moe import config as configs
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, ScaleDesc
from vllm.model_executor.models.llama4 import Llama4MoE
from vllm_blocks import DEVICE, bare_layer, engine_config
from vllm_layers import Layer

from metashuffle_plugin.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank")

FUSED, GIVEN_IDS = "MetaShuffleRoutedExperts", "MetaShuffleExperts"
QWEN3 = Model("qwen3", "block")
BIAS = torch.nn.Parameter(torch.zeros(8, device=DEVICE), requires_grad=False)
BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": BIAS}


@pytest.fixture
def config(tmp_path):
    return engine_config(write_config(QWEN3, tmp_path))


@pytest.fixture
def _gpu_routers(monkeypatch):
    """vLLM has one router for the CPU, and one for each rule on a GPU."""
    monkeypatch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))


def experts_class(config, **options):
    return bare_layer(config, **options).routed_experts.quant_method.experts_cls.__name__


class LowestFirst(FusedTopKRouter):
    """It inherits the claim to be a plain softmax top-k."""

    def _compute_routing(self, hidden_states, router_logits, *_, **__):
        weights, ids = (-router_logits).softmax(1).topk(self.top_k)
        return weights, ids.int()


def test_a_models_own_router_picks_the_experts(config):
    Layer(QWEN3, config, router=LowestFirst(top_k=2, global_num_experts=8)).assert_right(20)


@pytest.mark.usefixtures("_gpu_routers")
def test_vllm_routes_when_image_tokens_have_a_bias_of_their_own(config):
    bias = torch.nn.Parameter(torch.ones(8, device=DEVICE))
    assert experts_class(config, **BIASED, bias_vl=bias) == GIVEN_IDS


@pytest.mark.usefixtures("_gpu_routers")
def test_vllm_routes_when_the_router_and_the_layer_disagree(config):
    router = router_factory.create_fused_moe_router(2, 8, routed_scaling_factor=2.5, **BIASED)
    assert experts_class(config, **BIASED, router=router) == GIVEN_IDS


@pytest.mark.usefixtures("_gpu_routers")
@pytest.mark.parametrize(
    "options",
    [
        {},
        BIASED,
        BIASED | {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1},
        BIASED | {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1},
        {"custom_routing_function": Llama4MoE.custom_routing_function, "renormalize": False},
    ],
    ids=["softmax", "biased", "grouped", "one-group", "llama4"],
)
def test_every_field_of_vllms_routers_and_configs_is_classified(options, config, vllm_log):
    """When this fails, read what the field does, and add it to `vllm/fields.py`."""
    layer = Layer(dataclasses.replace(QWEN3, top_k=1), config, **options)
    assert not [line for line in vllm_log if "does not know" in line]
    assert layer.experts_class == FUSED


@pytest.mark.parametrize(
    "host_class",
    [
        configs.FusedMoEConfig,
        configs.FusedMoEParallelConfig,
        configs.FusedMoEQuantConfig,
        configs.FusedMoEQuantDesc,
        QuantKey,
        ScaleDesc,
    ],
)
def test_vllm_routes_when_a_config_gains_a_field(host_class, config, monkeypatch, vllm_log):
    add_field(host_class, "temperature", 1.0, monkeypatch)
    layer = Layer(QWEN3, config)
    assert layer.experts_class == GIVEN_IDS
    assert any(f"does not know {host_class.__name__}.temperature" in line for line in vllm_log)
    layer.assert_right(5)


def test_vllm_routes_when_its_routers_gain_a_field(config, monkeypatch):
    initialize = BaseRouter.__init__

    def with_temperature(router, *args, **kwargs):
        initialize(router, *args, **kwargs)
        router.temperature = 1.0

    monkeypatch.setattr(BaseRouter, "__init__", with_temperature)
    assert experts_class(config) == GIVEN_IDS


def test_a_new_field_of_the_layer_is_refused_once_it_is_set(config):
    class Clamped(configs.FusedMoEConfig):
        def __post_init__(self):
            super().__post_init__()
            self.clamp = 7.0

    with pytest.raises(UnsupportedError, match=r"Clamped\.clamp is set"):
        bare_layer(config, moe_config_cls=Clamped)


@pytest.mark.parametrize("field", ["zp", "offset"])
def test_a_part_of_the_weights_that_we_would_drop_is_refused(field, config, monkeypatch):
    def add_offsets(quant):
        setattr(quant._w2, field, torch.ones(8))

    monkeypatch.setattr(configs.FusedMoEQuantConfig, "__post_init__", add_offsets)
    with pytest.raises(UnsupportedError, match=f"FusedMoEQuantDesc.{field} is set"):
        Layer(QWEN3, config)
