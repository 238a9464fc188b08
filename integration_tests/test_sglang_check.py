"""`metashuffle check` says what the adapter does with SGLang's own layer, built without weights."""

import pytest
import served_models
import sglang_blocks
import torch
from check_cases import QUANTIZATIONS, TWENTY, carrier, quantization_of, verdict
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_loader.loader import _get_quantization_config
from sglang.srt.runtime_context import get_parallel

from metashuffle_plugin.sglang import translation

# What the models' files pass, beyond the sizes.
_OAI = {"activation": "silu", "gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
OPTIONS = {
    "gpt-oss": _OAI | {"with_bias": True},
    "DeepSeek-V4": {"swiglu_limit": 10.0},
    "GLM-5.3": {"swiglu_limit": 10.0},
    "Kimi-K3": {"gemm1_alpha": 4.0, "gemm1_clamp_limit": 25.0, "gate_up_interleaved": False},
    "MiniMax-M3": _OAI | {"gemm1_beta": 1.0, "gate_up_interleaved": False},
    "Step": {"activation": "silu", "gemm1_clamp_limit": 7.0},
    "Nemotron": {"is_gated": False},
}


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank():
        yield


@pytest.fixture(autouse=True)
def _any_device(monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "torch")


def quantization(folder):
    model = ModelConfig.from_server_args(sglang_blocks.configure(folder))
    return _get_quantization_config(model, LoadConfig())


def build(config, tp, experts, top_k, hidden, width, **options):
    options |= {"quant_config": config, "params_dtype": torch.bfloat16, "top_k": top_k}
    sizes = dict.fromkeys(("tp_size", "attn_tp_size", "moe_tp_size"), tp)
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_tp_group"))
    ranks = get_parallel().override(**sizes, **groups)  # The first of them, with no others.
    with ranks, torch.device("meta"):
        return FusedMoE(experts, hidden, width, 0, prefix="model.layers.0.mlp.experts", **options)


def failure_of(start):
    try:
        start()
    except (AssertionError, RuntimeError, ValueError) as error:  # Ours, or SGLang's own.
        return error
    return None


@pytest.mark.parametrize("name", TWENTY)
def test_the_twenty_are_served_as_check_says(name, tmp_path):
    experts, beside = TWENTY[name], served_models.HF_QUANT_CONFIGS.get(name)
    config = quantization(carrier(tmp_path, quantization_of(name), beside))
    if name.startswith(("DeepSeek-V4", "MiMo")):  # SGLang sets it by the model's architecture.
        config.is_fp4_experts = True
    options = {"activation": experts.activation}
    options |= next((each for start, each in OPTIONS.items() if name.startswith(start)), {})
    folder = served_models.write(name, tmp_path / "real")

    layer = build(config, 1, *experts[1:5], **options)
    assert translation.format_of(layer)[0].name == experts.format
    assert verdict(folder, "--engine", "sglang")["served"]

    said = verdict(folder, "--engine", "sglang", "--tp", 8)
    failure = failure_of(lambda: build(config, 8, *experts[1:5], **options))
    assert said["served"] == (failure is None), (said["summary"], failure)


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_check_says_yes_to_the_formats_that_start(name, tp, tmp_path):
    said = verdict(carrier(tmp_path, QUANTIZATIONS[name]), "--engine", "sglang", "--tp", tp)
    failure = failure_of(lambda: build(quantization(tmp_path), tp, 8, 2, 256, 256))
    assert not said["doubts"]
    assert said["served"] == (failure is None), (said["summary"], failure)
