"""Trained weights and real activations of Granite 3.1 1B-A400M, with Transformers' own output.

    python integration_tests/granite.py FILE

writes a slice of one layer to FILE, for a machine that cannot download the model.
"""

import argparse
import copy
import json
import shutil
from pathlib import Path

import quantized_checkpoints
import torch
from safetensors.torch import load_file, save_file

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "A lighthouse keeper's day began at dusk. She trimmed the wick, wound the clockwork that "
    "turned the lens, and wrote the wind, the pressure and each passing ship into the log. "
    "On 14 March 1887 the glass fell to 28.9 inches, and by midnight the sea stood over the "
    "landing. def mean(xs): return sum(xs) / len(xs)  # Le phare est resté allumé toute la nuit."
)

# A slice keeps all of D and one 128-wide block of F, for as many experts as fit into 6 MB.
SLICE_LAYER, SLICE_EXPERTS, SLICE_WIDTH, SLICE_TOP_K = 11, 6, 128, 3

_PROJECTIONS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def record(layers: list[int]) -> dict[int, tuple[torch.nn.Module, torch.Tensor]]:
    """Run the model on TEXT. For each of `layers`: its MoE module, and the input [T, D] it got."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    blocks = {layer: model.model.layers[layer].block_sparse_moe for layer in layers}
    inputs = {}
    hooks = [
        block.register_forward_pre_hook(lambda block, args: inputs.update({block: args[0][0]}))
        for block in blocks.values()
    ]
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    return {layer: (block, inputs[block]) for layer, block in blocks.items()}


@torch.no_grad()
def layer_case(block: torch.nn.Module, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """The module's BF16 weights and input, and its logits and output when run in float32."""
    exact = copy.deepcopy(block).float()
    return {
        "x": x,
        "w13": block.experts.gate_up_proj.detach(),
        "w2": block.experts.down_proj.detach(),
        "top_k": torch.tensor(block.router.top_k),
        "logits": torch.nn.functional.linear(x.float(), exact.router.weight),
        "expected": exact(x.float()[None])[0],
    }


@torch.no_grad()
def slice_case(block: torch.nn.Module, x: torch.Tensor) -> dict[str, torch.Tensor]:
    """`layer_case` of a smaller module of the same class, which holds a part of these weights."""
    config = copy.deepcopy(block.experts.config)
    config.num_local_experts, config.num_experts_per_tok = SLICE_EXPERTS, SLICE_TOP_K
    config.intermediate_size = SLICE_WIDTH
    small = type(block)(config).bfloat16()
    gate, up = block.experts.gate_up_proj[:SLICE_EXPERTS].chunk(2, dim=1)
    small.experts.gate_up_proj.copy_(torch.cat([gate[:, :SLICE_WIDTH], up[:, :SLICE_WIDTH]], 1))
    small.experts.down_proj.copy_(block.experts.down_proj[:SLICE_EXPERTS, :, :SLICE_WIDTH])
    small.router.weight.copy_(block.router.weight[:SLICE_EXPERTS])
    return layer_case(small, x)


def write_quantized(source: Path, packing: str, packed: Path, twin: Path, device: str) -> None:
    """Write the model with its experts in `packing`, and a BF16 twin with the same values."""
    files = source.glob("*.safetensors")
    plain = {name: tensor for file in files for name, tensor in load_file(file).items()}
    quantized = {}
    for name, tensor in plain.items():
        block, _, linear = name.removesuffix(".weight").rpartition(".")
        if linear not in _PROJECTIONS:
            quantized[name] = tensor
            continue
        values, projections = [], _PROJECTIONS[linear]
        for projection, matrices in zip(
            projections, tensor.chunk(len(projections), 1), strict=True
        ):
            # No scale spans rows, so all experts can be packed as one matrix.
            tensors, rounded = quantized_checkpoints.pack(
                packing, matrices.flatten(0, 1)[None].to(device)
            )
            values.append(rounded.view(matrices.shape).bfloat16().cpu())
            for suffix, stacked in tensors.items():
                shapes = [torch.tensor(matrices.shape[1:])] * len(matrices)
                parts = (
                    shapes if suffix == "weight_shape" else stacked[0].cpu().chunk(len(matrices))
                )
                for expert, part in enumerate(parts):
                    quantized[f"{block}.experts.{expert}.{projection}.{suffix}"] = part.clone()
        plain[name] = torch.cat(values, 1)

    for folder, tensors in ((packed, quantized), (twin, plain)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    dense = ["lm_head", "re:.*self_attn.*", "re:.*router.*", r"re:.*\.gate$"]
    config["quantization_config"] = quantized_checkpoints.quantization_config(packing, dense)
    (packed / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a slice of one Granite MoE layer.")
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    case = slice_case(*record([SLICE_LAYER])[SLICE_LAYER])
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in case.items()}, file)
