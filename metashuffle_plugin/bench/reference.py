"""The float32 result that a layer should give, and the distance from it."""

import torch
from torch.nn.functional import gelu, silu

import metashuffle_kernels as ms
from metashuffle_plugin.bench.cases import Case


def dequantized(stack: torch.Tensor, scales: torch.Tensor | None, expert: int) -> torch.Tensor:
    """One expert's matrix in float32."""
    matrix = stack[expert].float()
    if scales is None:
        return matrix
    grid = torch.atleast_2d(scales[expert])
    blocks = matrix.view(grid.shape[0], -1, grid.shape[1], matrix.shape[1] // grid.shape[1])
    return (blocks * grid[:, None, :, None]).view_as(matrix)


def route(case: Case, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The routes' weights in float32 and their experts in int64, both [T, K]."""
    if case.llama4:
        best, ids = logits.max(-1, keepdim=True)
        return best.float().sigmoid(), ids
    best, ids = logits.topk(case.top_k)
    return best.float().softmax(-1), ids


def activate(case: Case, x: torch.Tensor) -> torch.Tensor:
    if case.activation == "relu2":
        return x.relu().square()
    gate, up = x.chunk(2, -1)
    if case.activation == "silu":
        return silu(gate) * up
    return gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[case.activation]) * up


def expert_output(
    case: Case, x: torch.Tensor, weights: ms.ExpertWeights, expert: int
) -> torch.Tensor:
    """[T, D] float32, from float32 `x`."""
    inner = activate(case, x @ dequantized(weights.w13, weights.w13_scale, expert).T)
    return inner @ dequantized(weights.w2, weights.w2_scale, expert).T


def layer_output(
    case: Case, weights: ms.ExpertWeights, x: torch.Tensor, logits: torch.Tensor
) -> torch.Tensor:
    """[R, T, D] float32: the layer's output for `x` [T, D] under each of `logits` [R, T, E]."""
    scores, ids = route(case, logits.flatten(0, 1))
    out = torch.zeros(len(ids), case.hidden, device=x.device)
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        score, inputs = scores[rows, slots].unsqueeze(1), x[rows % len(x)].float()
        if case.llama4:
            out[rows] += expert_output(case, inputs * score, weights, expert)
        else:
            out[rows] += expert_output(case, inputs, weights, expert) * score
    return out.view(len(logits), *x.shape)


def row_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative L2 error of the worst row; NaN if any row holds one."""
    return float(((got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
