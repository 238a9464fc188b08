"""The expert-parallel layer: a token travels to its experts' ranks, and their sums travel back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from metashuffle_kernels.checks import check_choice, check_int, check_tensor, check_type
from metashuffle_kernels.inference import without_backward
from metashuffle_kernels.layer import layer_dtype
from metashuffle_kernels.limits import FLOAT_DTYPES, INDEX_DTYPES, PIECE_TOKENS
from metashuffle_kernels.options import SWIGLU, Activation, Routing
from metashuffle_kernels.parallel import pytorch
from metashuffle_kernels.parallel.grid import Grid, agree, errors_shared
from metashuffle_kernels.parallel.peers import Milestone, Peers
from metashuffle_kernels.parallel.shard import Shard
from metashuffle_kernels.parallel.trips import EagerTrip, GraphTrip
from metashuffle_kernels.problem import Batch, Parameters, Spec
from metashuffle_kernels.weights import ExpertWeights

MODES = ("eager", "graph")


class ExpertParallelLayer:
    """A mixture-of-experts layer whose experts are spread over the ranks of a process group.

    All ranks construct it together, and make the same calls in the same order, even with no tokens.

    Args:
        weights: the experts on this rank. With `tp_group`, by default this rank's slice of the
            width of its host's experts; a `w2_bias` is then added on each rank that has one.
        routing, correction_bias, dtype, activation, precise, provider: as for `MoELayer`.
        group: the ranks that hold different tokens and different experts.
        max_tokens: the largest T of any rank.
        mode: "eager" sends only the rows that a rank needs, and syncs with the host once. "graph"
            sends `max_tokens` rows to each rank, never syncs, and may be captured in CUDA graphs.
        tp_group: the ranks that hold the same tokens as this one. Each sends only its share of
            them through `group`, and all get the whole result.
        expert_map: [global E] int32, from global id to local id or -1; read once. By default the
            ranks of `group` hold equal runs of experts, in order.
        shared_expert: weights with E = 1, whole on every rank.
        timeout: the seconds that a call or `synchronize` waits for other ranks.
    """

    def __init__(
        self,
        weights: ExpertWeights,
        routing: Routing,
        group: dist.ProcessGroup,
        *,
        max_tokens: int,
        mode: str = "eager",
        tp_group: dist.ProcessGroup | None = None,
        expert_map: torch.Tensor | None = None,
        correction_bias: torch.Tensor | None = None,
        shared_expert: ExpertWeights | None = None,
        dtype: torch.dtype | None = None,
        activation: Activation = SWIGLU,
        precise: bool = False,
        provider: str | None = None,
        timeout: float = 300.0,
    ) -> None:
        check_type("weights", weights, ExpertWeights)
        check_type("group", group, dist.ProcessGroup)
        hosts, local = Peers("group", group, timeout), Peers("tp_group", tp_group, timeout)
        self._grid, self._device = Grid(hosts, local, timeout), weights.w2.device
        hosts.check_backend(self._device)
        local.check_backend(self._device)
        self._mode, self._max_tokens, self._failure = mode, max_tokens, ""
        self._gpu = weights.w2.get_device()  # -1 on the CPU
        with torch.cuda.device(self._gpu):
            with errors_shared(self._grid):
                _check_options(mode, max_tokens, timeout)
                self._capacity = self._grid.shares(max_tokens)[0]
                dtype = layer_dtype(weights, dtype)
                spec = Spec(routing, dtype, activation, precise, False, self._capacity, provider)
                parameters = Parameters(weights, shared_expert, expert_map, correction_bias)
                self._shard = shard = Shard(self._grid, spec, parameters)
                if mode == "graph" and weights.w2.is_cuda and shard.steps is pytorch:
                    raise ValueError("provider 'torch' syncs with the host, so use mode 'eager'")
            settings = {"mode": mode, "max_tokens": max_tokens, **shard.settings}
            owners = agree(self._grid, settings, shard.held, shard.experts)
        # The id of a dropped route, -1, finds the last entry.
        self._owners = torch.tensor([*owners, hosts.size], device=self._device)

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        padding_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Route this rank's tokens by `router_logits` and return their output, [T, D].

        Args:
            x: [T, D]. T may differ between the ranks of `group`, and may be 0.
            router_logits: [T, global E], float.
            padding_mask: [T] bool. A true row gives zeros and goes to no expert.
        """
        self._check_call(x, padding_mask)
        shape = (len(x), self._shard.experts)
        check_tensor("router_logits", router_logits, shape, FLOAT_DTYPES, self._device)
        return self._serve(Batch(x, router_logits, padding_mask=padding_mask))

    def experts(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        padding_mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Like calling the layer, on routes that the caller chose. See `MoELayer.experts`."""
        self._check_call(x, padding_mask)
        shape = (len(x), self._shard.spec.routing.top_k)
        check_tensor("topk_ids", topk_ids, shape, INDEX_DTYPES, self._device)
        check_tensor("topk_weights", topk_weights, shape, FLOAT_DTYPES, self._device)
        return self._serve(Batch(x, None, topk_ids, topk_weights, padding_mask=padding_mask))

    def synchronize(self) -> None:
        """Wait for the current stream, or raise TimeoutError. Nothing else watches a replay."""
        with self._in_step():
            Milestone(self._device).wait(self._grid.timeout)

    def _serve(self, batch: Batch) -> torch.Tensor:
        with self._in_step():
            out = self._forward(batch)
        return without_backward(out, [*batch, *self._shard.parameters.contents()])

    def _forward(self, batch: Batch) -> torch.Tensor:
        grid, shard, tokens = self._grid, self._shard, len(batch.x)
        x = (batch := batch.rows(grid.own_share(tokens))).x
        rule = (shard.spec.routing, shard.experts, shard.parameters.correction_bias)
        ids, weights = shard.steps.route(batch, *rule)
        rows = shard.pack(x, ids, weights)
        trip: EagerTrip | GraphTrip
        if self._mode == "eager":
            trip = EagerTrip(grid, self._owners[ids], tokens)
        else:
            trip = GraphTrip(grid, self._capacity)
        with shard.shared_meanwhile(batch) as shared:
            arrived = trip.send(rows)
            results = shard.apply(grid.local.gather(arrived, trip.arrivals))
            returned = trip.bring_back(self._reduce_scatter(results, trip.arrivals))
        out = x.new_empty(x.shape)
        shard.steps.add_up(returned, trip.positions, grid.hosts.size, shared, out)
        return grid.local.gather(out, grid.shares(tokens))

    def _reduce_scatter(self, results: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        """The library's own would pad, round after each rank, and add in an order of its choice."""
        local = self._grid.local
        if local.size == 1:
            return results
        own = sizes[local.index]
        parts = local.exchange(results, sizes, [own] * local.size)
        out = torch.empty_like(parts[:own])
        self._shard.steps.add_up(parts, None, local.size, None, out)
        return out

    def _check_call(self, x: torch.Tensor, padding: torch.Tensor | None) -> None:
        check_tensor("x", x, ("T", self._shard.hidden), (self._shard.spec.dtype,), self._device)
        if len(x) > self._max_tokens:
            raise ValueError(
                f"x has {len(x)} tokens, over the max_tokens of {self._max_tokens}: split it"
            )
        if padding is not None:
            check_tensor("padding_mask", padding, (len(x),), (torch.bool,), self._device)
        if self._mode == "eager" and x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError("mode 'eager' syncs with the host; to capture it, use mode 'graph'")

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After a call that broke off, collectives would pair with the wrong ones elsewhere."""
        if self._failure:
            raise RuntimeError(
                f"this rank is out of step since a call ended in {self._failure}: restart all ranks"
            )
        try:
            with torch.cuda.device(self._gpu), torch.no_grad():
                yield
        except BaseException as error:
            self._failure = type(error).__name__
            raise


def _check_options(mode: str, max_tokens: int, timeout: float) -> None:
    check_choice("mode", mode, MODES)
    check_int("max_tokens", max_tokens, 1, PIECE_TOKENS)
    if not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf):
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout!r}")
