"""The stand-in for DeepEP with a low-latency mode that a CUDA graph can hold.

Its shapes are fixed and it never syncs, for the price of sending every buffer whole.
"""

from collections.abc import Callable
from typing import Any

import deep_ep_wire
import torch
import torch.distributed as dist
from deep_ep_wire import Buffer, Encode, Fill
from torch import Tensor
from torch.nn.functional import pad

_buffers: list["GraphBuffer"] = []


def install() -> None:
    """Make `import deep_ep` give the stand-in, with this buffer."""
    deep_ep_wire.install()
    deep_ep_wire.Buffer = GraphBuffer


def replayed() -> dict[str, int]:
    """As `deep_ep_wire.tally`, but of the dispatches that graphs have replayed."""
    dispatches, overlapped = sum(buffer.replays for buffer in _buffers).tolist()
    return {"dispatches": dispatches, "overlapped": overlapped}


class GraphBuffer(Buffer):
    def __init__(self, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(group, *args, **kwargs)
        self._on_gpu, self._device_group = torch.cuda.is_available(), group
        device = "cuda" if self._on_gpu else "cpu"
        if self._on_gpu:  # vLLM passes a group of gloo's.
            self._device_group = dist.new_group(dist.get_process_group_ranks(group), backend="nccl")
        self.replays = torch.zeros(2, dtype=torch.int64, device=device)
        self._join(self.replays)  # NCCL connects at its first use, which no graph can hold.
        _buffers.append(self)

    def _carry_rows(self, x: Tensor, ids: Tensor, local: int, most: int) -> tuple[Tensor, Fill]:
        """For each local expert, an order of all ranks' rows in which its own come first."""
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            self.replays[: 1 + (self._uncombined > 1)] += 1
        unused = (0, 0, 0, most - len(x))
        every_x, every_ids = self._join(pad(x, unused)), self._join(pad(ids, unused, value=-1))
        experts = self.rank * local + torch.arange(local, device=x.device)
        wanted = (every_ids == experts[:, None, None]).any(2)
        present, order = wanted.int().sort(dim=1, descending=True)

        def fill(buffers: tuple[Tensor, ...], counts: Tensor, encode: Encode) -> None:
            counts.copy_(present.sum(1))
            rows = every_x[order].masked_fill(present[..., None] == 0, torch.nan)
            for slabs, part in zip(buffers, encode(rows.flatten(0, 1)), strict=False):
                slabs.copy_(part.unflatten(0, order.shape))

        return order, fill

    def _carry_results(self, x: Tensor, sources: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        by_token = torch.empty_like(x).scatter_(1, sources[..., None].expand_as(x), x)
        ours = self._join(by_token).chunk(self.group_size, 1)[self.rank]  # [experts, tokens, D]

        def total(ids: Tensor, weights: Tensor) -> Tensor:
            rows = ours[ids, torch.arange(len(ids), device=x.device)[:, None]]
            return (rows * weights[..., None]).masked_fill(ids[..., None] < 0, 0).sum(1)

        return total

    def _join(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, one after the other."""
        with torch.inference_mode(False):  # Gloo's threads write it, outside that mode.
            every = tensor.new_empty(self.group_size * len(tensor), *tensor.shape[1:])
        dist.all_gather_into_tensor(every, tensor.contiguous(), group=self._device_group)
        return every
