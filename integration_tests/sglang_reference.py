"""What a server should answer: Transformers' model in float32, on the dequantised experts."""

import dataclasses
from pathlib import Path

import logprobs
import torch
from checkpoints import Model, stored_weights
from sglang_server import write_sglang_checkpoint
from transformers import AutoModelForCausalLM


@torch.no_grad()
def dequantized_logprobs(model: Model, tokens: list[int], folder: Path) -> list[torch.Tensor]:
    """After each token; with the experts' output as it is, then scaled by LOW and by HIGH."""
    write_sglang_checkpoint(dataclasses.replace(model, precision="bf16"), folder)
    answers = []
    for factor in (1, logprobs.LOW, logprobs.HIGH):
        module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for index, layer in enumerate(module.model.layers):
            experts, (gate, up, down) = layer.mlp.experts, stored_weights(model, index)
            gate_up = torch.cat((gate, up), 1)
            if model.family == "gpt_oss":
                gate_up, down = torch.stack((gate, up), 2).flatten(1, 2).mT, down.mT
                experts.down_proj_bias.mul_(factor)
            experts.gate_up_proj.copy_(gate_up)
            experts.down_proj.copy_(down.float() * factor)
        answers.append(module(torch.tensor([tokens])).logits[0].log_softmax(1))
    return answers
