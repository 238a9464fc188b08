"""Both engines behind one interface, for the server tests that are the same in each."""

import re
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import pytest
import sglang_server
import torch
import vllm_server
from local_server import START_SECONDS, LocalServer
from our_kernels import OUR_KERNELS
from serve_runs import Run

# Each has an environment of its own, so one run of the tests covers one of them.
ENGINES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(name), reason=f"needs {name}"))
    for name in ("vllm", "sglang")
]
BACKENDS = {"ours": "metashuffle", "theirs": "triton"}
THEIR_KERNEL = "fused_moe_kernel"
GRAPHS_IN_THE_LOG = {"vllm": "Graph capturing finished", "sglang": "Decode batch.*cuda graph: True"}

Steps = dict[str | float, Callable[[LocalServer], object]]


def serve(
    engine: str,
    checkpoint: Path,
    backend: str,
    folder: Path,
    options: Sequence[str],
    steps: Steps,
) -> Run:
    """Start a small server with CUDA graphs, record what each step gives, and stop it."""
    if engine == "vllm":
        options = (*vllm_server.SMALL_SERVER, *options)
        server = vllm_server.Server(checkpoint, backend, folder, options)
    else:
        options = ("--decode-log-interval", "4", *options)
        server = sglang_server.Server(checkpoint, backend, folder, options)
    return record(server, steps)


def record(server: LocalServer, steps: Steps) -> Run:
    """Wait for a server that is starting, record what each step gives, and stop it."""
    run = Run(folder := server.folder)
    with server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            for name, step in steps.items():
                run.step(name, step, server)
    run.save()
    print(f"\n{folder.name}: start-up {run.results.get('start')} s, failed steps {[*run.failures]}")
    return run


def kernel_names(server: LocalServer) -> list[str]:
    """The GPU kernels that decoding one sequence and a long prefill run."""
    return sorted({event["name"] for event in server.profile([([[1, 2]], 9), ([[3] * 1500], 1)])})


def assert_served_by_us(engine: str, run: Run) -> None:
    """The best provider for this GPU serves every layer, and its kernels have run."""
    kernels, hopper = run["kernels"], torch.cuda.get_device_capability() == (9, 0)
    launched = sorted(OUR_KERNELS.intersection(kernels))
    print(f"\n{run.folder.name}: {launched}")
    providers = set(re.findall(r"MetaShuffle: provider (\S+)", run.log))
    assert providers == {"triton" if hopper else "triton-portable"}
    assert not re.findall(".*MetaShuffle(?: leaves|.* failed to build).*", run.log)
    assert re.search(GRAPHS_IN_THE_LOG[engine], run.log), "the log shows no CUDA graphs"
    assert not [kernel for kernel in kernels if THEIR_KERNEL in kernel]
    assert any(("pipelined" if hopper else "gemm") in kernel for kernel in launched)
