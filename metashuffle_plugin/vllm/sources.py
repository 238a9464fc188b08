"""vLLM's methods that load 4-bit and weight-only experts, and what each leaves on a layer.

We keep a method as the loader, and take over from there: see `decoding.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from metashuffle_plugin import layouts
from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.hosts.table import PLAIN, Scheme


class Part(NamedTuple):
    """The parameters `w13_NAME` and `w2_NAME`, and the way to our layout if they are in another."""

    name: str
    to_ours: layouts.Conversion | None = None


class Stored(NamedTuple):
    scheme: Scheme
    group: int  # The weights that share a scale, or 0 for a whole channel.
    codes: Part = Part("weight")
    scales: Part | None = Part("weight_scale")
    zeros: Part | None = None
    global_scales: Part | None = None
    whole_groups: bool = False  # Under TP, a rank gets whole groups and the last one padding.


class Source(NamedTuple):
    methods: tuple[str, ...]  # By exact name, since a subclass may load or compute otherwise.
    read: Callable[[Any], Stored]
    oracle: str | None  # Where the method asks for a kernel, under vLLM's quantization package.


def _mxfp4(method: Any) -> Stored:
    quantized = getattr(method, "activation_key", None) is not None
    codes = Part("weight_packed" if "Compressed" in method.method_name else "weight")
    scheme = Scheme("float4", "float8" if quantized else None, "e8m0")
    return Stored(scheme, 32, codes, whole_groups=method.method_name == "GptOssMxfp4MoEMethod")


def _mxfp8(method: Any) -> Stored:
    return Stored(Scheme("float8", "float8", "e8m0"), 32)


def _nvfp4_scheme(method: Any) -> Scheme:
    return Scheme("float4", None if method.use_a16 else "float4", "e4m3")


def _gate_and_up(scales: torch.Tensor) -> torch.Tensor:
    """A checkpoint that fuses gate and up has one global scale, and the second stays zero."""
    return scales.where(scales != 0, scales[:, :1]) if scales.ndim == 2 else scales


def _modelopt_nvfp4(method: Any) -> Stored:
    overall = Part("weight_scale_2", _gate_and_up)
    return Stored(_nvfp4_scheme(method), method.quant_config.group_size, global_scales=overall)


def _compressed_nvfp4(method: Any) -> Stored:
    overall = Part("weight_global_scale", lambda divisors: 1 / _gate_and_up(divisors))
    return Stored(_nvfp4_scheme(method), 16, Part("weight_packed"), global_scales=overall)


def _compressed_integers(method: Any) -> Stored:
    numbers = method.weight_quant
    if numbers.actorder == "group":
        raise UnsupportedError(
            "vLLM does not load the group indices of its activation order; "
            'use a checkpoint whose actorder is "weight" or null'
        )
    layout = layouts.PACKED_INT4 if numbers.num_bits == 4 else layouts.PACKED_INT8
    return Stored(
        Scheme(f"{numbers.type}{numbers.num_bits}", symmetric=numbers.symmetric),
        max(method.group_size, 0),
        Part("weight_packed", layout.to_ours),
        zeros=None
        if numbers.symmetric
        else Part("weight_zero_point", layouts.PACKED_ZEROS.to_ours),
    )


def _modelopt_int8(method: Any) -> Stored:
    codes = Part("weight", layouts.PACKED_INT8.to_ours)  # Its loader has packed them.
    return Stored(Scheme("int8"), method.weight_format.group_size, codes)


def _awq(method: Any) -> Stored:
    config = method.quant_config
    return Stored(
        Scheme("int4", symmetric=not config.zero_point),
        config.group_size,
        Part("qweight", layouts.AWQ_INT4.to_ours),
        Part("scales", layouts.TRANSPOSED.to_ours),
        Part("qzeros", layouts.AWQ_ZEROS.to_ours) if config.zero_point else None,
    )


def _gptq(method: Any) -> Stored:
    """vLLM itself turns away GPTQ with an activation order, or with zero points."""
    config = method.quant_config
    layout = layouts.GPTQ_INT4 if config.weight_bits == 4 else layouts.GPTQ_INT8
    return Stored(
        Scheme(f"int{config.weight_bits}"),
        max(config.group_size, 0),
        Part("qweight", layout.to_ours),
        Part("scales", layouts.TRANSPOSED.to_ours),
    )


def _wna16(method: Any) -> Stored:
    """vLLM's way with AWQ and GPTQ where TP cuts a group: it halves the groups until they fit."""
    config, layer = method.quant_config, method.moe
    if config.has_zp and layer.use_ep:
        raise UnsupportedError(
            "vLLM's moe_wna16 misplaces zero points under expert parallelism; "
            "drop --quantization moe_wna16 or --enable-expert-parallel"
        )
    group = max(config.group_size, 0)
    while group > 32 and (
        layer.intermediate_size_per_partition % group or layer.hidden_dim % group
    ):
        group //= 2
    return Stored(
        Scheme(f"int{config.weight_bits}", symmetric=not config.has_zp),
        group,
        Part("qweight", layouts.PACKED_INT8.to_ours if config.weight_bits == 8 else None),
        Part("scales"),
        Part("qzeros", layouts.PACKED_ZEROS.to_ours) if config.has_zp else None,
    )


_COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"

MXFP4 = (
    Source(("GptOssMxfp4MoEMethod",), _mxfp4, "mxfp4.select_mxfp4_moe_backend"),
    Source(
        ("Mxfp4MoEMethod", "MarlinMxfp4MoEMethod", "CompressedTensorsW4A8Mxfp4MoEMethod"),
        _mxfp4,
        "mxfp4.select_deepseek_v4_mxfp4_moe_backend",
    ),
    Source(("CompressedTensorsW4A4Mxfp4MoEMethod",), _mxfp4, None),
)
MXFP8 = (
    Source(("ModelOptMxFp8FusedMoE",), _mxfp8, "modelopt.select_mxfp8_moe_backend"),
    Source(
        ("CompressedTensorsW8A8Mxfp8MoEMethod",),
        _mxfp8,
        f"{_COMPRESSED}_w8a8_mxfp8.select_mxfp8_moe_backend",
    ),
)
NVFP4 = (
    Source(("ModelOptNvFp4FusedMoE",), _modelopt_nvfp4, "modelopt.select_nvfp4_moe_backend"),
    Source(
        ("CompressedTensorsW4A4Nvfp4MoEMethod",),
        _compressed_nvfp4,
        f"{_COMPRESSED}_w4a4_nvfp4.select_nvfp4_moe_backend",
    ),
)
INTEGERS = (
    Source(
        ("CompressedTensorsWNA16MoEMethod",),
        _compressed_integers,
        f"{_COMPRESSED}_wna16.select_wna16_moe_backend",
    ),
    Source(("ModelOptInt8PbWoMoEMethod",), _modelopt_int8, "modelopt.select_wna16_moe_backend"),
    Source(("AutoAWQMoEMethod",), _awq, "auto_awq.select_wna16_moe_backend"),
    Source(("AutoGPTQMoEMethod",), _gptq, "auto_gptq.select_wna16_moe_backend"),
    Source(("MoeWNA16Method",), _wna16, "moe_wna16.select_wna16_moe_backend"),
)
# Unquantized experts need us as well if their gate and up are interleaved.
UNQUANTIZED = Stored(PLAIN, 0, scales=None)
