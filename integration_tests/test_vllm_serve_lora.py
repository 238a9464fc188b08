"""Real vLLM servers with CUDA graphs and adapters on the experts, beside the merged weights.

Four adapters and the bare model are asked at once, so the adapters share batches and take turns in
two slots. One server has two tensor-parallel ranks, which share the card. One more, on vLLM's
Triton backend and without LoRA, loads each merged checkpoint in turn. All start together. The
variables of test_vllm_serve.py apply.
"""

import random
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import logprobs
import pytest
import torch
import vllm_adapters
from block_reference import quantizes_rows
from checkpoints import Model, write_checkpoint, write_dequantized
from engines import record, serve
from local_server import results_folder
from our_kernels import OUR_KERNELS
from serve_runs import Run
from vllm_lora_server import lora_options, under
from vllm_nodes import EAGER, TwoNodes, logs_of_both, tensor_nodes
from vllm_server import SMALL_SERVER, Server, late_compilations

pytestmark = pytest.mark.gpu

QWEN3 = Model("qwen3", hidden=2048, width=128, experts=16, top_k=4, layers=2, pinned_routes=True)
# The precision, the ranks, and further options. The last has no LoRA kernel of vLLM's beside ours.
SERVERS = {
    "bf16": ("bf16", 1, ()),
    "two-ranks": ("bf16", 2, ()),
    "fp8": ("block", 1, ()),
    "int4": ("awq", 1, ("--lora-target-modules", "experts")),
}
PRECISIONS = [precision for precision, *_ in SERVERS.values()]  # A reference step is an index here.
NUMBERS, SLOTS = range(5), 2
STEPS = {"together": 1, "alone": 2}  # A `Run` saves the numbered ones as tensors.
GRAPHS = ("--cudagraph-capture-sizes", "1", "8", "16", "64")
PREFILLS = {"prefill-7": (7, 8), "prefill-40": (40, 2), "prefill-300": (300, 1)}  # Length, times.
DECODES = {"decode-1": (1, 2), "decode-3": (3, 2)}  # Prompts in one request, requests.


Answers = dict[str, torch.Tensor]  # [positions, vocab], by "NUMBER PHASE".


def joined(answers: Iterable[dict[str, list]]) -> Answers:
    by_number = enumerate(answers)
    return {f"{n} {phase}": torch.tensor(rows[phase]) for n, rows in by_number for phase in rows}


def collect(server: Server, number: int) -> dict[str, list[list[float]]]:
    """By phase, the log-probabilities of every token. All adapters get the same prompts."""
    generator, vocab, server = random.Random(0), QWEN3.vocab, under(server, number)
    rows = {phase: [] for phase in PREFILLS | DECODES}
    for phase, (together, requests) in DECODES.items():
        for _ in range(requests):
            prompts = [generator.choices(range(vocab), k=12) for _ in range(together)]
            answers = server.decode_logprobs(prompts, 25, vocab)
            for prompt, (tokens, positions) in zip(prompts, answers, strict=True):
                assert tokens == [(prompt[-1] + 1 + step) % vocab for step in range(25)]
                rows[phase] += positions[1:]  # The first is prefill's.
    for phase, (length, requests) in PREFILLS.items():
        for _ in range(requests):
            prompt = generator.choices(range(vocab), k=length)
            rows[phase] += server.prefill_logprobs([prompt], vocab)
    return rows


def together(server: Server) -> Answers:
    with ThreadPoolExecutor(len(NUMBERS)) as pool:
        return joined(pool.map(partial(collect, server), NUMBERS))


def alone(server: Server) -> Answers:
    """One request replays the graphs of one token. The bare model comes after the adapters."""
    return joined([collect(server, number) for number in reversed(NUMBERS)][::-1])


def merged(checkpoints: list[Path], server: Server) -> Answers:
    return joined((server.reload_weights(each), collect(server, 0))[1] for each in checkpoints)


def ours(checkpoint: Path, ranks: int, options: tuple[str, ...], folder: Path) -> Run:
    count = partial(Server.probe, method="probe_adapters")
    steps = {"counting": count, STEPS["together"]: together, "slots": count, STEPS["alone"]: alone}
    if ranks == 1:
        return serve("vllm", checkpoint, "metashuffle", folder, options, steps)
    return record(TwoNodes(checkpoint, folder, tensor_nodes(*SMALL_SERVER, *options)), steps)


def plan(names: list[str], scratch: Path) -> dict[str, Callable[[Path], Run]]:
    """Write all checkpoints. For each server: what runs it, given a folder for its log."""
    factors = {n: vllm_adapters.OnExperts(QWEN3, n).factors() for n in NUMBERS[1:]}
    folders = {n: vllm_adapters.write(factors[n], scratch / f"adapter-{n}") for n in factors}
    lora = lora_options(folders, SLOTS, in_memory=SLOTS + 1)  # So some are read again, too.
    bases, references = {}, {}
    for precision in dict.fromkeys(SERVERS[name][0] for name in names):
        model, folder = replace(QWEN3, precision=precision), scratch / precision
        bases[precision] = write_checkpoint(model, folder)
        twin = write_dequantized(model, Path(f"{folder}-0"))
        twins = [vllm_adapters.merge(factors[n], twin, Path(f"{folder}-{n}")) for n in factors]
        references[PRECISIONS.index(precision)] = partial(merged, [twin, *twins])
    servers = {
        name: partial(ours, bases[precision], ranks, (*GRAPHS, *lora, *options))
        for name, (precision, ranks, options) in SERVERS.items()
        if name in names
    }
    theirs = partial(serve, "vllm", twin, "triton", options=EAGER, steps=references)
    return servers | {"merged": theirs}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    items = [item for item in request.session.items if item.module is request.module]
    names = list(dict.fromkeys(item.callspec.params["name"] for item in items))
    servers = plan(names, tmp_path_factory.mktemp("checkpoints"))
    results = results_folder(tmp_path_factory)
    with ThreadPoolExecutor(len(servers)) as pool:
        pending = {name: pool.submit(servers[name], results / f"lora-{name}") for name in servers}
    return {name: future.result() for name, future in pending.items()}


def compare(
    got: torch.Tensor, wanted: torch.Tensor, other: torch.Tensor
) -> tuple[logprobs.Agreement, float]:
    """In units of the distance from `wanted` to `other`; and the largest difference, in nats."""
    high = wanted + (wanted - other) * (logprobs.HIGH - logprobs.LOW)
    return logprobs.agreement(got, wanted, wanted, high), (got - wanted).abs().max().item()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", SERVERS)
def test_each_adapter_gives_its_merged_weights_answers(name, step, runs):
    stored, failed = SERVERS[name][0], []
    got, wanted = runs[name][STEPS[step]], runs["merged"][PRECISIONS.index(stored)]
    precision = "fp8" if quantizes_rows(stored) else "bf16"
    for phase in PREFILLS | DECODES:
        found = [  # An adapter is told from the bare model, and that from the first adapter.
            compare(got[f"{n} {phase}"], wanted[f"{n} {phase}"], wanted[f"{0 if n else 1} {phase}"])
            for n in NUMBERS
        ]
        worst = max((agreement for agreement, _ in found), key=lambda each: each.error)
        largest = max(difference for _, difference in found)
        print(f"\n{name} {step} {phase:>11}: {worst}  largest {largest:.3f}", end="")
        for number, (agreement, _) in enumerate(found):
            if agreement.strays or not agreement.holds(precision):
                failed.append((phase, number, str(agreement)))
    assert not failed


@pytest.mark.parametrize("name", SERVERS)
def test_adapters_were_mixed_and_swapped_under_graphs_and_nothing_compiled(name, runs):
    run, ranks = runs[name], SERVERS[name][1]
    print(f"\n{name}: {run['slots']}")
    assert min(run["slots"].values()) >= len(NUMBERS)
    for log in logs_of_both(run) if ranks == 2 else [run.log]:
        assert re.search(rf"MetaShuffle: provider triton.* F={QWEN3.width // ranks}\b", log)
        assert "Graph capturing finished" in log
        assert "JIT monitor activated" in log
        assert not late_compilations(log) & OUR_KERNELS
