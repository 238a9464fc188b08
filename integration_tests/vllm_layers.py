"""One MoE layer from vLLM's factory, with any options, beside what it should compute.

The weights go through vLLM's own loader, so that each rank gets the share that a model's would.
"""

import contextlib

import torch
from block_reference import assert_rows_match
from checkpoints import Model, expert_weights, quantize
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm_blocks import DEVICE, bare_layer, forward_pass

import metashuffle_kernels as ms
from metashuffle_kernels import reference


class ConfigForAnyPlatform(FusedMoEConfig):
    def __post_init__(self) -> None:
        # Its last step turns away experts without a gate on the CPU, where vLLM has no kernel.
        with contextlib.suppress(NotImplementedError):
            super().__post_init__()


class Layer:
    """`model` gives E, K, F and the precision, which `config` must share."""

    def __init__(self, model: Model, config: VllmConfig, **options: object) -> None:
        self.model, self.config, self.options = model, config, options
        self.activation = options.get("activation", "silu")
        self.matrices = dict(zip(("w1", "w3", "w2"), expert_weights(model, 0), strict=True))
        if self.activation.endswith("_no_mul"):
            del self.matrices["w3"]
            options = options | {
                "ckpt_names": ("up_proj", "down_proj", None),
                "moe_config_cls": ConfigForAnyPlatform,
            }
        generator = torch.Generator().manual_seed(1)
        self.biases = {
            shard: torch.randn(matrix.shape[:2], generator=generator).bfloat16()
            for shard, matrix in self.matrices.items()
            if options.get("has_bias")
        }
        self.runner = bare_layer(
            config,
            experts=model.experts,
            top_k=model.top_k,
            width=model.width,
            quant_config=config.quant_config,
            router_logits_dtype=torch.float32,
            **options,
        )
        self._load(self.runner.routed_experts)

    @torch.no_grad()
    def _load(self, layer: torch.nn.Module) -> None:
        for shard, matrix in self.matrices.items():
            tensors = quantize(matrix, self.model.precision, largest=8.0)
            tensors |= {"bias": self.biases[shard]} if self.biases else {}
            for suffix, stacked in tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                for expert, tensor in enumerate(stacked):
                    parameter.weight_loader(parameter, tensor, name, shard, expert)
        with set_current_vllm_config(self.config):
            layer.quant_method.process_weights_after_loading(layer)

    @property
    def experts_class(self) -> str:
        return type(self.runner.routed_experts.quant_method.moe_kernel.fused_experts).__name__

    def inputs(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Tokens, and logits in float32, among which there are no ties."""
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(count, self.model.hidden, generator=generator).bfloat16()
        logits = torch.randn(count, self.model.experts, generator=generator)
        return x.to(DEVICE), logits.to(DEVICE)

    @torch.inference_mode()
    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        with forward_pass(self.config, len(x)):
            return self.runner(x.clone(), logits)

    @torch.inference_mode()
    def assert_right(self, count: int) -> None:
        """Compare the output with whole experts in float32, on the routes of vLLM's own router."""
        x, logits = self.inputs(count)
        output = self(x, logits)
        with forward_pass(self.config, count):
            weights, ids = self.runner.router.select_experts(x, logits)
        routes = x.float().cpu(), ids.long().cpu(), weights.cpu()
        name, limit = self.activation.removesuffix("_no_mul"), self.options.get("swiglu_limit")
        expected = reference.experts(*routes, self._weights(), False, ms.Activation(name, limit))
        assert_rows_match(output, expected, fp8=self.model.precision != "bf16")

    def _weights(self) -> ms.ExpertWeights:
        def joined(shards: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
            return torch.cat([shards[s] for s in ("w1", "w3") if s in shards], 1), shards["w2"]

        b13, b2 = joined(self.biases) if self.biases else (None, None)
        gated = "w3" in self.matrices
        return ms.ExpertWeights(*joined(self.matrices), gated=gated, w13_bias=b13, w2_bias=b2)
