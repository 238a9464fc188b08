"""vLLM's MoE backends as peers, each built as `--moe-backend` builds it."""

import contextlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch.nn.functional import pad

import metashuffle_kernels as ms
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers import vllm_checkpoint, vllm_oracles, vllm_runner
from metashuffle_plugin.bench.peers.pytorch import Layer
from metashuffle_plugin.plain_text import one_line

_MOE = "vllm.model_executor.layers.fused_moe"


def load() -> None:
    """Import the kernels, which takes ten seconds. If that fails, so will building a layer."""
    # Or DeepGEMM's conversion would requantise, in place, the weights that all layers share.
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
    with contextlib.suppress(Exception):
        import_module(f"{_MOE}.experts.triton_moe")


@dataclass(frozen=True)
class Library:
    """One that a backend needs. `probe` is vLLM's own test for it, as module.function."""

    probe: str
    fix: str


@dataclass(frozen=True)
class Backend:
    """One peer.

    Attributes:
        name: for `--moe-backend`.
        takes: the cases that it is built for, in words. vLLM may still turn one down.
        fits: whether a case is one of those.
        around: adds what the engine does for these kernels, given the layer and its experts.
        humming_form: which of Humming's two forms is meant.
    """

    name: str
    takes: str
    fits: Callable[[Case], bool]
    library: Library | None = None
    around: Callable[[Layer, Any], Layer] = lambda layer, _: layer
    humming_form: str = "auto"

    def refusal(self, case: Case) -> str | None:
        if case.stored.a8 and self.name != "humming":
            return "it is not timed with FP8 activations on 4-bit weights"
        if not self.fits(case):
            return f"it takes {self.takes}"
        if case.biased and case.stored.format != "mxfp4" and self.name != "humming":
            return "it gets biases in MXFP4 only"
        return None

    def missing(self) -> str | None:
        if not find_spec("vllm"):
            return "it is not installed; pip install 'metashuffle[vllm]'"
        if self.library is None:
            return None
        module, _, function = self.library.probe.rpartition(".")
        try:
            found = getattr(import_module(f"vllm.utils.{module}"), function)()
        except Exception as failure:
            return f"vLLM failed to look for it: {one_line(failure)}"
        return None if found else f"vLLM cannot use it here; {self.library.fix}"

    def build(self, case: Case, weights: ms.ExpertWeights) -> Layer:
        load()
        name, device = self.name, weights.w2.device
        if (name, case.stored.format) == ("triton", "mxfp4") and case.activation != "swigluoai":
            name = "triton_unfused"  # OpenAI's kernels fuse the router and activation of gpt-oss.
        with patch.dict(os.environ, VLLM_HUMMING_MOE_GEMM_TYPE=self.humming_form):
            choice = vllm_oracles.select(case, vllm_runner.moe_config(case, name, device))
        if (larger := vllm_oracles.padded(case, choice)) != case:
            weights = vllm_checkpoint.widened(weights, larger)
        config = vllm_runner.moe_config(larger, name, device)
        module = vllm_checkpoint.loaded(larger, weights, config)
        quant_config, w13, w2 = vllm_oracles.convert(larger, choice, module)
        base = import_module(f"{_MOE}.oracle.base")
        kernel = base.make_moe_kernel(quant_config, config, choice.experts)
        layer = self.around(vllm_runner.layer(larger, kernel, w13, w2), kernel.fused_experts)
        if extra := larger.hidden - case.hidden:
            return lambda x, logits: layer(pad(x, (0, extra)), logits)[:, :-extra]
        return layer


def _beside_deep_gemm(layer: Layer, _: Any) -> Layer:
    """With DeepGEMM's scales, Triton has a TMA down GEMM where its tunings say so."""
    used = f"{_MOE}.experts.triton_moe.is_deep_gemm_e8m0_used"
    return patch(used, Mock(return_value=True))(layer)


def _autotuned(layer: Layer, _: Any) -> Layer:
    """FlashInfer tries its kernels before the first call, as it does when vLLM starts."""
    from vllm.utils import flashinfer

    tuned: set[int] = set()

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if len(x) not in tuned:
            with flashinfer.autotune(tune_mode=True):
                layer(x, logits)
            tuned.add(len(x))
        return layer(x, logits)

    return forward


def _with_one_tuning(layer: Layer, experts: Any) -> Layer:
    """Humming compiles every tuning that it is given, so it gets only the one that it picks."""
    from vllm.forward_context import ForwardContext, override_forward_context

    config = experts.moe_config

    def only(table: list[Any], routes: int) -> str:
        return json.dumps([[0, 2**30, each] for low, high, each in table if low < routes <= high])

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        everywhere = len(x) * config.experts_per_token
        routes = math.ceil(everywhere * config.num_local_experts / config.num_experts)
        experts.w13_tuning_config_str = only(experts.w13_tuning_config, routes)
        experts.w2_tuning_config_str = only(experts.w2_tuning_config, routes)
        with override_forward_context(ForwardContext({}, {}, {})):
            return layer(x, logits)

    return forward


def _in_whole_blocks(case: Case) -> bool:
    return case.precision == "fp8-block" and case.block == 128


def _in_4_bits(case: Case) -> bool:
    return case.stored.format in ("mxfp4", "nvfp4", "int4")


_FLASHINFER = Library(
    "flashinfer.has_flashinfer", "pip install flashinfer-python, and run vllm download-kernels"
)
_HUMMING = Backend(
    "humming",
    "4-bit weights without act-order, and top-2 or more",
    lambda case: _in_4_bits(case) and not case.llama4,
    Library("import_utils.has_humming", "pip install humming-kernels"),
    _with_one_tuning,
    humming_form="indexed",
)
BACKENDS = {
    "vllm-triton": Backend("triton", "BF16 and FP8", lambda case: case.stored.bits > 4),
    "vllm-tma": Backend(
        "triton",
        "plain SwiGLU in FP8 blocks of 128, with D of 4,096 or more and no expert parallelism",
        lambda case: (
            _in_whole_blocks(case)
            and (case.activation, case.ep) == ("silu", 1)
            and case.hidden >= 4096
        ),
        around=_beside_deep_gemm,
    ),
    "vllm-cutlass": Backend("cutlass", "per-channel FP8", lambda case: case.precision == "fp8-row"),
    "vllm-deep-gemm": Backend(
        "deep_gemm",
        "FP8 in blocks of 128",
        _in_whole_blocks,
        Library(
            "deep_gemm.is_deep_gemm_supported",
            "it needs Hopper or newer, nvcc 12.9 or newer, and VLLM_USE_DEEP_GEMM unset or 1",
        ),
    ),
    "vllm-flashinfer-cutlass": Backend(
        "flashinfer_cutlass",
        "BF16, MXFP4, and FP8 in blocks of 128",
        lambda case: case.precision in ("bf16", "mxfp4") or _in_whole_blocks(case),
        _FLASHINFER,
        _autotuned,
    ),
    "vllm-flashinfer-cutedsl": Backend(
        "flashinfer_cutedsl", "BF16", lambda case: case.precision == "bf16", _FLASHINFER, _autotuned
    ),
    "vllm-humming": _HUMMING,
    "vllm-humming-grouped": replace(_HUMMING, humming_form="grouped"),
    "vllm-openai": Backend(
        "triton",
        "MXFP4, and top-2 or more",
        lambda case: case.precision == "mxfp4" and not case.llama4,
    ),
    "vllm-wna16": Backend(
        "triton",
        "INT4 in groups, without act-order",
        lambda case: case.stored.format == "int4" and case.stored.group > 0,
    ),
    "vllm-marlin": Backend("marlin", "4-bit weights without act-order", _in_4_bits),
}
