"""The collectives of one process group, and waits that end when a rank does not answer."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from metashuffle_kernels.checks import check_type

Value = TypeVar("Value")

_ADVICE = (
    "A rank has died, or has not made the same calls in the same order: read the other ranks' "
    "logs, and restart them all"
)


class Peers:
    """The ranks of a group, where None stands for this rank alone. Sizes count rows."""

    def __init__(self, name: str, group: dist.ProcessGroup | None, timeout: float) -> None:
        self._name, self._group, self._timeout = name, group, timeout
        self.index, self.size = 0, 1
        if group is not None:
            check_type(name, group, dist.ProcessGroup)
            self.index, self.size = group.rank(), group.size()

    def check_backend(self, device: torch.device) -> None:
        if self._group is None:
            return
        wanted = "nccl" if device.type == "cuda" else "gloo"
        if f"{device.type}:{wanted}" not in (backends := dist.get_backend_config(self._group)):
            raise ValueError(
                f"weights on {device} need a {self._name} with backend {wanted!r}, got {backends}"
            )

    def exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send each rank its run of `rows`, and return the runs that arrive, in rank order."""
        if self.size == 1:
            return rows
        out = rows.new_empty(sum(received), *rows.shape[1:])
        self._run(dist.all_to_all_single, out, rows, received, sent)
        return out

    def gather(self, rows: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        """The rows of all ranks, in rank order."""
        if self.size == 1 or not any(sizes):
            return rows
        if len(set(sizes)) > 1:  # an all-gather would need padding
            return self.exchange(torch.cat([rows] * self.size), [len(rows)] * self.size, sizes)
        out = rows.new_empty(sum(sizes), *rows.shape[1:])
        self._run(_all_gather, out, rows)
        return out

    def gather_objects(self, value: Value) -> list[Value]:
        """For set-up. It waits as long as the group does, since other ranks may be compiling."""
        values = [value] * self.size
        if self.size > 1:
            try:
                dist.all_gather_object(values, value, self._group)
            except RuntimeError as error:
                raise TimeoutError(f"{self._silence()} at set-up. {_ADVICE}") from error
        return values

    def _run(self, collective: Callable[..., Any], out: torch.Tensor, *args: object) -> None:
        if out.is_cuda:  # this only joins the stream's queue
            collective(out, *args, group=self._group)
            return
        work = collective(out, *args, group=self._group, async_op=True)
        try:
            work.wait(timedelta(seconds=self._timeout))
        except RuntimeError as error:
            message = f"{self._silence()}, with a timeout of {self._timeout:g} s. {_ADVICE}"
            raise TimeoutError(message) from error

    def _silence(self) -> str:
        assert self._group is not None
        ranks = dist.get_process_group_ranks(self._group)
        return f"rank {dist.get_rank()} got no answer from its {self._name} {ranks}"


def _all_gather(out: torch.Tensor, rows: torch.Tensor, **options: Any) -> Any:
    """Under the name that this release of torch prefers."""
    gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(out, rows, **options)


class Milestone:
    """The end of the work that is now queued on the device's current stream."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._event = torch.cuda.current_stream(device).record_event() if on_gpu else None

    def wait(self, timeout: float) -> None:
        """Poll, because a blocking wait behind a collective that lacks a rank never returns."""
        deadline = time.monotonic() + timeout
        while self._event is not None and not self._event.query():
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"rank {dist.get_rank()} got no answer in {timeout:g} s: its GPU is still "
                    f"waiting. {_ADVICE}"
                )
            time.sleep(0)
