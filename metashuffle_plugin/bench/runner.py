"""Run a suite, show its progress, and save the results after every cell."""

import shlex
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Literal

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_kernels.tuning.force import Force
from metashuffle_plugin.bench import layer_suite, machine, meta_suite, peers, timing, trials
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.output import Output
from metashuffle_plugin.bench.results import INVARIANT, OURS, Cell, Results, SavedCase
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.plain_text import printable


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The CPU's allocator has no error class of its own.
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise InputError(
                "the benchmark ran out of memory; free some, or use a smaller shape or fewer tokens"
            ) from None
        raise


@dataclass
class Runner:
    """If the peers are `warm`, only our layers get trial runs."""

    cpu: bool
    output: Output | None = None
    skew: float = 0.0
    invariant: bool = False
    warm: bool = False
    force: str = ""

    def __post_init__(self) -> None:
        self._device = machine.pick_device(self.cpu)
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )

    @_within_memory()
    def layers(
        self, cases: list[Case], tokens: list[int], notes: list[str], requested: list[str] | None
    ) -> Results:
        """`requested` names the peers."""
        names, absences = peers.choose(requested, self.invariant, self._device)
        if max(tokens) > MAX_TOKENS:
            raise InputError(f"--tokens has {max(tokens)}; use at most {MAX_TOKENS}")
        try:
            Force(self.force)
        except ValueError as error:
            raise InputError(f"--force: {error}") from None
        cases, left_out = layer_suite.runnable(cases, self._device)
        for case in cases:
            layer_suite.check(case, max(tokens), self._device)
        with self._progress as progress:
            faults = self._faults(names, cases, tokens)
            method = f"{layer_suite.METHOD} The routing's skew is {self.skew:g}."
            results = self._start("layer", method)
            results.notes = notes + left_out + absences
            results.cases = [SavedCase(**asdict(case)) for case in cases]
            task = progress.add_task("", total=len(cases) * len(tokens))
            for case, saved in zip(cases, results.cases, strict=True):
                bench = layer_suite.LayerBench(case, names, faults[case], self._device, self.force)
                for count in tokens:
                    progress.update(task, description=printable(f"{case.label}, T={count}"))
                    cell = bench.measure(count, self.skew, results.rates)
                    if cell.us(OURS):
                        saved.provider = bench.provider()
                    self._record(results, cell)
                    progress.advance(task)
        return self._save(results, finished=True)

    @_within_memory()
    def meta(self) -> Results:
        results = self._start("meta", meta_suite.METHOD)
        steps = meta_suite.MetaBench(self._device, results.rates).steps()
        with self._progress as progress:
            task = progress.add_task("", total=len(steps))
            for name, step in steps.items():
                progress.update(task, description=name)
                self._record(results, step())
                progress.advance(task)
        return self._save(results, finished=True)

    def _faults(
        self, names: list[str], cases: list[Case], tokens: list[int]
    ) -> dict[Case, dict[str, str]]:
        faults: dict[Case, dict[str, str]] = defaultdict(dict)
        if self._device.type == "cuda":
            tried = [name for name in names if not self.warm or name in (OURS, INVARIANT)]
            planned = trials.plan(tried, cases, tokens)
            self._say(f"Compiling kernels in {len(planned)} trial runs.")
            with trials.running(planned) as ended:
                if any("vllm" in name for name in names):
                    peers.vllm.load()
                for trial, fault in self._progress.track(ended, len(planned), description="trials"):
                    if fault:
                        faults[trial.case][trial.peer] = fault
        return faults

    def _start(self, suite: Literal["layer", "meta"], method: str) -> Results:
        clock = timing.GPU_METHOD if self._device.type == "cuda" else timing.CPU_METHOD
        card, rates = machine.card(self._device), machine.measure_rates(self._device)
        command = shlex.join(["metashuffle", *sys.argv[1:]])
        return Results(suite, command, card, machine.versions(), rates, f"{method} {clock}")

    def _record(self, results: Results, cell: Cell) -> None:
        results.cells.append(cell)
        self._save(results)
        times = ", ".join(
            f"{name} {outcome.us:.1f} µs" if outcome.us else f"{name} {outcome.status.upper()}"
            for name, outcome in cell.outcomes.items()
            if outcome.status != "skipped"
        )
        self._say(f"{cell.case}, T={cell.tokens}: {times}")

    def _save(self, results: Results, finished: bool = False) -> Results:
        results.finished = finished
        if self.output is not None:
            self.output.write(results.to_json())
        return results

    def _say(self, line: str) -> None:
        self._progress.console.print(printable(line), soft_wrap=True)
