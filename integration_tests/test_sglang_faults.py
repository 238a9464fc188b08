"""Faults that other kernels' 4-bit loaders have had, by known values. On the CPU.

Each layer has one expert, whose input is all ones. Its tensors take SGLang's own way from a
checkpoint, once for each rank of a tensor-parallel group.
"""

import pytest
import sglang_blocks
import torch
from quantized_checkpoints import quantization_config, words
from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import get_quantization_config

from metashuffle_plugin.fallback import UnsupportedError

HIDDEN = 128
FP8 = torch.float8_e4m3fn
ONE, SIX = 2, 7  # In e2m1.


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), torch.no_grad():
        yield


def shard(method, config, width, ranks=1, rank=0, ep=1, **attributes):
    config = get_quantization_config(method).from_config(config | {"packed_modules_mapping": {}})
    vars(config).update(attributes)
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_tp_group", "moe_ep_group"))
    sizes = {"tp_size": ranks, "attn_tp_size": ranks, "moe_tp_size": ranks // ep, "moe_ep_size": ep}
    place = dict.fromkeys(("tp_rank", "attn_tp_rank", "moe_tp_rank"), rank)
    with runtime_context.get_parallel().override(**sizes, **place, **groups):
        options = {"quant_config": config, "params_dtype": torch.bfloat16, "prefix": "experts"}
        return FusedMoE(ep, HIDDEN, width, layer_id=0, top_k=1, **options)


def summed_output(method, config, width, projections, ranks=1):
    total = 0
    for rank in range(ranks):
        layer = shard(method, config, width, ranks, rank)
        for shard_id, tensors in zip(("w1", "w3", "w2"), projections, strict=True):
            for suffix, tensor in tensors.items():
                name = f"{'w2' if shard_id == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, name, shard_id=shard_id, expert_id=0)
        layer.quant_method.process_weights_after_loading(layer)
        routes = StandardTopKOutput(torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.int32), None)
        total += layer(torch.ones(1, HIDDEN, dtype=torch.bfloat16), routes).float()
    return total.unique().tolist()


def integers(pack, width, hidden_value, groups=1, zero=8):
    """Gate and up, such that the gate is 32 and every hidden value is `hidden_value`."""
    codes, shape = torch.full((width, HIDDEN), zero + 1), (width, groups)
    scales = (32 / HIDDEN, hidden_value / 32 / HIDDEN)
    return [pack(codes, torch.full(shape, scale)) for scale in scales]


def gptq(codes, scales, g_idx=None):
    g_idx = torch.zeros(codes.shape[1]) if g_idx is None else g_idx
    return {"qweight": words(codes).T, "scales": scales.T, "g_idx": g_idx.int()}


def compressed(codes, scales, g_idx=None):
    g_idx = torch.zeros(codes.shape[1]) if g_idx is None else g_idx
    return {"weight_packed": words(codes), "weight_scale": scales, "weight_g_idx": g_idx.int()}


def compressed_config(**weights):
    config = quantization_config("int4", [])
    group = config["config_groups"]["group_0"]
    group["weights"] = group["weights"] | weights
    return config


ACT_ORDER = {
    "gptq_marlin": (quantization_config("gptq", []) | {"desc_act": True}, gptq),
    "compressed-tensors": (compressed_config(group_size=128, actorder="group"), compressed),
}


@pytest.mark.parametrize("method", ACT_ORDER)
def test_act_order_under_tensor_parallelism(method):
    config, pack = ACT_ORDER[method]
    scales = torch.tensor([1.0, 3.0]).repeat(HIDDEN, 1)
    down = pack(torch.full((HIDDEN, 256), 11), scales, torch.arange(256) % 2)
    assert summed_output(method, config, 256, [*integers(pack, 256, 0.5), down], ranks=2) == [768]
    # Only the first rank has weights here, so that a scale chosen by position would show.
    codes = torch.tensor([11, 8]).repeat_interleave(128).repeat(HIDDEN, 1)
    down = pack(codes, scales, torch.arange(256) % 2)
    assert summed_output(method, config, 256, [*integers(pack, 256, 0.5), down], ranks=2) == [384]


def test_awq_zero_points_under_tensor_parallelism():
    def awq(codes, scales, zeros=(8,)):
        zeros, order = torch.tensor(zeros).expand_as(scales), (0, 2, 4, 6, 1, 3, 5, 7)
        packed = {"qweight": words(codes.T, order=order), "qzeros": words(zeros.T, order=order)}
        return packed | {"scales": scales.T}

    down = awq(torch.full((HIDDEN, 256), 9), torch.full((HIDDEN, 2), 0.5), zeros=(3, 12))
    projections, config = [*integers(awq, 256, 1), down], quantization_config("awq", [])
    assert summed_output("awq_marlin", config, 256, projections, ranks=2) == [192]


@pytest.mark.parametrize(("code", "expected"), [(0, -96), (15, 84)])
def test_the_offset_of_int4(code, expected):
    down = compressed(torch.full((HIDDEN, 32), code), torch.full((HIDDEN, 1), 0.375))
    projections = [*integers(compressed, 32, 1, groups=4), down]
    assert summed_output("compressed-tensors", compressed_config(), 32, projections) == [expected]


def nvfp4(method, rows, inner, code, count, scale=1.0, overall=1.0):
    """Each row has `count` weights of that code, and then zeros."""
    codes = torch.where(torch.arange(inner) < count, code, 0).repeat(rows, 1)
    packed, scales = words(codes).view(torch.uint8), torch.full((rows, inner // 16), scale).to(FP8)
    if method == "modelopt_fp4":
        return {"weight": packed, "weight_scale": scales, "weight_scale_2": torch.tensor(overall)}
    divisor = torch.tensor(1 / overall)
    return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}


NVFP4 = {
    "modelopt_fp4": quantization_config("nvfp4-modelopt", []),
    "compressed-tensors": quantization_config("nvfp4-a16", []),
}


@pytest.mark.parametrize("method", NVFP4)
def test_gate_and_up_keep_their_own_global_scales(method):
    gate, up = (nvfp4(method, 32, HIDDEN, ONE, 16, overall=scale) for scale in (2.0, 0.25))
    down = nvfp4(method, HIDDEN, 32, ONE, 1)
    assert summed_output(method, NVFP4[method], 32, [gate, up, down]) == [128]


@pytest.mark.parametrize("method", NVFP4)
def test_a_subnormal_block_scale_is_kept(method):
    gate, up = (nvfp4(method, 32, HIDDEN, ONE, 16, overall=scale) for scale in (2.0, 2.0**-9))
    down = nvfp4(method, HIDDEN, 32, SIX, 16, scale=2.0**-9)
    assert summed_output(method, NVFP4[method], 32, [gate, up, down]) == [0.1875]


BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# SGLang's name for the method, its config, a width that two ranks cut, and what SGLang adds.
CUT = {
    "mxfp4": ("mxfp4", quantization_config("mxfp4-native", []), 96, {}),
    "mxfp4-as-deepseek-v4": ("fp8", BLOCK_FP8, 96, {"is_fp4_experts": True}),
    "nvfp4": ("modelopt_fp4", NVFP4["modelopt_fp4"], 48, {}),
    "int4": ("compressed-tensors", compressed_config(), 96, {}),
    "gptq": ("gptq_marlin", quantization_config("gptq", []), 384, {}),
}


@pytest.mark.parametrize("case", CUT)
def test_a_shard_that_cuts_a_group_is_refused_with_a_fix_that_works(case):
    method, config, width, attributes = CUT[case]
    with pytest.raises(UnsupportedError, match=r"cuts a group of .*; raise --ep-size"):
        shard(method, config, width, ranks=2, **attributes)
    assert shard(method, config, width, ranks=2, ep=2, **attributes).metashuffle


def test_groups_that_the_kernels_lack_are_refused_before_loading():
    with pytest.raises(UnsupportedError, match="256 of its weights share a scale"):
        shard("compressed-tensors", compressed_config(group_size=256), 256)
    with pytest.raises(UnsupportedError, match="256"):
        shard("fp8", BLOCK_FP8 | {"weight_block_size": [256, 256]}, 256)


@pytest.mark.parametrize("case", ["mxfp4", "gptq"])
def test_a_refused_layer_is_left_to_the_runner_that_its_format_needs(case, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    layer = shard(*CUT[case][:3], ranks=2)
    assert layer.metashuffle is None
    assert layer.runner_backend.is_marlin()
