"""What a MoE block of one of our checkpoints should give, in float32 on the CPU."""

import torch
from checkpoints import DEEPSEEK_SCALING, Model, expert_weights
from tolerances import BLOCK, BLOCK_GAIN, worst_row

import metashuffle_kernels as ms
from metashuffle_kernels import reference


def assert_block_matches(model: Model, x, routes, output, *, fp8: bool = False) -> None:
    """Compare the first layer's output with its experts, on `routes`: weights and ids, [T, K]."""
    scores, ids = (tensor.cpu() for tensor in routes)
    x, output = x.float().cpu(), output.float().cpu()
    if model.has_shared_expert:
        shared = _joined(*expert_weights(model, 0, shared=True))
        output = output - reference.moe(x, x[:, :1], shared, ms.Routing(1))
    routed = _joined(*expert_weights(model, 0))
    expected = reference.experts(x, ids, scores, routed, model.family == "llama4")
    if model.routes_like_deepseek:
        expected *= DEEPSEEK_SCALING
    assert_rows_match(output, expected, fp8=fp8 or model.precision != "bf16")


def _joined(gate, up, down):
    return ms.ExpertWeights(torch.cat([gate, up], dim=1), down)


def assert_rows_match(output: torch.Tensor, expected: torch.Tensor, *, fp8: bool = False) -> None:
    output = output.float().cpu()
    worst = worst_row(output, expected)
    assert worst < BLOCK["fp8" if fp8 else "bf16"], f"row errors of up to {worst}"
    if len(output) >= 16:  # Fewer rows do not average the noise away.
        gain = (output * expected).sum() / expected.square().sum()
        assert abs(gain - 1) < BLOCK_GAIN, f"the output is {gain:.3f} times the expected one"
