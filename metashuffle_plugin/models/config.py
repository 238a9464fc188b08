"""Read a model's routed experts from its config.json. It describes them, and judges nothing."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.json_file import read_json
from metashuffle_plugin.models import activation, families, layers, quantizers, ranks
from metashuffle_plugin.models.experts import ModelExperts
from metashuffle_plugin.models.quantization import Quantization
from metashuffle_plugin.models.unknown import DenseError, UnknownError
from metashuffle_plugin.models.values import as_object, as_size

__all__ = ["ModelExperts", "describe", "read"]

# The names that models give each size, the more specific ones first.
_SIZES = {
    "experts": ("n_routed_experts", "moe_num_experts", "num_local_experts", "num_experts"),
    "top_k": (
        *("top_k_experts", "moe_k", "moe_topk", "moe_top_k"),
        *("num_experts_per_token", "num_experts_per_tok"),
    ),
    "hidden": (
        *("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size"),
        *("d_model", "hidden_size"),
    ),
    "width": (
        *("moe_intermediate_size", "expert_ffn_hidden_size"),
        *("intermediate_size", "ffn_hidden_size"),
    ),
}
_SHARED = (
    *("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "share_expert_dim"),
    *("shared_expert_intermediate_size", "shared_intermediate_size"),
)
_NESTED = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config")
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")


def describe(path: Path) -> list[ModelExperts]:
    """The model's experts, and then each way in which some of its layers differ.

    `path` is a config.json or its folder. Raises DenseError, or UnknownError if a size is missing.
    """
    config = _load(path / "config.json" if os.path.isdir(path) else path)
    if not isinstance(model_type := config.get("model_type"), str):
        raise InputError("the file has no model_type; pass a model's config.json")
    _check_has_experts(config, model_type)
    family = families.find(model_type)
    values: dict[str, list[Any]] = {name: _sizes(config, keys) for name, keys in _SIZES.items()}
    values["activation"] = activation.names(config, family)
    unknown = [f"we do not know what {key} does" for key in activation.unknown_keys(config)]
    try:
        values["quantization"] = [*_quantizations(config, family)] or [None]
    except UnknownError as error:
        values["quantization"], unknown = [None], [str(error), *unknown]

    heads = config.get("num_attention_heads") or config.get("n_heads")
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    first = ModelExperts(
        model_type=model_type,
        **{name: each[0] for name, each in values.items()},
        local_experts=values["experts"][0],
        local_width=values["width"][0],
        dtype=str(dtype).removeprefix("torch."),
        custom_router=bool(config.get("n_group")) or config.get("scoring_func") == "sigmoid",
        shared_expert=model_type.startswith("llama4") or any(config.get(key) for key in _SHARED),
        heads=as_size(heads, "num_attention_heads") if heads else 0,
        unknown=tuple(unknown),
    )
    others = ({name: value} for name, each in values.items() for value in each[1:])
    return [first, *(replace(first, **change) for change in others)]


def read(path: Path, tp: int = 1, ep: int = 1) -> ModelExperts:
    """One rank's share of the first kind of layer. Of `tp` ranks, `ep` hold different experts."""
    fix = "time its layer with metashuffle bench --shape"
    try:
        model, *others = describe(path)
    except UnknownError as error:
        raise InputError(f"{error}; {fix}") from None
    except DenseError as error:
        raise InputError(f"{error}; pick an MoE model") from None
    if model.unknown:
        raise InputError(f"{model.unknown[0]}; {fix}")
    if (count := len({kind.quantization for kind in (model, *others)})) > 1:
        raise InputError(f"its experts have {count} quantisation schemes, not one; {fix}")
    return ranks.even_share(model, tp, ep)


def _load(path: Path) -> dict[str, Any]:
    """The language model's fields, over those of what wraps it."""
    config = as_object(read_json(path), f"the top level of {path}")
    outer = {key: config[key] for key in _QUANTIZATION if config.get(key)}
    for key in _NESTED * 2:
        if isinstance(inner := config.get(key), dict):
            config = config | {
                name: value for name, value in inner.items() if value not in (None, "")
            }
    config |= outer
    # ModelOpt keeps its scheme in a file of its own.
    given = config.get("quantization_config")
    if (not given or given == {"quant_method": "modelopt"}) and os.path.lexists(
        beside := path.with_name("hf_quant_config.json")
    ):
        config["quantization_config"] = as_object(read_json(beside), f"the top level of {beside}")
    return config


def _check_has_experts(config: dict[str, Any], model_type: str) -> None:
    if any(config.get(key) for key in _SIZES["experts"]):
        return
    # Keys of a known kind may be left from a default.
    others = [key for key in config if "expert" in key and config[key]]
    if unknown := [key for key in others if key not in (*_SIZES["top_k"], *_SHARED)]:
        raise UnknownError(
            f"{model_type} has {unknown[0]}, but none of {', '.join(_SIZES['experts'])}"
        )
    raise DenseError(f"this {model_type} is dense, with no routed experts")


def _sizes(config: dict[str, Any], keys: tuple[str, ...]) -> list[int]:
    """The different values of a size that may be given for each layer, with 0 for a dense one."""
    key = next((key for key in keys if config.get(key)), keys[-1])
    if (value := config.get(key)) is None:
        raise UnknownError(f"its config has none of {', '.join(keys)}")
    sizes = [size for size in value if size] if isinstance(value, list) else []
    return list(dict.fromkeys(as_size(size, key) for size in sizes or [value]))


def _quantizations(config: dict[str, Any], family: families.Family | None) -> list[Quantization]:
    if (key := next((key for key in _QUANTIZATION if config.get(key)), None)) is None:
        return []
    fields = as_object(config[key], key)
    if "quantization" in fields:  # ModelOpt's older form.
        fields = as_object(fields["quantization"], "quantization")
    if config.get("expert_dtype") and fields.get("quant_method") == "fp8":
        fields = fields | {"expert_dtype": config["expert_dtype"]}  # DeepSeek-V4 keeps it outside.
    return quantizers.parse(fields, layers.with_experts(config, family.block if family else "mlp"))
