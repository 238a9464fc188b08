"""4-bit and weight-only checkpoints, through vLLM's own loaders, give the dequantised block."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from checkpoints import Model, write_checkpoint, write_config
from quantized_checkpoints import quantization_config
from vllm.model_executor.layers.quantization import modelopt
from vllm_blocks import Loaded, bare_layer, engine_config

from metashuffle_plugin.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank")

GPT_OSS = Model("gpt_oss", "mxfp4-native", hidden=192, width=96)
NAMES = [
    *("int4", "int4-zeros", "int4-channel", "int8", "awq", "gptq", "gptq-channel", "gptq-int8"),
    *("mxfp4", "mxfp4-native", "nvfp4", "nvfp4-a16", "nvfp4-modelopt", "mxfp8", "mxfp8-modelopt"),
]
MODELS = {name: Model("qwen3", name, experts=4) for name in NAMES}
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


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-bf16", "awq", "nvfp4"])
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


@pytest.mark.parametrize("name", ["awq", "gpt-oss"])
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


def load_as(model, folder, quantization, **options):
    """The same tensors under another `quantization_config`."""
    write_config(model, write_checkpoint(model, folder), quantization_config=quantization)
    return Loaded.load(model, engine_config(folder, **options))


def test_modelopts_formats_may_differ_by_layer(tmp_path, monkeypatch):
    # Its INT8 method asks for a GPU, though only its kernels need one.
    monkeypatch.setattr(modelopt, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    names = "nvfp4-modelopt+mxfp8-modelopt+int8-modelopt+bf16"
    model = Model("qwen3", names, experts=4, layers=4)
    layers = {
        f"{model.block_name(i)}.experts": {"quant_algo": algorithm, "group_size": group}
        for i, (algorithm, group) in enumerate([("NVFP4", 16), ("MXFP8", 32), ("INT8_PB_WO", 128)])
    }
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    loaded = load_as(model, tmp_path, mixed | {"quantized_layers": layers})
    for loaded.layer, name in enumerate(("nvfp4", "mxfp8", "int8", "plain")):
        assert loaded.routed_experts.metashuffle_format.name == name
        x = loaded.tokens(20)
        loaded.assert_right(x, loaded(x))


def test_mxfp4_that_asks_for_fp8_activations(tmp_path):
    quantization = quantization_config("mxfp4", ["lm_head", "re:.*self_attn.*", "re:.*gate$"])
    rows = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
    quantization["config_groups"]["group_0"]["input_activations"] = rows
    loaded = load_as(MODELS["mxfp4"], tmp_path, quantization)
    assert "W4A8" in loaded.routed_experts.quant_method.method_name
    x = loaded.tokens(20)
    loaded.assert_right(x, loaded(x))


def test_a_4_bit_checkpoint_may_be_requantized_to_fp8(tmp_path):
    loaded = load(MODELS["nvfp4"], tmp_path, quantization_config={"moe": "fp8_per_block"})
    assert loaded.routed_experts.metashuffle_format.name == "fp8"
    x = loaded.tokens(20)
    loaded.assert_right(x, loaded(x), fp8=True)


def test_vllm_has_no_method_for_weight_only_fp8(tmp_path):
    """When this fails it has one, for which `formats.py` needs an entry."""
    config = engine_config(
        write_config(Model("qwen3", "fp8-weights"), tmp_path), moe_backend="auto"
    )
    with pytest.raises(ValueError, match="For Fused MoE layers, only format"):
        bare_layer(config, quant_config=config.quant_config)


def test_triton_kernels_serve_the_block_when_vllm_routes(tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    model = dataclasses.replace(GPT_OSS, experts=4)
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
