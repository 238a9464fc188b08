"""4-bit and weight-only checkpoints, through vLLM's own loaders, give the dequantised block."""

import dataclasses

import pytest
import torch
from checkpoints import Model, write_checkpoint, write_config
from quantized_checkpoints import PACKINGS
from vllm_blocks import Loaded, bare_layer, engine_config

from metashuffle_plugin.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank")

GPT_OSS = Model("gpt_oss", "mxfp4-native", hidden=192, width=96)
# vLLM has no method that loads weight-only FP8 experts.
MODELS = {name: Model("qwen3", name, experts=4) for name in PACKINGS if name != "fp8-weights"}
MODELS["gpt-oss"] = GPT_OSS
# Its loader copies past the hooks of vLLM's layerwise reload, whatever the backend.
DIRECT_ONLY = {"gpt-oss-bf16": dataclasses.replace(GPT_OSS, precision="bf16")}


def load(model, folder, **options):
    return Loaded.load(model, engine_config(write_checkpoint(model, folder), **options))


def addresses(layer):
    return {name: parameter.data_ptr() for name, parameter in layer.named_parameters()}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_block_matches_its_checkpoint_and_then_a_reloaded_one(model, tmp_path):
    loaded = load(model, tmp_path / "first")
    assert loaded.experts_class == "MetaShuffleRoutedExperts"
    for count in (1, 40):
        x = loaded.tokens(count)
        loaded.assert_right(x, loaded(x))

    before = addresses(loaded.routed_experts)
    second = dataclasses.replace(model, seed=1)
    loaded.reload(second, write_checkpoint(second, tmp_path / "second"))
    assert addresses(loaded.routed_experts) == before
    loaded.assert_right(x, loaded(x))


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-bf16", "awq", "int4-zeros", "nvfp4"])
def test_a_direct_reload_after_the_weights_were_discarded(name, tmp_path, monkeypatch):
    """As after a level 2 sleep, which keeps only the addresses."""
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    model = (MODELS | DIRECT_ONLY)[name]
    loaded = load(model, tmp_path / "first")
    x = loaded.tokens(20)
    loaded.assert_right(x, loaded(x))
    before = addresses(loaded.routed_experts)
    for parameter in loaded.routed_experts.parameters():
        parameter.data.view(torch.uint8).fill_(255)

    second = dataclasses.replace(model, seed=1)
    loaded.reload(second, write_checkpoint(second, tmp_path / "second"), direct=True)
    assert addresses(loaded.routed_experts) == before
    loaded.assert_right(x, loaded(x))


@pytest.mark.parametrize("name", ["awq", "gptq", "int4", "mxfp4", "gpt-oss"])
def test_no_second_copy_of_the_codes_stays(name, tmp_path):
    model = MODELS[name]
    tensors = load(model, tmp_path).routed_experts.parameters()
    held = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    assert sum(held.values()) < 1.2 * (3 * model.experts * model.hidden * model.width / 2)


def test_formats_may_differ_by_layer(tmp_path):
    loaded = load(Model("qwen3", "int4+nvfp4+mxfp8", experts=4, layers=3), tmp_path)
    for loaded.layer, name in enumerate(("int4", "nvfp4", "mxfp8")):
        assert loaded.routed_experts.metashuffle_format.name == name
        x = loaded.tokens(20)
        loaded.assert_right(x, loaded(x))


@pytest.mark.parametrize("name", ["gpt-oss", "awq", "nvfp4-modelopt"])
def test_triton_kernels_serve_the_block_when_vllm_routes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    model = dataclasses.replace(MODELS[name], experts=4, width=128)
    config = engine_config(write_checkpoint(model, tmp_path))
    config.aux_output_config.enable_return_routed_experts = True
    loaded = Loaded.load(model, config)
    assert loaded.experts_class == "MetaShuffleExperts"
    x = loaded.tokens(3)
    loaded.assert_right(x, loaded(x))


def test_float16_models_are_served(tmp_path):
    """AWQ's and GPTQ's checkpoints mostly ask for it."""
    loaded = load(MODELS["awq"], tmp_path, dtype="float16")
    x = loaded.tokens(20)
    loaded.assert_right(x, loaded(x))


def test_unquantized_activations_are_refused_under_a_strict_scheme(tmp_path, monkeypatch):
    config = engine_config(write_config(MODELS["nvfp4"], tmp_path))
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    with pytest.raises(UnsupportedError, match="not float4; unset VLLM_STRICT_QUANT_SCHEME"):
        bare_layer(config, quant_config=config.quant_config)
