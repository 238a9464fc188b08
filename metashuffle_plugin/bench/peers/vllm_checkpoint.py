"""Weights as vLLM holds them once a checkpoint is loaded, before any kernel repacks them."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn.functional import pad

import metashuffle_kernels as ms
from metashuffle_kernels.weights import format_of, projections
from metashuffle_plugin import layouts
from metashuffle_plugin.bench.cases import Case


def loaded(case: Case, weights: ms.ExpertWeights, config: Any) -> Any:
    """A module with what the conversions read of vLLM's `RoutedExperts`.

    The tensors have the names of gpt-oss for MXFP4, ModelOpt for NVFP4 and compressed-tensors for
    the rest. 4-bit ones are copies, since their conversions may work in place.
    """
    module: Any = torch.nn.Module()
    module.layer_name, module.params_dtype = "experts", torch.bfloat16
    module.num_experts, module.hidden_size = case.local, case.hidden
    module.intermediate_size_per_partition = case.width
    module.moe_config, module.activation = config, config.activation
    module.weight_block_size = weights.block_shape and list(weights.block_shape)
    for each in projections(weights):
        tensors = {
            "weight_packed" if weights.format == "int4" else "weight": each.data,
            "weight_scale": each.scale,
            "weight_scale_2": each.global_scale,
            "weight_zero_point": each.zero,
            "bias": each.bias,
        }
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if each.name == "w13" and case.activation == "swigluoai" and tensor.ndim > 1:
                tensor = layouts.INTERLEAVED.to_checkpoint(tensor)
            if name == "weight_packed":
                tensor = layouts.PACKED_INT4.to_checkpoint(tensor)
            if name == "weight_zero_point":
                tensor = layouts.PACKED_ZEROS.to_checkpoint(tensor)
            if case.stored.bits == 4:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            setattr(module, f"{each.name}_{name}", torch.nn.Parameter(tensor, requires_grad=False))
    return module


def both(module: Any, name: str) -> list[torch.Tensor | None]:
    """The tensor of this name of w13, and that of w2."""
    return [getattr(module, f"{prefix}_{name}", None) for prefix in ("w13", "w2")]


def quantization_config(case: Case) -> dict[str, Any]:
    stored = case.stored
    if stored.format == "mxfp4":
        return {"quant_method": "mxfp4"}
    if stored.format == "nvfp4":
        return {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "type": "int",
        "num_bits": 4,
        "strategy": "group" if stored.group else "channel",
        "group_size": stored.group or None,
        "symmetric": not stored.zero_points,
    }


def widened(weights: ms.ExpertWeights, case: Case) -> ms.ExpertWeights:
    """BF16 or MXFP4 weights, filled up with zeros to the sizes of a larger case."""
    tensors: dict[str, Any] = {}
    for each, rows, inner in zip(
        projections(weights), (case.width, case.hidden), (case.hidden, case.width), strict=True
    ):
        for name, tensor, shape in (
            (each.name, each.data, (rows, inner // format_of(weights).PACKING)),
            (f"{each.name}_scale", each.scale, (rows, case.stored.groups(inner))),
            (f"{each.name}_bias", each.bias, (rows,)),
        ):
            if tensor is not None:
                tensors[name] = _grown(tensor.unflatten(1, (each.parts, -1)), shape).flatten(1, 2)
    return replace(weights, **tensors)


def _grown(tensor: torch.Tensor, last_sizes: tuple[int, ...]) -> torch.Tensor:
    missing = (new - old for new, old in zip(last_sizes[::-1], tensor.shape[::-1], strict=False))
    return pad(tensor, [side for count in missing for side in (0, count)])
