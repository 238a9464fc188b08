"""Speculative drafts with experts, built as SGLang's draft workers build them. On the CPU."""

import contextlib

import pytest
import sglang_blocks
import torch
from checkpoints import Model, write_config
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_execution import ModelRole, build_moe_backends
from sglang.srt.model_loader import get_model
from sglang_blocks import bare_layer, configure

from metashuffle_plugin.fallback import UnsupportedError
from metashuffle_plugin.sglang.construction import finish

# On the CPU, SGLang has no rotary embedding for this layer but DeepSeek's own.
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
MTP = {"num_nextn_predict_layers": 1, "moe_layer_freq": 1, "rope_scaling": YARN}


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), torch.no_grad():
        yield


@pytest.fixture
def speculate(tmp_path):
    def speculate(algorithm="EAGLE", **options):
        folder = write_config(Model("deepseek"), tmp_path, **MTP)
        return configure(folder, speculative_algorithm=algorithm, **options)

    return speculate


@contextlib.contextmanager
def draft_scope():
    with runtime_context.get_model().override(moe_backends=build_moe_backends(ModelRole.DRAFT)):
        yield


def is_ours(layer):
    return layer.quant_method.apply.__module__.startswith("metashuffle_plugin")


def test_an_mtp_layer_is_served_and_routed(speculate, caplog):
    caplog.set_level("INFO")
    config = ModelConfig.from_server_args(speculate(), is_draft_model=True)
    with draft_scope():
        draft = get_model(
            model_config=config,
            load_config=LoadConfig(load_format="dummy"),
            device_config=DeviceConfig("cpu"),
        )
    finish(draft, draft=True)
    assert type(draft).__name__ == "DeepseekV3ForCausalLMNextN"
    assert "It serves 1 of 1 MoE layers, and routes 1" in caplog.text


@pytest.mark.parametrize(
    ("target", "draft"),
    [("metashuffle", None), ("metashuffle", "triton"), ("triton", "metashuffle")],
)
def test_a_draft_follows_its_own_flag_or_else_the_targets(target, draft, speculate):
    speculate(moe_runner_backend=target, speculative_moe_runner_backend=draft)
    assert is_ours(bare_layer()) == (target == "metashuffle")
    with draft_scope():
        assert is_ours(bare_layer()) == ((draft or target) == "metashuffle")


def test_a_drafts_own_all_to_all_is_refused_or_left_to_auto(speculate, monkeypatch):
    with pytest.raises(UnsupportedError, match=r"the draft model: .*--speculative-moe-a2a-backend"):
        speculate(speculative_moe_a2a_backend="deepep")
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    arguments = speculate(speculative_moe_a2a_backend="deepep")
    assert resolved_view(arguments).speculative_moe_runner_backend == "auto"
    assert is_ours(bare_layer())
    monkeypatch.setattr(
        "sglang.srt.layers.moe.fused_moe_triton.layer.is_draft_moe_model", lambda: True
    )
    assert not is_ours(bare_layer())


def test_a_draft_in_another_format_gets_the_runner_that_sglang_needs(speculate, tmp_path):
    """Its experts, if it has any, are then refused one by one."""
    other = {"quant_method": "w4afp8"}
    draft = write_config(Model("qwen3"), tmp_path / "draft", quantization_config=other)
    arguments = speculate("STANDALONE", speculative_draft_model_path=str(draft))
    assert resolved_view(arguments).speculative_moe_runner_backend == "auto"
    assert is_ours(bare_layer())
