"""Read how a checkpoint stores its experts from its `quantization_config`."""

from dataclasses import dataclass
from typing import Any

from metashuffle_plugin.input_error import InputError

FIX = "use a BF16 or FP8 checkpoint"

_FP8 = "float8_e4m3fn"
_FP4 = "float4_e2m1fn_x2"


@dataclass(frozen=True)
class Quantization:
    """`dtype` names a torch dtype. `block` is the rows and columns that share an FP8 scale."""

    description: str
    dtype: str
    per_channel: bool = False
    block: tuple[int, int] | None = None
    static_activations: bool = False


def parse(config: dict[str, Any]) -> Quantization:
    """Raises InputError for a scheme that these fields cannot describe."""
    method = str(config.get("quant_method")).lower()
    algorithm = str(config.get("quant_algo") or method).lower()
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    if "fp4" in algorithm or config.get("load_in_4bit"):
        return Quantization(f"4-bit ({algorithm})", _FP4)
    if "int4" in algorithm or "w4a" in algorithm or "awq" in algorithm or config.get("bits") == 4:
        return Quantization(f"4-bit ({algorithm})", "int4")
    if config.get("bits") == 8 or config.get("load_in_8bit"):
        return Quantization(f"8-bit integers ({algorithm})", "int8")
    if method == "fp8":
        block = config.get("weight_block_size")
        static = config.get("activation_scheme") == "static"
        return _fp8("block" if block else "tensor", static, block)
    if algorithm == "fp8":  # ModelOpt
        return _fp8("tensor", True)
    if algorithm == "fp8_per_channel_per_token":
        return _fp8("channel", False)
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
    weights = as_object(group.get("weights"), "a config group's weights")
    bits, kind = weights.get("num_bits"), weights.get("type")
    if bits == 4:
        return Quantization(f"4-bit ({kind})", _FP4 if kind == "float" else "int4")
    if (bits, kind) == (8, "int"):
        return Quantization("8-bit integers", "int8")
    if (bits, kind) != (8, "float"):
        raise InputError(f"its weights are {bits}-bit ({kind}), which we cannot read; {FIX}")
    if not group.get("input_activations"):
        raise InputError(f"its weights are FP8 but its activations are not; {FIX} with both")
    static = not as_object(group["input_activations"], "input_activations").get("dynamic")
    if weights.get("strategy") == "group":
        return _fp8("block", static, [1, weights.get("group_size")])
    return _fp8(weights.get("strategy"), static, weights.get("block_structure"))


def _fp8(strategy: object, static: bool, block: object = None) -> Quantization:
    if strategy in ("tensor", "channel"):
        return Quantization(f"FP8 per {strategy}", _FP8, strategy == "channel", None, static)
    if strategy != "block":
        raise InputError(f"its FP8 scales are per {strategy}; use tensor, channel or block scales")
    match block:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return Quantization("FP8 per block", _FP8, False, (rows, columns), static)
    raise InputError(f"its FP8 block must be two integers above 0, not {block!r}; correct the file")
