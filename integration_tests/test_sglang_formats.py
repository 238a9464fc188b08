"""4-bit and weight-only checkpoints, through SGLang's own models and loaders. On the CPU."""

import dataclasses
import inspect
import json

import pytest
import sglang_blocks
import torch
from checkpoints import Model, write_config
from quantized_checkpoints import quantization_config
from safetensors.torch import load_file
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang_blocks import Loaded, server_args
from sglang_server import write_sglang_checkpoint

from metashuffle_plugin.fallback import UnsupportedError
from metashuffle_plugin.sglang import formats, translation
from metashuffle_plugin.sglang.construction import finish
from metashuffle_plugin.sglang.repacking import Repacked

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), torch.no_grad():
        yield


def small(precision, family="qwen3", **sizes):
    return Model(family, precision, **{"experts": 4, "heads": 2} | sizes)


def load(model, folder, **options):
    return Loaded.load(model, write_sglang_checkpoint(model, folder), **options)


def reload(loaded, tensors):
    """The steps of SGLang's updates: from disk, from tensors, over NCCL and over IPC."""
    DefaultModelLoader.restore_weights_before_loading(loaded.module, CPU)
    DefaultModelLoader.load_weights_and_postprocess(loaded.module, tensors.items(), CPU)


def held(loaded):
    tensors = translation.tensors(loaded.block.experts)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


# The model, the format of ours that must serve it, and SGLang's options.
CASES = {
    "gpt-oss": (small("mxfp4-native", "gpt_oss", width=96), "mxfp4", {}),
    "gpt-oss-bf16": (small("bf16", "gpt_oss"), "plain", {}),
    "mxfp4": (small("mxfp4"), "mxfp4", {}),
    "int4": (small("int4", "deepseek"), "int4", {}),
    "int4-zeros": (small("int4-zeros"), "int4", {}),
    "int4-channel": (small("int4-channel"), "int4", {}),
    "awq": (small("awq"), "int4", {"dtype": "float16"}),
    "awq-moe-wna16": (small("awq"), "int4", {"quantization": "moe_wna16"}),
    "gptq": (small("gptq"), "int4", {}),
    "gptq-moe-wna16": (small("gptq"), "int4", {"quantization": "moe_wna16"}),
    "gptq-channel": (small("gptq-channel"), "int4", {}),
    "gptq-int8": (small("gptq-int8"), "int8", {}),
    "int8": (small("int8"), "int8", {}),
    "int8-channel": (small("int8-channel"), "int8", {}),
    "fp8-weights": (small("fp8-weights"), "fp8_weight_only", {}),
    "nvfp4-a16": (small("nvfp4-a16"), "nvfp4", {}),
    "nvfp4": (small("nvfp4"), "nvfp4", {}),
    "nvfp4-modelopt": (small("nvfp4-modelopt", "deepseek"), "nvfp4", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_is_served_and_reloaded_in_place(case, tmp_path):
    model, format, options = CASES[case]
    loaded = load(model, tmp_path, **options)
    experts = loaded.block.experts
    assert formats.find(experts)[0].name == format
    loaded.check(20)
    first = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in held(loaded).items()}
    assert sum(p.nbytes for p in experts.parameters()) == sum(t.nbytes for _, t in first.values())

    def assert_as_at_first():
        for name, tensor in held(loaded).items():
            assert tensor.data_ptr() == first[name][0]
            assert torch.equal(tensor.view(torch.uint8), first[name][1].view(torch.uint8)), name

    reload(loaded, {})  # An update of other weights.
    assert_as_at_first()
    for tensor in held(loaded).values():  # Memory that was released, and has come back.
        tensor.view(torch.uint8).fill_(255)
    reload(loaded, load_file(tmp_path / "layer-0.safetensors"))
    assert_as_at_first()


def modelopt(*algorithms):
    names = (f"model.layers.{layer}.mlp.experts" for layer in range(len(algorithms)))
    layers = {name: {"quant_algo": each} for name, each in zip(names, algorithms, strict=True)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


# The layers' precisions, a `quantization_config` if not the writer's, and the layers' formats.
MIXED = {
    "compressed-tensors": ("nvfp4+mxfp4+fp8-weights", None, "nvfp4 mxfp4 fp8_weight_only"),
    "modelopt": (
        "nvfp4-modelopt+mxfp8-modelopt+modelopt+bf16",
        modelopt("W4A16_NVFP4", "MXFP8", "FP8"),
        "nvfp4 mxfp8 fp8 plain",
    ),
}


@pytest.mark.parametrize("tool", MIXED)
def test_formats_may_differ_by_layer(tool, tmp_path, monkeypatch):
    precision, config, expected = MIXED[tool]
    model = small(precision, layers=len(expected.split()))
    if config:
        monkeypatch.setattr("checkpoints._quantization_config", lambda _: config)
    loaded = load(model, tmp_path)
    for layer, format in enumerate(expected.split()):
        each = dataclasses.replace(loaded, layer=layer)
        assert formats.find(each.block.experts)[0].name == format
        each.check(5)


def test_experts_that_gptq_has_left_alone_are_served_as_they_are(tmp_path):
    model = small("bf16")
    write_sglang_checkpoint(model, tmp_path)
    write_config(model, tmp_path, quantization_config=quantization_config("gptq", [".*"]))
    Loaded.load(model, tmp_path).check(5)


def test_updates_over_ipc_still_ask_which_layers_to_restore():
    question = Repacked._stages_deepgemm_scales.__name__
    assert question in inspect.getsource(WeightUpdater.update_weights_from_ipc)


def test_the_triton_kernels_read_the_repacked_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    load(small("awq", hidden=128, width=128), tmp_path).check(2)


@pytest.mark.parametrize("case", ["gpt-oss", "int4", "nvfp4-modelopt"])
def test_dummy_weights_load(case, tmp_path, caplog):
    caplog.set_level("INFO")
    model = CASES[case][0]
    Loaded.load(model, write_sglang_checkpoint(model, tmp_path), load_format="dummy")
    assert "It serves 1 of 1 MoE layers" in caplog.text


def test_weights_that_a_loader_has_not_finished_are_refused(tmp_path, monkeypatch):
    loaded = load(small("gptq"), tmp_path)
    DefaultModelLoader.restore_weights_before_loading(loaded.module, CPU)
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    with pytest.raises(UnsupportedError, match="use --load-format auto"):
        finish(loaded.module, draft=False)


def test_weight_only_nvfp4_layers_do_not_force_marlin(tmp_path):
    """Nemotron's own check of the arguments rejects any other runner."""
    layers = {"backbone.layers.1.mixer.experts.0.up_proj": {"quant_algo": "W4A16_NVFP4"}}
    config = {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h"}
    config |= {"mlp_hidden_act": "relu2", "hybrid_override_pattern": "*E", "num_hidden_layers": 2}
    config["quantization_config"] = modelopt() | {"quantized_layers": layers}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="require --moe-runner-backend=marlin"):
        server_args(tmp_path, moe_runner_backend="triton")
    arguments = server_args(tmp_path, disable_radix_cache=True)
    assert resolved_view(arguments).moe_runner_backend == "triton"
