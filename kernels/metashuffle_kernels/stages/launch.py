"""Kernel launches as values, and the chain that lets one overlap the next.

On Hopper a call's launches are chained (programmatic dependent launch): a kernel may start once the
one before it has *released* it, and then *waits* for that one to end. Every kernel waits before it
ends, so the end of one implies the end of all before it. What a kernel reads ahead of its wait is
declared in its launch, and `check_chain` refuses an order in which that could still be unwritten.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from metashuffle_kernels.checks import overlap

INTERPRETED: bool = triton.knobs.runtime.interpret


class Launch(NamedTuple):
    """`writes` and `early` are tensors, or records that hold them."""

    kernel: Any
    grid: tuple[int, ...]
    args: Sequence[Any]
    writes: object
    warps: int = 4
    stages: int = 1
    early: object = None  # what the kernel reads before it waits
    releases_early: bool = False  # it releases the next kernel before it waits
    registers: int | None = None  # of a thread, at most

    def keywords(self, chained: bool) -> dict[str, Any]:
        """Every kernel's last parameter is CHAINED; the others here are the compiler's."""
        options = {"CHAINED": chained, "num_warps": self.warps, "num_stages": self.stages}
        options["enable_fp_fusion"] = True  # Triton 3.9 warns that this default will change.
        options |= {"maxnreg": self.registers} if self.registers else {}
        return options | {"launch_pdl": True} if chained else options


def check_chain(launches: Sequence[Launch]) -> None:
    # Those that may still run when the next starts. None stands for whatever preceded the call.
    running: list[Launch | None] = [None]
    for launch in launches:
        for read in _tensors(launch.early):
            for other in running:
                if other is None or any(overlap(read, t) for t in _tensors(other.writes)):
                    writer = "an earlier call" if other is None else other.kernel.__name__
                    raise RuntimeError(
                        f"{launch.kernel.__name__} reads a tensor before it waits, while {writer} "
                        "may be writing it; put a launch that waits first between them"
                    )
        running = [*running, launch] if launch.releases_early else [launch]


def _tensors(record: object) -> Iterator[torch.Tensor]:
    if isinstance(record, torch.Tensor):
        yield record
    elif isinstance(record, tuple):
        for field in record:
            yield from _tensors(field)


def run(launches: Sequence[Launch], chained: bool = False) -> None:
    if chained:
        check_chain(launches)
    for each in launches:
        each.kernel[each.grid](*each.args, **each.keywords(chained))


def loaded(launch: Launch, chained: bool) -> CompiledKernel:
    """The launch's kernel, on the current device."""
    kernel = compiled(launch, chained)
    _ = kernel.run  # this loads it
    return kernel


def compiled(launch: Launch, chained: bool) -> CompiledKernel:
    return launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.keywords(chained))


def compile_all(launches: Sequence[Launch], chained: bool) -> None:
    """Compile on several threads. Running the launches afterwards compiles nothing."""

    def compile_on(pool: ThreadPoolExecutor) -> None:
        with triton.AsyncCompileMode(pool):
            for launch in launches:
                compiled(launch, chained)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        # After a compile error Triton 3.6 leaves the mode switched on; the copy contains that.
        copy_context().run(compile_on, pool)


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    """Block until the previous kernel has ended and its writes are visible."""
    if CHAINED:
        gdc_wait()


@triton.jit
def release_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel start, once every block of this one has come here or ended."""
    if CHAINED:
        gdc_launch_dependents()
