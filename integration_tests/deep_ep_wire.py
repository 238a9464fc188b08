"""A stand-in for the package `deep_ep`, over any process group and on any device.

It follows `Buffer` in DeepEP's deep_ep/buffers/legacy.py and csrc/legacy/buffer.hpp: the arguments,
their checks, and the shapes, dtypes and strides of the results. What DeepEP leaves unwritten holds
NaN here, and nothing arrives before its hook or event has been waited for. Unlike DeepEP, it
synchronises with the host, and takes hidden sizes that DeepEP's kernels are not compiled for.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

FP8, FP8_MAX, GROUP = torch.float8_e4m3fn, 448.0, 128
Hook = Callable[[], None]
Encode = Callable[[Tensor], tuple[Tensor, ...]]  # Rows as they travel, and any scales.
Fill = Callable[[tuple[Tensor, ...], Tensor, Encode], None]  # Writes those, and the counts.

# This process's "dispatches", and those "overlapped": sent while another was yet to be combined.
tally: Counter[str] = Counter()
_awaiting_results: set[int] = set()


def install() -> None:
    """Make `import deep_ep` and `import nixl_ep` give the stand-ins."""
    nixl_ep = module_from_spec(ModuleSpec("nixl_ep", None))
    nixl_ep.Buffer = NixlBuffer
    sys.modules.update(deep_ep=sys.modules[__name__], nixl_ep=nixl_ep)


def results_are_on_their_way() -> bool:
    """Whether the calling thread has sent a combine that has not been received."""
    return threading.get_ident() in _awaiting_results


def quantize(x: Tensor, *, round_scale: bool = False) -> tuple[Tensor, Tensor]:
    """[T, D] as FP8, and its float32 scales [T, D/128]."""
    groups = x.float().unflatten(1, (-1, GROUP))
    scale = groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / FP8_MAX
    scale = scale.log2().ceil().exp2() if round_scale else scale
    return (groups / scale).flatten(1).to(FP8), scale.squeeze(2)


class Config:
    """Launch choices, which change no result."""

    def __init__(self, *sizes: int, **named_sizes: int) -> None:
        pass

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0

    get_rdma_buffer_size_hint = get_nvl_buffer_size_hint


class EventOverlap:
    def __init__(self, event: Hook | None = None) -> None:
        self.event = event

    def current_stream_wait(self) -> None:
        assert self.event is not None
        self.event()


class _Received(NamedTuple):
    """What a normal dispatch hands to its combine."""

    tokens: int
    sent_to_us: list[Tensor]  # For each rank, which of its tokens.


class _Batched(NamedTuple):
    """What a low-latency dispatch hands to its combine."""

    shape: tuple[int, int, int]
    sources: Any  # Where each row came from.


class Buffer:
    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        **tuning: Any,
    ) -> None:
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.low_latency_mode = low_latency_mode
        self._in_flight = self._uncombined = 0

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        assert new_num_sms % 2 == 0
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(lambda: None)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config()

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return 0

    def clean_low_latency_buffer(self, max_tokens: int, hidden: int, num_experts: int) -> None:
        assert self.low_latency_mode
        assert not self._in_flight

    def destroy(self) -> None:
        assert not self._in_flight

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        _check(topk_idx, torch.int64, dims=2)
        assert num_experts % self.group_size == 0
        chosen = topk_idx[..., None] == torch.arange(num_experts, device=topk_idx.device)
        in_rank = chosen.any(1).unflatten(1, (self.group_size, -1)).any(2)
        event = self.capture() if async_finish else EventOverlap()
        return in_rank.sum(0).int(), None, chosen.sum((0, 1)).int(), in_rank, event

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        *,
        num_tokens_per_rank: Tensor,
        is_token_in_rank: Tensor,
        num_tokens_per_expert: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: None = None,
        num_tokens_per_rdma_rank: None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Tensor, Tensor, list[int], _Received, EventOverlap]:
        """A token reaches a rank once, with local ids; other ranks' routes get -1 and weight 0."""
        parts = x if isinstance(x, tuple) else (x,)
        assert handle is None
        assert parts[0].dim() == 2
        assert parts[0].is_contiguous()
        assert parts[0][:1].nbytes % 16 == 0
        assert all(scale.dtype == torch.float32 for scale in parts[1:])
        _check(topk_idx, torch.int64, dims=2)
        _check(topk_weights, torch.float32, dims=2)
        assert all(len(part) == len(topk_idx) for part in (*parts, topk_weights))

        self._count_dispatch()
        masks = [mask[:, self.rank] for mask in self._gather(is_token_in_rank)]
        *rows, ids, weights = (
            torch.cat([t[mask] for t, mask in zip(self._gather(part), masks, strict=True)])
            for part in (*parts, topk_idx, topk_weights)
        )
        local = len(num_tokens_per_expert) // self.group_size
        ids -= self.rank * local
        foreign = (ids < 0) | (ids >= local)
        ids[foreign], weights[foreign] = -1, 0
        counts = torch.bincount(ids[~foreign], minlength=local).tolist()
        counts = [count + -count % expert_alignment for count in counts]

        arrived = [_poisoned(part.shape, part) for part in rows]
        event = _deliver(lambda: list(map(Tensor.copy_, arrived, rows)), later=async_finish)
        received = tuple(arrived) if isinstance(x, tuple) else arrived[0]
        return received, ids, weights, counts, _Received(len(topk_idx), masks), event

    def combine(
        self,
        x: Tensor,
        handle: _Received,
        topk_weights: None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, EventOverlap]:
        """The plain sum of what the ranks return for a token."""
        _check(x, torch.bfloat16, dims=2)
        assert topk_weights is None
        assert len(x) == sum(mask.sum() for mask in handle.sent_to_us)
        places = torch.cat([_places(rank, mask) for rank, mask in enumerate(handle.sent_to_us)])
        total = x.new_zeros((handle.tokens, x.shape[1]), dtype=torch.float32)
        for rows, (rank, token) in zip(self._gather(x), self._gather(places.T), strict=True):
            total[token[rank == self.rank]] += rows[rank == self.rank]
        out = _poisoned(total.shape, x)
        receive = self._count_combine(lambda: out.copy_(total))
        return out, None, _deliver(receive, later=async_finish)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, _Batched, EventOverlap, Hook | None]:
        """Rows [local experts, ranks x most tokens, D], and how many each expert has, in int32."""
        _check(x, torch.bfloat16, dims=2)
        _check(topk_idx, torch.int64, dims=2)
        local, hidden = num_experts // self.group_size, x.shape[1]
        capacity = self.group_size * num_max_dispatch_tokens_per_rank
        assert len(x) == len(topk_idx) <= num_max_dispatch_tokens_per_rank, (len(x), len(topk_idx))
        assert num_experts % self.group_size == 0
        assert capacity % 4 == 0
        assert hidden % (512 if use_fp8 else 128) == 0
        assert not use_ue8m0, "the stand-in has no packed scales"

        self._count_dispatch()
        packed = _poisoned((local, capacity, hidden), x, FP8 if use_fp8 else x.dtype)
        scales = _poisoned((local, hidden // GROUP, capacity), x, torch.float32).mT
        counts = x.new_full((local,), capacity, dtype=torch.int32)
        sources, fill = self._carry_rows(x, topk_idx, local, num_max_dispatch_tokens_per_rank)

        def receive() -> None:
            encode = partial(quantize, round_scale=round_scale) if use_fp8 else lambda x: (x,)
            fill((packed, scales), counts, encode)

        handle = _Batched((local, capacity, hidden), sources)
        waits = self._send(receive, async_finish, return_recv_hook)
        return (packed, scales) if use_fp8 else packed, counts, handle, *waits

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: _Batched,
        *,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """The weighted sum of a token's experts. Routes with id -1 are left out."""
        _check(x, torch.bfloat16, dims=3)
        _check(topk_idx, torch.int64, dims=2)
        _check(topk_weights, torch.float32, dims=2)
        assert x.shape == handle.shape
        assert topk_idx.shape == topk_weights.shape
        assert not zero_copy
        shape = (len(topk_idx), x.shape[2])
        result = _poisoned(shape, x) if out is None else out
        _check(result, x.dtype, dims=2)
        assert result.shape == shape

        total = self._carry_results(x, handle.sources)

        def receive() -> None:  # As in DeepEP, the ids and weights are read only now.
            result.copy_(total(topk_idx, topk_weights))

        return result, *self._send(self._count_combine(receive), async_finish, return_recv_hook)

    def _carry_rows(self, x: Tensor, ids: Tensor, local: int, most: int) -> tuple[Any, Fill]:
        """For each local expert, the rank and token of its rows: [count, 2]. And their arrival."""
        # Rows are sorted on the host, since each sync is slow on a card that processes share.
        every_x, every_ids = self._gather(x.cpu()), self._gather(ids.cpu())
        rows, sources = [], []
        for expert in range(self.rank * local, (self.rank + 1) * local):
            masks = [(each == expert).any(1) for each in every_ids]
            # The ranks' rows come in the order of their arrival, so nothing may rely on it.
            order = [(rank + expert) % self.group_size for rank in range(self.group_size)]
            rows.append(torch.cat([every_x[rank][masks[rank]] for rank in order]))
            sources.append(torch.cat([_places(rank, masks[rank]) for rank in order]))

        def fill(buffers: tuple[Tensor, ...], counts: Tensor, encode: Encode) -> None:
            sizes, arrived = [len(own) for own in rows], torch.cat(rows).to(x.device)
            counts.copy_(torch.tensor(sizes))
            for slabs, part in zip(buffers, encode(arrived), strict=False):
                for slab, own in zip(slabs, part.split(sizes), strict=True):
                    slab[: len(own)] = own

        return sources, fill

    def _carry_results(self, x: Tensor, sources: Any) -> Callable[[Tensor, Tensor], Tensor]:
        """The function that sums each of this rank's tokens' results, by their ids and weights."""
        rows, places = [], []
        for expert, source in enumerate(sources):
            rows.append(x[expert, : len(source)])
            global_id = self.rank * len(x) + expert
            places.append(torch.nn.functional.pad(source, (0, 1), value=global_id))
        every_row = torch.cat(self._gather(torch.cat(rows).cpu()))
        every_place = torch.cat(self._gather(torch.cat(places)))
        ours = every_place[:, 0] == self.rank
        _, token, experts = every_place[ours].to(x.device).T
        returned = every_row[ours].to(x.device)

        def total(ids: Tensor, weights: Tensor) -> Tensor:
            weight = (weights[token] * (ids[token] == experts[:, None])).sum(1)
            zeros = weights.new_zeros((len(ids), x.shape[2]))
            return zeros.index_add_(0, token, returned * weight[:, None])

        return total

    def _count_dispatch(self) -> None:
        tally.update(dispatches=1, overlapped=int(self._uncombined > 0))
        self._uncombined += 1

    def _count_combine(self, write: Callable[[], Any]) -> Hook:
        """Returns `write`, which now also ends the sender's wait."""
        self._uncombined -= 1
        _awaiting_results.add(sender := threading.get_ident())

        def receive() -> None:
            write()
            _awaiting_results.discard(sender)

        return receive

    def _send(
        self, receive: Hook, async_finish: bool, return_recv_hook: bool
    ) -> tuple[EventOverlap, Hook | None]:
        assert self.low_latency_mode
        assert not (async_finish and return_recv_hook)
        assert self._in_flight < 2, "DeepEP has two low-latency buffers"
        if not return_recv_hook:
            return _deliver(receive, later=async_finish), None

        def hook() -> None:
            self._in_flight -= 1
            receive()

        self._in_flight += 1
        return EventOverlap(), hook

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor. Their lengths may differ."""
        every: list[Any] = [None] * self.group_size
        wide = tensor.float() if tensor.dtype == FP8 else tensor  # FP8 cannot be pickled.
        with torch.inference_mode(False):  # Gloo's threads write the results, outside that mode.
            dist.all_gather_object(every, wide.to("cpu", copy=True), group=self.group)
        return [each.to(tensor) for each in every]


class NixlBuffer(Buffer):
    """As vLLM calls NIXL's: DeepEP's low-latency mode under other names. No rank ever fails."""

    dispatch, combine = Buffer.low_latency_dispatch, Buffer.low_latency_combine
    get_rdma_size_hint = staticmethod(Buffer.get_low_latency_rdma_size_hint)

    def __init__(self, rank: int, tcp_store_group: dist.Store) -> None:
        assert rank == dist.get_rank()

    def update_memory_buffers(
        self, num_ranks: int, num_experts_per_rank: int, num_rdma_bytes: int
    ) -> None:
        pass

    def connect_ranks(self, ranks: list[int]) -> None:
        super().__init__(dist.new_group(ranks, backend="gloo"), low_latency_mode=True)

    def set_tcp_store_group(self, store: dist.Store | None) -> None:
        pass

    def query_mask_buffer(self, mask: Tensor) -> None:
        mask.zero_()


class ElasticBuffer:
    """After deep_ep/buffers/elastic.py, without a sync: rows for the worst case, and a count."""

    def __init__(self, group: dist.ProcessGroup, num_max_tokens_per_rank: int) -> None:
        self._exact, self.num_max_tokens_per_rank = Buffer(group), num_max_tokens_per_rank

    def dispatch(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        topk_idx: Tensor,
        topk_weights: Tensor,
        num_experts: int,
        num_max_tokens_per_rank: int,
        do_expand: bool,
        do_cpu_sync: bool,
        async_with_compute_stream: bool,
    ) -> tuple[Any, Tensor, Tensor, "EPHandle", EventOverlap]:
        assert not any((do_expand, do_cpu_sync, async_with_compute_stream))
        assert len(topk_idx) <= num_max_tokens_per_rank <= self.num_max_tokens_per_rank
        per_rank, _, per_expert, in_rank, _ = self._exact.get_dispatch_layout(topk_idx, num_experts)
        rows, ids, weights, _, received, event = self._exact.dispatch(
            x,
            num_tokens_per_rank=per_rank,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=topk_idx,
            topk_weights=topk_weights,
        )
        unused = self._exact.group_size * num_max_tokens_per_rank - len(ids)

        def padded(part: Tensor, value: float = torch.nan) -> Tensor:
            return torch.cat([part, part.new_full((unused, part.shape[1]), value)])

        sums = torch.stack([mask.sum() for mask in received.sent_to_us]).cumsum(0).int()
        rows = tuple(map(padded, rows)) if isinstance(rows, tuple) else padded(rows)
        return rows, padded(ids, 1), padded(weights), EPHandle(received, sums), event

    def combine(
        self,
        x: Tensor,
        handle: "EPHandle",
        topk_weights: None,
        async_with_compute_stream: bool,
        allocate_on_comm_stream: bool,
    ) -> tuple[Tensor, None, EventOverlap]:
        rows = x[: handle.psum_num_recv_tokens_per_scaleup_rank[-1]]
        return self._exact.combine(rows, handle.received, async_finish=async_with_compute_stream)


class EPHandle(NamedTuple):
    received: _Received
    psum_num_recv_tokens_per_scaleup_rank: Tensor


def _check(tensor: Tensor, dtype: torch.dtype, *, dims: int) -> None:
    assert (tensor.dtype, tensor.dim()) == (dtype, dims), (tensor.dtype, tensor.shape)
    assert tensor.is_contiguous()


def _poisoned(shape: tuple[int, ...], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype or like.dtype, device=like.device)


def _places(rank: int, mask: Tensor) -> Tensor:
    """[count, 2]: the rank, and each token that the mask selects."""
    return torch.nn.functional.pad(mask.nonzero(), (1, 0), value=rank)


def _deliver(write: Callable[[], Any], *, later: bool) -> EventOverlap:
    if later:
        return EventOverlap(write)
    write()
    return EventOverlap()
