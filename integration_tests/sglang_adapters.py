"""Random LoRA adapters on routed experts, SGLang's manager of them, and the merged results."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from checkpoints import DEEPSEEK_SCALING, Model, expert_biases, stored_weights
from safetensors.torch import save_file

import metashuffle_kernels as ms
from metashuffle_kernels import reference

TARGETS = ["gate_proj", "up_proj", "down_proj"]
MAX_RANK = 16
SCALING = 2


@dataclass(frozen=True)
class Adapter:
    """It changes each matrix of `model`'s routed experts by about half its size.

    Attributes:
        stacked: whether one tensor holds all experts' factors.
        shared_outer: whether all experts share gate's A, up's A and down's B.
        changed: which of gate, up and down it has.
    """

    name: str
    model: Model
    rank: int = MAX_RANK
    stacked: bool = False
    shared_outer: bool = False
    changed: tuple[int, ...] = (0, 1, 2)

    def factors(self, layer: int, matrix: int) -> tuple[torch.Tensor, torch.Tensor]:
        model, down = self.model, matrix == 2
        rows, inner = (model.hidden, model.width) if down else (model.width, model.hidden)
        generator = torch.Generator().manual_seed(sum(self.name.encode()) * 99 + layer * 3 + matrix)
        a = torch.randn(model.experts, self.rank, inner, generator=generator) / math.sqrt(inner)
        b = torch.randn(model.experts, rows, self.rank, generator=generator) / math.sqrt(self.rank)
        if self.shared_outer:
            a, b = (a, b[:1]) if down else (a[:1], b)
        return a.bfloat16(), (b / 2 / SCALING).bfloat16()

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = {}
        for layer in range(self.model.layers):
            prefix = f"base_model.model.{self.model.block_name(layer)}.experts"
            for matrix in self.changed:
                for letter, factor in zip("AB", self.factors(layer, matrix), strict=True):
                    name = f"{self._names[matrix]}.lora_{letter}.weight"
                    if self.stacked or self.shared_outer:
                        tensors[f"{prefix}.{name}"] = factor
                    else:
                        tensors |= {f"{prefix}.{e}.{name}": t.clone() for e, t in enumerate(factor)}
        return tensors

    def config(self) -> dict:
        targets = [self._names[matrix] for matrix in self.changed]
        sizes = {"r": self.rank, "lora_alpha": SCALING * self.rank}
        return {"peft_type": "LORA", "target_modules": targets, **sizes}

    def write(self, parent: Path) -> Path:
        (folder := parent / f"adapter-{self.name}").mkdir(parents=True)
        save_file(self.tensors(), folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(self.config()))
        return folder

    def merged(self, layer: int) -> list[torch.Tensor]:
        """Gate, up and down with the adapter merged in, in float32."""
        matrices = [matrix.float() for matrix in stored_weights(self.model, layer)]
        for matrix in self.changed:
            a, b = self.factors(layer, matrix)
            matrices[matrix] = matrices[matrix] + SCALING * b.float() @ a.float()
        return matrices

    @property
    def _names(self) -> list[str]:
        return ["w1", "w3", "w2"] if self.model.family == "mixtral" else TARGETS


def manager(module: torch.nn.Module, slots: int, initial: Sequence = ()):
    """As SGLang's model runner builds it, from the arguments of this process."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.runtime_context import get_lora, get_server_args

    options, dtype = get_lora(), next(module.parameters()).dtype
    return LoRAManager(
        *(module, module.config, slots, LoadConfig(), dtype, get_server_args()),
        lora_backend=options.lora_backend,
        max_lora_rank=options.max_lora_rank,
        target_modules=options.lora_target_modules and set(options.lora_target_modules),
        lora_paths=list(initial),
    )


def named(name: str, path: Path | str = "tensors", *, pinned: bool = False):
    from sglang.srt.lora.lora_registry import LoRARef

    return LoRARef(lora_id=name, lora_name=name, lora_path=str(path), pinned=pinned)


def load(manager, *adapters: Adapter, pinned: bool = False) -> None:
    for each in adapters:
        reference = named(each.name, each.name, pinned=pinned)
        result = manager._load_lora_adapter_from_tensors(reference, each.tensors(), each.config())
        assert result.success, result.error_message


def batch(names: Sequence[str | None], length: int) -> SimpleNamespace:
    """A request of `length` tokens for each adapter's name, as far as LoRA reads a batch."""
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    lengths = [length] * len(names)
    return SimpleNamespace(
        lora_ids=list(names),
        batch_size=len(names),
        forward_mode=ForwardMode.DECODE if length == 1 else ForwardMode.EXTEND,
        extend_seq_lens=torch.tensor(lengths, dtype=torch.int32),
        extend_seq_lens_cpu=lengths,
        extend_num_tokens=sum(lengths),
        is_prefill_only=False,
        return_logprob=False,
    )


def prepare(manager, requests: Sequence[Adapter | None], length: int) -> None:
    names = [each and each.name for each in requests]
    manager.fetch_new_loras(set(names))
    manager.prepare_lora_batch(batch(names, length))


def expected(model: Model, requests: Sequence[Adapter | None], x, routes) -> torch.Tensor:
    """The first layer's routed experts on equally long requests, each with its merged weights."""
    activation, biases, parts = ms.Activation(), {}, []
    if model.family == "gpt_oss":
        activation = ms.Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
        gate, up, down = (bias.float() for bias in expert_biases(model, 0))
        biases = {"w13_bias": torch.cat([gate, up], 1), "w2_bias": down}
    pieces = (tensor.chunk(len(requests)) for tensor in (x.float(), *routes[:2]))
    for each, rows, scores, ids in zip(requests, *pieces, strict=True):
        gate, up, down = (each or Adapter("", model, changed=())).merged(0)
        weights = ms.ExpertWeights(torch.cat([gate, up], 1), down, **biases)
        on_input = model.family == "llama4"
        parts.append(reference.experts(rows, ids, scores.float(), weights, on_input, activation))
    return torch.cat(parts) * (DEEPSEEK_SCALING if model.routes_like_deepseek else 1)
