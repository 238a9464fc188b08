"""Read each quantiser's `quantization_config`, as the engines' loaders do."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from metashuffle_plugin.hosts.table import FP8, Scheme
from metashuffle_plugin.models import compressed_tensors
from metashuffle_plugin.models.layers import Layer
from metashuffle_plugin.models.quantization import Quantization
from metashuffle_plugin.models.unknown import UnknownError
from metashuffle_plugin.models.values import as_block, as_names, as_object, as_size, check_keys

Fields = dict[str, Any]

_MXFP4 = Scheme("float4", None, "e8m0")
_MXFP8 = Scheme("float8", "float8", "e8m0")
_MODELOPT = {
    "FP8": Quantization("modelopt", FP8, static_activations=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization("modelopt", FP8, per_channel=True),
    "MXFP8": Quantization("modelopt", _MXFP8, (1, 32)),
    "NVFP4": Quantization("modelopt", Scheme("float4", "float4", "e4m3"), (1, 16)),
    "W4A16_NVFP4": Quantization("modelopt", Scheme("float4", None, "e4m3"), (1, 16)),
}
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_EVERYWHERE = "quant_method producer kv_cache_scheme kv_cache_quant_algo"


class _Quantizer(NamedTuple):
    read: Callable[[Fields, list[Layer]], list[Quantization]]
    keys: str  # Those that `read` heeds, or that do not bear on how the experts are stored.


def parse(fields: Fields, layers: list[Layer]) -> list[Quantization]:
    """The ways in which the experts of these layers are quantised, which may be none."""
    method = str(fields.get("quant_method") or "modelopt" * ("quant_algo" in fields)).lower()
    if not method:
        raise UnknownError("its quantization_config has no quant_method")
    if method not in _QUANTIZERS:
        raise UnknownError(f"its weights are quantised by {method!r}, which we cannot read")
    read, keys = _QUANTIZERS[method]
    ignored = [name for key in _IGNORE_LISTS for name in as_names(fields.get(key), key)]
    left = [layer for layer in layers if not layer.is_among(ignored)]
    found = read(fields, left) if left else []
    check_keys(fields, "quantization_config", " ".join((keys, _EVERYWHERE, *_IGNORE_LISTS)))
    return list(dict.fromkeys(found))


def _fp8(fields: Fields, layers: list[Layer]) -> list[Quantization]:
    """The config of a model whose other layers are FP8 may set its experts apart."""
    if algorithm := fields.get("moe_quant_algo"):
        return [_algorithm(algorithm, None)]
    keys = ("routed_experts_quant_method", "store_dtype", "expert_dtype")
    key = next((key for key in keys if fields.get(key) not in (None, "fp8")), None)
    if key is not None:
        if fields[key] not in ("fp4", "mxfp4"):
            raise UnknownError(f"its {key} is {fields[key]!r}, which we cannot read")
        return [Quantization("fp8", _MXFP4, (1, 32))]
    layout = str(fields.get("fmt") or "e4m3").removeprefix("float8_")
    scheme = FP8 if layout in ("e4m3", "e4m3fn") else Scheme(f"float8 ({layout})")
    if (scaling := fields.get("activation_scheme")) not in (None, "static", "dynamic"):
        raise UnknownError(f"its activation_scheme is {scaling!r}, which we cannot read")
    given = fields.get("weight_block_size")
    block = None if given is None else as_block(given)
    return [Quantization("fp8", scheme, block, static_activations=scaling == "static")]


def _mx(method: str, scheme: Scheme) -> Callable[[Fields, list[Layer]], list[Quantization]]:
    return lambda fields, layers: [Quantization(method, scheme, (1, 32))]


def _modelopt(fields: Fields, layers: list[Layer]) -> list[Quantization]:
    if "quant_algo" not in fields:
        raise UnknownError("its ModelOpt config has no quant_algo")
    if not (algorithm := fields["quant_algo"]):  # Only the KV cache is quantised.
        return []
    if str(algorithm).upper() != "MIXED_PRECISION":
        return [_algorithm(algorithm, fields.get("group_size"))]
    modules = as_object(fields.get("quantized_layers"), "quantized_layers")
    of_experts = (name for name in modules if re.search(r"\bexperts\b|\bmoe($|\.\w+_proj)", name))
    entries = (fields | as_object(modules[name], name) for name in of_experts)
    used = (_algorithm(entry["quant_algo"], entry.get("group_size")) for entry in entries)
    return [replace(each, mixed=True) for each in dict.fromkeys(used)]


def _algorithm(name: object, group: object) -> Quantization:
    if name == "INT8_PB_WO":
        return Quantization("modelopt", Scheme("int8"), (1, as_size(group, "group_size")))
    if (found := _MODELOPT.get(str(name).upper())) is None:
        raise UnknownError(f"its experts are quantised by ModelOpt's {name}, which we cannot read")
    return found


def _awq(fields: Fields, layers: list[Layer]) -> list[Quantization]:
    if (packing := str(fields.get("version") or fields.get("format") or "gemm")).lower() != "gemm":
        raise UnknownError(f"its AWQ weights are packed for {packing}, which we cannot read")
    spelled = {"bits": fields.get("w_bit"), "group_size": fields.get("q_group_size")} | fields
    return [_integers("awq", spelled, symmetric=not fields.get("zero_point", True))]


def _gptq(fields: Fields, layers: list[Layer]) -> list[Quantization]:
    """In `dynamic`, a layer's first rule leaves it out ("-:"), or changes its fields."""
    rules, found = as_object(fields.get("dynamic") or {}, "dynamic"), []
    for layer in layers:
        fitting = (rule for rule in rules if layer.is_among(["re:" + re.sub("^[-+]:", "", rule)]))
        rule = next(fitting, None)
        if rule is None or not rule.startswith("-:"):
            own = fields if rule is None else fields | as_object(rules[rule], rule)
            symmetric = bool(own.get("sym", True))  # The engines' GPTQ loaders take no other.
            method = "gptq" if symmetric else "asymmetric gptq"
            found.append(_integers(method, own, symmetric=symmetric))
    return found


def _integers(method: str, fields: Fields, *, symmetric: bool) -> Quantization:
    group = fields.get("group_size")
    block = None if group == -1 else (1, as_size(group, "group_size"))
    number, scattered = f"int{as_size(fields.get('bits'), 'bits')}", fields.get("desc_act")
    scheme = Scheme(number, symmetric=symmetric, act_order=bool(block and scattered))
    return Quantization(method, scheme, block, per_channel=block is None)


_MODELOPT_KEYS = "quant_algo group_size config_groups quantized_layers"
_QUANTIZERS = {
    "compressed-tensors": _Quantizer(compressed_tensors.read, compressed_tensors.KEYS),
    "fp8": _Quantizer(
        _fp8,
        f"""activation_scheme weight_block_size fmt scale_fmt expert_dtype store_dtype
        routed_experts_quant_method moe_quant_algo mxfp4_block_size modules_to_convert
        {_MODELOPT_KEYS}""",
    ),
    "mxfp4": _Quantizer(_mx("mxfp4", _MXFP4), ""),
    "mxfp8": _Quantizer(_mx("mxfp8", _MXFP8), "activation_scheme weight_block_size"),
    **dict.fromkeys(
        ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
        _Quantizer(_modelopt, _MODELOPT_KEYS),
    ),
    "awq": _Quantizer(
        _awq,
        """bits w_bit group_size q_group_size zero_point version format checkpoint_format backend
        exllama_config fuse_max_seq_len modules_to_fuse do_fuse lm_head meta pack_dtype""",
    ),
    "gptq": _Quantizer(
        _gptq,
        """bits group_size sym desc_act dynamic lm_head checkpoint_format format pack_dtype meta
        damp_percent damp_auto_increment static_groups true_sequential act_group_aware dataset
        model_name_or_path model_file_base_name use_exllama exllama_config batch_size backend
        cache_block_outputs model_seqlen block_name_to_quantize use_cuda_fp16 tokenizer""",
    ),
}
