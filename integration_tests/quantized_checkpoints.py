"""Expert matrices as the 4-bit and weight-only checkpoints store them, for any engine.

compressed-tensors does all the quantising, and packs its own formats. The other tools are not
installed, so their packings are written out here.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

Tensors = dict[str, torch.Tensor]

_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}


class Packing(NamedTuple):
    weights: dict  # compressed-tensors' description of the numbers
    format: str  # and its name for their packing
    config: dict | None = None  # another tool's `quantization_config`
    ignore_key: str = "ignore"
    repack: Callable[[Tensors, Tensors], Tensors] | None = None  # from (packed, plain) to its own
    inputs: dict | None = None  # what the checkpoint says of its activations


def _integers(bits: int, group: int | None, symmetric: bool = True) -> dict:
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy}


def words(codes: torch.Tensor, bits: int = 4, order: tuple[int, ...] | None = None) -> torch.Tensor:
    """Unsigned codes along the last dimension in int32s, of which `order` starts at the low end."""
    order = order or tuple(range(32 // bits))
    parts = (codes[..., i :: len(order)].long() << bits * place for place, i in enumerate(order))
    return sum(parts).to(torch.int32)


def _awq(packed: Tensors, plain: Tensors) -> Tensors:
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {
        "qweight": words(plain["codes"].T + 8, order=order),
        "qzeros": words(plain["zeros"].T + 8, order=order),
        "scales": plain["scales"].T.half(),
    }


def _gptq(bits: int, packed: Tensors, plain: Tensors) -> Tensors:
    half, (_, inner) = 1 << bits - 1, plain["codes"].shape
    return {
        "qweight": words(plain["codes"] + half, bits).T,
        "qzeros": words(plain["zeros"].T + half - 1, bits),
        "scales": plain["scales"].T.half(),
        "g_idx": torch.arange(inner, dtype=torch.int32) // (inner // plain["scales"].shape[1]),
    }


def _modelopt_nvfp4(packed: Tensors, plain: Tensors) -> Tensors:
    return {
        "weight": packed["weight_packed"],
        "weight_scale": packed["weight_scale"],
        "weight_scale_2": 1 / packed["weight_global_scale"][0],
        "input_scale": 1 / packed["input_global_scale"][0],
    }


def _modelopt_int8(packed: Tensors, plain: Tensors) -> Tensors:
    return {"weight": plain["codes"].to(torch.int8), "weight_scale": packed["weight_scale"]}


def _renamed_codes(packed: Tensors, plain: Tensors) -> Tensors:
    return {"weight": packed["weight_packed"], "weight_scale": packed["weight_scale"]}


def _gptq_packing(bits: int, group: int | None) -> Packing:
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1}
    config |= {"sym": True, "desc_act": False, "checkpoint_format": "gptq"}
    repack = functools.partial(_gptq, bits)
    return Packing(_integers(bits, group), "pack-quantized", config, "dynamic", repack)


_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_FP4_INPUTS = _NVFP4 | {"dynamic": "local"}
PACKINGS = {
    "int4": Packing(_integers(4, 32), "pack-quantized"),  # Kimi K2.x
    "int4-zeros": Packing(_integers(4, 128, symmetric=False), "pack-quantized"),
    "int4-channel": Packing(_integers(4, None), "pack-quantized"),
    "int8": Packing(_integers(8, 128), "pack-quantized"),
    "int8-channel": Packing(_integers(8, None), "pack-quantized"),
    "fp8-weights": Packing(
        {"num_bits": 8, "type": "float", "strategy": "channel"}, "float-quantized"
    ),
    "awq": Packing(
        _integers(4, 128, False), "pack-quantized", _AWQ, "modules_to_not_convert", _awq
    ),
    "gptq": _gptq_packing(4, 128),
    "gptq-channel": _gptq_packing(4, None),
    "gptq-int8": _gptq_packing(8, 128),
    "mxfp4": Packing(_MX | {"num_bits": 4}, "mxfp4-pack-quantized"),  # Kimi-K3
    # As gpt-oss, DeepSeek V4 and MiMo have them, apart from their names.
    "mxfp4-native": Packing(
        _MX | {"num_bits": 4},
        "mxfp4-pack-quantized",
        {"quant_method": "mxfp4"},
        "modules_to_not_convert",
        _renamed_codes,
    ),
    "nvfp4": Packing(_NVFP4, "nvfp4-pack-quantized", inputs=_FP4_INPUTS),
    "nvfp4-a16": Packing(_NVFP4, "nvfp4-pack-quantized"),
    "nvfp4-modelopt": Packing(
        _NVFP4,
        "nvfp4-pack-quantized",
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
        repack=_modelopt_nvfp4,
        inputs=_FP4_INPUTS,
    ),
    "int8-modelopt": Packing(
        _integers(8, 128),
        "pack-quantized",
        {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO", "group_size": 128},
        repack=_modelopt_int8,
    ),
    "mxfp8": Packing(
        _MX | {"num_bits": 8}, "mxfp8-quantized", inputs=_MX | {"num_bits": 8, "dynamic": True}
    ),
    "mxfp8-modelopt": Packing(
        _MX | {"num_bits": 8},
        "mxfp8-quantized",
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
    ),
}


def quantization_config(name: str, unquantized: list[str]) -> dict:
    """For a checkpoint in which all linear modules but those named are packed this way."""
    packing = PACKINGS[name]
    if packing.ignore_key == "dynamic":
        return packing.config | {"dynamic": {f"-:{module}$": {} for module in unquantized}}
    config = packing.config or {
        "quant_method": "compressed-tensors",
        "format": packing.format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": config_group(name, ["Linear"])},
    }
    return config | {packing.ignore_key: unquantized}


def config_group(name: str, targets: list[str]) -> dict:
    packing = PACKINGS[name]
    numbers = {"weights": packing.weights, "input_activations": packing.inputs}
    return {"targets": targets, "format": packing.format, **numbers}


def pack(name: str, matrices: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    """Quantise one projection of all experts, [E, N, K].

    Returns the checkpoint's tensors by their last name, each with E as its first dimension, and
    the matrices that they stand for, in float32.
    """
    packed, values = zip(*(_pack_matrix(name, matrix) for matrix in matrices), strict=True)
    stacked = {suffix: torch.stack([each[suffix] for each in packed]) for suffix in packed[0]}
    return stacked, torch.stack(values)


def _pack_matrix(name: str, matrix: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    packing = PACKINGS[name]
    scheme = QuantizationScheme(**config_group(name, ["Linear"]))
    numbers, weight = scheme.weights, matrix.float()
    state, overall = {"weight": weight}, None
    if numbers.strategy == "tensor_group":
        overall = state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        state |= {"input_global_scale": torch.full_like(overall, 300.0)} if packing.inputs else {}
    groups = weight.unflatten(1, (-1, numbers.group_size or weight.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), numbers, overall)
    if numbers.scale_dtype is None:
        scales = scales.bfloat16().float()
    state |= {"weight_scale": scales, "weight_zero_point": zeros}
    values = fake_quantize(weight, scales, zeros, numbers, global_scale=overall)

    packed = BaseCompressor.get_value_from_registry(packing.format).compress(state, scheme)
    if numbers.scale_dtype is None:
        packed["weight_scale"] = scales.bfloat16()
    if packing.repack:
        steps = (values.view_as(groups) / scales[:, :, None]).round() + zeros.float()[:, :, None]
        plain = {"codes": steps.flatten(1).int(), "zeros": zeros.int(), "scales": scales}
        packed = packing.repack(packed, plain)
    return {suffix: tensor.contiguous() for suffix, tensor in packed.items()}, values


def gpt_oss_tensors(gate: Tensors, up: Tensors, down: Tensors) -> Tensors:
    """Three projections, in "mxfp4-native" or plain and each with a "bias", by gpt-oss's names."""
    gate_up = {name: torch.stack((gate[name], up[name]), 2).flatten(1, 2) for name in gate}
    tensors = {}
    for name, each in (("gate_up_proj", gate_up), ("down_proj", down)):
        tensors[f"{name}_bias"] = each["bias"]
        if "weight_scale" in each:
            tensors[f"{name}_blocks"] = each["weight"].unflatten(2, (-1, 16))
            tensors[f"{name}_scales"] = each["weight_scale"]
        else:
            tensors[name] = each["weight"].mT
    return tensors
