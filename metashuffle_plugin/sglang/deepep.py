"""What `--moe-a2a-backend deepep` changes for a layer. SGLang's dispatcher does all the sending."""

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_deepep_mode, get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec

from metashuffle_plugin.sglang import formats, loaders

# DeepEP's FP8 rows have a scale for each group of columns, and a length that is a multiple of this.
_FP8_GROUP, _FP8_ROW = 128, 512


def dispatches(layer: FusedMoE) -> bool:
    return type(layer) is DeepEPMoE


def low_latency(layer: FusedMoE) -> bool:
    return dispatches(layer) and bool(get_deepep_mode().enable_low_latency())


def refusal(layer: FusedMoE) -> str | None:
    if not dispatches(layer):
        unfit = get_moe_a2a_backend().is_deepep()
        return f"the model has no path for DeepEP; {formats.NO_ALL_TO_ALL}" if unfit else None
    if layer.params_dtype != torch.bfloat16:
        return "DeepEP carries only bfloat16; pass --dtype bfloat16"
    if layer.moe_runner_config.apply_router_weight_on_input:
        return (
            f"DeepEP puts routing weights on the output, and not the input; {formats.NO_ALL_TO_ALL}"
        )
    if not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM:
        return (
            "SGLang runs DeepEP only with DeepGEMM installed and SGLANG_ENABLE_JIT_DEEPGEMM on, "
            f"from Hopper up; {formats.NO_ALL_TO_ALL}"
        )
    asked = get_exec().moe.deepep_dispatcher_output_dtype
    if asked not in ("auto", "bf16") and not (asked == "fp8" and sends_fp8(layer)):
        return f"it does not take its rows in {asked}; drop --deepep-dispatcher-output-dtype"
    return None


def sends_fp8(layer: FusedMoE) -> bool:
    """Only where we would quantise the rows in just that way, so that nothing is lost."""
    block = loaders.block_shape(layer)
    return (
        dispatches(layer)
        and block is not None
        and block[1] == _FP8_GROUP
        and layer.hidden_size % _FP8_ROW == 0
        and not deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0  # Blackwell's scales come packed.
    )


def attach(layer: DeepEPMoE) -> None:
    """Have the layer call its quantisation method, and the dispatcher send what we take."""
    layer.deprecate_flag = True
    configure = layer.dispatcher.set_quant_config
    wire = {"dispatcher_output_dtype": "fp8" if sends_fp8(layer) else "bf16"}
    configure(wire)
    # SGLang's FP8 method sets its own choice again after each update of the weights.
    layer.dispatcher.set_quant_config = lambda _: configure(wire)
