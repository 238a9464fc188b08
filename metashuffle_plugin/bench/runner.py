"""Run a suite, show its progress, and save the results after every cell."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from metashuffle_kernels import support
from metashuffle_kernels.limits import FP8, MAX_TOKENS
from metashuffle_plugin.bench import layer_suite, machine, meta_suite, peers, timing, trials
from metashuffle_plugin.bench.cases import BenchError, Case
from metashuffle_plugin.bench.results import Cell, Results


class Runner:
    def __init__(self, cpu: bool, command: str, path: Path) -> None:
        self._device, self._command, self._path = machine.pick_device(cpu), command, path
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True)

    def layers(
        self,
        cases: list[Case],
        tokens: list[int],
        skew: float,
        requested: list[str] | None,
        notes: list[str],
    ) -> Results:
        names, absences = peers.choose(requested, self._device)
        if max(tokens) > MAX_TOKENS:
            raise BenchError(f"--tokens has {max(tokens)}; use at most {MAX_TOKENS}")
        for case in cases:
            self._check(case)
        with self._progress as progress:
            faults = self._faults(names, cases, tokens)
            results = self._start("layer", f"{layer_suite.METHOD} The routing's skew is {skew:g}.")
            results.notes, results.cases = notes + absences, [asdict(case) for case in cases]
            task = progress.add_task("", total=len(cases) * len(tokens))
            for case in cases:
                bench = layer_suite.LayerBench(case, names, faults[case], self._device)
                for count in tokens:
                    progress.update(task, description=f"{case.label}, T={count}")
                    self._record(results, bench.measure(count, skew, results.rates))
                    progress.advance(task)
        return self._finish(results)

    def meta(self) -> Results:
        results = self._start("meta", meta_suite.METHOD)
        steps = meta_suite.MetaBench(self._device, results.rates).steps()
        with self._progress as progress:
            task = progress.add_task("", total=len(steps))
            for name, step in steps.items():
                progress.update(task, description=name)
                self._record(results, step())
                progress.advance(task)
        return self._finish(results)

    def _check(self, case: Case) -> None:
        refusal = support.refusal(
            experts=case.experts,
            top_k=case.top_k,
            hidden=case.hidden,
            width=case.width,
            dtype=torch.bfloat16,
            weight_dtype=torch.bfloat16 if case.precision == "bf16" else FP8,
            device=self._device,
        )
        if refusal:
            raise BenchError(f"cannot run {case.label}: {refusal}")
        if self._device.type == "cuda":
            needed, free = case.experts * case.expert_bytes, torch.cuda.mem_get_info()[0]
            if needed > free / 2:
                raise BenchError(
                    f"the weights of {case.label} take {needed / 2**30:.0f} GiB, over half of the "
                    f"{free / 2**30:.0f} GiB that are free; raise --tp or pick a smaller shape"
                )

    def _faults(
        self, names: list[str], cases: list[Case], tokens: list[int]
    ) -> dict[Case, dict[str, str]]:
        faults: dict[Case, dict[str, str]] = defaultdict(dict)
        if self._device.type == "cuda":
            planned = trials.plan(names, cases, tokens)
            self._say(f"Compiling kernels in {len(planned)} trial runs.")
            ended = self._progress.track(trials.run(planned), len(planned), description="compiling")
            for trial, fault in ended:
                if fault:
                    faults[trial.case][trial.peer] = fault
        return faults

    def _start(self, suite: str, method: str) -> Results:
        clock = timing.GPU_METHOD if self._device.type == "cuda" else timing.CPU_METHOD
        card, rates = machine.card(self._device), machine.measure_rates(self._device)
        return Results(suite, self._command, card, machine.versions(), rates, f"{method} {clock}")

    def _record(self, results: Results, cell: Cell) -> None:
        results.cells.append(cell)
        results.save(self._path)
        times = ", ".join(
            f"{name} {outcome.us:.1f} µs" if outcome.us else f"{name} {outcome.status.upper()}"
            for name, outcome in cell.outcomes.items()
            if outcome.status != "skipped"
        )
        self._say(f"{cell.case}, T={cell.tokens}: {times}")

    def _finish(self, results: Results) -> Results:
        results.finished = True
        results.save(self._path)
        return results

    def _say(self, line: str) -> None:
        self._progress.console.print(line, markup=False, highlight=False, soft_wrap=True)
