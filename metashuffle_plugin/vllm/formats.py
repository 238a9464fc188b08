"""The weight formats and activations that we serve in vLLM. It imports without vLLM."""

from typing import Any

import torch

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.engines import NAME
from metashuffle_plugin.hosts.table import FP8, PLAIN, Format, Scheme, Table
from metashuffle_plugin.vllm import sources

ALL_TO_ALL = (
    "allgather_reducescatter",
    # These send each rank only the rows for its experts, as one [T, D] tensor with global ids.
    "deepep_high_throughput",
    "deepep_v2",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
    # These send them by expert, in the batched layout.
    "deepep_low_latency",
    "nixl_ep",
)
ONLY_BFLOAT16 = tuple(name for name in ALL_TO_ALL if name.startswith(("deepep", "nixl")))


def _in_place(layer: Any, quant: Any) -> ms.ExpertWeights:
    """The layer's own tensors, not copies: vLLM rewrites them on reloads and in load balancing."""
    block = quant.block_shape
    return ms.ExpertWeights(
        layer.w13_weight,
        layer.w2_weight,
        quant.w1_scale,
        quant.w2_scale,
        block_shape=None if block is None else (block[0], block[1]),
        input_scale=quant.a1_scale,
        intermediate_scale=quant.a2_scale,
        gated=layer.moe_config.is_act_and_mul,
        w13_bias=quant.w1_bias,
        w2_bias=quant.w2_bias,  # Under TP, vLLM loads it on the first rank and zeros on the rest.
    )


def _decoded(layer: Any, quant: Any) -> ms.ExpertWeights:
    """The layer's own tensors, as `decoding.py` leaves them."""
    return ms.ExpertWeights(
        layer.w13_weight,
        layer.w2_weight,
        layer.w13_weight_scale,
        layer.w2_weight_scale,
        gated=layer.moe_config.is_act_and_mul,
        w13_bias=quant.w1_bias,
        w2_bias=quant.w2_bias,
        format=layer.metashuffle_format.name,
        w13_zero=getattr(layer, "w13_zero", None),
        w2_zero=getattr(layer, "w2_zero", None),
        w13_global_scale=getattr(layer, "w13_global_scale", None),
        w2_global_scale=getattr(layer, "w2_global_scale", None),
    )


def _schemes(weights: str, scales: str, *activations: str) -> tuple[Scheme, ...]:
    """Rows keep the model's dtype, also if the checkpoint would have them quantised."""
    return tuple(Scheme(weights, each, scales) for each in (None, *activations))


def _unquantized_oracle(experts: Any, answer: Any) -> dict[str, Any]:
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    def select(moe_config: Any) -> Any:
        oracle = unquantized.UnquantizedMoEKernelOracle(moe_config)
        # TRITON keeps the checkpoint's weight layout. With OOT, vLLM would build no kernel.
        backend = unquantized.UnquantizedMoeBackend.TRITON
        return oracle.maybe_skip_for_requantization_source() or answer(oracle, backend)

    return {"fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend": select}


def _fp8_oracle(experts: Any, answer: Any) -> dict[str, Any]:
    oracle = "fused_moe.oracle.fp8.Fp8MoEKernelOracle"
    return {
        f"{oracle}.select_oot_backend": lambda self: answer(self, self.oot_backend),
        # vLLM asks these beforehand which FP8 block sizes they take.
        f"{oracle}.get_oot_backends": lambda *_: {NAME: experts},
    }


_COMPRESSED = "compressed-tensors"
_INT4 = Scheme("int4"), Scheme("int4", symmetric=False)

# A `loader` is either the methods in `sources.py` that we take over from, or a function that
# redirects vLLM's oracle: given our experts' class and `answer(oracle, backend)`, it returns the
# names that `oracles.redirect` replaces, and by what.
TABLE = Table(
    formats={
        "BF16, FP16": Format("plain", (PLAIN,), (None,), _in_place, _unquantized_oracle),
        "FP8 with FP8 activations": Format(
            "fp8", (FP8,), ("fp8", "modelopt", _COMPRESSED), _in_place, _fp8_oracle
        ),
        "MXFP4": Format(
            "mxfp4",
            _schemes("float4", "e8m0", "float4", "float8"),
            ("mxfp4", "fp8", _COMPRESSED),
            _decoded,
            sources.MXFP4,
        ),
        "NVFP4": Format(
            "nvfp4",
            _schemes("float4", "e4m3", "float4"),
            ("modelopt", "fp8", _COMPRESSED),
            _decoded,
            sources.NVFP4,
        ),
        "MXFP8": Format(
            "mxfp8",
            _schemes("float8", "e8m0", "float8"),
            ("modelopt", "mxfp8", _COMPRESSED),
            _decoded,
            sources.MXFP8,
        ),
        "weight-only INT4": Format(
            "int4", _INT4, ("awq", "gptq", "moe_wna16", _COMPRESSED), _decoded, sources.INTEGERS
        ),
        "weight-only INT8": Format(
            "int8",
            (Scheme("int8"),),
            ("gptq", "moe_wna16", "modelopt", _COMPRESSED),
            _decoded,
            sources.INTEGERS,
        ),
    },
    activations={
        "silu": "silu",
        "gelu": "gelu",
        "gelu_tanh": "gelu_tanh",
        "relu2_no_mul": "relu2",  # vLLM's "relu2" has a gate, and ours has none.
        "swigluoai": "silu",
        "swigluoai_uninterleave": "silu",
        "swiglustep": "swiglustep",
        "situ": "situ",
    },
)
NAMES = " or ".join(TABLE.formats)
SOURCES = {
    method: source
    for entry in TABLE.formats.values()
    if not callable(entry.loader)
    for source in entry.loader
    for method in source.methods
}


def find(weights: Any, activations: Any) -> Format | None:
    """By the two `QuantKey`s that a redirected oracle was asked about. None is unquantized."""
    keys = [key for key in (weights, activations) if key is not None]
    if not keys:
        return TABLE.find(PLAIN)
    kinds = [(key.dtype, key.scale.dtype, key.scale2, key.symmetric) for key in keys]
    is_fp8 = kinds == 2 * [(torch.float8_e4m3fn, torch.float32, None, True)]
    return TABLE.find(FP8) if is_fp8 else None
