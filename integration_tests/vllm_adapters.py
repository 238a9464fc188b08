"""LoRA adapters in PEFT's format, and the checkpoints that have them merged in."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from checkpoints import DEEPSEEK_SCALING, Model
from safetensors.torch import load_file, save_file

RANK = 8
STOPS = range(16, 256, 32)  # As many tokens as the rank.
_LAYER = "layer-0.safetensors"

Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]  # A and B, by the name of their module.


def draw(checkpoint: Path, *parts: str, seed: int = 0) -> Factors:
    """For each matrix of the first layer whose name has one of `parts`: a change half its size."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, weight in sorted(load_file(checkpoint / _LAYER).items()):
        if name.endswith(".weight") and weight.ndim == 2 and any(part in name for part in parts):
            rows, inner = weight.shape
            a = torch.randn(RANK, inner, generator=generator) / math.sqrt(inner)
            b = torch.randn(rows, RANK, generator=generator) / math.sqrt(RANK) / 2
            factors[name.removesuffix(".weight")] = a.bfloat16(), b.bfloat16()
    assert factors, f"no matrix is named like {parts}"
    return factors


@dataclass(frozen=True)
class OnExperts:
    """An adapter that changes each matrix of the routed experts by half its size.

    `form` is "2d", with factors for each expert and projection; "3d", PEFT's for fused experts,
    whose gate and up share their A; or "shared", where the experts share the outer factors.
    """

    model: Model
    seed: int
    form: str = "2d"

    def pairs(self, layer: int = 0) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """A [E or 1, R, inner] and B [E or 1, rows, R] of gate, up and down."""
        model, generator = self.model, torch.Generator().manual_seed(1000 * layer + self.seed)
        outer = 1 if self.form == "shared" else model.experts
        gain = math.sqrt(model.top_k) / (DEEPSEEK_SCALING if model.routes_like_deepseek else 1)

        def factor(count: int, rows: int, inner: int, size: float = 1) -> torch.Tensor:
            values = torch.randn(count, rows, inner, generator=generator)
            return (values * size / math.sqrt(inner)).bfloat16()

        gate_a, up_a = (factor(outer, RANK, model.hidden) for _ in range(2))
        gate_b, up_b = (factor(model.experts, model.width, RANK, 0.5) for _ in range(2))
        down = factor(model.experts, RANK, model.width), factor(outer, model.hidden, RANK, gain)
        return [(gate_a, gate_b), (gate_a if self.form == "3d" else up_a, up_b), down]

    def merged(self, matrices: tuple[torch.Tensor, ...], layer: int = 0) -> list[torch.Tensor]:
        """Gate, up and down in float32."""
        changes = (b.float() @ a.float() for a, b in self.pairs(layer))
        return [m + change.to(m.device) for m, change in zip(matrices, changes, strict=True)]

    def factors(self) -> Factors:
        return {
            f"{self.model.block_name(layer)}.experts{name}": (a.clone(), b.clone())
            for layer in range(self.model.layers)
            for name, (a, b) in self._named(*self.pairs(layer)).items()
        }

    def _named(self, gate: tuple, up: tuple, down: tuple) -> Factors:
        if self.form == "shared":
            return {".w1": gate, ".w3": up, ".w2": down}
        if self.form == "2d":
            return {
                f".{expert}.{name}_proj": (a[expert], b[expert])
                for name, (a, b) in {"gate": gate, "up": up, "down": down}.items()
                for expert in range(self.model.experts)
            }
        both = torch.stack((gate[1], up[1]), 2 if self.model.family == "gpt_oss" else 1)
        pairs = {".base_layer": (gate[0], both.flatten(1, 2)), "": down}
        return {
            name: (a.flatten(0, 1), b.permute(1, 2, 0).flatten(1).contiguous())
            for name, (a, b) in pairs.items()
        }


def write(factors: Factors, folder: Path) -> Path:
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": factor
        for module, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    targets = sorted({module.rpartition(".")[2] for module in factors})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def merge(factors: Factors, checkpoint: Path, folder: Path) -> Path:
    shutil.copytree(checkpoint, folder)
    left = {f"{module}.weight": pair for module, pair in factors.items()}
    for path in checkpoint.glob("layer-*.safetensors"):
        tensors = load_file(path)
        for name in tensors.keys() & left.keys():
            a, b = left.pop(name)
            tensors[name] = (tensors[name] + b.float() @ a.float()).bfloat16()
        save_file(tensors, folder / path.name)
    assert not left, f"the checkpoint has no {[*left]}"
    return folder


def jumping(model: Model, checkpoint: Path, jump: int, layer: int) -> Factors:
    """An adapter on one layer's experts, under which each of `STOPS` leads `jump` stops further.

    Gate and up each put a stop's embedding, much enlarged, into one column of the activation. Down
    turns that into the embedding of the token before the next stop, which drowns all else.
    """
    embedding = load_file(checkpoint / "ends.safetensors")["model.embed_tokens.weight"]
    stops, columns = torch.tensor(STOPS), torch.eye(RANK, model.width, dtype=torch.bfloat16)
    into = embedding[stops] / model.hidden, 16 * columns.T
    pairs = {"gate": into, "up": into, "down": (columns, embedding[stops.roll(-jump) - 1].T / 2)}
    return {
        f"{model.block_name(layer)}.experts.{expert}.{name}_proj": tuple(
            factor.clone(memory_format=torch.contiguous_format) for factor in pair
        )
        for name, pair in pairs.items()
        for expert in range(model.experts)
    }
