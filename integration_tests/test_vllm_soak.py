"""A long run of `vllm serve`, compiled and with CUDA graphs, under mixed and cancelled requests.

`-k plain` selects the run without LoRA, and `-k adapters` the one in which adapters on the experts
take turns in the slots. METASHUFFLE_SOAK_SECONDS is the length of each one's traffic, 300 by
default. The variables of test_vllm_serve.py apply too.
"""

import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import vllm_adapters
from checkpoints import write_checkpoint
from local_server import START_SECONDS, results_folder
from our_kernels import OUR_KERNELS
from serve_runs import GROWTH_MIB, MODELS, SETTLING_SHARE, Run, assert_no_growth, send_many_sizes
from vllm_adapters import STOPS
from vllm_lora_server import lora_options, under
from vllm_server import SMALL_SERVER, Server, late_compilations

pytestmark = pytest.mark.gpu

MODEL = MODELS["qwen3-fp8"]
CLIENTS = 20  # More than the server runs at once, so that waiting requests get cancelled too.
LONGEST_PROMPT = 1900
SLOTS, JUMPS = 3, range(1, 7)  # Each adapter is named after its jump.


def expected(last: int, jump: int, count: int) -> list[int]:
    """The checkpoints count upwards, and stop doing so if a row gets a NaN or a wild value.

    An adapter jumps from stop to stop instead, so each token tells which one was applied.
    """
    if jump:
        return [STOPS[(STOPS.index(last) + jump * (1 + n)) % len(STOPS)] for n in range(count)]
    return [(last + 1 + n) % MODEL.vocab for n in range(count)]


def client(server: Server, jumps: range, seed: int, deadline: float) -> Counter:
    generator, sent = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        length = round(LONGEST_PROMPT ** generator.random())
        prompt = generator.choices(range(MODEL.vocab), k=length)
        if generator.random() < 0.3:
            server.cancel(prompt, MODEL.context - length, lines=generator.choice((0, 1, 3, 9)))
            sent["cancelled"] += 1
            continue
        new_tokens = round(128 ** generator.random())
        jump = generator.choice((0, 0, *jumps))
        if jumps:
            prompt[-1] = generator.choice(STOPS)
        (choice,) = under(server, jump).complete([prompt], new_tokens)
        wanted = expected(prompt[-1], jump, new_tokens)
        assert choice["token_ids"] == wanted, f"adapter {jump}, after a prompt of {length} tokens"
        sent.update(completed=1, tokens=new_tokens, adapted=bool(jump))
    return sent


def traffic(server: Server, jumps: range, seconds: float, first_seed: int) -> dict:
    """The counts of requests, and the memory held once the server is idle again."""
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        seeds = range(first_seed, first_seed + CLIENTS)
        sent = sum(pool.map(lambda seed: client(server, jumps, seed, deadline), seeds), Counter())
    server.complete([[0]], 64)  # vLLM keeps the last batch's tensors, so make that the same.
    return {"sent": sent, "memory": server.probe("probe_held_memory")}


def adapter_options(checkpoint: Path, jumps: range) -> list[str]:
    """The adapters differ in their layer too, so a slot must forget the one before."""
    folders = {
        jump: vllm_adapters.write(
            vllm_adapters.jumping(MODEL, checkpoint, jump, layer=jump % MODEL.layers),
            checkpoint.parent / f"adapter-{jump}",
        )
        for jump in jumps
    }
    return lora_options(folders, SLOTS, in_memory=len(jumps)) if jumps else []


@pytest.fixture(scope="module", params=["plain", "adapters"])
def run(tmp_path_factory, request):
    seconds = float(os.environ.get("METASHUFFLE_SOAK_SECONDS", "300"))
    checkpoint = write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "qwen3", "cuda")
    jumps, name = (JUMPS, "soak-adapters") if request.param == "adapters" else (range(0), "soak")
    run = Run(results_folder(tmp_path_factory) / name)
    options = (*SMALL_SERVER, *adapter_options(checkpoint, jumps))
    with Server(checkpoint, "metashuffle", run.folder, options) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            run.step("start-up log", lambda: len(server.log()))
            run.step("sizes", send_many_sizes, server)
            if jumps:
                run.step("adapted sizes", send_many_sizes, under(server, jumps[0]))
                run.step("counting", server.probe, "probe_adapters")
            run.step("settling", traffic, server, jumps, SETTLING_SHARE * seconds, 0)
            run.step("soak", traffic, server, jumps, (1 - SETTLING_SHARE) * seconds, CLIENTS)
            if jumps:
                run.step("slots", server.probe, "probe_adapters")
    run.save()
    return run


def test_every_answer_is_right_and_nothing_goes_wrong(run):
    sent = Counter(run["settling"]["sent"]) + run["soak"]["sent"]
    print(f"\n{run['sizes']} sizes, then {dict(sent)}")
    assert min(sent["completed"], sent["cancelled"]) >= CLIENTS
    if sent["adapted"]:
        print(f"{run['adapted sizes']} sizes with an adapter; {run['slots']}")
        assert min(run["slots"].values()) >= CLIENTS
    assert not re.findall(r".*(?:ERROR|Traceback).*", run.log[run["start-up log"] :])


def test_none_of_our_kernels_compiles(run):
    assert run["soak"]["sent"]
    assert "MetaShuffle: provider triton" in run.log
    assert "JIT monitor activated" in run.log
    assert not late_compilations(run.log) & OUR_KERNELS


@pytest.mark.parametrize("kind", GROWTH_MIB)
def test_memory_does_not_grow(kind, run):
    assert_no_growth(kind, [run["settling"]["memory"]], [run["soak"]["memory"]])
