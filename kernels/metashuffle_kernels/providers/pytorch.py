"""The layer in plain PyTorch, for CPUs. It reads the counts back, so graphs cannot capture it."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import gelu, silu

from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.limits import FP8, FP8_MAX, MIN_SCALE, MIN_SCORE_SUM
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.problem import Batch, Problem, scale_group
from metashuffle_kernels.providers.base import Provider
from metashuffle_kernels.weights import ExpertWeights

_GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
}


class TorchProvider(Provider):
    name = "torch"
    summary = "plain PyTorch"

    @classmethod
    def refusal(cls, problem: Problem) -> None:
        return None

    def _build(self, weights: ExpertWeights, example: Batch) -> None:
        """There is nothing to compile."""

    def workspace_bytes(self, tokens: int) -> int:
        return 0

    @torch.no_grad()
    def _run(self, weights: ExpertWeights, batch: Batch) -> None:
        # torch's products sum in an order that depends on their size.
        step = 1 if self.problem.batch_invariant else len(batch.x)
        with torch.autocast(batch.x.device.type, enabled=False):
            for first in range(0, len(batch.x), step):
                self._run_rows(weights, batch.rows(slice(first, first + step)))

    def _run_rows(self, weights: ExpertWeights, batch: Batch) -> None:
        problem, routing = self.problem, self.problem.routing
        ids, scores = self._routes(batch)
        x = batch.x
        if batch.x_scale is not None:
            x = dequantize(x, batch.x_scale, (1, scale_group(problem.hidden, batch.x_scale)))
        elif problem.fp8:
            x = _round_to_fp8(x.float(), weights.input_scale)

        total = torch.zeros_like(batch.out, dtype=torch.float32)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            score = scores[tokens, slots, None]
            w13, w2 = self._matrices(weights, expert)
            projected = (x[tokens].to(w13.dtype) @ w13.T).float()
            if routing.weight_on_input:
                projected *= score
            if weights.w13_bias is not None:
                projected += weights.w13_bias[expert]
            hidden = _activate(projected, problem.activation)
            if problem.fp8:
                hidden = _round_to_fp8(hidden, weights.intermediate_scale)
            y = (hidden.to(w2.dtype) @ w2.T).float()
            if weights.w2_bias is not None:
                y += weights.w2_bias[expert]
            total.index_add_(0, tokens, y if routing.weight_on_input else y * score)
        batch.out.copy_(total)

    def _routes(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Local ids [T, K] with -1 for a dropped route, and their float32 weights."""
        problem = self.problem
        if batch.logits is not None:
            ids, scores = select_experts(batch.logits, problem.routing, batch.correction_bias)
        else:
            assert batch.ids is not None
            assert batch.weights is not None
            ids, scores = batch.ids.long(), batch.weights.float()
        keep = (ids >= 0) & (ids < problem.global_experts)
        if batch.padding_mask is not None:
            keep &= ~batch.padding_mask[:, None]
        if batch.expert_map is not None:
            ids = batch.expert_map[ids * keep].long()
        keep &= (ids >= 0) & (ids < problem.experts)
        return ids.where(keep, -1), scores * problem.routing.scaling_factor

    def _matrices(self, weights: ExpertWeights, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        w13, w2, block = weights.w13[expert], weights.w2[expert], self.problem.scale_block
        if weights.w13_scale is None or weights.w2_scale is None:
            return w13.to(self.problem.wide_dtype), w2.to(self.problem.wide_dtype)
        s13, s2 = weights.w13_scale[expert], weights.w2_scale[expert]
        if block == (0, 0):
            return w13.float() * s13, w2.float() * s2
        halves = zip(w13.chunk(1 + weights.gated), s13.chunk(1 + weights.gated), strict=True)
        return torch.cat([dequantize(*half, block) for half in halves]), dequantize(w2, s2, block)


def select_experts(
    logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids [T, K] of each token's best experts, and their float32 weights before scaling."""
    logits, unranked = logits.float(), logits.isnan()
    scores = logits.masked_fill(unranked, -torch.inf)
    scores = scores.softmax(dim=1) if routing.scoring == "softmax" else scores.sigmoid()
    merits = logits if bias is None else (scores + bias).masked_fill(unranked, torch.nan)
    if routing.top_groups == routing.groups:
        ids = _best(merits, routing.top_k)
    else:
        groups = merits.unflatten(1, (routing.groups, -1))
        leaders = groups.gather(2, _best(groups, 1 if bias is None else 2))
        leaders = leaders.masked_fill(leaders.isnan(), -torch.inf)
        chosen = _best(leaders.sum(dim=2), routing.top_groups).sort().values
        members = torch.arange(logits.shape[1], device=logits.device).view(routing.groups, -1)
        candidates = members[chosen].flatten(1)
        ids = candidates.gather(1, _best(merits.gather(1, candidates), routing.top_k))
    scores = scores.gather(1, ids)
    if routing.renormalize:
        scores = scores / scores.sum(dim=1, keepdim=True).clamp(min=MIN_SCORE_SUM)
    return ids, scores


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    # An ascending sort puts NaN last, and a stable one gives ties to the lower index.
    return (-values).argsort(dim=-1, stable=True)[..., :count]


def _activate(projected: torch.Tensor, activation: Activation) -> torch.Tensor:
    if not activation.gated:
        return projected.relu().square()
    gate, up = projected.chunk(2, dim=1)
    if (limit := activation.limit) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    check_choice("activation", activation.name, _GATES)
    return _GATES[activation.name](gate) * up


def dequantize(values: torch.Tensor, scale: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    rows, columns = values.shape
    scale = scale.repeat_interleave(block[0], dim=0).repeat_interleave(block[1] or 1, dim=1)
    return values.float() * scale[:rows, :columns]


def quantize(x: torch.Tensor, static: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """x in FP8, and the scale of each row, [T, 1]."""
    x = x.float()
    scale = x.abs().amax(dim=1, keepdim=True) / FP8_MAX if static is None else static.view(1, 1)
    scale = scale.clamp(min=MIN_SCALE).expand(len(x), 1)
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def _round_to_fp8(values: torch.Tensor, static: torch.Tensor | None) -> torch.Tensor:
    """The float32 values that survive quantisation."""
    rounded, scale = quantize(values, static)
    return rounded.float() * scale
