"""What a server should answer: Transformers' model in float32, on the dequantised experts."""

import dataclasses
from pathlib import Path

import logprobs
import torch
from checkpoints import Model, stored_weights
from sglang_adapters import Adapter
from sglang_server import write_sglang_checkpoint
from transformers import AutoModelForCausalLM


@torch.no_grad()
def dequantized_logprobs(
    model: Model, tokens: list[int], folder: Path, adapter: Adapter | None = None
) -> list[torch.Tensor]:
    """After each token; with the experts' output as it is, then scaled by LOW and by HIGH."""
    write_sglang_checkpoint(dataclasses.replace(model, precision="bf16"), folder)
    module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    outputs = []  # The parameters that an expert's output is proportional to, and their values.
    for index, layer in enumerate(module.model.layers):
        experts = layer.mlp.experts
        gate, up, down = adapter.merged(index) if adapter else stored_weights(model, index)
        gate_up = torch.cat((gate, up), 1)
        if model.family == "gpt_oss":
            gate_up, down = torch.stack((gate, up), 2).flatten(1, 2).mT, down.mT
            outputs.append((experts.down_proj_bias, experts.down_proj_bias.clone()))
        experts.gate_up_proj.copy_(gate_up)
        outputs.append((experts.down_proj, down.float()))
    answers = []
    for factor in (1, logprobs.LOW, logprobs.HIGH):
        for parameter, values in outputs:
            parameter.copy_(values * factor)
        answers.append(module(torch.tensor([tokens])).logits[0].log_softmax(1))
    return answers
