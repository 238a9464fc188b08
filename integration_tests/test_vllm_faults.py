"""Faults that users of other 4-bit kernels have hit, through vLLM's own loaders.

Those that need two ranks are in test_vllm_ranks.py.
"""

import pytest
import torch
from checkpoints import Model, write_config
from quantized_checkpoints import quantization_config
from vllm_blocks import bare_layer, engine_config
from vllm_exact import HIDDEN, awq_with_two_zero_points, first_output, nibbles

pytestmark = pytest.mark.usefixtures("single_rank")

WIDTH = 32
FP4_ONE, FP4_SIX = 2, 7


def configure(precision, folder, **overrides):
    return engine_config(write_config(Model("qwen3", precision), folder, **overrides))


def test_awq_subtracts_each_groups_own_zero_point(tmp_path):
    assert awq_with_two_zero_points(configure("awq", tmp_path)) == 192


@pytest.mark.parametrize(("code", "expected"), [(0, -96), (15, 84)])
def test_int4_codes_are_offset_by_eight(code, expected, tmp_path):
    def matrix(code, scale, rows=WIDTH, inner=HIDDEN):
        scales = torch.full((rows, inner // 32), scale)
        return {"weight_packed": nibbles(code, rows, inner), "weight_scale": scales}

    shards = {"w1": matrix(9, 32.0), "w3": matrix(9, 1 / 32)}
    down = matrix(code, 0.375, HIDDEN, WIDTH)
    assert first_output(configure("int4", tmp_path), WIDTH, 1, **shards, w2=down) == expected


def nvfp4(precision, overall, code=FP4_ONE, scale=1.0, rows=WIDTH, inner=HIDDEN, used=None):
    """Only the first `used` weights of each row are not zero."""
    codes = nibbles(code, rows, inner, torch.uint8)
    codes[:, (used or inner) // 2 :] = 0
    scales = {"weight_scale": torch.full((rows, inner // 16), scale).to(torch.float8_e4m3fn)}
    if precision == "nvfp4-modelopt":
        return scales | {"weight": codes, "weight_scale_2": torch.tensor(overall)}
    return scales | {"weight_packed": codes, "weight_global_scale": torch.tensor([1 / overall])}


both_nvfp4 = pytest.mark.parametrize("precision", ["nvfp4", "nvfp4-modelopt"])


@both_nvfp4
def test_nvfp4_gate_and_up_keep_their_own_global_scales(precision, tmp_path):
    shards = {"w1": nvfp4(precision, 2.0), "w3": nvfp4(precision, 0.25)}
    down = nvfp4(precision, 0.5, rows=HIDDEN, inner=WIDTH, used=2)
    assert first_output(configure(precision, tmp_path), WIDTH, 16, **shards, w2=down) == 128


def test_nvfp4_with_one_global_scale_for_gate_and_up(tmp_path):
    """vLLM loads the scale of a fused `gate_up_proj`, as in Llama 4, into the gate's place only."""
    precision = "nvfp4-modelopt"
    shards = {"w1": nvfp4(precision, 2.0), "w3": nvfp4(precision, 2.0)}
    del shards["w3"]["weight_scale_2"]
    down = nvfp4(precision, 0.5, rows=HIDDEN, inner=WIDTH, used=2)
    assert first_output(configure(precision, tmp_path), WIDTH, 16, **shards, w2=down) == 1024


@both_nvfp4
def test_nvfp4s_subnormal_block_scale_is_not_flushed(precision, tmp_path):
    shards = {"w1": nvfp4(precision, 32.0), "w3": nvfp4(precision, 1 / 32)}
    down = nvfp4(precision, 1.0, FP4_SIX, 2.0**-9, HIDDEN, WIDTH, used=16)
    assert first_output(configure(precision, tmp_path), WIDTH, 1, **shards, w2=down) == 0.1875


def test_gptq_with_an_activation_order_does_not_start(tmp_path):
    """When this fails, vLLM loads group indices again, and `sources.py` must read them."""
    quantization = quantization_config("gptq", []) | {"desc_act": True}
    with pytest.raises(ValueError, match=r"desc_act=True\) is no longer supported"):
        configure("gptq", tmp_path, quantization_config=quantization)


def test_compressed_tensors_with_an_activation_order_does_not_start(tmp_path):
    quantization = quantization_config("int4", [])
    group = quantization["config_groups"]["group_0"]
    group["weights"] = group["weights"] | {"actorder": "group"}

    def start():
        config = configure("int4", tmp_path, quantization_config=quantization)
        bare_layer(config, quant_config=config.quant_config)

    with pytest.raises(ValueError, match="actorder"):
        start()
