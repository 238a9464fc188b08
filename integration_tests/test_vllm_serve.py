"""Real `vllm serve` processes, compiled and with CUDA graphs, beside vLLM's Triton backend.

All servers start together in one fixture, so run this file in one process, with `-s` to see the
figures. METASHUFFLE_SERVE_RESULTS names a folder that keeps each server's log, trace and
log-probabilities. METASHUFFLE_SERVE_TIMEOUT is the seconds that a server may take to start.
"""

import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint
from local_server import START_SECONDS, results_folder
from our_kernels import OUR_KERNELS
from serve_runs import (
    MODELS,
    Run,
    agreements,
    logprobs_at,
    selected_models,
    send_many_sizes,
)
from vllm_server import SMALL_SERVER, Server, late_compilations

from metashuffle_kernels.providers import fbgemm_wheel

pytestmark = pytest.mark.gpu

# These get a third server, on which any compilation under traffic is fatal.
STRICT_MODELS = ("llama4-fp8", "qwen3-bf16")
# And this one a third on FBGEMM's kernels, if they are installed.
FBGEMM_MODEL = "llama4-bf16"

VLLM_KERNEL = "fused_moe_kernel"
WARM_UP_SECONDS = 30

every_model = pytest.mark.parametrize("name", MODELS)


def memory_at_a_full_batch(server) -> dict:
    server.probe("probe_memory")  # Forgets the peak of start-up.
    server.complete([[t % 256 for t in range(2046)]], 2)
    return server.probe("probe_memory")


def kernel_counts(server) -> Counter:
    return Counter(event["name"] for event in server.profile([([[1, 2]], 4), ([[3] * 300], 1)]))


def exercise(model: Model, checkpoint: Path, role: str, folder: Path) -> Run:
    run = Run(folder)
    backend = "triton" if role == "triton" else "metashuffle"
    monitor = ("--jit-monitor-mode", "error" if role == "strict" else "warn")
    variables = {"METASHUFFLE_PROVIDER": "fbgemm"} if role == "fbgemm" else None
    with Server(checkpoint, backend, folder, (*SMALL_SERVER, *monitor), variables) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            run.step("sizes", send_many_sizes, server)
            if role != "strict":
                run.step("memory", memory_at_a_full_batch, server)
                for factor in (1, logprobs.LOW, logprobs.HIGH)[: 3 if role == "triton" else 2]:
                    run.step(factor, logprobs_at, server, model, factor)
                run.step("kernels", kernel_counts, server)
    run.save()
    print(f"{folder.name}: start-up {run.results.get('start')} s, failed steps {[*run.failures]}")
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """By model and role: "ours", "triton", "strict" or "fbgemm"."""
    scratch = tmp_path_factory.mktemp("checkpoints")
    results = results_folder(tmp_path_factory)
    pending = {}
    with ThreadPoolExecutor(3 * len(MODELS)) as pool:
        for name, model in selected_models(request.session).items():
            checkpoint = write_checkpoint(model, scratch / name, device="cuda")
            torch.cuda.empty_cache()
            roles = ["ours", "triton"] + ["strict"] * (name in STRICT_MODELS)
            roles += ["fbgemm"] * (name == FBGEMM_MODEL and fbgemm_wheel.refusal() is None)
            for role in roles:
                folder = results / f"{name}-{role}"
                pending[name, role] = pool.submit(exercise, model, checkpoint, role, folder)
    shutil.rmtree(scratch)
    return {key: future.result() for key, future in pending.items()}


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
    print(f"\n{name}: {run['sizes']} sizes; compiled late: {sorted(late_compilations(run.log))}")
    assert "JIT monitor activated" in run.log
    assert not late_compilations(run.log) & OUR_KERNELS


@pytest.mark.parametrize("name", STRICT_MODELS)
def test_serving_with_late_compilation_as_an_error(name, runs):
    run = runs[name, "strict"]
    assert not late_compilations(run.log) & OUR_KERNELS
    if late_compilations(run.log):
        pytest.xfail(f"vLLM compiles its own {sorted(late_compilations(run.log))} under traffic")
    print(f"\n{name}: {run['sizes']} sizes served")
    assert "will use mode=error" in run.log


@pytest.mark.parametrize("name", [FBGEMM_MODEL])
def test_serving_on_fbgemms_kernels(name, runs):
    if (refusal := fbgemm_wheel.refusal()) is not None:
        pytest.skip(refusal)
    run = runs[name, "fbgemm"]
    for factor, holds in ((1, True), (logprobs.LOW, False)):
        found = agreements(runs, name, factor, "fbgemm").values()
        assert {agreement.holds(MODELS[name].precision) for agreement in found} == {holds}
    assert "MetaShuffle: provider fbgemm" in run.log
    assert "_fbgemm_grouped_gemm" in run["kernels"]
    assert not {kernel for kernel in late_compilations(run.log) if "fbgemm" in kernel}
    assert not late_compilations(run.log) & OUR_KERNELS
