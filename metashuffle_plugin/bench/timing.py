"""Check and time several implementations of one problem under the same conditions."""

import math
import statistics
import timeit
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from metashuffle_plugin.bench.results import Outcome
from metashuffle_plugin.plain_text import one_line

Call = Callable[[], Any]
# Makes the calls of one rotation.
Build = Callable[[], Sequence[Call]]

_ROUNDS = 4
_MAX_REPEATS = 12
_TURN_US = 40_000

GPU_METHOD = (
    "The calls of a rotation are captured in one CUDA graph, with a one-element kernel before "
    "each, which is counted. The graph's outputs are overwritten, recomputed and checked before "
    f"it is timed. The layers take turns over {_ROUNDS} rounds, and a time is the median replay "
    "over the number of calls. Memory is the peak of one call, with its output and workspace."
)
CPU_METHOD = "Eager calls on the CPU, by the wall clock. These times say nothing about a GPU."


class Skip(Exception):
    """An implementation does not apply to a problem. The message says why."""


class Rotation:
    """Calls that are replayed as one, from a CUDA graph where that is possible."""

    def __init__(self, calls: Sequence[Call], device: torch.device, eager: bool = False) -> None:
        self._calls, self._device = calls, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs = [call() for call in calls]
        if eager or device.type != "cuda":
            return
        # A plain kernel between two calls stops them from overlapping, as attention would.
        self._spacer, self._outputs = torch.zeros(1, device=device), []
        self._graph = torch.cuda.CUDAGraph()
        # The outer context restores the stream if the capture fails.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self._graph):
            for call in calls:
                self._spacer.neg_()
                self._outputs.append(call())

    def outputs(self) -> list[Any]:
        """What a replay computes, with nothing left over from an earlier one."""
        for output in self._outputs:
            for tensor in output if isinstance(output, (tuple, list)) else (output,):
                tensor.fill_(math.nan if tensor.is_floating_point() else -1)
        self._replay()
        return self._outputs

    def time(self, repeats: int, before: Call | None = None) -> list[float]:
        """Microseconds per call in each of `repeats` replays. `before` runs untimed."""
        if self._device.type != "cuda":
            seconds = timeit.repeat(self._replay, repeat=repeats, number=1)
            return [1e6 * each / len(self._calls) for each in seconds]
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        self._replay()  # Lets the host get ahead of the GPU.
        for start, end in spans:
            if before is not None:
                before()
            start.record()
            self._replay()
            end.record()
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(end) / len(self._calls) for start, end in spans]

    def repeats_per_turn(self) -> int:
        if self._device.type != "cuda":
            return 1
        replay_us = self.time(1)[0] * len(self._calls)
        return max(2, min(_MAX_REPEATS, round(_TURN_US / replay_us)))

    def _replay(self) -> None:
        if self._graph is None:
            self._outputs = [call() for call in self._calls]
        else:
            self._graph.replay()


def compare(
    entrants: Mapping[str, Build],
    error_of: Callable[[int, Any], float],
    tolerance: float,
    device: torch.device,
    before: Call | None = None,
    eager: Collection[str] = (),
) -> dict[str, Outcome]:
    """Time the entrants that are right. `error_of(i, output)` judges call i of a rotation.

    Those named in `eager` cannot be captured in a graph.
    """
    outcomes: dict[str, Outcome] = {}
    ready: dict[str, tuple[Rotation, int]] = {}
    for name, build in entrants.items():
        try:
            build()[0]()  # Compiles and tunes, whose memory must not count.
            calls = build()
            peak = _peak_bytes(calls[0], device)
            rotation = Rotation(calls, device, name in eager)
            errors = [error_of(i, output) for i, output in enumerate(rotation.outputs())]
            if not all(map(math.isfinite, errors)):
                outcomes[name] = Outcome("wrong", "the output is not finite")
            elif (error := max(errors)) > tolerance:
                reason = f"error {error:.3g}, over the limit of {tolerance}"
                outcomes[name] = Outcome("wrong", reason, error=error)
            else:
                ready[name] = rotation, rotation.repeats_per_turn()
                outcomes[name] = Outcome("ok", error=round(error, 5), peak_bytes=peak)
        except Skip as skip:
            outcomes[name] = Outcome("skipped", str(skip))
        except Exception as failure:
            outcomes[name] = Outcome("failed", one_line(failure))

    samples: dict[str, list[float]] = {name: [] for name in ready}
    for _ in range(_ROUNDS):
        # The order alternates, so that nobody always meets the card at its hottest.
        ready = dict(reversed(ready.items()))
        for name, (rotation, repeats) in list(ready.items()):
            try:
                samples[name] += rotation.time(repeats, before)
            except Exception as failure:
                outcomes[name] = Outcome("failed", one_line(failure))
                del ready[name]
    for name in ready:
        outcomes[name].us = round(statistics.median(samples[name]), 2)
    return outcomes


def _peak_bytes(call: Call, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - held
