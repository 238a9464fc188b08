"""What a MoE block of one of our checkpoints should give, in float32 on the CPU."""

import torch
from checkpoints import DEEPSEEK_SCALING, Model, expert_biases, expert_weights, stored_weights
from quantized_checkpoints import PACKINGS
from tolerances import BLOCK, BLOCK_GAIN, worst_row

import metashuffle_kernels as ms
from metashuffle_kernels import reference


def assert_block_matches(
    model: Model, x, routes, output, *, fp8: bool = False, layer: int = 0
) -> None:
    """Compare a layer's output with its experts, on `routes`: weights and ids, [T, K]."""
    scores, ids = (tensor.cpu() for tensor in routes)
    x, output = x.float().cpu(), output.float().cpu()
    if model.has_shared_expert:
        shared = ms.ExpertWeights(*_joined(*expert_weights(model, layer, shared=True)))
        output = output - reference.moe(x, x[:, :1], shared, ms.Routing(1))
    activation, b13, b2 = ms.Activation(), None, None
    if model.family == "gpt_oss":
        activation = ms.Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
        b13, b2 = _joined(*expert_biases(model, layer))
    routed = ms.ExpertWeights(*_joined(*stored_weights(model, layer)), w13_bias=b13, w2_bias=b2)
    expected = reference.experts(x, ids, scores, routed, model.family == "llama4", activation)
    if model.routes_like_deepseek:
        expected *= DEEPSEEK_SCALING
    assert_rows_match(output, expected, fp8=fp8 or quantizes_rows(model.precision_of(layer)))


def quantizes_rows(precision: str) -> bool:
    return precision != "bf16" and precision not in PACKINGS


def _joined(gate, up, down):
    return torch.cat([gate, up], dim=1), down


def assert_rows_match(output: torch.Tensor, expected: torch.Tensor, *, fp8: bool = False) -> None:
    output = output.float().cpu()
    worst = worst_row(output, expected)
    assert worst < BLOCK["fp8" if fp8 else "bf16"], f"row errors of up to {worst}"
    if len(output) >= 16:  # Fewer rows do not average the noise away.
        gain = (output * expected).sum() / expected.square().sum()
        assert abs(gain - 1) < BLOCK_GAIN, f"the output is {gain:.3f} times the expected one"
