"""The layer in plain PyTorch: the one definition that kernels, tests and benchmark answer to."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import gelu, silu, softplus

from metashuffle_kernels.adapters import Adapters, factors
from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.formats.base import Projection
from metashuffle_kernels.limits import FP8, FP8_MAX, MAX_LOGIT, MIN_SCALE, MIN_SCORE_SUM
from metashuffle_kernels.options import SWIGLU, Activation, Routing
from metashuffle_kernels.weights import ExpertWeights, format_of, projections

# Rows [n, inner], a projection and an expert, to their float32 product.
Multiply = Callable[[torch.Tensor, Projection, int], torch.Tensor]

# What multiplies the up projection: a function of the gate, or of itself if there is no gate.
_FACTORS: dict[str, Callable[[torch.Tensor, Activation], torch.Tensor]] = {
    "silu": lambda gate, rule: silu(gate) if rule.alpha == 1 else _swish(gate, rule.alpha),
    "gelu": lambda gate, _: gelu(gate),
    "gelu_tanh": lambda gate, _: gelu(gate, approximate="tanh"),
    "relu2": lambda up, _: up.relu(),
    "swiglustep": lambda gate, rule: silu(gate).clamp(max=rule.limit),
    "situ": lambda gate, rule: _capped(gate, rule.gate_cap) * gate.sigmoid(),
}
_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits.clamp(max=MAX_LOGIT)).sqrt(),
}


def moe(
    x: torch.Tensor,
    logits: torch.Tensor,
    weights: ExpertWeights,
    routing: Routing,
    activation: Activation = SWIGLU,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """[T, D] float32."""
    routes = route(logits, routing, bias)
    return experts(x, *routes, weights, routing.weight_on_input, activation)


def experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    scores: torch.Tensor,
    weights: ExpertWeights,
    weight_on_input: bool = False,
    activation: Activation = SWIGLU,
    multiply: Multiply | None = None,
    adapters: Adapters | None = None,
    adapter_ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """[T, D] float32, from local `ids`, in which -1 drops a route, and `scores`, each [T, K].

    Nothing is rounded to less than float32, unless `multiply` does that.
    """
    format, (up, down) = format_of(weights), projections(weights)

    def exactly(rows: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
        return rows.float() @ format.dequantize(projection, expert, torch.float32).T

    def project(
        rows: torch.Tensor, tokens: torch.Tensor, by: Projection, expert: int, weight: Any
    ) -> torch.Tensor:
        product = (multiply or exactly)(rows, by, expert)
        if adapters is not None and adapter_ids is not None:
            _adapt(product, rows.float(), adapter_ids[tokens], adapters, by, expert)
        return product * weight if by.bias is None else product * weight + by.bias[expert]

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        score = scores[tokens, slots, None].float()
        before, after = (score, 1) if weight_on_input else (1, score)
        hidden = activate(project(x[tokens], tokens, up, expert, before), activation)
        total.index_add_(0, tokens, project(hidden, tokens, down, expert, 1) * after)
    return total


def _adapt(
    product: torch.Tensor,
    rows: torch.Tensor,
    ids: torch.Tensor,
    adapters: Adapters,
    projection: Projection,
    expert: int,
) -> None:
    """Add to each row of an expert's `product` what the adapter with its id makes of that row."""
    for slot in ids[(ids >= 0) & (ids < len(adapters.up_a))].unique().tolist():
        if adapters.enabled is None or adapters.enabled[slot]:
            own = [
                [f[slot, expert % f.shape[1]].float() for f in parts]
                for parts in factors(adapters, projection.name)
            ]
            deltas = [rows[ids == slot] @ a.T @ b.T for a, b in zip(*own, strict=True)]
            product[ids == slot] += torch.cat(deltas, dim=1)


def route(
    logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids [T, K] of each token's best experts, and their float32 weights."""
    logits, unranked = logits.float(), logits.isnan()
    scores = _SCORES[routing.scoring](logits.masked_fill(unranked, -torch.inf))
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
    return ids, scores * routing.scaling_factor


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    # An ascending sort puts NaN last, and a stable one gives ties to the lower index.
    return (-values).argsort(dim=-1, stable=True)[..., :count]


def activate(projected: torch.Tensor, activation: Activation) -> torch.Tensor:
    check_choice("activation", activation.name, _FACTORS)
    gate, up = projected.chunk(2, dim=-1) if activation.gated else (projected, projected)
    if (limit := activation.limit) is not None:
        gate = gate if activation.name == "swiglustep" else gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    if activation.beta:
        up = up + activation.beta
    return _FACTORS[activation.name](gate, activation) * _capped(up, activation.up_cap)


def _swish(x: torch.Tensor, slope: float) -> torch.Tensor:
    return x * (x * slope).sigmoid()


def _capped(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else cap * (x / cap).tanh()


def quantize(x: torch.Tensor, static: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """x in FP8, and the scale of each row, [T, 1]."""
    x = x.float()
    scale = x.abs().amax(dim=1, keepdim=True) / FP8_MAX if static is None else static.view(1, 1)
    scale = scale.clamp(min=MIN_SCALE).expand(len(x), 1)
    return (x / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def dequantize(x: torch.Tensor, scale: torch.Tensor, group: int = 0) -> torch.Tensor:
    """Float32 rows, from FP8 ones with a scale for each `group` columns, or for all."""
    return x.float() * scale.repeat_interleave(group or 1, dim=1)[:, : x.shape[1]]
