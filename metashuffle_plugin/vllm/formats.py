"""The weight formats and activations that we serve in vLLM. It imports without vLLM."""

from typing import Any

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.engines import NAME
from metashuffle_plugin.hosts.table import FP8, PLAIN, Format, Scheme, Table

# vLLM's types as `Scheme` names them. Any other keeps vLLM's name, and so matches no entry.
_NUMBERS = {"torch.float8_e4m3fn": "float8", "torch.uint8": "float4", "torch.int8": "int8"}
_NUMBERS |= {"uint4b8": "int4", "uint4": "int4", "uint8b128": "int8"}
_SCALES = dict.fromkeys(("torch.float32", "torch.float16", "torch.bfloat16"), "float")
_SCALES |= {"torch.uint8": "e8m0", "torch.float8_e4m3fn": "e4m3"}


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


# A `loader` redirects vLLM's oracle: given our experts' class and `answer(oracle, backend)`, it
# returns the names that `oracles.redirect` replaces, and by what.
TABLE = Table(
    formats={
        "BF16, FP16": Format("plain", (PLAIN,), (None,), _in_place, _unquantized_oracle),
        "FP8 with FP8 activations": Format(
            "fp8", (FP8,), ("fp8", "modelopt", "compressed-tensors"), _in_place, _fp8_oracle
        ),
    },
    # vLLM's "relu2" has a gate, and ours has none.
    activations={"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"},
)
NAMES = " or ".join(TABLE.formats)


def find(weights: Any, activations: Any) -> Format | None:
    """By the layer's two `QuantKey`s, of which None is unquantized."""
    keys = weights, activations
    stored, given = (key and _NUMBERS.get(str(key.dtype), str(key.dtype)) for key in keys)
    scales = str(weights.scale.dtype) if weights else "float"
    symmetric = all(key.symmetric for key in keys if key)
    return TABLE.find(Scheme(stored, given, _SCALES.get(scales, scales), symmetric))
