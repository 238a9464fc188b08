"""What `metashuffle check` and both adapters are asked alike."""

import json
from typing import NamedTuple
from unittest.mock import patch

import quantized_checkpoints as packed
import served_models
from checkpoints import Model, write_config
from cli_configs import BLOCKS, compressed, group, quantized
from typer.testing import CliRunner

from metashuffle_plugin.cli import app


class Experts(NamedTuple):
    """A model's experts as its code builds them, in the last layer."""

    format: str
    experts: int
    top_k: int
    hidden: int
    width: int
    activation: str = "silu"


TWENTY = {
    "DeepSeek-V4.1-Flash": Experts("mxfp4", 384, 6, 5120, 2304),
    "DeepSeek-V4-Flash": Experts("mxfp4", 256, 6, 4096, 2048),
    "DeepSeek-V4-Pro": Experts("mxfp4", 384, 6, 7168, 3072),
    "MiMo-V2.6-Flash": Experts("mxfp4", 256, 8, 4096, 2048),
    "gpt-oss-120b": Experts("mxfp4", 128, 4, 2880, 2880, "swigluoai"),
    "gpt-oss-20b": Experts("mxfp4", 32, 4, 2880, 2880, "swigluoai"),
    "Kimi-K3": Experts("mxfp4", 896, 16, 3584, 3072, "situ"),
    "Kimi-K2.5": Experts("int4", 384, 8, 7168, 2048),
    "MiniMax-M3": Experts("plain", 128, 4, 6144, 3072, "swigluoai"),
    "Step-3.7-Flash-FP8": Experts("fp8", 288, 8, 4096, 1280, "swiglustep"),
    "Nemotron-3-Super-FP8": Experts("fp8", 512, 22, 1024, 2688, "relu2"),
    "GLM-5.3-Flash": Experts("fp8", 288, 8, 4096, 2048),
    "GLM-5.2-FP8": Experts("fp8", 256, 8, 6144, 2048),
    "DeepSeek-V3.2": Experts("fp8", 256, 8, 7168, 2048),
    "MiniMax-M2.7": Experts("fp8", 256, 8, 3072, 1536),
    "Qwen3.8-Flash-Next-FP8": Experts("fp8", 512, 10, 2560, 640),
    "Qwen3.5-397B-FP8": Experts("fp8", 512, 10, 4096, 1024),
    "Qwen3.5-35B-A3B": Experts("plain", 256, 8, 2048, 512),
    "Qwen3-30B-A3B": Experts("plain", 128, 8, 2048, 768),
    "Gemma-4-26B-A4B": Experts("plain", 128, 8, 2816, 704, "gelu_tanh"),
}


def _weight_only(bits, kind, strategy, **more):
    scheme = group(bits, kind, strategy, symmetric=True, **more) | {"input_activations": None}
    return compressed(scheme)["quantization_config"] | {"format": "pack-quantized"}


def _with_rows(scheme, kind, packing):
    rows = {"num_bits": 8, "type": kind, "strategy": "token", "dynamic": True}
    fields = compressed(scheme | {"input_activations": rows})["quantization_config"]
    return fields | {"format": packing}


# For Qwen3's layer with D = F = 256, which TP 4 cuts to 64.
QUANTIZATIONS = {name: packed.quantization_config(name, ["lm_head"]) for name in packed.PACKINGS}
QUANTIZATIONS |= {
    "fp8-block": BLOCKS["quantization_config"],
    "fp8-block-256": BLOCKS["quantization_config"] | {"weight_block_size": [256, 256]},
    "fp8-tensor": quantized("fp8", activation_scheme="static")["quantization_config"],
    "fp8-channel": _with_rows(group(), "float", "float-quantized"),
    "fp8-compressed-block": _with_rows(
        group(strategy="block", block_structure=[128, 128]), "float", "float-quantized"
    ),
    "w8a8-int8": _with_rows(group(8, "int"), "int", "int-quantized"),
    "int4-in-256": _weight_only(4, "int", "group", group_size=256),
    "int4-act-order": _weight_only(4, "int", "group", group_size=32, actorder="group"),
    "int4-mixed": QUANTIZATIONS["int4"] | {"format": "mixed-precision"},
    "int4-ignored": QUANTIZATIONS["int4"] | {"ignore": ["re:.*experts.*"]},
    "gptq-act-order": QUANTIZATIONS["gptq"] | {"desc_act": True},
    "gptq-zeros": QUANTIZATIONS["gptq"] | {"sym": False},
    "gptq-ignored": QUANTIZATIONS["gptq"] | {"dynamic": {"-:.*experts.*": {}}},
}


def quantization_of(name):
    config = served_models.CONFIGS[name]
    found = config.get("text_config", {}).get("quantization_config")
    return config.get("quantization_config") or found


def carrier(folder, fields, beside=None):
    """A small Qwen3, from which an engine builds its quantisation config."""
    overrides = {"quantization_config": fields} if fields else {}
    write_config(Model("qwen3"), folder, **overrides)
    if beside:
        (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    return folder


def verdict(folder, *options):
    """Without a GPU in sight, since on one `check` would go on to time the layer."""
    arguments = ["check", str(folder), "--json", *map(str, options)]
    with patch("torch.cuda.is_available", return_value=False):
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code != 2, done.output
    found = json.loads(done.stdout)
    assert done.exit_code == (not found["served"])
    return found
