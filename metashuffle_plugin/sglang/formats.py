"""The weight formats and activations that we serve in SGLang. It imports without SGLang."""

import copy
from typing import Any

import torch

import metashuffle_kernels as ms
from metashuffle_plugin import layouts
from metashuffle_plugin.hosts.table import FP8, PLAIN, Format, Scheme, Table
from metashuffle_plugin.layouts import TRANSPOSED, Layout
from metashuffle_plugin.sglang import loaders
from metashuffle_plugin.sglang.loaders import Loader, Part

ALL_TO_ALL = ("none", "deepep")
ONLY_BFLOAT16 = ("deepep",)
NO_ALL_TO_ALL = "drop --moe-a2a-backend, since --ep-size works without it"

# Types whose code in SGLang we have read for DeepEP. Some others have no path for it, or lose their
# scaling factor there: they leave it to the runner, and no runner applies it to DeepEP's rows.
_DEEPEP_MODELS = """deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_v41 kimi_k2 glm4_moe
    glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa qwen2_moe qwen3_moe qwen3_next qwen3_5_moe
    qwen3_vl_moe qwen4_exp mimo_v2 mimo_v2_flash minimax_m2 minimax_m3 minimax_m3_vl step3p5"""


def deepep_refusal(model_type: str) -> str | None:
    """`model_type` is that of a model's language part."""
    if model_type.removesuffix("_text") in _DEEPEP_MODELS.split():
        return None
    return f"we do not serve {model_type} over DeepEP"


def find(layer: Any) -> tuple[Format, Loader] | None:
    method = loaders.method(layer)
    every = ((entry, loader) for entry in TABLE.formats.values() for loader in entry.loader)
    return next((pair for pair in every if pair[1].fits(method)), None)


def _as_they_are(name: str, layer: Any, tensors: dict[str, Any]) -> ms.ExpertWeights:
    gated, block = layer.moe_runner_config.is_gated, loaders.block_shape(layer)
    return ms.ExpertWeights(**tensors, format=name, gated=gated, block_shape=block)


def _from_4bit(name: str, layer: Any, tensors: dict[str, Any]) -> ms.ExpertWeights:
    return ms.ExpertWeights.from_4bit(name, **tensors)


def _keep_exponents(method: Any, arguments: dict[str, Any]) -> None:
    """SGLang would widen the scales to float32, and ask for shards of whole FP8 blocks."""
    method.quant_config = copy.copy(method.quant_config)
    method.weight_block_size = method.quant_config.weight_block_size = [1, 32]
    arguments["fp4_scale_dtype"] = torch.float8_e8m0fnu


def _transpose_zeros(method: Any, arguments: dict[str, Any]) -> None:
    """SGLang transposes all that compressed-tensors saves but these, which then do not fit."""
    load = arguments["weight_loader"]

    def load_all(parameter: Any, tensor: Any, weight_name: str, *args: Any, **kwargs: Any) -> None:
        tensor = tensor.mT if "zero" in weight_name else tensor
        load(parameter, tensor, weight_name, *args, **kwargs)

    arguments["weight_loader"] = load_all


def _bytes_of(dtype: torch.dtype) -> Layout:
    return Layout(lambda t: t.view(torch.uint8), lambda t: t.view(dtype))


def _compressed_integers(bits: int, layout: Layout, *, act_order: bool = False) -> Loader:
    """SGLang holds them transposed, as GPTQ stores them."""
    parts = {"": Part("weight_packed", layout), "_scale": Part("weight_scale", TRANSPOSED)}
    if bits == 4:
        parts["_zero"] = Part("weight_zero_point", layouts.GPTQ_V2_ZEROS)
    return Loader(
        "CompressedTensorsWNA16MoE CompressedTensorsWNA16TritonMoE",
        parts | ({"_g_idx": Part("weight_g_idx")} if act_order else {}),
        when=lambda m: (
            m.num_bits == bits and (m.sym or bits == 4) and (m.actorder == "group") == act_order
        ),
        group=lambda m: 0 if act_order else max(m.group_size or 0, 0),
        adjust=_transpose_zeros,
    )


def _gptq(bits: int, layout: Layout, *, act_order: bool = False) -> Loader:
    """SGLang takes only symmetric checkpoints, whose zero points say nothing."""
    parts = {"": Part("qweight", layout), "_scale": Part("scales", TRANSPOSED)}
    return Loader(
        "GPTQMarlinMoEMethod GPTQMarlinMoEScheme",
        parts | ({"_g_idx": Part("g_idx")} if act_order else {}),
        when=lambda m: m.quant_config.weight_bits == bits and m.quant_config.desc_act == act_order,
        group=lambda m: 0 if act_order else max(m.quant_config.group_size, 0),
    )


def _moe_wna16(*, zeros: bool) -> Loader:
    """Where a shard cuts a group, this method repeats the scales onto smaller ones."""
    parts = {"": Part("qweight"), "_scale": Part("scales")}
    return Loader(
        "MoeWNA16Method",
        parts | ({"_zero": Part("qzeros", _PAIRED_ZEROS)} if zeros else {}),
        when=lambda m: m.quant_config.weight_bits == 4 and m.quant_config.has_zp == zeros,
        group=lambda m: 32,
        runner="triton",
    )


_PAIRED_ZEROS = Layout(  # [E, N/2, G], two channels to a byte.
    lambda t: torch.stack((t & 15, t >> 4), dim=2).flatten(1, 2),
    lambda t: t[:, 0::2] | t[:, 1::2] << 4,
)
_RECIPROCAL = Layout(torch.reciprocal, torch.reciprocal)
_SCALED = {"": Part("weight"), "_scale": Part("weight_scale")}
_COMPRESSED = _SCALED | {"": Part("weight_packed")}
_GPTQ = ("gptq", "gptq_marlin")
_MODELOPT = ("modelopt", "modelopt_mixed")

TABLE = Table(
    formats={
        "BF16, FP16": Format(
            "plain",
            (PLAIN,),
            (None,),
            _as_they_are,
            [Loader("UnquantizedFusedMoEMethod", runner="triton")],
        ),
        "FP8 with FP8 activations": Format(
            "fp8",
            (FP8,),
            ("fp8", "w8a8_fp8", "modelopt_fp8", "compressed-tensors", *_MODELOPT),
            _as_they_are,
            [
                Loader(
                    """Fp8MoEMethod W8A8FP8MoEMethod ModelOptFp8MoEMethod
                    CompressedTensorsW8A8Fp8MoE""",
                    when=lambda m: not (vars(m).get("use_mxfp8") or vars(m).get("is_fp4_expert")),
                    runner="triton",
                )
            ],
        ),
        "MXFP4": Format(
            "mxfp4",
            tuple(Scheme("float4", rows, "e8m0") for rows in (None, "float4", "float8")),
            ("mxfp4", "fp8", "compressed-tensors"),
            _from_4bit,
            [
                Loader("Mxfp4MoEMethod", _SCALED, group=lambda m: 32, runner="marlin"),
                Loader("CompressedTensorsW4A16Mxfp4MoE", _COMPRESSED, group=lambda m: 32),
                Loader(
                    "Fp8MoEMethod",
                    {
                        "": Part("weight", _bytes_of(torch.int8)),
                        "_scale": Part("weight_scale_inv", _bytes_of(torch.float8_e8m0fnu)),
                    },
                    when=lambda m: m.is_fp4_expert,
                    group=lambda m: 32,
                    adjust=_keep_exponents,
                    runner="marlin",
                ),
            ],
        ),
        "NVFP4": Format(
            "nvfp4",
            (Scheme("float4", "float4", "e4m3"), Scheme("float4", None, "e4m3")),
            ("modelopt_fp4", "compressed-tensors", "fp8", *_MODELOPT),
            _from_4bit,
            [
                Loader(
                    "ModelOptNvFp4FusedMoEMethod",
                    _SCALED | {"_global_scale": Part("weight_scale_2")},
                    when=lambda m: m.quant_config.is_checkpoint_nvfp4_serialized,
                    group=lambda m: 16,
                    runner="marlin",
                ),
                Loader(
                    "CompressedTensorsW4A16Nvfp4MoE",
                    _COMPRESSED | {"_global_scale": Part("weight_global_scale", _RECIPROCAL)},
                    group=lambda m: 16,
                ),
            ],
        ),
        "INT4": Format(
            "int4",
            (Scheme("int4"), Scheme("int4", symmetric=False)),
            ("compressed-tensors", "awq", "awq_marlin", "moe_wna16", *_GPTQ),
            _from_4bit,
            [
                _compressed_integers(4, layouts.GPTQ_INT4),
                _gptq(4, layouts.GPTQ_INT4),
                Loader(
                    "AWQMoEScheme",
                    {
                        "": Part("qweight", layouts.AWQ_INT4),
                        "_scale": Part("scales", TRANSPOSED),
                        "_zero": Part("qzeros", layouts.AWQ_ZEROS),
                    },
                    group=lambda m: m.quant_config.group_size,
                ),
                _moe_wna16(zeros=True),
                _moe_wna16(zeros=False),
            ],
        ),
        "INT4 in act-order": Format(
            "int4_act_order",
            (Scheme("int4", act_order=True),),
            ("compressed-tensors", *_GPTQ),
            _from_4bit,
            [
                _compressed_integers(4, layouts.GPTQ_INT4, act_order=True),
                _gptq(4, layouts.GPTQ_INT4, act_order=True),
            ],
        ),
        "weight-only INT8": Format(
            "int8",
            (Scheme("int8"),),
            ("compressed-tensors", *_GPTQ),
            _as_they_are,
            [_compressed_integers(8, layouts.GPTQ_INT8), _gptq(8, layouts.GPTQ_INT8)],
        ),
        "weight-only FP8 by channel": Format(
            "fp8_weight_only",
            (Scheme("float8"),),
            ("compressed-tensors",),
            _as_they_are,
            [Loader("WeightOnlyFp8MoE", _SCALED)],
        ),
        # SGLang admits `--quantization mxfp8` only on Blackwell, and there picks the runner itself.
        "MXFP8 in ModelOpt's mixed precision": Format(
            "mxfp8",
            (Scheme("float8", "float8", "e8m0"),),
            ("modelopt_mixed",),
            _as_they_are,
            [Loader("Mxfp8MoE", _SCALED, group=lambda m: 32)],
        ),
    },
    # SGLang spells "swigluoai" and "swiglustep" as "silu" with options.
    activations={
        name: name for name in ("silu", "gelu", "gelu_tanh", "relu2", "situ", "swiglustep")
    }
    | {"swigluoai": "silu", "silu_rounded": "silu"},
)
NAMES = "; ".join(TABLE.formats)
QUANTIZATIONS = {name for entry in TABLE.formats.values() for name in entry.quantizations}
