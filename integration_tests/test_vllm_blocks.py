"""vLLM's own MoE blocks, loaded from checkpoints, give the right output on our experts."""

import dataclasses
import gc
import weakref

import pytest
import torch
from checkpoints import Model, write_checkpoint
from vllm_blocks import DEVICE, Loaded, engine_config

pytestmark = pytest.mark.usefixtures("single_rank")

FUSED, GIVEN_IDS = "MetaShuffleRoutedExperts", "MetaShuffleExperts"
LLAMA4 = Model("llama4", top_k=1)
QWEN3 = Model("qwen3")
DEEPSEEK = Model("deepseek")


def load(model, folder, **options):
    return Loaded.load(model, engine_config(write_checkpoint(model, folder), **options))


def case(model, precision, experts_class, *marks):
    model = dataclasses.replace(model, precision=precision)
    return pytest.param(model, experts_class, marks=marks, id=f"{model.family}-{precision}")


@pytest.mark.parametrize(
    ("model", "experts_class"),
    [
        case(LLAMA4, "bf16", FUSED),
        case(LLAMA4, "channel", FUSED),
        case(QWEN3, "bf16", FUSED),
        case(QWEN3, "block", FUSED),
        case(Model("mixtral"), "bf16", FUSED),
        case(DEEPSEEK, "bf16", FUSED),
        case(DEEPSEEK, "block", FUSED),
        # vLLM needs a CUDA kernel of its own to load per-tensor scales.
        case(QWEN3, "static", FUSED, pytest.mark.gpu),
        case(QWEN3, "modelopt", FUSED, pytest.mark.gpu),
    ],
)
def test_block_matches_its_checkpoint(model, experts_class, tmp_path):
    loaded = load(model, tmp_path)
    assert loaded.experts_class == experts_class
    for count in (1, 5, 70):
        x = loaded.tokens(count)
        loaded.assert_right(x, loaded(x))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"quantization": "fp8"}, marks=pytest.mark.gpu, id="per-tensor"),
        pytest.param(
            {"quantization": "online", "quantization_config": {"moe": "fp8_per_block"}},
            id="per-block",
        ),
    ],
)
def test_online_quantization(options, tmp_path):
    loaded = load(QWEN3, tmp_path, **options)
    assert loaded.experts_class == FUSED
    assert loaded.routed_experts.w13_weight.dtype == torch.float8_e4m3fn
    x = loaded.tokens(70)
    loaded.assert_right(x, loaded(x), fp8=True)


@pytest.mark.parametrize(
    "model",
    [dataclasses.replace(LLAMA4, precision="channel"), DEEPSEEK],
    ids=lambda model: model.family,
)
def test_triton_kernels_serve_the_block_and_say_so(model, tmp_path, monkeypatch, vllm_log):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    # A shape of its own, because the provider is announced once for each.
    loaded = load(dataclasses.replace(model, width=128), tmp_path)
    assert any("provider triton" in line for line in vllm_log)
    for count in (2, 20):
        x = loaded.tokens(count)
        loaded.assert_right(x, loaded(x))


@pytest.mark.parametrize(
    "model",
    [LLAMA4, dataclasses.replace(DEEPSEEK, precision="block")],
    ids=lambda model: model.family,
)
def test_vllm_routes_when_it_records_the_routes(model, tmp_path, monkeypatch):
    """Llama 4's weights must scale the input, and DeepSeek's factor the output, each only once."""
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    config = engine_config(write_checkpoint(model, tmp_path))
    config.aux_output_config.enable_return_routed_experts = True
    loaded = Loaded.load(model, config)
    assert loaded.experts_class == GIVEN_IDS
    for count in (2, 20):
        x = loaded.tokens(count)
        loaded.assert_right(x, loaded(x))


def test_padding_rows_give_zeros_and_touch_no_other_row(tmp_path):
    loaded = load(QWEN3, tmp_path)
    x = loaded.tokens(8)
    x[5:] = torch.nan
    output = loaded(x, is_padding=torch.arange(8, device=DEVICE) >= 5)
    loaded.assert_right(x[:5], output[:5])
    assert not output[5:].any()


@pytest.mark.parametrize(
    "model",
    [QWEN3, dataclasses.replace(DEEPSEEK, precision="block")],
    ids=lambda model: model.family,
)
def test_reloaded_weights_are_served_and_no_copy_stays(model, tmp_path):
    loaded = load(model, tmp_path / "first")
    x = loaded.tokens(20)
    loaded(x)

    staged = []
    method = loaded.routed_experts.quant_method
    first = method.moe_kernel.fused_experts._cache.layer
    process = method.process_weights_after_loading
    method.process_weights_after_loading = lambda layer: (
        staged.append(weakref.ref(layer.w13_weight)),
        process(layer),
    )
    second = dataclasses.replace(model, seed=1)
    loaded.reload(second, write_checkpoint(second, tmp_path / "second"))

    gc.collect()
    assert [reference() for reference in staged] == [None]
    loaded.assert_right(x, loaded(x))

    # A captured graph goes on reading the tensors of the layer that was prepared first.
    method.moe_kernel.fused_experts._cache.layer = first
    loaded.assert_right(x, loaded(x))
