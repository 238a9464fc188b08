"""The instruments of the all-to-all server tests, checked on Transformers' GLM-4.5."""

from dataclasses import replace

import deep_ep_wire
import pytest
import torch
from checkpoints import write_checkpoint
from transformers import AutoModelForCausalLM
from vllm_checked_traffic import COMPARED_TOKENS, PROMPTS, spreads_of
from vllm_wide import LARGEST_SPREAD, MODEL


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    model = replace(MODEL, precision="bf16", draft=False)
    folder = write_checkpoint(model, tmp_path_factory.mktemp("glm"))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def answer(module, change_input=lambda *args: args) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-probabilities after each token of a prompt, and its experts in the last layer."""
    routes = []

    def hook(_, args):
        routes.append(args[1].sort().values)
        return change_input(*args)

    hooks = [layer.mlp.experts.register_forward_pre_hook(hook) for layer in module.model.layers]
    rows = module(torch.tensor(PROMPTS[-1:])).logits[0].bfloat16().float().log_softmax(1)
    for each in hooks:
        each.remove()
    return rows, routes[-1]


def spreads(rows: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    values, tokens = (part.tolist() for part in rows.topk(COMPARED_TOKENS))
    pairs = zip(tokens, values, strict=True)
    return spreads_of([dict(zip(*pair, strict=True)) for pair in pairs], expected)


def test_a_token_alone_decides_its_experts_and_the_next_token(module):
    (rows, routes), tokens = answer(module), torch.tensor(PROMPTS[-1])
    assert torch.equal(rows.argmax(1), (tokens + 1) % MODEL.vocab)
    assert len(torch.cat([tokens[:, None], routes], 1).unique(dim=0)) == len(tokens.unique())
    assert len(routes.unique()) == MODEL.experts


def test_the_spread_passes_fp8_rows_and_catches_one_lost_expert(module):
    def rounded(x, *routes):
        rows, scales = deep_ep_wire.quantize(x)
        return rows.float() * scales.repeat_interleave(deep_ep_wire.GROUP, 1), *routes

    expected, routes = answer(module)
    assert 0.01 < spreads(answer(module, rounded)[0], expected).max() < LARGEST_SPREAD / 2

    last = module.model.layers[-1].mlp.experts
    hook = last.register_forward_pre_hook(lambda _, a: (*a[:2], a[2] * (a[1] != 7)))
    caught = spreads(answer(module)[0], expected) >= LARGEST_SPREAD
    hook.remove()
    assert torch.equal(caught, (routes == 7).any(1))
