"""Seeded weights, inputs and routings."""

from typing import Any

import torch

import metashuffle_kernels as ms
from metashuffle_kernels.limits import FP8, FP8_MAX
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.precisions import ACT_ORDER
from metashuffle_plugin.bench.reference import activation

# The standard deviation of FP8 values, which leaves seven of them to the format's largest.
_FP8_SPREAD = FP8_MAX / 7
# The root mean square of the 16 codes of a format.
_INT4_SPREAD, _E2M1_SPREAD = 4.6, 2.9

# One projection's, by what their names in `ms.ExpertWeights` add to its own.
_Tensors = dict[str, torch.Tensor]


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
        # Large enough for some values to reach the activation's limit, and then scaled back.
        limit = activation(case).limit
        gain = limit / 2.5 if limit else 1.0
        matrices = self._packed if case.stored.bits == 4 else self._unpacked
        tensors: dict[str, Any] = {}
        for name, rows, inner, spread in (
            ("w13", case.up_rows, case.hidden, gain),
            ("w2", case.hidden, case.width, gain**-2),
        ):
            made = matrices(case, rows, inner, spread / inner**0.5)
            if case.biased:
                made["_bias"] = (self.normal(case.local, rows) / 2).bfloat16()
            tensors |= {name + suffix: tensor for suffix, tensor in made.items()}
        if case.stored.bits == 4:
            return ms.ExpertWeights.from_4bit(case.stored.format, **tensors)
        block = (case.block, case.block) if case.precision == "fp8-block" else None
        return ms.ExpertWeights(**tensors, block_shape=block, gated=case.gated)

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

    def _unpacked(self, case: Case, rows: int, inner: int, spread: float) -> _Tensors:
        fp8 = case.precision != "bf16"
        dtype = FP8 if fp8 else torch.bfloat16
        stack = torch.empty(case.local, rows, inner, dtype=dtype, device=self.device)
        for matrix in stack:
            matrix.copy_(self.fp8(rows, inner) if fp8 else self.normal(rows, inner) * spread)
        if not fp8:
            return {"": stack}
        shapes: dict[str, tuple[int, ...]] = {
            "fp8-tensor": (),
            "fp8-row": (rows, 1),
            "fp8-block": (rows // case.block, inner // case.block),
        }
        return {"": stack, "_scale": self.scales(case.local, *shapes[case.precision]) * spread}

    def _packed(self, case: Case, rows: int, inner: int, spread: float) -> _Tensors:
        """Every code is as likely as any other, and every group has a scale of its own."""
        stored, experts = case.stored, case.local
        step = spread / (_E2M1_SPREAD if stored.format.endswith("fp4") else _INT4_SPREAD)
        made = {"": self._bytes(0, 256, experts, rows, inner // 2)}
        factors = self.uniform(experts, rows, stored.groups(inner)).add_(0.5)
        if stored.format == "mxfp4":
            made["_scale"] = factors.mul_(step).log2_().round_().add_(127).to(torch.uint8)
        elif stored.format == "nvfp4":
            made["_scale"] = factors.mul_(256).to(FP8)
            made["_global_scale"] = (self.uniform(experts) + 0.5) * step / 256
        else:
            made["_scale"] = factors.mul_(step).bfloat16()
        if stored.zero_points:
            made["_zero"] = self._bytes(5, 11, *factors.shape)
        if stored.format == ACT_ORDER:
            made["_g_idx"] = (self.uniform(experts, inner).argsort() // stored.group).int()
        return made

    def _bytes(self, low: int, high: int, *shape: int) -> torch.Tensor:
        empty = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return empty.random_(low, high, generator=self._generator)
