"""The twenty of `served_models.py`, small, in SGLang's own model classes.

The routed experts come from a checkpoint, through the model's own loader. All else is noise.
"""

import contextlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import twenty_logits
import vllm_twenty_checkpoints as small
from served_models import CONFIGS
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_loader import get_model
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.models.step3p5 import Step3p5ForCausalLM
from sglang_blocks import configure

from metashuffle_kernels import reference
from metashuffle_plugin.sglang.construction import finish

_YARN = {"rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048}}
_DEEPSEEK = _YARN | {"moe_layer_freq": 1}
_V4 = _DEEPSEEK | {"o_groups": 2, "o_lora_rank": 256, "q_lora_rank": 256, "qk_rope_head_dim": 64}
_V4 |= {"architectures": ["DeepseekV4ForCausalLM"], "compress_rope_theta": 160000}
_QWEN35 = {"full_attention_interval": 1, "rope_parameters": {"rope_type": "default"}}
# What SGLang reads and vLLM does not, or names otherwise.
_OWN = {
    "DeepSeek-V4.1-Flash": _V4,
    "DeepSeek-V4-Flash": _V4,
    "DeepSeek-V4-Pro": _V4,
    "Kimi-K3": {
        "architectures": ["KimiLinearForCausalLM"],
        "quantization_config": CONFIGS["Kimi-K3"]["text_config"]["quantization_config"],
    },
    "Kimi-K2.5": _DEEPSEEK,
    "Step-3.7-Flash-FP8": {
        "pad_token_id": 0,
        "rope_theta": [10000.0],
        "partial_rotary_factors": [1.0],
        "use_head_wise_attn_gate": True,
        "swiglu_limits_shared": [0],
        "layer_types": ["full_attention"],
    },
    "GLM-5.3-Flash": {"architectures": CONFIGS["GLM-5.3-Flash"]["architectures"]},
    "GLM-5.2-FP8": _DEEPSEEK,
    "DeepSeek-V3.2": _DEEPSEEK,
    "Qwen3.8-Flash-Next-FP8": _QWEN35,
    "Qwen3.5-397B-FP8": _QWEN35,
    "Qwen3.5-35B-A3B": _QWEN35,
}
# SGLang loads their language model only through the class that can have a vision tower.
_WITH_VISION = ("Kimi-K3", "GLM-5.3-Flash", "Qwen3.8-Flash-Next-FP8")


_ROPE = "sglang.srt.layers.rotary_embedding"
_NO_LIBRARIES = {  # These would import DeepGEMM and the CuTe DSL.
    "sglang.srt.layers.attention.dsa.dsa_indexer.resolve_num_sms": lambda: 132,
    "sglang.srt.models.kimi_k3._register_k3_tgv_m_ranges": lambda: None,
}
_HOPPER = {
    "torch.cuda.get_device_capability": lambda *_: (9, 0),
    "torch.cuda.get_device_properties": lambda *_: SimpleNamespace(
        major=9, minor=0, multi_processor_count=132
    ),
    "torch.cuda.Stream": lambda: None,
    f"{_ROPE}.factory.get_rope_cpu": lambda *arguments: factory.get_rope(*arguments[:-1]),
    f"{_ROPE}.rope_variant.get_device": lambda: "cpu",
}


def _register_deepseek_v4() -> None:
    """On a GPU its file imports DeepGEMM, which only attention calls and a host may lack."""
    if absent := importlib.util.find_spec("deep_gemm") is None:
        sys.modules["deep_gemm"] = mock.MagicMock()
    try:
        from sglang.srt.models.deepseek_v4 import DeepseekV4ForCausalLM
    finally:
        if absent:
            del sys.modules["deep_gemm"]
    ModelRegistry.models[DeepseekV4ForCausalLM.__name__] = DeepseekV4ForCausalLM


def _all_of_steps_parameters() -> contextlib.AbstractContextManager:
    """Step's loader insists on them, so it gets back those that the checkpoint lacks."""
    load_weights = Step3p5ForCausalLM.load_weights

    def with_the_rest(model, weights):
        rest = [(name, p.data) for name, p in model.named_parameters() if ".experts." not in name]
        load_weights(model, [*weights, *rest])

    return mock.patch.object(Step3p5ForCausalLM, "load_weights", with_the_rest)


def _plain_linear_layers() -> contextlib.AbstractContextManager:
    """SGLang's FP8 linear layers need a GPU. Those of attention never run."""
    initialize = LinearBase.__init__

    def unquantized(*arguments, **options):
        given = inspect.signature(initialize).bind(*arguments, **options).arguments
        initialize(**given | ({} if "attn" in given.get("prefix", "") else {"quant_config": None}))

    return mock.patch.object(LinearBase, "__init__", unquantized)


@contextlib.contextmanager
def _idle_attention() -> Iterator[None]:
    """Attention is built and never run: it compiles nothing, and may believe in any GPU."""
    stand_ins = _NO_LIBRARIES | ({} if torch.cuda.is_available() else _HOPPER)
    with envs.SGLANG_OPT_USE_TILELANG_MHC_PRE.override(False), contextlib.ExitStack() as stack:
        for target, value in stand_ins.items():
            stack.enter_context(mock.patch(target, value))
        yield


def write(name: str, folder: Path) -> Path:
    small.write(name, folder)
    config = small.config(name) | _OWN.get(name, {})
    if name in _WITH_VISION:
        config = CONFIGS[name] | {
            "text_config": config,
            "vision_config": {"depth": 1, "swiglu_limit": 10.0},
        }
        config["language_model_only"] = True
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@_idle_attention()
@_all_of_steps_parameters()
@_plain_linear_layers()
def load(name: str, folder: Path, device: str) -> list[torch.nn.Module]:
    """The blocks that hold routed experts."""
    write(name, folder)
    if name.startswith("DeepSeek-V4"):
        _register_deepseek_v4()
    options = {"disable_shared_experts_fusion": True, "disable_radix_cache": True}
    options["enable_decoder_swa_bounded_replay"] = False
    arguments = configure(folder, device=device, trust_remote_code=True, **options)
    model = get_model(
        model_config=ModelConfig.from_server_args(arguments),
        load_config=LoadConfig(),
        device_config=DeviceConfig(device),
    )
    finish(model, draft=False)
    return [m for m in model.modules() if isinstance(getattr(m, "experts", None), FusedMoE)]


def native_routes(
    router: topk.TopK, x: torch.Tensor, logits: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """By the PyTorch versions of SGLang's rules."""
    config = router.topk_config
    x, logits, bias = x.cpu(), logits.float().cpu(), config.correction_bias
    logits = logits - 1e-6 * torch.arange(logits.shape[1])  # The lower id wins a tie.
    rule = {"topk": config.top_k, "renormalize": config.renormalize}
    if bias is None:
        return topk.fused_topk_torch_native(x, logits, **rule)
    if not config.use_grouped_topk:
        return topk.biased_topk_impl(
            x, logits, bias.cpu(), **rule, scoring_func=config.scoring_func
        )
    groups = {"num_expert_group": config.num_expert_group, "topk_group": config.topk_group}
    return topk.biased_grouped_topk_impl(x, logits, bias.cpu(), **rule, **groups)


def dequantized_experts(
    name: str,
    layer: int,
    experts: FusedMoE,
    x: torch.Tensor,
    scores: torch.Tensor,
    ids: torch.Tensor,
) -> torch.Tensor:
    """In float32 on the CPU."""
    scores = scores.float().cpu() * (experts.moe_runner_config.routed_scaling_factor or 1)
    weights, activation = small.dequantized(name, layer), small.TWENTY[name].activation
    return reference.experts(x.float().cpu(), ids.cpu(), scores, weights, activation=activation)


def compare_logits(name: str, blocks: list[torch.nn.Module], device: str) -> dict:
    """Through the blocks, as `twenty_logits.compare` does. The experts are replaced for good."""
    for block in blocks:
        twenty_logits.fill_with_noise(block, FusedMoE)
        if hasattr(getattr(block, "shared_experts", None), "swiglu_limit"):
            block.shared_experts.swiglu_limit = None  # Its kernel needs nvcc and a GPU.

    def call(block: torch.nn.Module, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        if name.startswith("Gemma"):  # Its router is outside the block.
            return block(x.clone(), x[:, : small.EXPERTS].float())
        if name.startswith("DeepSeek-V4"):
            return block(x.clone(), input_ids=tokens.long(), input_ids_global=tokens.long())
        return block(x.clone(), None) if name == "MiniMax-M3" else block(x.clone())

    def logits() -> torch.Tensor:
        hidden = small.hidden_size(name)
        return twenty_logits.through(lambda *rows: [call(b, *rows) for b in blocks], hidden, device)

    def use_reference(error: float) -> None:
        for layer, block in zip(small.TWENTY[name].layers, blocks, strict=True):
            block.experts.forward = partial(_reference_forward, name, layer, block, error)

    with (
        envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.override(False),
        contextlib.nullcontext() if device == "cuda" else mock.patch("torch.mm", _mm_on_a_cpu),
    ):
        return twenty_logits.compare(logits, use_reference)


def _reference_forward(name, layer, block, error, hidden_states, topk_output, **_) -> torch.Tensor:
    routes = topk_output[:2]
    if isinstance(topk_output, topk.BypassedTopKOutput):
        routes = native_routes(block.topk, hidden_states, topk_output.router_logits)
    output = dequantized_experts(name, layer, block.experts, hidden_states, *routes)
    return twenty_logits.off_by(error, output).to(hidden_states)


def _mm_on_a_cpu(a: torch.Tensor, b: torch.Tensor, out_dtype=None) -> torch.Tensor:
    return (a.float() @ b.float()).to(out_dtype or a.dtype)
