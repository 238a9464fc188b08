"""Try the layers that compile or load kernels in other processes, before anything is timed.

This fills Triton's cache on all cores. It also finds a layer that faults, which in the timing
process would ruin the CUDA context for all the others.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

import msgspec
import torch

from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers import PEERS

_MAX_PROCESSES = 14
_SCRATCH_BYTES = 3 * 2**30
_TIMEOUT_SECONDS = 600
_FAULT_STATUS = 86
_STARTED = "The layer is about to be built."


class Trial(msgspec.Struct):
    peer: str
    case: Case
    tokens: list[int]


def plan(peers: list[str], cases: list[Case], tokens: list[int]) -> list[Trial]:
    """The longest trials first. FBGEMM tunes for each token count, so each is a trial."""
    trials = [
        Trial(name, case, counts)
        for name in peers
        for case in cases
        if PEERS[name].tried and not PEERS[name].refusal(case)
        for counts in ([[count] for count in tokens] if name == "fbgemm" else [tokens])
    ]
    return sorted(trials, key=lambda trial: trial.peer != "fbgemm")


@contextlib.contextmanager
def running(trials: list[Trial]) -> Iterator[Iterator[tuple[Trial, str | None]]]:
    """Start the trials. The iterator gives each as it ends, with its fault if it had one."""
    largest = max(trial.case.local * trial.case.expert_bytes for trial in trials)
    fitting = torch.cuda.mem_get_info()[0] // (largest + _SCRATCH_BYTES)
    processes = max(1, min(_MAX_PROCESSES, len(os.sched_getaffinity(0)), fitting))
    pool = ThreadPoolExecutor(processes)
    try:
        pending = {pool.submit(fault_of, trial, "cuda"): trial for trial in trials}
        yield ((pending[future], future.result()) for future in as_completed(pending))
    finally:
        pool.shutdown(cancel_futures=True)


def fault_of(trial: Trial, device: str) -> str | None:
    """How the trial ruined its process. An ordinary error is left for the timing to report."""
    job = msgspec.json.encode(trial).decode()
    command = [sys.executable, "-m", __name__, job, device]
    # Tunings that were timed on a crowded GPU must not reach the disk. vLLM switches that on.
    variables = os.environ | {"TRITON_CACHE_AUTOTUNING": "0"}
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"a trial run did not end within {_TIMEOUT_SECONDS} s"
    if done.returncode == _FAULT_STATUS:
        return f"a trial run faulted: {done.stdout.splitlines()[-1]}"
    if done.returncode < 0:
        return f"a trial run died of {signal.Signals(-done.returncode).name}"
    if done.returncode and _STARTED in done.stdout:  # Libraries have been known to call exit().
        return f"a trial run ended its process, with status {done.returncode}"
    return None


def _main(job: str, device: str) -> int:
    trial = msgspec.json.decode(job, type=Trial)
    case, source = trial.case, Source(torch.device(device))
    weights = source.weights(case)
    print(_STARTED, flush=True)
    try:
        for tokens in trial.tokens:
            with _only_cuda_errors():
                logits = source.logits(1, tokens, case.experts, case.top_k, 0.0)[0]
                x = source.normal(tokens, case.hidden).bfloat16()
                PEERS[trial.peer].build(case, weights)(x, logits).sum()
        torch.get_device_module(device).synchronize()
    except RuntimeError as fault:
        print(str(fault).splitlines()[0], flush=True)
        return _FAULT_STATUS
    return 0


@contextlib.contextmanager
def _only_cuda_errors() -> Iterator[None]:
    """A kernel that the driver refuses may leave its error for the next layer's launch to find."""
    try:
        yield
    except Exception as error:
        if "CUDA error" in str(error) and "out of memory" not in str(error):
            raise RuntimeError(str(error)) from None


if __name__ == "__main__":
    os._exit(_main(*sys.argv[1:]))  # A library that crashes while it unloads has not faulted.
