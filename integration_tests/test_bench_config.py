"""The reader of config.json, on the fields that real models ship."""

import json

import pytest
from cli_configs import (
    BLOCKS,
    DEEPSEEK,
    GLM,
    GRANITE,
    KIMI,
    LLAMA4,
    MIXTRAL,
    NEMOTRON,
    NEXT,
    QWEN3,
    compressed,
    group,
    quantized,
    write,
)
from transformers import AutoConfig

from metashuffle_plugin.bench.cases import stand_in
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.config import read

MIXED = compressed(group(4, "int", targets=["re:.*attn.*"]), group(targets=["re:.*experts.*"]))


@pytest.mark.parametrize(
    ("config", "tp", "ep", "expected"),
    [
        (LLAMA4 | compressed(group()), 8, 1, (128, 1, 5120, 1024, "fp8-row")),
        (QWEN3, 1, 1, (128, 8, 2048, 768, "bf16")),
        (QWEN3 | MIXED, 8, 4, (32, 8, 2048, 384, "fp8-row")),
        (NEXT | BLOCKS, 2, 1, (512, 10, 2048, 256, "fp8-block")),
        (MIXTRAL | quantized("fp8"), 2, 1, (8, 2, 4096, 7168, "fp8-tensor")),
        (DEEPSEEK | BLOCKS, 8, 1, (256, 8, 7168, 256, "fp8-block")),
        (DEEPSEEK | BLOCKS, 1, 8, (32, 8, 7168, 2048, "fp8-block")),
        (GLM | compressed(group()), 8, 1, (160, 8, 5120, 192, "fp8-row")),
        (KIMI | BLOCKS, 16, 1, (384, 8, 7168, 128, "fp8-block")),
        (GRANITE, 1, 1, (32, 8, 1024, 512, "bf16")),
        (NEMOTRON | {"moe_latent_size": 1024}, 1, 1, (128, 6, 1024, 1856, "bf16")),
    ],
)
def test_one_ranks_share_of_real_models(config, tp, ep, expected, tmp_path):
    case, _ = stand_in(read(write(tmp_path, config), tp, ep))
    assert (case.local, case.top_k, case.hidden, case.width, case.precision) == expected


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("llama4", {}, (16, 1, 8192, "silu")),
        ("ernie4_5_moe", {}, (64, 6, 1536, "silu")),
        ("nemotron_h", {}, (8, 2, 7688, "relu2")),
        (
            "gemma4_text",
            {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
            (128, 8, 704, "gelu_tanh"),
        ),
    ],
)
def test_configs_as_transformers_saves_them(kind, fields, expected, tmp_path):
    AutoConfig.for_model(kind, **fields).save_pretrained(tmp_path)
    model = read(tmp_path)
    assert (model.experts, model.top_k, model.width, model.activation) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf(encoding, tmp_path):
    text = json.dumps(QWEN3, indent=2).replace("\n", "\r\n")
    assert read(write(tmp_path, text.encode(encoding))).width == 768


def test_modelopts_own_file_is_read(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert read(write(tmp_path, QWEN3)).quantization.description == "NVFP4"


@pytest.mark.parametrize(
    ("config", "tp", "ep", "cause"),
    [
        ({"model_type": "llama", "hidden_size": 4096}, 1, 1, "dense"),
        ({"model_type": "new", "expert_count": 8}, 1, 1, "has expert_count, but none of"),
        ({"bos_token_id": 1}, 1, 1, "no model_type"),
        (b'{"hidden_size": 40', 1, 1, "not valid JSON"),
        (b"\xff\xfe\xfd", 1, 1, "not valid JSON"),
        ([1], 1, 1, "must be a JSON object"),
        (QWEN3 | {"hidden_size": "2048"}, 1, 1, "hidden_size must be a positive integer"),
        (QWEN3 | quantized("hqq"), 1, 1, "quantised by 'hqq'"),
        (QWEN3 | quantized("fp8", weight_block_size=128), 1, 1, "two integers"),
        (QWEN3 | compressed(group(), group(4, "int")), 1, 1, "2 quantisation schemes"),
        (QWEN3, 5, 1, "TP 5 does not divide the expert width 768; use TP 1, 2, 4, 8, 16, 32$"),
        (QWEN3, 3, 1, "TP 3 does not divide the 32 attention heads"),
        (QWEN3, 1, 3, "EP 3 does not divide the 128 experts"),
        (GLM, 4, 5, "neither of TP 4 and EP 5"),
        (QWEN3, 0, 1, "--tp must be 1 or more"),
    ],
)
def test_bad_input_is_one_line_with_the_cause(config, tp, ep, cause, tmp_path):
    with pytest.raises(InputError, match=cause) as refusal:
        read(write(tmp_path, config), tp, ep)
    assert "\n" not in str(refusal.value)


def test_the_benchmark_says_what_it_leaves_out(tmp_path):
    case, notes = stand_in(read(write(tmp_path, KIMI | BLOCKS), tp=32))
    assert (case.label, case.block) == ("kimi_k2 fp8-block", 64)
    assert any("shared expert" in note for note in notes)
    assert any("router" in note for note in notes)
