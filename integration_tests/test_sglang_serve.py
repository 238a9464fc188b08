"""Real SGLang servers with CUDA graphs, beside SGLang's `triton` runner.

All servers start together in one fixture, so run this file in one process, with `-s` to see the
figures. METASHUFFLE_SERVE_RESULTS names a folder that keeps each server's log, traces and
log-probabilities. METASHUFFLE_SERVE_TIMEOUT is the seconds that a server may take to start.
"""

import contextlib
import random
import re
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import logprobs
import pytest
import torch
from local_server import START_SECONDS, busy_microseconds, results_folder
from our_kernels import OUR_KERNELS
from serve_runs import (
    MODELS,
    Run,
    agreements,
    logprobs_at,
    selected_models,
    send_many_sizes,
)
from sglang_server import Server, write_sglang_checkpoint

pytestmark = pytest.mark.gpu

BACKENDS = {"ours": "metashuffle", "triton": "triton"}
SGLANG_KERNEL = "fused_moe_kernel"

# Name: prompt length, prompts in one request, forward passes.
WORKLOADS = {
    "decode-1": (1, 1, 64),
    "decode-16": (1, 16, 64),
    "prefill-500": (500, 1, 1),
    "prefill-2040": (2040, 1, 1),
}
REPEATS = 5

every_model = pytest.mark.parametrize("name", MODELS)


def measure(server: Server, vocab: int, workload: str) -> dict:
    """Microseconds for one forward pass: at the client, and of work on the GPU.

    With so few layers the first is mostly SGLang's scheduler, so the second tells runners apart.
    """
    length, together, passes = WORKLOADS[workload]
    generator = random.Random(0)
    requests = [
        ([generator.choices(range(vocab), k=length) for _ in range(together)], passes)
        for _ in range(REPEATS)
    ]
    seconds = []
    for request in requests:
        start = time.perf_counter()
        server.complete(*request)
        seconds.append(time.perf_counter() - start)
    kernels = server.profile(requests)
    return {
        "client": statistics.median(seconds) / passes * 1e6,
        "gpu": busy_microseconds(kernels) / (REPEATS * passes),
        "kernels": sorted({kernel["name"] for kernel in kernels}),
    }


def reload_weights(server: Server, vocab: int) -> dict:
    """How far decoding's log-probabilities move with changed weights, and after a reload."""

    def answer() -> torch.Tensor:
        return torch.tensor(server.decode_logprobs([[1, 2, 3]], 8, vocab)[0][1][1:])

    before = answer()
    server.probe("probe_scale_experts", logprobs.LOW)
    changed = answer()
    server.reload_weights()
    return {"changed": before.dist(changed).item(), "reloaded": before.dist(answer()).item()}


def exercise(server: Server, model, role: str) -> Run:
    run = Run(server.folder)
    if run.step("start", server.wait_until_ready, START_SECONDS):
        run.step("compiled early", server.probe, "probe_compilations")
        run.step("sizes", send_many_sizes, server)
        for factor in (1, logprobs.LOW, logprobs.HIGH)[: 3 if role == "triton" else 2]:
            run.step(factor, logprobs_at, server, model, factor)
        run.step("compiled late", server.probe, "probe_compilations")
        run.step("restore", server.probe, "probe_scale_experts", 1)
        # The profiler is slow to start for the first time, so all servers do that side by side.
        run.step("first profile", lambda: len(server.profile([([[1]], 2)])))
    print(f"{run.folder.name}: start-up {run.results.get('start')} s, failed {[*run.failures]}")
    run.save()
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """By model and role: "ours" or "triton"."""
    scratch = tmp_path_factory.mktemp("checkpoints")
    results = results_folder(tmp_path_factory)
    servers, pending = {}, {}
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(BACKENDS) * len(MODELS)) as pool:
            for name, model in selected_models(request.session).items():
                checkpoint = write_sglang_checkpoint(model, scratch / name, device="cuda")
                torch.cuda.empty_cache()
                for role, backend in BACKENDS.items():
                    server = Server(checkpoint, backend, results / f"sglang-{name}-{role}")
                    servers[name, role] = stack.enter_context(server)
                    pending[name, role] = pool.submit(exercise, server, model, role)
        finished = {key: future.result() for key, future in pending.items()}

        # One by one, while all the others are idle.
        for (name, role), run in finished.items():
            if "start" in run.results:
                for workload in WORKLOADS:
                    run.step(workload, measure, servers[name, role], MODELS[name].vocab, workload)
                if role == "ours":
                    run.step("reload", reload_weights, servers[name, role], MODELS[name].vocab)
                run.save()
    shutil.rmtree(scratch)
    return finished


@every_model
def test_logprobs_match_the_triton_runner(name, runs):
    found = agreements(runs, name, 1)
    assert not {phase: str(a) for phase, a in found.items() if not a.holds(MODELS[name].precision)}


@every_model
def test_the_same_comparison_fails_if_the_experts_give_a_tenth_less(name, runs):
    for agreement in agreements(runs, name, logprobs.LOW).values():
        assert not agreement.holds(MODELS[name].precision)
        assert agreement.gain == pytest.approx(logprobs.LOW, abs=0.04)


@every_model
def test_our_kernels_run_in_place_of_sglangs_and_from_cuda_graphs(name, runs):
    ours, triton = runs[name, "ours"], runs[name, "triton"]
    for workload in WORKLOADS:
        assert OUR_KERNELS & set(ours[workload]["kernels"])
        assert not any(SGLANG_KERNEL in kernel for kernel in ours[workload]["kernels"])
        assert any(SGLANG_KERNEL in kernel for kernel in triton[workload]["kernels"])
    assert "MetaShuffle: provider triton" in ours.log
    assert "failed to build" not in ours.log
    assert re.search("Decode batch.*cuda graph: True", ours.log)
    # SGLang captures prefill for some models only.
    captured = [bool(re.search("Prefill batch.*cuda graph: True", r.log)) for r in (ours, triton)]
    assert captured[0] == captured[1]


@every_model
def test_none_of_our_kernels_compiles_under_traffic(name, runs):
    run = runs[name, "ours"]
    print(f"\n{name}: {run['sizes']} sizes; compiled late: {sorted(set(run['compiled late']))}")
    assert OUR_KERNELS & set(run["compiled early"])
    assert not OUR_KERNELS & set(run["compiled late"])


@every_model
def test_reloaded_weights_reach_the_captured_graphs(name, runs):
    distances = runs[name, "ours"]["reload"]
    assert distances["reloaded"] < distances["changed"] / 10


@every_model
@pytest.mark.parametrize("workload", WORKLOADS)
def test_we_are_ahead(name, workload, runs):
    ours, triton = runs[name, "ours"][workload], runs[name, "triton"][workload]
    print(f"\n{name} {workload}, µs a pass, ours against triton:", end="")
    for clock in ("gpu", "client"):
        print(f"  {clock} {ours[clock]:.0f} against {triton[clock]:.0f}", end="")
    assert 0 < ours["gpu"] < triton["gpu"]
