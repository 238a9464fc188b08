"""The reader of config.json, on the fields that real models ship."""

import json

import pytest

from metashuffle_plugin.bench import model_config, selection
from metashuffle_plugin.bench.cases import BenchError


def moe(kind, experts_key, experts, top_k, hidden, **more):
    sizes = {experts_key: experts, "num_experts_per_tok": top_k, "hidden_size": hidden}
    return {"model_type": kind, **sizes, **more}


def compressed(bits=8, kind="float", strategy="channel"):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy}
    groups = {"group_0": {"weights": weights, "input_activations": {"dynamic": True}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


def quantized(method, **more):
    return {"quantization_config": {"quant_method": method, **more}}


BLOCKS = quantized("fp8", weight_block_size=[128, 128])
LLAMA4 = {
    "model_type": "llama4",
    "text_config": moe("llama4_text", "num_local_experts", 128, 1, 5120, intermediate_size=8192),
}
QWEN3 = moe(
    "qwen3_moe", "num_experts", 128, 8, 2048, intermediate_size=6144, moe_intermediate_size=768
)
NEXT = moe("qwen3_next", "num_experts", 512, 10, 2048, moe_intermediate_size=512)
MIXTRAL = moe("mixtral", "num_local_experts", 8, 2, 4096, intermediate_size=14336)
DEEPSEEK = moe(
    "deepseek_v3", "n_routed_experts", 256, 8, 7168, moe_intermediate_size=2048, n_group=8
)
GLM = moe("glm4_moe", "n_routed_experts", 160, 8, 5120, moe_intermediate_size=1536)
KIMI = DEEPSEEK | {"model_type": "kimi_k2", "n_routed_experts": 384, "n_shared_experts": 1}
GRANITE = moe("granitemoe", "num_local_experts", 32, 8, 1024, intermediate_size=512)


def write(folder, config):
    content = config if isinstance(config, bytes) else json.dumps(config).encode()
    (folder / "config.json").write_bytes(content)
    return folder


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (LLAMA4 | compressed(), 8, (128, 1, 5120, 1024, "fp8-row")),
        (QWEN3, 1, (128, 8, 2048, 768, "bf16")),
        (NEXT | BLOCKS, 2, (512, 10, 2048, 256, "fp8-block")),
        (MIXTRAL | quantized("fp8"), 2, (8, 2, 4096, 7168, "fp8-tensor")),
        (DEEPSEEK | BLOCKS, 8, (256, 8, 7168, 256, "fp8-block")),
        (GLM | compressed(), 8, (160, 8, 5120, 192, "fp8-row")),
        (KIMI | BLOCKS, 16, (384, 8, 7168, 128, "fp8-block")),
        (GRANITE, 1, (32, 8, 1024, 512, "bf16")),
    ],
)
def test_real_models(config, tp, expected, tmp_path):
    model = model_config.read(write(tmp_path, config), tp)
    assert (model.experts, model.top_k, model.hidden, model.width, model.precision) == expected


def test_a_byte_order_mark_and_crlf(tmp_path):
    text = json.dumps(QWEN3, indent=2).replace("\n", "\r\n")
    assert model_config.read(write(tmp_path, text.encode("utf-8-sig"))).width == 768


@pytest.mark.parametrize(
    ("config", "tp", "cause"),
    [
        ({"model_type": "llama", "hidden_size": 4096}, 1, "dense"),
        (b'{"hidden_size": 40', 1, "not valid JSON"),
        (b"\xff\xfe\xfd", 1, "not valid JSON"),
        ([1], 1, "must be a JSON object"),
        (QWEN3 | {"hidden_size": "2048"}, 1, "hidden_size must be a positive integer"),
        (QWEN3 | quantized("mxfp4"), 1, "4-bit"),
        (QWEN3 | quantized("gptq", bits=4), 1, "4-bit"),
        (QWEN3 | quantized("modelopt", quant_algo="NVFP4"), 1, "4-bit"),
        (KIMI | compressed(4, "int", "group"), 1, "4-bit"),
        (QWEN3 | {"hidden_act": "gelu"}, 1, "gelu"),
        (QWEN3, 5, "TP 5 does not divide the expert width 768"),
        (QWEN3, 0, "TP 0"),
    ],
)
def test_a_refusal_is_one_line_with_the_cause(config, tp, cause, tmp_path):
    with pytest.raises(BenchError, match=cause) as refusal:
        model_config.read(write(tmp_path, config), tp)
    assert "\n" not in str(refusal.value)


def test_the_benchmark_says_what_it_leaves_out(tmp_path):
    (case,), notes = selection.select(None, write(tmp_path, KIMI | BLOCKS), 32, None, None)
    assert (case.label, case.block) == ("kimi_k2-tp32 fp8-block", 64)
    assert any("shared expert" in note for note in notes)
    assert any("grouped router" in note for note in notes)
