"""Random LoRA adapters in PEFT's format, and the checkpoints that have them merged in."""

import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8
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
    tensors = load_file(checkpoint / _LAYER)
    for module, (a, b) in factors.items():
        name = f"{module}.weight"
        tensors[name] = (tensors[name] + b.float() @ a.float()).bfloat16()
    save_file(tensors, folder / _LAYER)
    return folder
