"""Describe how a checkpoint stores its experts, from its `quantization_config`."""

import re
from dataclasses import dataclass
from typing import Any

from metashuffle_plugin.hosts.table import FP8, Scheme
from metashuffle_plugin.input_error import InputError

FIX = "use a BF16 or FP8 checkpoint"


@dataclass(frozen=True)
class Quantization:
    """`method` names the engines' loader. `block` is the rows and columns that share a scale."""

    description: str
    method: str
    scheme: Scheme
    per_channel: bool = False
    block: tuple[int, int] | None = None
    static_activations: bool = False

    @property
    def dtype(self) -> str:
        return str(self.scheme.weights)


def parse(config: dict[str, Any]) -> Quantization:
    """Raises InputError for a scheme that these fields cannot describe."""
    method = "modelopt" if config.get("quant_algo") else str(config.get("quant_method")).lower()
    algorithm = str(config.get("quant_algo") or method).lower()
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    if "fp4" in algorithm or config.get("load_in_4bit"):
        scales = "e4m3" if "nvfp4" in algorithm else "e8m0"
        return Quantization(f"4-bit ({algorithm})", method, Scheme("float4", scales=scales))
    if re.search("int4|w4a|awq", algorithm) or config.get("bits") == 4:
        return Quantization(f"4-bit ({algorithm})", method, Scheme("int4"))
    if config.get("bits") == 8 or config.get("load_in_8bit"):
        return Quantization(f"8-bit integers ({algorithm})", method, Scheme("int8"))
    if method == "fp8":
        block = config.get("weight_block_size")
        static = config.get("activation_scheme") == "static"
        return _fp8(method, "block" if block else "tensor", static, block)
    if algorithm in ("fp8", "fp8_per_channel_per_token"):
        return _fp8(method, "tensor" if algorithm == "fp8" else "channel", algorithm == "fp8")
    raise InputError(f"its weights are quantised by {algorithm!r}, which we cannot read; {FIX}")


def as_object(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} must be a JSON object; correct the file")
    return value


def _compressed_tensors(config: dict[str, Any]) -> Quantization:
    named = as_object(config.get("config_groups"), "config_groups")
    groups = [as_object(group, name) for name, group in named.items()]
    # Attention often has a scheme of its own, beside the one that names the experts.
    of_experts = [group for group in groups if "expert" in str(group.get("targets")).lower()]
    schemes = {_group(group) for group in of_experts or groups}
    if len(schemes) != 1:
        raise InputError(f"its experts have {len(schemes)} quantisation schemes, not one; {FIX}")
    return schemes.pop()


def _group(group: dict[str, Any]) -> Quantization:
    method, weights = "compressed-tensors", as_object(group.get("weights"), "a group's weights")
    bits, kind = weights.get("num_bits"), weights.get("type")
    if (bits, kind) != (8, "float") or not group.get("input_activations"):
        scales = "e4m3" if weights.get("group_size") == 16 else "e8m0"
        scheme = Scheme(f"{kind}{bits}", scales=scales if (kind, bits) == ("float", 4) else "float")
        return Quantization(f"{bits}-bit ({kind})", method, scheme)
    static = not as_object(group["input_activations"], "input_activations").get("dynamic")
    if weights.get("strategy") == "group":
        return _fp8(method, "block", static, [1, weights.get("group_size")])
    return _fp8(method, weights.get("strategy"), static, weights.get("block_structure"))


def _fp8(method: str, strategy: object, static: bool, block: object = None) -> Quantization:
    if strategy in ("tensor", "channel"):
        return Quantization(f"FP8 per {strategy}", method, FP8, strategy == "channel", None, static)
    if strategy != "block":
        raise InputError(f"its FP8 scales are per {strategy}; use tensor, channel or block scales")
    match block:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return Quantization("FP8 per block", method, FP8, False, (rows, columns), static)
    raise InputError(f"its FP8 block must be two integers above 0, not {block!r}; correct the file")
