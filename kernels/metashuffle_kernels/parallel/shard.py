"""This rank's part of the layer: all that can be checked, built and run without the others."""

from dataclasses import replace
from functools import partial
from types import ModuleType

import torch

from metashuffle_kernels.checks import check_tensor
from metashuffle_kernels.layer import PartialLayer
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, MAX_TOKENS
from metashuffle_kernels.options import Activation, Routing, check_routing
from metashuffle_kernels.parallel import pytorch, wire
from metashuffle_kernels.parallel.grid import Grid
from metashuffle_kernels.shared_expert import check_shared_expert
from metashuffle_kernels.weights import ExpertWeights, scale_block


class Shard:
    """The arguments are those of `ExpertParallelLayer`; `capacity` is the largest share.

    Attributes:
        held: the global ids of the experts on this rank.
        bias: the correction bias, if any, as an entry for `steps.route`.
        settings: what must be the same on all ranks.
        steps: `launches` or its twin `pytorch`, according to the provider.
    """

    def __init__(
        self,
        grid: Grid,
        weights: ExpertWeights,
        routing: Routing,
        capacity: int,
        expert_map: torch.Tensor | None,
        correction_bias: torch.Tensor | None,
        shared_expert: ExpertWeights | None,
        dtype: torch.dtype | None,
        activation: Activation,
        precise: bool,
        provider: str | None,
    ) -> None:
        expert_map = _own_map(grid, weights, expert_map)
        self._weights, self.routing, self.dtype = weights, routing, dtype or weights.w2.dtype
        self.experts, self.hidden = len(expert_map), weights.w2.shape[1]
        self.held: list[int] = (expert_map >= 0).nonzero().flatten().tolist()
        wire.check_row(self.hidden, weights.w2.dtype)

        build = partial(
            PartialLayer, dtype=dtype, activation=activation, precise=precise, provider=provider
        )
        most = min(capacity * grid.local.size * grid.hosts.size, MAX_TOKENS)
        scaled_already = replace(routing, scaling_factor=1.0)
        self._routed = build(
            weights,
            scaled_already,
            router_dtype=torch.int32,
            expert_map=expert_map,
            max_tokens=most,
        )
        check_routing(routing, self.experts, correction_bias is not None)
        if correction_bias is not None:
            size, device = (self.experts,), weights.w2.device
            check_tensor("correction_bias", correction_bias, size, FLOAT_DTYPES, device)
        self.bias = {} if correction_bias is None else {"bias": correction_bias}
        self.steps, self.shared = _steps_for(self._routed.provider), None
        if shared_expert is not None:
            check_shared_expert(shared_expert, weights)
            build = partial(build, dtype=self.dtype, router_dtype=torch.float32)
            self.shared = build(shared_expert, Routing(1), max_tokens=capacity)
        self.tensors = [correction_bias, *vars(weights).values()]
        self.tensors += vars(shared_expert).values() if shared_expert else []
        self._warm_up()
        self.settings: dict[str, object] = {
            "routing": routing,
            "the use of correction_bias": correction_bias is not None,
            "dtype": self.dtype,
            "activation": activation,
            "precise": precise,
            "the number of experts": self.experts,
            "the form of weights": _form(weights),
            "the form of shared_expert": None if shared_expert is None else _form(shared_expert),
        }

    def pack(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The tokens as rows for the wire, quantised if the weights are."""
        scale = None
        if self._weights.w2.dtype == FP8:
            x, scale = self.steps.quantize(x, self._weights.input_scale)
        return wire.pack(wire.Tokens(x, ids, weights, scale))

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        """For each row from the wire, the sum over its experts on this rank, [rows, D]."""
        out = rows.new_empty((len(rows), self.hidden), dtype=self._routed.out_dtype)
        for first in range(0, len(rows), MAX_TOKENS):
            piece = slice(first, first + MAX_TOKENS)
            t = wire.unpack(rows[piece], self._weights.w2.dtype, self.routing.top_k)
            self._routed.experts(t.x, t.ids, t.weights, x_scale=t.x_scale, out=out[piece])
        return out

    def _warm_up(self) -> None:
        """Compile the experts for rows as they arrive, before any rank has to wait for that."""
        x = self._weights.w2.new_zeros((1, self.hidden), dtype=self.dtype)
        ids = x.new_full((1, self.routing.top_k), -1, dtype=torch.int32)
        self.apply(self.pack(x, ids, ids.float()))


def _own_map(grid: Grid, weights: ExpertWeights, expert_map: torch.Tensor | None) -> torch.Tensor:
    held, device = len(weights.w2), weights.w2.device
    if expert_map is None:
        ids = torch.arange(held * grid.hosts.size, dtype=torch.int32, device=device)
        ids -= held * grid.hosts.index
        return ids.where((ids >= 0) & (ids < held), -1)
    check_tensor("expert_map", expert_map, ("E",), (torch.int32,), device)
    if stray := [local for local in expert_map.tolist() if not -1 <= local < held]:
        raise ValueError(
            f"expert_map must hold -1 or the index of one of this rank's {held} experts, "
            f"got {stray[0]}"
        )
    # The other ranks learn the placement once, so a later change must not reach this one alone.
    return expert_map.clone(memory_format=torch.contiguous_format)


def _steps_for(provider: str) -> ModuleType:
    if provider == "torch":
        return pytorch
    from metashuffle_kernels.parallel import launches  # loads Triton

    return launches


def _form(weights: ExpertWeights) -> str:
    _, hidden, width = weights.w2.shape
    form = f"D={hidden} F={width} {weights.w2.dtype}"
    if weights.w2.dtype != FP8:
        return form
    static = None if weights.input_scale is None else weights.input_scale.item()
    return f"{form} with scale blocks {scale_block(weights)} and input_scale {static}"
