"""Load a checkpoint into vLLM's own model class in this process, and run its MoE block.

The device is the GPU if there is one, and otherwise vLLM's CPU platform.
"""

import contextlib
import importlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from checkpoints import Model
from vllm import ModelRegistry, distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.model_loader import get_model, get_model_loader, reload
from vllm.model_executor.model_loader.reload import direct as direct_reload
from vllm.v1.worker.workspace import init_workspace_manager

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_CLASSES = {
    "llama4": "Llama4ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "deepseek_v2": "DeepseekV3ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
}


def engine_config(folder: Path, **options: object) -> VllmConfig:
    # Given the class itself, vLLM need not start a process to inspect it.
    for module, name in _CLASSES.items():
        model_class = getattr(importlib.import_module(f"vllm.model_executor.models.{module}"), name)
        ModelRegistry.register_model(name, model_class)
    defaults = {
        "moe_backend": "metashuffle",
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 256,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
    }
    return EngineArgs(model=str(folder), **(defaults | options)).create_engine_config()


@contextlib.contextmanager
def single_rank() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        set_current_vllm_config(VllmConfig()),
        torch.compiler.set_stance("force_eager"),  # vLLM compiles some helpers, which takes long.
    ):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        init_workspace_manager(torch.device(DEVICE, 0))
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextlib.contextmanager
def forward_pass(config: VllmConfig, tokens: int, **context: object) -> Iterator[None]:
    with (
        set_current_vllm_config(config),
        set_forward_context(None, config, num_tokens=tokens, **context),
    ):
        yield


def bare_layer(config: VllmConfig, *, experts=8, top_k=2, width=256, **options) -> torch.nn.Module:
    """A MoE layer as a model would ask for it, with D = 256 and its weights not yet loaded."""
    options = {"params_dtype": torch.bfloat16, "prefix": "model.layers.0.mlp.experts"} | options
    with set_current_vllm_config(config), torch.device(DEVICE):
        return FusedMoEFactory(experts, top_k, 256, width, **options)


@dataclass
class Loaded:
    """A model inside vLLM. Calling it runs the MoE block of one layer."""

    model: Model
    config: VllmConfig
    module: torch.nn.Module
    layer: int = 0

    @classmethod
    def load(cls, model: Model, config: VllmConfig) -> "Loaded":
        with set_current_vllm_config(config):
            return cls(model, config, get_model(vllm_config=config))

    @property
    def block(self) -> torch.nn.Module:
        return self.module.get_submodule(self.model.block_name(self.layer))

    @property
    def routed_experts(self) -> torch.nn.Module:
        return self.block.experts.routed_experts

    @property
    def experts_class(self) -> str:
        return type(self.routed_experts.quant_method.moe_kernel.fused_experts).__name__

    def tokens(self, count: int, seed: int = 0) -> torch.Tensor:
        x = torch.randn(count, self.model.hidden, generator=torch.Generator().manual_seed(seed))
        return x.to(DEVICE, self.config.model_config.dtype)

    @torch.inference_mode()
    def __call__(self, x: torch.Tensor, **context: object) -> torch.Tensor:
        with forward_pass(self.config, len(x), **context):
            return self.block(x.clone())

    @torch.inference_mode()
    def routes(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and ids that vLLM's own router gives."""
        gate = getattr(self.block, "router", None) or self.block.gate
        with forward_pass(self.config, len(x)):
            logits = gate(x) if self.model.family == "gpt_oss" else gate(x)[0]
            if self.model.routes_like_deepseek and self.routed_experts.quant_method.is_monolithic:
                logits = logits.float()  # Or vLLM may round the scores, which we do not.
            weights, ids = self.block.experts.router.select_experts(x, logits)
        return weights.float().cpu(), ids.long().cpu()

    def reload(self, model: Model, folder: Path, *, direct: bool = False) -> None:
        """In one of vLLM's two ways. The direct one needs VLLM_RELOAD_MODE from the start."""
        source, self.model = engine_config(folder), model
        loader = get_model_loader(source.load_config)
        weights = loader.get_all_weights(source.model_config, self.module)
        with set_current_vllm_config(self.config):
            if direct:
                direct_reload.begin_direct_reload(self.module)
                self.module.load_weights(weights)
                device = torch.device(DEVICE)
                direct_reload.finish_direct_reload(self.module, self.config.model_config, device)
            else:
                reload.initialize_layerwise_reload(self.module)
                self.module.load_weights(weights)
                reload.finalize_layerwise_reload(self.module, self.config.model_config)

    def assert_right(self, x: torch.Tensor, output: torch.Tensor, *, fp8: bool = False) -> None:
        """Compare the block's output with the checkpoint's experts, applied in float32."""
        from block_reference import assert_block_matches  # It loads our kernels' package.

        assert_block_matches(self.model, x, self.routes(x), output, fp8=fp8, layer=self.layer)
