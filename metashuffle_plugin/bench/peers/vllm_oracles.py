"""vLLM's oracles, one for each weight format: they pick a backend's kernels and repack for them.

Each function here does what that format's quantisation method does when vLLM loads a model.
"""

from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers.vllm_checkpoint import both, quantization_config
from metashuffle_plugin.bench.timing import Skip


class Choice(NamedTuple):
    backend: Any  # A member of the oracle's enum.
    experts: Any  # The class that runs the kernels.


class Converted(NamedTuple):
    quant_config: Any
    w13: Any
    w2: Any


def select(case: Case, config: Any) -> Choice:
    """The kernels of `config.moe_backend`. Raises Skip with vLLM's reason if it has none."""
    try:
        backend, experts = _select(case, config)
    except ValueError as refusal:
        raise Skip(str(refusal).removesuffix(".")) from None
    # DeepGEMM and CUTLASS come paired with Triton, which on Hopper they do not fall back to under
    # vLLM's default settings.
    return Choice(backend, experts.get_clses()[0] if hasattr(experts, "get_clses") else experts)


def padded(case: Case, choice: Choice) -> Case:
    """The case at the sizes that vLLM allocates for these kernels."""
    oracle, sizes = _oracle(case), (case.hidden, case.width)
    if case.stored.format == "plain":
        sizes = oracle.unquantized_round_up_hidden_size_and_intermediate_size(
            choice.backend, *sizes
        )
    elif case.stored.format == "mxfp4":
        sizes = oracle.mxfp4_round_up_hidden_size_and_intermediate_size(choice.backend, *sizes)
    return replace(case, hidden=sizes[0], width=sizes[1])


def convert(case: Case, choice: Choice, module: Any) -> Converted:
    """`module` is from `vllm_checkpoint.loaded`."""
    if choice.backend.name == "HUMMING":
        return _humming(case, module)
    formats = {"plain": _plain, "fp8": _fp8, "mxfp4": _mxfp4, "nvfp4": _nvfp4, "int4": _int4}
    return formats[case.stored.format](case, choice, module)


def _oracle(case: Case) -> Any:
    name = {"plain": "unquantized", "int4": "int_wna16"}.get(case.stored.format, case.stored.format)
    return import_module(f"vllm.model_executor.layers.fused_moe.oracle.{name}")


def _select(case: Case, config: Any) -> tuple[Any, Any]:
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    oracle, stored = _oracle(case), case.stored
    if stored.format == "plain":
        return oracle.select_unquantized_moe_backend(config)
    if stored.format == "fp8":
        shape = keys.GroupShape(case.block, case.block)
        scheme = {
            "fp8-tensor": (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym),
            "fp8-row": (keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym),
            "fp8-block": (keys.create_fp8_quant_key(True, shape), keys.kFp8Dynamic128Sym),
        }[case.precision]
        return oracle.select_fp8_moe_backend(config, *scheme, allow_vllm_cutlass=True)
    if stored.format == "mxfp4":  # Given a backend, it does not depend on the model.
        return oracle.select_deepseek_v4_mxfp4_moe_backend(config)
    if stored.format == "nvfp4":
        return oracle.select_nvfp4_moe_backend(config, keys.kNvfp4Static, None)
    key = keys.kInt4Static  # AWQ's method passes it too, and names its zero points apart.
    return oracle.select_wna16_moe_backend(
        config, key, _int4_format(case), stored.zero_points, case.biased, allow_tile_padding=True
    )


def _swiglu(module: Any, limit: str = "gemm1_clamp_limit", prefix: str = "gemm1") -> dict[str, Any]:
    """The activation's options, which some kernels read from the quantisation config alone."""
    config = module.moe_config
    return {
        limit: config.swiglu_limit,
        f"{prefix}_alpha": config.swiglu_alpha,
        f"{prefix}_beta": config.swiglu_beta,
    }


def _plain(case: Case, choice: Choice, module: Any) -> Converted:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

    w13, w2 = _oracle(case).convert_to_unquantized_kernel_format(
        choice.backend, module.moe_config, *both(module, "weight")
    )
    return Converted(FusedMoEQuantConfig.make(**_swiglu(module)), w13, w2)


def _fp8(case: Case, choice: Choice, module: Any) -> Converted:
    oracle, by_row = _oracle(case), case.precision == "fp8-row"
    w13, w2, *scales = oracle.convert_to_fp8_moe_kernel_format(
        choice.experts, module, *both(module, "weight"), *both(module, "weight_scale"), None, None
    )
    quant_config = oracle.make_fp8_moe_quant_config(
        *(choice.backend, *scales, None, None),
        block_shape=module.weight_block_size,
        per_act_token_quant=by_row,
        per_out_ch_quant=by_row,
        **_swiglu(module, "swiglu_limit"),
    )
    return Converted(quant_config, w13, w2)


def _mxfp4(case: Case, choice: Choice, module: Any) -> Converted:
    oracle = _oracle(case)
    repack = oracle.convert_weight_to_mxfp4_moe_kernel_format
    if case.activation == "swigluoai":
        repack = oracle.convert_gpt_oss_weight_to_mxfp4_moe_kernel_format
    tensors = (*both(module, "weight"), *both(module, "weight_scale"), *both(module, "bias"))
    w13, w2, *scales, w13_bias, w2_bias = repack(choice.backend, module, *tensors)
    quant_config = oracle.make_mxfp4_moe_quant_config(
        choice.backend,
        *scales,
        w1_bias=w13_bias,
        w2_bias=w2_bias,
        **_swiglu(module, "swiglu_limit"),
    )
    return Converted(quant_config, w13, w2)


def _nvfp4(case: Case, choice: Choice, module: Any) -> Converted:
    oracle = _oracle(case)
    converted = oracle.convert_to_nvfp4_moe_kernel_format(
        *(choice.backend, module),
        *(module.w13_weight, module.w13_weight_scale, module.w13_weight_scale_2, None),
        *(module.w2_weight, module.w2_weight_scale, module.w2_weight_scale_2, None),
        is_act_and_mul=case.gated,
    )
    w13, w13_scale, w13_global_scale, _, w2, w2_scale, w2_global_scale, _ = converted
    quant_config = oracle.make_nvfp4_moe_quant_config(
        *(choice.backend, w13_scale, w2_scale, w13_global_scale, w2_global_scale, None, None),
        **_swiglu(module, "swiglu_limit", "swiglu"),
    )
    return Converted(quant_config, w13, w2)


def _int4_format(case: Case) -> Any:
    return _oracle(case).WNA16WeightFormat(num_bits=4, group_size=case.stored.group or -1)


def _int4(case: Case, choice: Choice, module: Any) -> Converted:
    oracle, stored = _oracle(case), _int4_format(case)
    w13, w2, w13_scale, w2_scale, w13_zero, w2_zero, *_ = oracle.convert_to_wna16_moe_kernel_format(
        *(choice.backend, module, stored, *both(module, "weight_packed")),
        *(*both(module, "weight_scale"), *both(module, "weight_zero_point")),
    )
    quant_config = oracle.make_wna16_moe_quant_config(
        w13_scale, w2_scale, stored.group_size, 4, w13_zero, w2_zero, **_swiglu(module)
    )
    return Converted(quant_config, w13, w2)


def _humming(case: Case, module: Any) -> Converted:
    """In FP8 a row has one scale, or as in DeepSeek V4 one for each 128 values."""
    from vllm.model_executor.layers.quantization.utils import humming, quant_utils

    in_groups = case.stored.format == "mxfp4" and not case.biased and case.block == 128
    key = quant_utils.kFp8Dynamic128Sym if in_groups else quant_utils.kFp8DynamicTokenSym
    humming.convert_to_humming_moe_kernel_format(
        module,
        quantization_config(case),
        input_schema=humming.quant_key_to_input_schema(key) if case.stored.a8 else None,
        allow_input_schema_fallback=False,
    )
    quant_config = humming.get_humming_moe_quant_config(module, **_swiglu(module))
    return Converted(quant_config, module.w13_weight, module.w2_weight)
