"""Read the `quantization_config` of compressed-tensors, which has a scheme for each group."""

import re
from dataclasses import replace
from typing import Any

from metashuffle_plugin.hosts.table import Scheme
from metashuffle_plugin.models.layers import Layer
from metashuffle_plugin.models.quantization import Quantization
from metashuffle_plugin.models.unknown import UnknownError
from metashuffle_plugin.models.values import as_block, as_names, as_object, as_size, check_keys

KEYS = "config_groups format quantization_status global_compression_ratio version"
_WEIGHT_KEYS = """type num_bits strategy group_size block_structure symmetric actorder scale_dtype
    zp_dtype observer observer_kwargs"""
# The engines take a target of any of these classes to mean their experts.
_CLASSES = {"Linear", "FusedMoE", "RoutedExperts"}


def read(fields: dict[str, Any], layers: list[Layer]) -> list[Quantization]:
    """A group that names a layer's experts goes before one that names their class."""
    named = as_object(fields.get("config_groups") or {}, "config_groups")
    groups = {name: as_object(group, name) for name, group in named.items()}
    targets = {name: as_names(group.get("targets"), "targets") for name, group in groups.items()}
    by_class = [name for name in groups if _CLASSES.intersection(targets[name])]
    used: dict[str, None] = {}
    for layer in layers:
        used |= dict.fromkeys(
            [name for name in groups if layer.is_among(targets[name])] or by_class
        )
    # Experts under names that we did not expect.
    mentioned = (name for name in groups if re.search("(?i)(?<!shared_)expert", str(targets[name])))
    found = [_group(groups[name]) for name in used or mentioned if groups[name].get("weights")]
    return [replace(each, mixed=fields.get("format") == "mixed-precision") for each in found]


def _group(group: dict[str, Any]) -> Quantization:
    check_keys(group, "config group", "targets format weights input_activations")
    weights = as_object(group["weights"], "a config group's weights")
    inputs = as_object(group.get("input_activations") or {}, "input_activations")
    check_keys(weights, "config group", _WEIGHT_KEYS)
    size, number = weights.get("group_size"), _number(weights)
    strategy = weights.get("strategy") or ("group" if size not in (None, -1) else "channel")
    block = None
    if strategy in ("group", "tensor_group"):
        block = 1, as_size(size, "group_size")
    elif strategy == "block":
        block = as_block(weights.get("block_structure"))
    elif strategy not in ("tensor", "channel"):
        raise UnknownError(f"its scales are per {strategy}, which we cannot read")

    scales = "float"
    if strategy == "tensor_group":
        scales = "e4m3"
    elif str(weights.get("scale_dtype")).endswith("uint8") or (number, size) == ("float4", 32):
        scales = "e8m0"
    scheme = Scheme(
        number,
        _number(inputs) if inputs else None,
        scales,
        symmetric=bool(weights.get("symmetric", True)),
        act_order=weights.get("actorder") in (True, "group", "dynamic"),
    )
    static = bool(inputs) and not inputs.get("dynamic")
    return Quantization("compressed-tensors", scheme, block, strategy == "channel", static)


def _number(numbers: dict[str, Any]) -> str:
    return f"{numbers.get('type', 'int')}{numbers.get('num_bits', 8)}"
