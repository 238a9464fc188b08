"""What `metashuffle check` answers. `test_{vllm,sglang}_check.py` hold it against the adapters."""

import importlib.util
import inspect
import json
import re

import pytest
import served_models
import torch
from check_cases import QUANTIZATIONS, TWENTY, verdict
from cli_configs import (
    BLOCKS,
    DEEPSEEK,
    GPT_OSS,
    KIMI,
    NEMOTRON,
    QWEN3,
    compressed,
    group,
    quantized,
    write,
)
from huggingface_hub.errors import StrictDataclassError
from served_models import CONFIGS
from transformers import CONFIG_MAPPING, AutoConfig
from typer.testing import CliRunner

from metashuffle_plugin.cli import app
from metashuffle_plugin.models.config import describe

QWEN3 = QWEN3 | {"num_hidden_layers": 4}
INT4 = {"quantization_config": QUANTIZATIONS["int4"]}


def stored(name, **changes):
    return QWEN3 | {"quantization_config": QUANTIZATIONS[name] | changes}


def mixed(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return QWEN3 | quantized("modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)


def ask(config, folder, options=""):
    return verdict(write(folder, config), "--engine", "vllm", *options.split())


def text(said):
    return "\n".join([said["summary"], *said["notes"]])


@pytest.mark.parametrize("name", TWENTY)
def test_the_twenty_are_read_as_their_models_build_them(name, tmp_path):
    last = describe(served_models.write(name, tmp_path))[-1]
    assert (last.experts, last.top_k, last.hidden, last.width, last.activation) == TWENTY[name][1:]


SERVED = {
    "fp4-inside": (CONFIGS["DeepSeek-V4.1-Flash"], "", "MXFP4 in groups of 32"),
    "limits": (CONFIGS["Step-3.7-Flash-FP8"], "", "Other layers: top-8 of 288 experts, swiglustep"),
    "padded": (CONFIGS["Qwen3.8-Flash-Next-FP8"], "--tp 8", "128 × 128. .* F=128"),
    "refined": (QWEN3 | BLOCKS, "--tp 4", "64 × 64. .* F=192"),
    "both-splits": (QWEN3 | BLOCKS, "--engine sglang --tp 16 --ep 8", "E=16, D=2048, F=384"),
    "uneven": (DEEPSEEK, "--ep 24", "E=11,"),
    "all2all": (DEEPSEEK, "--ep 16 --all2all deepep_high_throughput", "E=16,"),
    "deepep-spans": (
        QWEN3 | BLOCKS,
        "--engine sglang --tp 16 --all2all deepep",
        "E=8, D=2048, F=768",
    ),
    "ungated": (NEMOTRON, "", "top-6 of 128 experts, relu2, bfloat16"),
    "by-layer": (QWEN3 | {"moe_intermediate_size": [1536, 0, 512]}, "", "(?s)F=1536.*F=512"),
    "attention": (QWEN3 | compressed(group(8, "int", targets=["re:.*self_attn.*"])), "", "bfloat"),
    "kv-cache": (QWEN3 | quantized("compressed-tensors", kv_cache_scheme={"a": 1}), "", "bfloat"),
    "modelopt-kv": (QWEN3 | quantized("modelopt", quant_algo=None), "", "bfloat"),
    "ignored": (stored("w8a8-int8", ignore=["re:.*mlp.experts.*"]), "", "bfloat"),
    "wildcard": (stored("nvfp4-modelopt", exclude_modules=["*.mlp*"]), "", "bfloat"),
    "one-ignored": (stored("nvfp4-modelopt", ignore=["model.layers.0*"]), "", "NVFP4"),
    "others-ignored": (stored("awq", modules_to_not_convert=["gate", "mlp.gate"]), "", "INT4"),
    "mxfp8": (QWEN3 | quantized("mxfp8"), "", "MXFP8"),
    "mixed": (
        mixed({"a.0.experts": "FP8", "a.1.experts.0.w1": "NVFP4", "a.shared_experts": "INT3"}),
        "",
        "(?s)FP8 per tensor.*NVFP4",
    ),
}


@pytest.mark.parametrize(("config", "options", "layer"), SERVED.values(), ids=SERVED)
def test_served(config, options, layer, tmp_path):
    said = ask(config, tmp_path, options)
    assert said["summary"] == "Would be served on a Hopper GPU, by provider triton."
    assert re.search(layer, text(said))
    assert said["notes"][-1] == "Nothing ran: there is no GPU."


@pytest.mark.parametrize("own", [None, {}, {"quant_method": "modelopt"}])
@pytest.mark.parametrize("beside", [{"quantization": {"quant_algo": "FP8"}}, {"quant_algo": "FP8"}])
def test_modelopts_file_is_not_hidden(own, beside, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    assert "FP8 per tensor" in text(ask(QWEN3 | {"quantization_config": own}, tmp_path))


FLOAT16 = QWEN3 | {"dtype": "float16", "torch_dtype": "float16"}
# The config, the options, a part of each blocker, and the options of the fix.
BLOCKED = {
    "e5m2": (QWEN3 | quantized("fp8", fmt="e5m2"), "", ["E5M2"], "BF16.*vllm --tp 1"),
    "w8a8": (stored("w8a8-int8"), "--tp 2", ["INT8 activations"], "BF16.*vllm --tp 2"),
    "act-order": (stored("gptq-act-order"), "", ["act-order"], "It.*sglang --tp 1"),
    "thin-blocks": (
        QWEN3 | quantized("fp8", weight_block_size=[1, 128]),
        "--tp 2",
        ["blocks do not fit"],
        "BF16.*--tp 2",
    ),
    "cut-blocks": (QWEN3 | BLOCKS, "--engine sglang --tp 16", ["width of 48"], "--tp 16 --ep 16"),
    "both-splits": (QWEN3, "--tp 8 --ep 2", ["all 8 ranks"], "vllm --tp 8"),
    "uneven": (DEEPSEEK, "--engine sglang --ep 24", ["EP 24 does not"], "sglang --tp 32"),
    "uneven-all2all": (
        DEEPSEEK,
        "--ep 24 --all2all deepep_high_throughput",
        ["evenly"],
        "--tp 1 --ep 24",
    ),
    "options": (
        KIMI | INT4,
        "--engine sglang --tp 3 --lora --all2all mooncake",
        ["mooncake", "expert width", "attention heads"],
        "sglang --tp 4 --lora",
    ),
    "float16-vllm": (FLOAT16, "--ep 8 --all2all nixl_ep", ["--dtype bfloat16"], "--tp 1 --ep 8"),
    "float16-sglang": (FLOAT16, "--engine sglang --all2all deepep", ["--dtype bfloat16"], "--tp 1"),
    "not-over-deepep": (GPT_OSS, "--engine sglang --all2all deepep", ["over DeepEP"], "--tp 1"),
    "gpt-oss": (GPT_OSS | INT4, "", ["as INT4"], "BF16.*--tp 1"),
    "one-engine": (QWEN3 | {"model_type": "afmoe"}, "--engine sglang", ["past"], "vllm --tp 1"),
    "no-fix": (
        stored("w8a8-int8")
        | {"num_experts": 2048, "num_experts_per_tok": 33, "hidden_act": "mish"},
        "",
        ["INT8 activations", "number of experts", "top_k", "activation is mish"],
        None,
    ),
    "gated-relu2": (QWEN3 | {"hidden_act": "relu2"}, "", ["relu2 with a gate"], None),
    "dense": ({"model_type": "llama", "hidden_size": 64}, "", ["dense"], None),
}


@pytest.mark.parametrize(("config", "options", "causes", "fix"), BLOCKED.values(), ids=BLOCKED)
def test_every_blocker_is_named_with_a_fix_that_is_served(config, options, causes, fix, tmp_path):
    said = ask(config, tmp_path, options)
    assert said["summary"].startswith("Not served: ")
    assert len(said["blockers"]) == len(causes), said["blockers"]
    for cause, blocker in zip(causes, said["blockers"], strict=True):
        assert cause in blocker
        assert blocker in text(said)

    advice = re.search(r"^(.*) would be served with just (.*)\.$", text(said), re.MULTILINE)
    if fix is None:
        assert advice is None
        return
    assert re.search(f"{fix}\\.$", advice[0])
    changed = config | ({"quantization_config": None} if "BF16" in advice[1] else {})
    assert ask(changed, tmp_path, advice[2])["served"]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (QWEN3 | quantized("hqq"), "quantised by 'hqq'"),
        (QWEN3 | {"quantization": {"bits": 4, "group_size": 64}}, "no quant_method"),
        (stored("fp8-block", rotation="hadamard"), "has rotation"),
        (stored("fp8-block", store_dtype="int3"), "store_dtype is 'int3'"),
        (stored("int4", transform_config={"a": 1}), "has transform_config"),
        (QWEN3 | compressed(group(codebook="nf4")), "has codebook"),
        (mixed({"layers.0.experts": "W4A8_AWQ"}), "W4A8_AWQ"),
        (QWEN3 | {"moe_activation_clamp": 3.0}, "moe_activation_clamp"),
        (QWEN3 | {"torch_dtype": "int8", "dtype": None}, "dtype is int8"),
        (QWEN3 | {"model_type": "brand_new"}, "experts of brand_new"),
        (QWEN3 | {"num_experts_per_tok": None}, "none of top_k_experts"),
        ({"model_type": "new", "expert_count": 8}, "has expert_count"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_known_is_never_a_yes(config, cause, tmp_path):
    said = ask(config, tmp_path)
    assert (said["served"], said["blockers"], said["notes"]) == (False, [], [])
    assert re.fullmatch(f"Cannot tell: .*{cause}.*", said["summary"])


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        (stored("int4", ignore=["re:("]), "", "no regular expression"),
        (stored("int4", ignore="lm_head"), "", "ignore must be a list"),
        (stored("gptq", group_size="128"), "", "group_size must be"),
        (stored("fp8-block", weight_block_size=[]), "", "two integers"),
        (QWEN3, "--ep 0", "--ep must be 1 or more"),
        (QWEN3, "--engine other", "'other' is not one of"),
    ],
)
def test_bad_input_alone_exits_with_2(config, options, cause, tmp_path):
    done = CliRunner().invoke(app, ["check", str(write(tmp_path, config)), *options.split()])
    assert done.exit_code == 2
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("inkling2", "do nothing"), ("muse_spark", "norm after"), ("ergo", "apart"), ("dbrx", "MoE")],
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_experts_that_a_config_passes_off_as_plain(kind, cause, engine, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    assert cause in verdict(tmp_path, "--engine", engine)["blockers"][0]


def _transformers_experts(config):
    """The module that Transformers builds for the routed experts, if it is of the usual kind."""
    config = config.get_text_config(decoder=True)
    if isinstance(getattr(config, "moe_intermediate_size", None), list):
        return None
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    if importlib.util.find_spec(name) is None:
        return None
    for title, kind in vars(importlib.import_module(name)).items():
        if re.search(r"(?<!Shared)(?<!Vision)Experts$", title) and "Talker" not in title:
            with torch.device("meta"):
                module = kind(config, *[0] * ("layer_idx" in inspect.signature(kind).parameters))
            return module if hasattr(module, "is_concatenated") else None
    return None


def test_every_moe_config_of_transformers(tmp_path):
    """Each gets a verdict, and a yes describes the experts that Transformers itself builds."""
    answered, compared = [], []
    for kind, config in _moe_configs():
        config.save_pretrained(tmp_path)
        said = verdict(tmp_path, "--engine", "vllm")
        answered.append(kind)
        assert "dense" not in said["summary"], kind
        if not said["served"]:
            continue
        if (module := _transformers_experts(config)) is None:
            continue
        layer, (experts, *sides) = said["layer"], module.down_proj.shape
        sizes = (layer["width"], layer["hidden"])
        assert (experts, *sides[:: 1 if module.is_transposed else -1]) == (layer["experts"], *sizes)
        assert module.has_gate == (layer["activation"] != "relu2"), kind
        assert not getattr(module, "has_post_expert_norm", False), kind
        compared.append(kind)
    assert len(answered) > 100
    assert len(compared) > 50


def _moe_configs():
    for kind in CONFIG_MAPPING:
        try:
            config = CONFIG_MAPPING[kind]()
        except (ImportError, StrictDataclassError, ValueError):  # It has no usable defaults.
            continue
        fields = json.dumps(config.to_dict(), default=str)
        if re.search(r'"\w*(num_\w*|routed_)experts": ([2-9]|\d\d)', fields):
            yield kind, config


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ("--tp 2", "may change the routed experts too"),
        ("--tp 4 --ep 4 --all2all allgather_reducescatter", "may change the routed experts too"),
        ("--tp 4 --ep 4 --all2all nixl_ep", "refused: nixl_ep sends rows without their adapters"),
        ("--ep 3", "refused: vLLM cannot split their 128 over 3 ranks"),
    ],
)
def test_it_says_whether_adapters_may_change_the_experts(options, note, tmp_path):
    assert note in text(ask(QWEN3, tmp_path, f"--lora {options}"))
