"""Real SGLang servers on two ranks, with DeepEP, two-batch overlap and adapters beside the experts.

Only the wire is a stand-in. On a GPU they decode under CUDA graphs. Every position of every request
is compared with Transformers' merged model. The traffic lasts for METASHUFFLE_SOAK_SECONDS.
"""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import vllm_adapters
from checkpoints import Model
from local_server import START_SECONDS, results_folder
from serve_runs import GROWTH_MIB, SETTLING_SHARE, Run, assert_no_growth
from sglang_nodes import TwoNodes
from sglang_server import write_sglang_checkpoint
from test_sglang_serve_lora import TOKENS, ask
from transformers import AutoModelForCausalLM

ON_GPU = torch.cuda.is_available()
SECONDS = float(os.environ.get("METASHUFFLE_SOAK_SECONDS", "30" if ON_GPU else "1"))
# Of one position's log-probabilities: between BF16's noise, and the effect of an adapter.
LARGEST_SPREAD = 0.08
CLIENTS = 2

QWEN3 = Model("qwen3", hidden=1024, width=128, experts=16, top_k=4, layers=2, pinned_routes=True)
DEEPSEEK = replace(QWEN3, family="deepseek")
BACKEND = "csgmv" if ON_GPU else "torch_native"
DP_ATTENTION = ("--attn-dp-size", "2", "--moe-dense-tp-size", "1", "--enable-dp-lm-head")
# The model, its adapters, what they change, and SGLang's options. DP attention swaps no adapters.
SERVERS = {
    "tensor": (QWEN3, "abcd", ["self_attn"], ("--lora-backend", BACKEND)),
    "data": (DEEPSEEK, "ab", ["o_proj", "shared"], ("--lora-backend", "triton", *DP_ATTENTION)),
}
OPTIONS = ("--enable-two-batch-overlap", "--max-device-loras", "3", "--decode-log-interval", "1")
GRAPHS = ("--cuda-graph-bs-decode", "4", "8", "16") * ON_GPU
# The adapter of each request. Split in the middle, each half would get the first half's.
ROUNDS = [[None] * 4, ["a", None], [None, None, "b", "a"], [None] * 3]


def merged_logprobs(checkpoint: Path, factors: vllm_adapters.Factors, folder: Path) -> torch.Tensor:
    merged = vllm_adapters.merge(factors, checkpoint, folder)
    module = AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    with torch.no_grad():
        return module(torch.tensor([TOKENS])).logits[0].log_softmax(1)


def differences(answer: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Without the likeliest token, whose logit is coarse in BF16."""
    reference = reference[: len(answer)]
    return (answer - reference).gather(1, reference.argsort(1)[:, :-1]).nan_to_num(1e3)


def compare(server: TwoNodes, references: dict, rounds) -> dict:
    """`ask` checks the tokens."""
    counts, spread, largest = Counter(), 0.0, 0.0
    for requests in rounds:
        for adapter, answer in zip(requests, ask(server, QWEN3.vocab, requests), strict=True):
            found = differences(answer, references[adapter])
            spreads = found.std(1)
            counts.update(requests=1, positions=len(found))
            counts["wrong positions"] += int((spreads >= LARGEST_SPREAD).sum())
            spread, largest = max(spread, spreads.max()), max(largest, found.abs().max())
    return {"counts": counts, "spread": float(spread), "largest difference": float(largest)}


def traffic(server: TwoNodes, references: dict, seconds: float, seed: int) -> list[dict]:
    """Most rounds have no adapter, so that steps are split too."""
    deadline = time.monotonic() + seconds

    def rounds(generator: random.Random):
        while time.monotonic() < deadline:
            names = [*references] if generator.random() < 0.25 else [None]
            yield generator.choices(names, k=generator.randint(1, 8))

    generators = [random.Random(seed * CLIENTS + client) for client in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda each: compare(server, references, rounds(each)), generators))


def held_memory(server: TwoNodes, references: dict) -> list[dict]:
    compare(server, references, [[None]])  # SGLang keeps its last batch, so make that the same.
    return server.probe_ranks("probe_held_memory")


@pytest.fixture(scope="module", params=["tensor", pytest.param("data", marks=pytest.mark.gpu)])
def served(request, tmp_path_factory):
    """The run, and the merged weights' log-probabilities by adapter."""
    model, names, parts, options = SERVERS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    checkpoint = write_sglang_checkpoint(model, folder / "model")
    factors = {name: vllm_adapters.draw(checkpoint, *parts, seed=ord(name)) for name in names}
    paths = {name: str(vllm_adapters.write(factors[name], folder / name)) for name in names}
    pinned = request.param == "data"
    given = (json.dumps({"lora_name": n, "lora_path": paths[n], "pinned": pinned}) for n in names)
    run = Run(results_folder(tmp_path_factory) / f"sglang-overlap-{request.param}")
    options = (*OPTIONS, *GRAPHS, *options, "--lora-paths", *given)
    with TwoNodes(checkpoint, run.folder, options) as server:
        references = {
            name: merged_logprobs(checkpoint, factors.get(name, {}), folder / f"merged-{name}")
            for name in (None, *names)
        }
        steps = {
            "start": (server.wait_until_ready, START_SECONDS),
            "rounds": (compare, server, references, ROUNDS),
            "settling": (traffic, server, references, SETTLING_SHARE * SECONDS, 0),
            "first memory": (held_memory, server, references),
            "soak": (traffic, server, references, (1 - SETTLING_SHARE) * SECONDS, 1),
            "last memory": (held_memory, server, references),
            "events": (server.probe_ranks, "probe_events"),
            "logs": (lambda: [server.log(), server.second.log()],),
        }
        for name, step in steps.items():
            if not run.step(name, *step):
                break
    return run, references


def test_each_request_gets_its_own_adapter(served):
    run, _ = served
    phases = [run["rounds"], *run["settling"], *run["soak"]]
    counts = sum((phase["counts"] for phase in phases), Counter())
    worst = {key: max(phase[key] for phase in phases) for key in ("spread", "largest difference")}
    print(f"\n{run.folder.name}: {dict(counts)}, {worst}")
    assert counts["requests"] > sum(map(len, ROUNDS))
    assert not counts["wrong positions"]


def test_another_adapter_would_be_noticed_at_any_position(served):
    _, references = served
    for name, reference in references.items():
        for other in references.keys() - {name}:
            assert differences(references[other], reference).std(1).min() > LARGEST_SPREAD


def test_only_batches_with_adapters_lose_the_overlap(served):
    run, _ = served
    print(f"\n{run.folder.name}: {run['events']}")
    for events, log in zip(run["events"], run["logs"], strict=True):
        assert min(events["split"], events["whole"]) > 50
        assert events["swaps"] >= 3
        assert "It serves 2 of 2 MoE layers" in log
        assert "drop --enable-two-batch-overlap" in log
        assert not re.findall(".*(?:failed to build|hit an exception).*", log)
    if ON_GPU:  # All of its decode graphs are split.
        assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", run.log)) == {"True", "False"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GROWTH_MIB)
def test_memory_does_not_grow(kind, served):
    run, _ = served
    assert_no_growth(kind, run["first memory"], run["last memory"])
