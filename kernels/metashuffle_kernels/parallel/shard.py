"""This rank's part of the layer: all that can be checked, built and run without the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch

from metashuffle_kernels.checks import check_tensor
from metashuffle_kernels.layer import BoundLayer
from metashuffle_kernels.limits import FLOAT_DTYPES, PIECE_TOKENS
from metashuffle_kernels.options import check_routing
from metashuffle_kernels.parallel import pytorch, wire
from metashuffle_kernels.parallel.grid import Grid
from metashuffle_kernels.prepared import prepare_shared
from metashuffle_kernels.problem import Batch, Parameters, Spec
from metashuffle_kernels.side_stream import beside
from metashuffle_kernels.weights import ExpertWeights, format_of


class Shard:
    """`spec.max_tokens` is the largest share.

    Attributes:
        held: the global ids of the experts on this rank.
        settings: what must be the same on all ranks.
        steps: `launches` or its twin `pytorch`, according to the provider.
    """

    def __init__(self, grid: Grid, spec: Spec, parameters: Parameters) -> None:
        weights, shared, _, bias, _ = self.parameters = parameters
        expert_map = _own_map(grid, weights, parameters.expert_map)
        self.spec, self.experts, self.hidden = spec, len(expert_map), weights.w2.shape[1]
        self.held: list[int] = (expert_map >= 0).nonzero().flatten().tolist()
        self._wire_dtype = format_of(weights).operand_dtype(spec.dtype)
        wire.check_row(self.hidden, self._wire_dtype)

        most = min(spec.max_tokens * grid.local.size * grid.hosts.size, PIECE_TOKENS)
        scaled_already = replace(spec.routing, scaling_factor=1.0)
        routed = replace(spec, routing=scaled_already, max_tokens=most, partial=True)
        self._routed = BoundLayer(routed, Parameters(weights, expert_map=expert_map), torch.int32)
        check_routing(spec.routing, self.experts, bias is not None)
        if bias is not None:
            check_tensor("correction_bias", bias, (self.experts,), FLOAT_DTYPES, weights.w2.device)
        self.steps = _steps_for(self._routed.provider)
        self._shared = None if shared is None else prepare_shared(spec, shared, weights)
        self._warm_up()
        self.settings: dict[str, object] = {
            "routing": spec.routing,
            "the use of correction_bias": bias is not None,
            "dtype": spec.dtype,
            "activation": spec.activation,
            "precise": spec.precise,
            "the number of experts": self.experts,
            "the form of weights": _form(weights),
            "the form of shared_expert": None if shared is None else _form(shared),
        }

    def pack(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The tokens as rows for the wire, quantised if the experts multiply them so."""
        scale = None
        if x.dtype != self._wire_dtype:
            x, scale = self.steps.quantize(x, self.parameters.weights.input_scale)
        return wire.pack(wire.Tokens(x, ids, weights, scale))

    def apply(self, rows: torch.Tensor) -> torch.Tensor:
        """For each row from the wire, the sum over its experts on this rank, [rows, D]."""
        out = rows.new_empty((len(rows), self.hidden), dtype=self.spec.wide_dtype)
        for first in range(0, len(rows), PIECE_TOKENS):
            piece = slice(first, first + PIECE_TOKENS)
            t = wire.unpack(rows[piece], self._wire_dtype, self.spec.routing.top_k)
            self._routed.experts(t.x, t.ids, t.weights, x_scale=t.x_scale, out=out[piece])
        return out

    @contextmanager
    def shared_meanwhile(self, batch: Batch) -> Iterator[torch.Tensor | None]:
        """Yields the shared expert's result, which is ready after the body."""
        x, weights = batch.x, self.parameters.shared_expert
        if self._shared is None or weights is None or len(x) == 0:
            yield None
            return
        self._shared.check_form(Parameters(weights))
        out = x.new_empty(x.shape, dtype=self.spec.wide_dtype)
        # Not urgent: the collectives are the longer path, and must not queue behind it.
        with beside(partial(self._shared.run_shared, weights, batch, out), x.device, urgent=False):
            yield out

    def _warm_up(self) -> None:
        """Compile the experts for rows as they arrive, before any rank has to wait for that."""
        x = self.parameters.weights.w2.new_zeros((1, self.hidden), dtype=self.spec.dtype)
        ids = x.new_full((1, self.spec.routing.top_k), -1, dtype=torch.int32)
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
    (_, hidden, width), format = weights.w2.shape, format_of(weights)
    static = None if weights.input_scale is None else weights.input_scale.item()
    return f"D={hidden} F={width * format.PACKING} {format} with input_scale {static}"
