"""A long run of `vllm serve`, compiled and with CUDA graphs, under mixed and cancelled requests.

METASHUFFLE_SOAK_SECONDS is the length of the traffic, 300 by default. The variables of
test_vllm_serve.py apply too.
"""

import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import write_checkpoint
from local_server import START_SECONDS, results_folder
from our_kernels import OUR_KERNELS
from serve_runs import MODELS, Run, send_many_sizes
from vllm_server import Server, late_compilations

pytestmark = pytest.mark.gpu

MODEL = MODELS["qwen3-fp8"]
CLIENTS = 20  # More than the server runs at once, so that waiting requests get cancelled too.
LONGEST_PROMPT = 1900
SETTLING_SHARE = 0.2  # Of the time, in which pools and caches reach their size.
GROWTH_MIB = {"tensors": 1, "pool": 128, "host": 64}


def client(server: Server, seed: int, deadline: float) -> Counter:
    generator, sent = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        length = round(LONGEST_PROMPT ** generator.random())
        prompt = generator.choices(range(MODEL.vocab), k=length)
        if generator.random() < 0.3:
            server.cancel(prompt, MODEL.context - length, lines=generator.choice((0, 1, 3, 9)))
            sent["cancelled"] += 1
            continue
        new_tokens = round(128 ** generator.random())
        (choice,) = server.complete([prompt], new_tokens)
        # The checkpoints count upwards, and stop doing so if a row gets a NaN or a wild value.
        counted = [(prompt[-1] + 1 + step) % MODEL.vocab for step in range(new_tokens)]
        assert choice["token_ids"] == counted, f"after a prompt of {length} tokens"
        sent["completed"] += 1
    return sent


def traffic(server: Server, seconds: float, first_seed: int) -> dict:
    """The counts of requests, and the memory held once the server is idle again."""
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        seeds = range(first_seed, first_seed + CLIENTS)
        sent = sum(pool.map(lambda seed: client(server, seed, deadline), seeds), Counter())
    server.complete([[0]], 64)  # vLLM keeps the last batch's tensors, so make that the same.
    return {"sent": sent, "memory": server.probe("probe_held_memory")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    seconds = float(os.environ.get("METASHUFFLE_SOAK_SECONDS", "300"))
    checkpoint = write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "qwen3", "cuda")
    run = Run(results_folder(tmp_path_factory) / "soak")
    with Server(checkpoint, "metashuffle", run.folder) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            run.step("start-up log", lambda: len(server.log()))
            run.step("sizes", send_many_sizes, server)
            run.step("settling", traffic, server, SETTLING_SHARE * seconds, 0)
            run.step("soak", traffic, server, (1 - SETTLING_SHARE) * seconds, CLIENTS)
    run.save()
    return run


def test_every_answer_is_right_and_nothing_goes_wrong(run):
    sent = Counter(run["settling"]["sent"]) + run["soak"]["sent"]
    print(f"\n{run['sizes']} sizes, then {dict(sent)}")
    assert min(sent["completed"], sent["cancelled"]) >= CLIENTS
    assert not re.findall(r".*(?:ERROR|Traceback).*", run.log[run["start-up log"] :])


def test_none_of_our_kernels_compiles(run):
    assert run["soak"]["sent"]
    assert "MetaShuffle: provider triton" in run.log
    assert "JIT monitor activated" in run.log
    assert not late_compilations(run.log) & OUR_KERNELS


@pytest.mark.parametrize("kind", GROWTH_MIB)
def test_memory_does_not_grow(kind, run):
    before, after = (run[phase]["memory"][kind] / 2**20 for phase in ("settling", "soak"))
    print(f"\n{kind}: from {before:.1f} to {after:.1f} MiB")
    assert after - before <= GROWTH_MIB[kind]
