"""`metashuffle check` says what the adapter does with vLLM's own layer, built without weights."""

from unittest.mock import Mock

import pytest
import served_models
import torch
from check_cases import QUANTIZATIONS, TWENTY, carrier, quantization_of, verdict
from checkpoints import Model, write_config
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_adapted import expert_lora_on_the_cpu
from vllm_blocks import engine_config

pytestmark = pytest.mark.usefixtures("single_rank")

# What the models' files pass, beyond the sizes.
OPTIONS = {
    "gpt-oss": {"activation": "swigluoai", "has_bias": True},
    "DeepSeek-V4": {"swiglu_limit": 10.0},
    "GLM-5.3": {"swiglu_limit": 10.0},
    "Kimi-K3": {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
    "MiniMax-M3": {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1}
    | {"swiglu_limit": 7.0},
    "Nemotron": {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
}
# vLLM picks these loaders by the model's type.
LOADERS = {"gpt-oss": "gpt_oss_mxfp4", "DeepSeek-V4": "deepseek_v4_fp8"}


def of(name, table):
    return next((value for start, value in table.items() if name.startswith(start)), None)


def build(config, quantization, *sizes, **options):
    options |= {"quant_config": quantization, "params_dtype": torch.bfloat16}
    with set_current_vllm_config(config), torch.device("meta"):
        layer = FusedMoEFactory(*sizes, prefix="model.layers.0.mlp.experts", **options)
    return layer.routed_experts


@pytest.mark.parametrize("name", TWENTY)
def test_the_twenty_are_served_as_check_says(name, tmp_path, monkeypatch):
    experts, fields = TWENTY[name], quantization_of(name)
    if experts.activation == "relu2":  # vLLM builds experts without a gate only for a GPU.
        as_gpu = Mock(wraps=current_platform, is_cuda_alike=lambda: True)
        monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.current_platform", as_gpu)
    if loader := of(name, LOADERS):
        config = engine_config(carrier(tmp_path, None))
        quantization = get_quantization_config(loader).from_config(fields)
    else:
        config = engine_config(carrier(tmp_path, fields, served_models.HF_QUANT_CONFIGS.get(name)))
        quantization = config.quant_config
    options = {"activation": experts.activation} | (of(name, OPTIONS) or {})
    folder = served_models.write(name, tmp_path / "real")
    for tp in (1, 8):
        config.compilation_config.static_forward_context.clear()
        layer = build(config, quantization, *experts[1:5], tp_size=tp, **options)
        said = verdict(folder, "--engine", "vllm", "--tp", tp)
        assert layer.metashuffle_format.name == experts.format
        assert said["served"], said["summary"]
        assert said["layer"]["local_width"] == layer.moe_config.intermediate_size_per_partition


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_check_says_yes_to_the_formats_that_start(name, tp, tmp_path, monkeypatch):
    as_hopper = Mock(wraps=current_platform, is_cuda=lambda: True)
    as_hopper.get_device_capability = lambda: DeviceCapability(9, 0)
    for loader in ("moe_wna16", "modelopt"):  # Some of their methods ask for a GPU.
        module = f"vllm.model_executor.layers.quantization.{loader}"
        monkeypatch.setattr(f"{module}.current_platform", as_hopper)
    said = verdict(carrier(tmp_path, QUANTIZATIONS[name]), "--engine", "vllm", "--tp", tp)
    try:
        config = engine_config(tmp_path)
        build(config, config.quant_config, 8, 2, 256, 256, tp_size=tp)
        failure = None
    except (AssertionError, ValueError) as error:  # Ours, or vLLM's own.
        failure = error
    assert not said["doubts"]
    assert said["served"] == (failure is None), (said["summary"], failure)


def refuses_expert_adapters(folder, *options):
    notes = verdict(folder, "--engine", "vllm", "--lora", *options)["notes"]
    return "routed experts are refused" in notes[-1]


@pytest.mark.parametrize(("precision", "tp"), [("block", 4), ("block", 8), ("bf16", 8)])
def test_check_says_which_shards_take_adapters(precision, tp, tmp_path):
    model, heads = Model("qwen3", precision, width=640), {"num_attention_heads": 8}
    config = engine_config(write_config(model, tmp_path, **heads), enable_lora=True)
    with expert_lora_on_the_cpu():
        layer = build(config, config.quant_config, 8, 2, 256, 640, tp_size=tp)
    assert refuses_expert_adapters(tmp_path, "--tp", tp) == bool(layer.metashuffle_lora_obstacle)


@pytest.mark.parametrize(("tp", "dp"), [(1, 4), (2, 2), (4, 1)])
def test_check_says_which_ranks_split_sequences_without_their_adapters(tp, dp, tmp_path):
    sizes = {"tensor_parallel_size": tp, "data_parallel_size": dp}
    config = engine_config(carrier(tmp_path, None), enable_expert_parallel=True, **sizes)
    splits = config.parallel_config.use_sequence_parallel_moe
    assert refuses_expert_adapters(tmp_path, "--tp", tp, "--ep", tp * dp) == splits
