"""Kernel launches as values, and the chaining of one launch to the next.

On Hopper the launches of a call are chained (programmatic dependent launch): a kernel may start
while the one before it runs. Two rules keep that safe:

- The first kernel of a call waits before it releases the next. Whatever precedes the call is
  therefore complete when any later kernel starts.
- Every kernel waits before it ends, so the end of one implies the end of all before it.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: bool = triton.knobs.runtime.interpret


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    chained: bool
    warps: int = 4
    stages: int = 1

    @property
    def keywords(self) -> dict[str, Any]:
        """Every kernel's last parameter is CHAINED; the others here are the compiler's."""
        options = {"CHAINED": self.chained, "num_warps": self.warps, "num_stages": self.stages}
        options["enable_fp_fusion"] = True  # Triton 3.9 warns that this default will change.
        return options | {"launch_pdl": True} if self.chained else options


def run(launches: Iterable[Launch]) -> list[CompiledKernel]:
    """Return the kernels that Triton found or compiled for the launches."""
    return [launch.kernel[launch.grid](*launch.args, **launch.keywords) for launch in launches]


def run_again(launches: Iterable[Launch], kernels: list[CompiledKernel]) -> None:
    """Skip Triton's search for the kernels, which takes longer than the rest of a call.

    Nothing is checked. The launches may differ from those that `run` got only in their grids, in
    unspecialised arguments, and in the addresses and lengths of tensors that are aligned alike.
    """
    for launch, kernel in zip(launches, kernels, strict=True):
        kernel[(*launch.grid, 1, 1)[:3]](*launch.args, launch.chained)


def compile_all(launches: Iterable[Launch]) -> None:
    """Compile on several threads. Running the launches afterwards compiles nothing."""

    def compile_on(pool: ThreadPoolExecutor) -> None:
        with triton.AsyncCompileMode(pool):
            for launch in launches:
                launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.keywords)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        # After a compile error Triton 3.6 leaves the mode switched on; the copy contains that.
        copy_context().run(compile_on, pool)


@lru_cache(maxsize=None, typed=True)
def constants(*values: object) -> tuple[tl.constexpr, ...]:
    """Mark fields of a tuple argument as known at compile time."""
    return tuple(map(tl.constexpr, values))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << (n - 1).bit_length()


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
