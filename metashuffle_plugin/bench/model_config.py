"""Read the shape and precision of a model's routed experts from its config.json."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metashuffle_plugin.bench.cases import BenchError

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts")
_SHARED = ("n_shared_experts", "shared_expert_intermediate_size", "shared_intermediate_size")
_FOUR_BIT = re.compile(r"fp4|int4|w4a|awq")
_SERVED = "use a BF16 or FP8 checkpoint"


@dataclass(frozen=True)
class ModelExperts:
    """The routed experts on one tensor-parallel rank. `precision` is one of `cases.PRECISIONS`."""

    model_type: str
    experts: int
    top_k: int
    hidden: int
    width: int
    precision: str
    dtype: str
    static_activations: bool
    grouped_router: bool
    shared_expert: bool


def read(path: Path, tp: int = 1) -> ModelExperts:
    """`path` is a config.json or its folder. Raises BenchError if we cannot run the model."""
    path = path / "config.json" if path.is_dir() else path
    try:
        outer = json.loads(path.read_bytes())  # From bytes, so that a byte-order mark is skipped.
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}; check the path") from None
    except ValueError as error:
        raise BenchError(f"{path} is not valid JSON ({error}); fetch it again") from None
    try:
        config = _object(outer, "the top level")
        return _describe(config | _object(config.get("text_config") or {}, "text_config"), tp)
    except BenchError as error:
        raise BenchError(f"{path}: {error}") from None


def _describe(config: dict[str, Any], tp: int) -> ModelExperts:
    model_type = str(config.get("model_type", "model"))
    if not any(config.get(key) for key in _EXPERTS):
        raise BenchError(f"this {model_type} is dense, with no routed experts; pick an MoE model")
    quantization = _object(config.get("quantization_config") or {}, "quantization_config")
    precision, static = _precision(quantization)
    activation = "clamped SwiGLU" if model_type == "gpt_oss" else config.get("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise BenchError(f"its experts use {activation}; pick a model with plain SwiGLU")
    width = _size(config, "moe_intermediate_size", "intermediate_size")
    if tp < 1 or width % tp:
        sizes = ", ".join(str(size) for size in range(1, 17) if width % size == 0)
        raise BenchError(f"TP {tp} does not divide the expert width {width}; use one of {sizes}")
    return ModelExperts(
        model_type=model_type,
        experts=_size(config, *_EXPERTS),
        top_k=_size(config, "num_experts_per_tok"),
        hidden=_size(config, "hidden_size"),
        width=width // tp,
        precision=precision,
        dtype=str(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        static_activations=static,
        grouped_router=bool(config.get("n_group")),
        shared_expert=model_type.startswith("llama4") or any(config.get(key) for key in _SHARED),
    )


def _precision(quantization: dict[str, Any]) -> tuple[str, bool]:
    """The precision, and whether the activations' scales are static."""
    if not quantization:
        return "bf16", False
    method = str(quantization.get("quant_method"))
    algorithm = str(quantization.get("quant_algo", method)).lower()
    if _FOUR_BIT.search(algorithm) or quantization.get("bits") == 4:
        raise BenchError(f"its weights are 4-bit ({algorithm}); {_SERVED}")
    if method == "fp8":
        block = quantization.get("weight_block_size")
        static = quantization.get("activation_scheme") == "static"
        return _blocks(block) if block else "fp8-tensor", static
    if method == "modelopt" and algorithm == "fp8":
        return "fp8-tensor", True
    if method == "fbgemm_fp8":
        return "fp8-row", False
    if method == "compressed-tensors":
        groups = _object(quantization.get("config_groups"), "config_groups").values()
        schemes = {_compressed(_object(group, "each of config_groups")) for group in groups}
        if len(schemes) == 1:
            return schemes.pop()
        raise BenchError(f"it has {len(schemes)} quantisation schemes, not one; {_SERVED}")
    raise BenchError(f"its weights are quantised by {algorithm}; {_SERVED}")


def _compressed(group: dict[str, Any]) -> tuple[str, bool]:
    weights = _object(group.get("weights"), "a config group's weights")
    bits, kind, strategy = (weights.get(key) for key in ("num_bits", "type", "strategy"))
    if (bits, kind) != (8, "float"):
        raise BenchError(f"its weights are {bits}-bit ({kind}); {_SERVED}")
    if not group.get("input_activations"):
        raise BenchError(f"its weights are FP8 but its activations are not; {_SERVED}")
    static = not _object(group["input_activations"], "input_activations").get("dynamic")
    if strategy == "block":
        return _blocks(weights.get("block_structure")), static
    if strategy in ("tensor", "channel"):
        return "fp8-tensor" if strategy == "tensor" else "fp8-row", static
    raise BenchError(f"its FP8 scales are per {strategy}; use tensor, channel or block scales")


def _blocks(shape: object) -> str:
    if shape != [128, 128]:
        raise BenchError(f"its FP8 blocks are {shape}; use a checkpoint with [128, 128]")
    return "fp8-block"


def _size(config: dict[str, Any], *keys: str) -> int:
    key = next((key for key in keys if config.get(key)), keys[-1])
    if type(value := config.get(key)) is not int or value < 1:
        raise BenchError(f"{key} must be a positive integer, got {value!r}; correct the file")
    return value


def _object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BenchError(f"{name} must be a JSON object; correct the file")
    return value
