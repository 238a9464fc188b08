"""What an eager call costs the host, which prefill pays in every layer."""

import os
import statistics
import time
from functools import partial

import pytest
import torch
from cases import make_layer, poisoned, randn, random_weights, through_triton

import metashuffle_kernels as ms

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it needs an idle host"),
]

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768  # Qwen3-30B's
SIZES = (1, 8, 128, 4096)
RUNS, CALLS = 21, 30  # So few calls never fill the driver's queue, which would make the host wait.


def host_us(call):
    """For one call, in each run."""
    call()
    times = []
    for _ in range(RUNS):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - started) / CALLS * 1e6)
    return times


def test_a_bound_call_takes_under_half_the_time_of_tritons_launcher():
    """Hosts differ too much for a bound in microseconds."""
    weights = random_weights(EXPERTS, HIDDEN, WIDTH, "fp8-block")
    layer = make_layer(weights, ms.Routing(TOP_K, renormalize=True), "fp8-block", max(SIZES))
    shares = []
    for tokens in SIZES:
        x, logits = (randn(tokens, n, dtype=torch.bfloat16) for n in (HIDDEN, EXPERTS))
        call = partial(layer, x, logits)
        plain, buffered = host_us(call), host_us(partial(call, **poisoned(layer, x)))
        with through_triton():
            unbound = host_us(call)
        for name, times in (("bound", plain), ("in buffers", buffered), ("Triton's", unbound)):
            median = statistics.median(times)
            print(f"\n{tokens} tokens, {name}: {median:.1f} µs, best {min(times):.1f}", end="")
        shares.append(statistics.median(plain) / statistics.median(unbound))
    assert max(shares) < 0.5, shares
