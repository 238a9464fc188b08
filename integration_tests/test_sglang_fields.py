"""We route only where SGLang's own configs say what we compute, field by field. On the CPU."""

import dataclasses
from types import SimpleNamespace

import pytest
import sglang_blocks
import torch
from block_reference import assert_block_matches
from checkpoints import Model
from host_fields import add_field
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.topk import TopK, TopKConfig, TopKOutputFormat
from sglang.srt.models.interns1pro import InternS1ProTextDecoderLayer as InternLayer
from sglang_blocks import Loaded
from sglang_server import write_sglang_checkpoint

from metashuffle_plugin.fallback import UnsupportedError
from metashuffle_plugin.sglang import construction

LLAMA4, QWEN3, DEEPSEEK = Model("llama4", top_k=1), Model("qwen3"), Model("deepseek")


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), torch.no_grad():
        yield


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(model, change=lambda block: None):
        """`change` stands for what a model does to a block that it has taken from another."""

        def change_and_finish(module, draft):
            change(Loaded(model, module).block)
            construction.finish(module, draft=draft)

        monkeypatch.setattr(sglang_blocks, "finish", change_and_finish)
        return Loaded.load(model, write_sglang_checkpoint(model, tmp_path))

    return load


def we_route(loaded):
    return loaded.block.topk.topk_config.output_format == TopKOutputFormat.BYPASSED


def test_intern_s1_pro_picks_one_expert_in_each_group(load):
    def route_as_intern(block):
        layer = SimpleNamespace(router_n_groups=2, get_group_offsets=InternLayer.get_group_offsets)
        route = InternLayer._custom_routing_function.__get__(layer)
        block.topk = TopK(top_k=2, layer_id=0, custom_routing_function=route)
        block.topk.bind_runner_backend(block.experts.runner_backend)

    loaded = load(QWEN3, route_as_intern)
    x, logits = loaded.tokens(1), torch.tensor([[3, 2, 0, 0, 1, 0, 0, 0]], dtype=torch.bfloat16)
    output = loaded.block.experts(x, loaded.block.topk.forward_cuda(x, logits))
    routes = (torch.tensor([[3.0, 1.0]]).softmax(1), torch.tensor([[0, 4]]))
    assert_block_matches(QWEN3, x, routes, output)


@pytest.mark.parametrize(
    ("model", "field", "value"),
    [
        (QWEN3, "top_k", 3),
        (QWEN3, "scoring_func", "sigmoid"),
        (QWEN3, "correction_bias", torch.ones(8)),
        (QWEN3, "use_grouped_topk", True),
        (QWEN3, "apply_routed_scaling_factor_on_output", True),
        (LLAMA4, "custom_routing_function", None),
        (LLAMA4, "renormalize", True),
        (DEEPSEEK, "custom_routing_function", torch.topk),
        (DEEPSEEK, "use_grouped_topk", False),
    ],
    ids=lambda value: value.family if isinstance(value, Model) else str(value)[:20],
)
def test_sglang_routes_when_one_field_differs(model, field, value, load):
    assert not we_route(load(model, lambda block: setattr(block.topk.topk_config, field, value)))


def test_sglang_routes_when_the_model_has_its_own_kind_of_router(load):
    def subclass(block):
        block.topk.__class__ = type("OwnTopK", (TopK,), {})

    assert not we_route(load(QWEN3, subclass))


@pytest.mark.parametrize("precision", ["bf16", "channel", "block", "modelopt"])
def test_every_field_of_sglangs_configs_is_classified(precision, load, caplog):
    """When this fails, read what the field does, and add it to `sglang/fields.py`."""
    loaded = load(dataclasses.replace(QWEN3, precision=precision))
    assert "does not know" not in caplog.text
    assert we_route(loaded)


@pytest.mark.parametrize("config", [TopKConfig, MoeRunnerConfig, TritonMoeQuantInfo])
def test_sglang_routes_when_a_config_gains_a_field(config, load, monkeypatch, caplog):
    add_field(config, "temperature", 1.0, monkeypatch)
    assert not we_route(load(QWEN3))
    assert f"does not know {config.__name__}.temperature" in caplog.text


def test_a_new_field_of_the_runner_is_refused_once_it_is_set(load, monkeypatch):
    add_field(MoeRunnerConfig, "gain", 1.0, monkeypatch)
    with pytest.raises(UnsupportedError, match=r"MoeRunnerConfig\.gain is set"):
        load(QWEN3, lambda block: setattr(block.experts.moe_runner_config, "gain", 2.0))


@pytest.mark.parametrize("field", ["w2_zp", "w2_offset"])
def test_a_part_of_the_weights_that_we_would_drop_is_refused(field, load):
    def add_offsets(block):
        info = block.experts.quant_method.get_triton_quant_info(block.experts)
        setattr(info, field, torch.ones(8))
        block.experts.quant_method.get_triton_quant_info = lambda layer: info

    with pytest.raises(UnsupportedError, match=f"TritonMoeQuantInfo.{field} is set"):
        load(QWEN3, add_offsets)
