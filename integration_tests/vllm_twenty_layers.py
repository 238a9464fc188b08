"""Build one of the twenty without its attention, load it, and check each layer's routed experts.

This needs no kernel of vLLM's apart from its routers, so it runs on the CPU and on any GPU.
"""

import contextlib
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import twenty_logits
import vllm_twenty_checkpoints as twenty
from block_reference import assert_rows_match, quantizes_rows
from tolerances import worst_row
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router import cpu_router
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.import_utils import has_cutedsl
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_blocks import DEVICE, engine_config, forward_pass
from vllm_layers import ConfigForAnyPlatform

from metashuffle_kernels import reference

OPTIONS = {"enable_prefix_caching": False, "trust_remote_code": True}
_ATTENTION = re.compile(r"Attention|Attn|DeltaNet")
_V41 = "vllm.models.deepseek_v41.nvidia"
# On Hopper, models import these whether the CuTe DSL is there or not. Each declines its part.
_NEED_CUTE = {
    "model_executor.kernels.linear.cute_dsl.gemm_rs_ar": {"maybe_init_gemm_rs_ar": False},
    "models.minimax_m3.nvidia.ops.dense_gemm1_mxfp8": {"can_fuse_gemm1": False},
    "models.minimax_m3.nvidia.ops.finalize_allreduce_norm": {"supports_fused_moe_finalize": False},
    "models.minimax_m3.nvidia.ops.index_decode_score": {},
    "models.qwen4_exp.nvidia.ops.cute_dsl.hc_up_gate_mix_small_m": {},
}


def register(name: str) -> type:
    """Given the class itself, vLLM need not start a process to inspect it."""
    if DEVICE == "cuda" and not has_cutedsl():
        _do_without_cute()
    path = twenty.TWENTY[name].model_class
    model_class = pkgutil.resolve_name("vllm.{}:{}".format(*path.rsplit(".", 1)))
    ModelRegistry.register_model(twenty.config(name)["architectures"][0], model_class)
    return model_class


def _do_without_cute() -> None:
    for module, answers in _NEED_CUTE.items():
        returns = {f"{function}.return_value": answer for function, answer in answers.items()}
        sys.modules.setdefault(f"vllm.{module}", MagicMock(**returns))

    def use_torch(gate: GateLinear) -> None:
        gate.allow_bf16x3_router_gemm = False

    GateLinear._register_sm90_bf16x3_warmup = use_torch  # Of a router with float32 weights.


def runners(model: torch.nn.Module) -> list[MoERunner]:
    return [module for module in model.modules() if isinstance(module, MoERunner)]


def experts_class(runner: MoERunner) -> str:
    return type(runner.routed_experts.quant_method.moe_kernel.fused_experts).__name__


def expected(name: str, weights, x, scores, ids) -> torch.Tensor:
    """The dequantised experts on these routes, in float32 on the CPU."""
    routes = x.float().cpu(), ids.long().cpu(), scores.float().cpu()
    return reference.experts(*routes, weights, False, twenty.TWENTY[name].activation)


def use_dequantized(model: torch.nn.Module, name: str, error: float) -> None:
    """From now on vLLM's router picks, and the float32 reference follows, off by `error`."""
    for index, runner in zip(twenty.TWENTY[name].layers, runners(model), strict=True):
        layer, weights = runner.routed_experts, twenty.dequantized(name, index)

        def given(x, topk_weights, topk_ids, weights=weights, **_):
            output = expected(name, weights, x, topk_weights, topk_ids)
            return twenty_logits.off_by(error, output).to(x)

        def routed(x, router_logits, given=given, router=runner.router, **_):
            return given(x, *router.select_experts(x, router_logits))

        layer.forward_modular, layer.forward_monolithic = given, routed


def check(name: str, folder: Path) -> dict:
    """Raises if a row is wrong. Returns the worst row's error, who routed, and the logits' gap."""
    model_class = register(name)
    with _as_on_a_gpu():
        config = engine_config(twenty.write(name, folder), **OPTIONS)
    with set_current_vllm_config(config), _without_attention(), _as_on_a_gpu():
        with set_default_torch_dtype(config.model_config.dtype), torch.device(DEVICE):
            model = initialize_model(config, model_class=model_class)
        twenty_logits.fill_with_noise(model, RoutedExperts)
        loader = get_model_loader(config.load_config)
        with torch.no_grad():
            model.load_weights(loader.get_all_weights(config.model_config, model))
        pairs = zip(twenty.TWENTY[name].layers, runners(model), strict=True)
        results = [_check_layer(name, layer, runner, config) for layer, runner in pairs]
        logits = _compare_logits(name, model, config)
    errors, routers = zip(*results, strict=True)
    return {"row_error": max(errors), "routing": ", ".join(dict.fromkeys(routers)), **logits}


def _compare_logits(name: str, model: torch.nn.Module, config) -> dict:
    blocks = [m for m in model.modules() if any(isinstance(c, MoERunner) for c in m.children())]
    for module in (module for block in blocks for module in block.modules()):
        if isinstance(module, linear.LinearBase):
            module.quant_method.process_weights_after_loading(module)

    def call(block: torch.nn.Module, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        with forward_pass(config, len(x)):
            if name.startswith("Gemma"):  # Its block is the whole layer.
                return block(tokens, x.clone(), None)[0] - x
            return block(x.clone(), tokens) if name.startswith("DeepSeek-V4") else block(x.clone())

    def logits() -> torch.Tensor:
        hidden = twenty.hidden_size(name)
        return twenty_logits.through(lambda *rows: [call(b, *rows) for b in blocks], hidden, DEVICE)

    return twenty_logits.compare(logits, lambda error: use_dequantized(model, name, error))


@torch.no_grad()
def _check_layer(name: str, index: int, runner: MoERunner, config) -> tuple[float, str]:
    layer, generator = runner.routed_experts, torch.Generator().manual_seed(index)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(DEVICE)

    if layer.e_score_correction_bias is not None:
        layer.e_score_correction_bias.copy_(0.1 * normal(twenty.EXPERTS))
    layer.quant_method.process_weights_after_loading(layer)
    assert experts_class(runner).startswith("MetaShuffle")

    weights, errors = twenty.dequantized(name, index), []
    for count in (1, 48):
        x, logits = normal(count, layer.hidden_size).bfloat16(), normal(count, twenty.EXPERTS)
        tokens = torch.randint(twenty.VOCAB, (count,), generator=generator).int().to(DEVICE)
        with forward_pass(config, count):
            scores, ids = runner.router.select_experts(x, logits, input_ids=tokens)
            if runner.is_monolithic:
                output = layer.forward_monolithic(x, logits, tokens)
            else:
                output = layer.forward_modular(x, scores, ids)
        want = expected(name, weights, x, scores, ids)
        assert_rows_match(output, want, fp8=quantizes_rows(twenty.TWENTY[name].precision))
        errors.append(float(worst_row(output.float().cpu(), want)))
    return max(errors), "ours" if runner.is_monolithic else "vLLM"


class _Absent(torch.nn.Module):
    tp_size = 1

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def forward(self, hidden_states: torch.Tensor, **_: object) -> torch.Tensor:
        return torch.zeros_like(hidden_states)

    @staticmethod
    def is_available_for(_config: object) -> bool:
        return False


@contextlib.contextmanager
def _without_attention() -> Iterator[None]:
    """It, and quantised linear layers, cannot be built without FlashMLA, DeepGEMM or a GPU."""
    models = ("vllm.models.", "vllm.model_executor.models.")
    with contextlib.ExitStack() as patches:
        plain = linear.UnquantizedLinearMethod
        patches.enter_context(
            patch.object(linear, "resolve_quant_method", lambda *_, **__: plain())
        )
        if DEVICE == "cpu":
            patches.enter_context(patch.object(torch.cuda, "Stream", torch.cpu.Stream))
        elif f"{_V41}.model" in sys.modules:  # On Hopper it compiles CuTe kernels as it is built.
            patches.enter_context(patch(f"{_V41}.model.is_hopper", lambda: False))
            patches.enter_context(patch(f"{_V41}.ops.mhc.SM90_MHC_MAX_TOKENS", 0))
        for module in [module for key, module in sys.modules.items() if key.startswith(models)]:
            for key, value in list(vars(module).items()):
                is_module = isinstance(value, type) and issubclass(value, torch.nn.Module)
                if is_module and _ATTENTION.search(key):
                    patches.enter_context(patch.object(module, key, _Absent))
        yield


@contextlib.contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """On the CPU, vLLM lacks a sqrtsoftplus router, experts without a gate, and V4.1's format."""
    if DEVICE != "cpu":
        yield
        return
    from vllm.models.deepseek_v41 import quant_config
    from vllm.models.deepseek_v41.nvidia.quantization import MarlinMxfp4MoEMethod

    def route(router_logits, top_k, e_score_correction_bias, hash_indices_table, **rule):
        scores = torch.nn.functional.softplus(router_logits).sqrt()
        if hash_indices_table is None:
            ids = (scores + e_score_correction_bias).topk(top_k).indices
        else:
            ids = hash_indices_table[rule["input_ids"]].long()
        scores = scores.gather(1, ids)
        return scores / scores.sum(1, keepdim=True) * rule["routed_scaling_factor"], ids.int()

    with (
        patch.object(cpu_router, "_sqrtsoftplus_bias_topk", route),
        patch.object(factory, "FusedMoEConfig", ConfigForAnyPlatform),
        patch("vllm.models.deepseek_v4.DeepseekV4FP8Config", quant_config.DeepseekV4FP8Config),
        patch.object(quant_config, "_mxfp4_moe_method", MarlinMxfp4MoEMethod),  # As on Hopper.
    ):
        yield
