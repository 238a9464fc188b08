"""Seeded weights, inputs and routings, and the float32 result that they should give."""

import torch
from torch.nn.functional import gelu, silu

import metashuffle_kernels as ms
from metashuffle_kernels.limits import FP8, FP8_MAX
from metashuffle_plugin.bench.cases import Case

# The standard deviation of FP8 values, which leaves seven of them to the format's largest.
_FP8_SPREAD = FP8_MAX / 7


class Source:
    """Random operands. Its generator is its own, so a failed graph capture cannot spoil it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def fp8(self, *shape: int) -> torch.Tensor:
        return self.normal(*shape).mul_(_FP8_SPREAD).clamp_(-FP8_MAX, FP8_MAX).to(FP8)

    def scales(self, *shape: int) -> torch.Tensor:
        """Unequal scales that bring values from `fp8` to about 1."""
        return (0.6 + 0.8 * self.uniform(*shape)) / _FP8_SPREAD

    def weights(self, case: Case) -> ms.ExpertWeights:
        w13, w13_scale = self._matrices(case, case.up_rows, case.hidden)
        w2, w2_scale = self._matrices(case, case.hidden, case.width)
        block = (case.block, case.block) if case.precision == "fp8-block" else None
        return ms.ExpertWeights(w13, w2, w13_scale, w2_scale, block_shape=block, gated=case.gated)

    def logits(
        self, count: int, tokens: int, experts: int, top_k: int, skew: float
    ) -> torch.Tensor:
        """[count, T, E] bfloat16. The n-th most popular expert is drawn in proportion to n^-skew.

        Each routing ranks the experts anew. The K winners lie well above the rest and apart from
        each other, so no router has a tie to break.
        """
        rank = self.uniform(count, 1, experts).argsort(-1) + 1.0
        gumbel = -(-self.uniform(count, tokens, experts).log()).log()
        winners = (gumbel - skew * rank.log()).topk(top_k).indices
        gaps = 0.1 + 0.3 * self.uniform(count, tokens, top_k)
        values = gaps.cumsum(-1).flip(-1) + 2 * self.uniform(count, tokens, 1) - 1
        losers = -3 - 2 * self.uniform(count, tokens, experts)
        return losers.scatter_(-1, winners, values).bfloat16()

    def _matrices(
        self, case: Case, rows: int, inner: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        fp8 = case.precision != "bf16"
        dtype = FP8 if fp8 else torch.bfloat16
        stack = torch.empty(case.experts, rows, inner, dtype=dtype, device=self.device)
        for matrix in stack:
            matrix.copy_(self.fp8(rows, inner) if fp8 else self.normal(rows, inner) / inner**0.5)
        if not fp8:
            return stack, None
        shapes: dict[str, tuple[int, ...]] = {
            "fp8-tensor": (),
            "fp8-row": (rows, 1),
            "fp8-block": (rows // case.block, inner // case.block),
        }
        return stack, self.scales(case.experts, *shapes[case.precision]) / inner**0.5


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


def reference(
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
