"""Load a checkpoint into SGLang's own model class in this process, and run its MoE block.

Everything here is on the CPU, unless the arguments name another device.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import sglang_probe
import torch
from block_reference import assert_block_matches
from checkpoints import Model
from sglang.srt import distributed, runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import BypassedTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from metashuffle_plugin.sglang.construction import finish


def server_args(folder: Path | str = "dummy", **options: object) -> ServerArgs:
    load_plugins()
    defaults = {"moe_runner_backend": "metashuffle", "device": "cpu", "skip_tokenizer_init": True}
    arguments = ServerArgs(model_path=str(folder), **(defaults | options))
    arguments.resolve_once()
    return arguments


def configure(folder: Path | str = "dummy", **options: object) -> ServerArgs:
    return publish(server_args(folder, **options))


def publish(arguments: ServerArgs) -> ServerArgs:
    """Make these the arguments of this process, as a scheduler does."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(rank))
    initialize_moe_config()
    return arguments


@contextlib.contextmanager
def single_rank() -> Iterator[None]:
    sglang_probe.allow_plain_cpu()
    configure()
    # SGLang compiles some helpers, which takes long.
    with tempfile.TemporaryDirectory() as folder, torch.compiler.set_stance("force_eager"):
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


def bare_layer(*, experts=8, top_k=2, size=256, **options: object) -> FusedMoE:
    """A MoE layer as a model would ask for it, with D = F = `size` and random weights."""
    options = {"params_dtype": torch.bfloat16, "prefix": "model.layers.0.mlp.experts"} | options
    layer = FusedMoE(experts, size, size, layer_id=0, top_k=top_k, **options)
    generator = torch.Generator().manual_seed(0)
    for weight in (layer.w13_weight, layer.w2_weight):
        weight.data.copy_(torch.randn(weight.shape, generator=generator) / size**0.5)
    for name, bias in layer.named_parameters():
        if name.endswith("bias"):
            bias.data.normal_(generator=generator)
    return layer


@dataclass
class Loaded:
    """A model inside SGLang, with the MoE block of one of its layers."""

    model: Model
    module: torch.nn.Module
    layer: int = 0

    @classmethod
    def load(cls, model: Model, folder: Path, **options: object) -> "Loaded":
        return cls.under(configure(folder, **options), model)

    @classmethod
    def under(cls, arguments: ServerArgs, model: Model) -> "Loaded":
        """Load the checkpoint that the arguments of this process name."""
        module = get_model(
            model_config=ModelConfig.from_server_args(arguments),
            load_config=LoadConfig(load_format=arguments.load_format),
            device_config=DeviceConfig(arguments.device),
        )
        finish(module, draft=False)
        return cls(model, module)

    @property
    def block(self) -> torch.nn.Module:
        language_model = getattr(self.module, "language_model", self.module)
        return language_model.get_submodule(self.model.block_name(self.layer))

    def tokens(self, count: int) -> torch.Tensor:
        x = torch.randn(count, self.model.hidden, generator=torch.Generator().manual_seed(0))
        return x.to(self.block.experts.params_dtype)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        gate = self.block.router if hasattr(self.block, "router") else self.block.gate
        if self.model.routes_like_deepseek:  # Their gates give float32 on a GPU.
            x = x.float()
        return torch.nn.functional.linear(x, gate.weight.to(x.dtype), getattr(gate, "bias", None))

    def shared_expert(self, x: torch.Tensor) -> torch.Tensor:
        name = "shared_expert" if self.model.family == "llama4" else "shared_experts"
        return getattr(self.block, name)(x).float()

    def check(self, count: int) -> None:
        """With SGLang's router, and with the logits that it would hand us on a GPU."""
        block, x = self.block, self.tokens(count)
        routes = block.topk.forward_native(x, self.logits(x))
        chosen = (routes.topk_weights.float(), routes.topk_ids.long())
        bypassed = block.topk.forward_cuda(x, self.logits(x))
        assert isinstance(bypassed, BypassedTopKOutput)
        for given in (routes, bypassed):
            before = x.clone()
            output = block.experts(x, given)
            assert torch.equal(x, before)
            if self.model.has_shared_expert:
                output = output.float() + self.shared_expert(x)
            assert_block_matches(self.model, x, chosen, output, layer=self.layer)
