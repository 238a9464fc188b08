"""Read a model's routed experts from its config.json. It describes them, and judges nothing."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.json_file import read_json
from metashuffle_plugin.models import quantization
from metashuffle_plugin.models.quantization import Quantization, as_object

# The names that models give each field, the more specific ones first.
_EXPERTS = ("n_routed_experts", "moe_num_experts", "num_local_experts", "num_experts")
_TOP_K = ("top_k_experts", "moe_k", "moe_topk", "moe_top_k", "num_experts_per_token")
_WIDTH = ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_SHARED = (
    *("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    *("shared_expert_intermediate_size", "shared_intermediate_size"),
)
_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
_ACTIVATION_NAMES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}

_MAX_SIZE = 2**31


@dataclass(frozen=True)
class ModelExperts:
    """The routed experts. `experts` counts all ranks, and the `local_` sizes one."""

    model_type: str
    experts: int
    top_k: int
    hidden: int
    width: int
    local_experts: int
    local_width: int
    dtype: str
    quantization: Quantization | None
    activation: str
    custom_router: bool
    shared_expert: bool


def read(path: Path, tp: int = 1, ep: int = 1) -> ModelExperts:
    """`path` is a config.json or its folder. Of the `tp` ranks, `ep` hold different experts."""
    path = path / "config.json" if os.path.isdir(path) else path
    config = _load(path)
    # ModelOpt keeps its scheme in a file of its own.
    if os.path.lexists(beside := path.with_name("hf_quant_config.json")):
        config.setdefault("quantization_config", _load(beside).get("quantization"))
    for key in _NESTED * 2:
        if isinstance(inner := config.get(key), dict):
            config = config | {name: value for name, value in inner.items() if value is not None}
    return _describe(config, tp, ep)


def _load(path: Path) -> dict[str, Any]:
    return as_object(read_json(path), f"the top level of {path}")


def _describe(config: dict[str, Any], tp: int, ep: int) -> ModelExperts:
    if not isinstance(model_type := config.get("model_type"), str):
        raise InputError("the file has no model_type; pass a model's config.json")
    if not any(config.get(key) for key in _EXPERTS):
        if unknown := [key for key in config if "expert" in key and config[key]]:
            raise InputError(
                f"{model_type} has {unknown[0]}, but none of {', '.join(_EXPERTS)}; "
                "try its layer with metashuffle bench --shape"
            )
        raise InputError(f"this {model_type} is dense, with no routed experts; pick an MoE model")
    experts, width = _size(config, *_EXPERTS), _size(config, *_WIDTH)
    heads = _size(config, "num_attention_heads") if "num_attention_heads" in config else 0
    shards = _width_shards(experts, width, heads, tp, ep)
    return ModelExperts(
        model_type=model_type,
        experts=experts,
        top_k=_size(config, *_TOP_K, "num_experts_per_tok"),
        hidden=_size(config, "moe_latent_size", "hidden_size"),
        width=width,
        local_experts=experts // ep,
        local_width=width // shards,
        dtype=str(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        quantization=_quantization(config, width // shards if shards > 1 else 0),
        activation=_activation(config),
        custom_router=bool(config.get("n_group")) or config.get("scoring_func") == "sigmoid",
        shared_expert=model_type.startswith("llama4") or any(config.get(key) for key in _SHARED),
    )


def _width_shards(experts: int, width: int, heads: int, tp: int, ep: int) -> int:
    """The pieces into which each expert is cut. More EP than TP implies data parallelism."""

    def one_of(*sizes: int) -> str:
        return ", ".join(str(n) for n in range(1, 33) if all(size % n == 0 for size in sizes))

    for option, size in (("--tp", tp), ("--ep", ep)):
        if size < 1:
            raise InputError(f"{option} must be 1 or more, got {size}")
    if experts % ep:
        raise InputError(f"EP {ep} does not divide the {experts} experts; use {one_of(experts)}")
    if tp % ep and ep % tp:
        raise InputError(f"neither of TP {tp} and EP {ep} divides the other; make them equal")
    shards, fix = max(1, tp // ep), f"use TP {one_of(width * ep, heads)}"
    if width % shards:
        layout = f"TP {tp}" if ep == 1 else f"TP {tp} over EP {ep}"
        raise InputError(f"{layout} does not divide the expert width {width}; {fix}")
    if heads % tp:
        raise InputError(f"TP {tp} does not divide the {heads} attention heads; {fix}")
    return shards


def _quantization(config: dict[str, Any], shard_width: int) -> Quantization | None:
    """Where a shard ends inside a scale block, the engines refine the blocks."""
    fields = config.get("quantization_config") or config.get("compression_config")
    if not fields:
        return None
    scheme = quantization.parse(as_object(fields, "quantization_config"))
    if config.get("expert_dtype") == "fp4":  # DeepSeek-V4 has FP8 in its other layers only.
        return quantization.parse({"quant_method": "fp4"})
    if scheme.block is None:
        return scheme
    rows, columns = scheme.block
    return replace(scheme, block=(math.gcd(rows, shard_width), math.gcd(columns, shard_width)))


def _activation(config: dict[str, Any]) -> str:
    if config["model_type"] == "gpt_oss" or config.get("swiglu_alpha") not in (None, 1):
        return "swigluoai"
    name = str(next((config[key] for key in _ACTIVATION if config.get(key)), "silu"))
    return _ACTIVATION_NAMES.get(name, name)


def _size(config: dict[str, Any], *keys: str) -> int:
    key = next((key for key in keys if config.get(key)), keys[-1])
    value = config.get(key)
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        value = value[0]  # One for each layer.
    if type(value) is not int or not 0 < value < _MAX_SIZE:
        cause = f"{key} must be a positive integer below {_MAX_SIZE:,}, got {value!r}"
        raise InputError(f"{cause}; correct the file")
    return value
