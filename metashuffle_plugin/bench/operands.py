"""Seeded weights, inputs and routings."""

import torch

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
