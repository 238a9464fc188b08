"""Real `vllm serve` processes, compiled and with CUDA graphs, beside vLLM's Triton backend.

All servers start together in one fixture, so run this file in one process, with `-s` to see the
figures. METASHUFFLE_SERVE_RESULTS names a folder that keeps each server's log, trace and
log-probabilities. METASHUFFLE_SERVE_TIMEOUT is the seconds that a server may take to start.
"""

import json
import os
import re
import shutil
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint
from safetensors.torch import save_file
from vllm_server import SMALL_SERVER, Server

import metashuffle_kernels

pytestmark = pytest.mark.gpu

# Llama 4 Scout's experts on one of eight GPUs, Qwen3-30B-A3B's, and a model that vLLM routes.
SCOUT = Model("llama4", hidden=5120, width=1024, experts=16, top_k=1, layers=2, heads=5, kv_heads=1)
QWEN3 = Model("qwen3", hidden=2048, width=768, experts=128, top_k=8, layers=2, heads=8)
DEEPSEEK = Model("deepseek", hidden=2048, width=512, experts=64, top_k=8, layers=2, heads=16)
MODELS = {
    "llama4-bf16": SCOUT,
    "llama4-fp8": replace(SCOUT, precision="channel"),
    "qwen3-bf16": QWEN3,
    "qwen3-fp8": replace(QWEN3, precision="block"),
    "deepseek-bf16": DEEPSEEK,
}
# These get a third server, on which any compilation under traffic is fatal.
STRICT_MODELS = ("llama4-fp8", "qwen3-bf16")

# Read from the source, so that a new kernel cannot slip past the checks.
OUR_KERNELS = {
    name
    for source in Path(metashuffle_kernels.__file__).parent.rglob("*.py")
    for name in re.findall(r"^def (\w+_kernel)\(", source.read_text(), re.MULTILINE)
}
VLLM_KERNEL = "fused_moe_kernel"
WARM_UP_SECONDS = 30

every_model = pytest.mark.parametrize("name", MODELS)


class Run:
    """What one server answered. A step that failed fails only the tests that need its result."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.results, self.failures = folder, {}, {}

    def step(self, name, function, *arguments) -> bool:
        try:
            self.results[name] = function(*arguments)
        except Exception:
            self.failures[name] = traceback.format_exc()
        return name in self.results

    def __getitem__(self, name):
        if name not in self.results:
            failure = self.failures.get(name) or self.failures["start"]
            pytest.fail(f"{self.folder.name}: {failure}\n{self.log[-6000:]}", pytrace=False)
        return self.results[name]

    @property
    def log(self) -> str:
        return (self.folder / "server.log").read_text(errors="replace")

    @property
    def late_compilations(self) -> set[str]:
        return set(re.findall(r"during inference: (\w+)", self.log))

    def save(self) -> None:
        figures = {"failures": self.failures}
        for name, result in self.results.items():
            if isinstance(name, str):
                figures[name] = result
            else:  # A shift of a row changes no comparison, and lets float16 keep the digits.
                rows = {p: (t - t.mean(1, keepdim=True)).half() for p, t in result.items()}
                save_file(rows, self.folder / f"logprobs-{name}.safetensors")
        (self.folder / "figures.json").write_text(json.dumps(figures, indent=1))


def send_many_sizes(server) -> int:
    """Plain greedy requests, whose batches lie on both sides of every likely threshold."""
    lengths = (1, 2, 3, 5, 8, 9, 15, 16, 17, 33, 64, 65, 129, 255, 513, 1000, 1025, 2040)
    answers = [server.complete([[t % 256 for t in range(length)]], 2) for length in lengths]
    answers += [server.complete([[t] * 3 for t in range(n)], 6) for n in (2, 3, 5, 8, 9, 16)]
    return len(answers)


def memory_at_a_full_batch(server) -> dict:
    server.probe("probe_memory")  # Forgets the peak of start-up.
    server.complete([[t % 256 for t in range(2046)]], 2)
    return server.probe("probe_memory")


def logprobs_at(server, model, factor) -> dict:
    if factor != 1:
        assert server.probe("probe_scale_experts", factor) == {"layers": model.layers}
    return logprobs.collect(server, model.vocab)


def exercise(model: Model, checkpoint: Path, role: str, folder: Path) -> Run:
    run = Run(folder)
    backend = "triton" if role == "triton" else "metashuffle"
    monitor = ("--jit-monitor-mode", "error" if role == "strict" else "warn")
    timeout = float(os.environ.get("METASHUFFLE_SERVE_TIMEOUT", "600"))
    with Server(checkpoint, backend, folder, (*SMALL_SERVER, *monitor)) as server:
        if run.step("start", server.wait_until_ready, timeout):
            run.step("sizes", send_many_sizes, server)
            if role != "strict":
                run.step("memory", memory_at_a_full_batch, server)
                for factor in (1, logprobs.LOW, logprobs.HIGH)[: 3 if role == "triton" else 2]:
                    run.step(factor, logprobs_at, server, model, factor)
                run.step("kernels", server.kernels_run_by, [([[1, 2]], 4), ([[3] * 300], 1)])
    run.save()
    print(f"{folder.name}: start-up {run.results.get('start')} s, failed steps {[*run.failures]}")
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By model and role: "ours", "triton" or "strict"."""
    scratch = tmp_path_factory.mktemp("checkpoints")
    results = Path(os.environ.get("METASHUFFLE_SERVE_RESULTS") or tmp_path_factory.mktemp("serve"))
    pending = {}
    with ThreadPoolExecutor(3 * len(MODELS)) as pool:
        for name, model in MODELS.items():
            checkpoint = write_checkpoint(model, scratch / name, device="cuda")
            torch.cuda.empty_cache()
            for role in ("ours", "triton", "strict")[: 3 if name in STRICT_MODELS else 2]:
                folder = results / f"{name}-{role}"
                pending[name, role] = pool.submit(exercise, model, checkpoint, role, folder)
    shutil.rmtree(scratch)
    return {key: future.result() for key, future in pending.items()}


def agreements(runs, name, factor):
    """Our server with its experts' output times `factor`, against the unchanged reference."""
    ours, triton = runs[name, "ours"], runs[name, "triton"]
    answers = (ours[factor], triton[1], triton[logprobs.LOW], triton[logprobs.HIGH])
    found = {p: logprobs.agreement(*(answer[p] for answer in answers)) for p in logprobs.PHASES}
    for phase, agreement in found.items():
        print(f"\n{name} x{factor} {phase:>12}: {agreement}", end="")
    return found


@every_model
def test_logprobs_match_the_triton_backend(name, runs):
    found = agreements(runs, name, 1)
    assert not {phase: str(a) for phase, a in found.items() if not a.holds(MODELS[name].precision)}


@every_model
def test_the_same_comparison_fails_if_the_experts_give_a_tenth_less(name, runs):
    for agreement in agreements(runs, name, logprobs.LOW).values():
        assert not agreement.holds(MODELS[name].precision)
        assert agreement.gain == pytest.approx(logprobs.LOW, abs=0.04)


@every_model
def test_a_profile_shows_our_kernels_in_place_of_vllms(name, runs):
    ours, triton = runs[name, "ours"]["kernels"], runs[name, "triton"]["kernels"]
    launched = {kernel: count for kernel, count in ours.items() if kernel in OUR_KERNELS}
    print(f"\n{name}: {launched}")
    assert any("gemv" in kernel for kernel in launched)  # Decode, from a CUDA graph.
    assert any("gemm" in kernel for kernel in launched)  # Prefill.
    assert not any(VLLM_KERNEL in kernel for kernel in ours)
    assert any(VLLM_KERNEL in kernel for kernel in triton)


@every_model
def test_we_need_no_more_memory(name, runs):
    """Weights and KV cache are the same size, so the peaks differ by the MoE layers' scratch."""
    ours, triton = runs[name, "ours"]["memory"], runs[name, "triton"]["memory"]
    for kind in ("peak", "graphs"):
        print(f"\n{name} {kind}: {ours[kind] / 2**20:.1f} MiB", end="")
        print(f" against {triton[kind] / 2**20:.1f} MiB", end="")
    assert ours["peak"] <= triton["peak"]


@every_model
def test_warm_up_is_announced_and_short(name, runs):
    run = runs[name, "ours"]
    started = run["start"]
    seconds = [float(s) for s in re.findall(r"MetaShuffle warmed up \S+ in ([\d.]+) s", run.log)]
    print(f"\n{name}: warm-up {sum(seconds):.1f} s of a start-up of {started:.0f} s")
    assert "MetaShuffle: provider triton" in run.log
    assert "failed to build" not in run.log
    assert 0 < sum(seconds) <= WARM_UP_SECONDS


@every_model
def test_none_of_our_kernels_compiles_under_traffic(name, runs):
    run = runs[name, "ours"]
    print(f"\n{name}: {run['sizes']} sizes; compiled late: {sorted(run.late_compilations)}")
    assert "JIT monitor activated" in run.log
    assert not run.late_compilations & OUR_KERNELS


@pytest.mark.parametrize("name", STRICT_MODELS)
def test_serving_with_late_compilation_as_an_error(name, runs):
    run = runs[name, "strict"]
    assert not run.late_compilations & OUR_KERNELS
    if run.late_compilations:
        pytest.xfail(f"vLLM compiles its own {sorted(run.late_compilations)} under traffic")
    print(f"\n{name}: {run['sizes']} sizes served")
    assert "will use mode=error" in run.log
