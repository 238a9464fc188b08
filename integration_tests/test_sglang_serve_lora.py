"""Real SGLang servers with CUDA graphs and LoRA on the routed experts, against merged weights.

All servers start together, so run this file in one process, with `-s` to see the differences.
"""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import logprobs
import pytest
import torch
from block_reference import quantizes_rows
from checkpoints import Model
from local_server import START_SECONDS, results_folder
from our_kernels import OUR_KERNELS
from serve_runs import Run
from sglang_adapters import MAX_RANK, TARGETS, Adapter
from sglang_reference import dequantized_logprobs
from sglang_server import Server, write_sglang_checkpoint
from tolerances import SERVED_ERROR

pytestmark = pytest.mark.gpu

# The model, and SGLang's LoRA backend. No route flips, so every position must agree.
pinned = partial(Model, pinned_routes=True)
SERVERS = {
    "bf16": (pinned("qwen3", "bf16", 1024, layers=2), "csgmv"),
    "fp8-blocks": (pinned("qwen3", "block", 1024), "triton"),
    "mxfp4": (pinned("gpt_oss", "mxfp4-native", 576, 160, top_k=4), "csgmv"),
}
OPTIONS = (
    *("--enable-lora", "--max-device-loras", "3", "--max-lora-rank", str(MAX_RANK)),
    *("--lora-target-modules", *TARGETS, "--decode-log-interval", "1"),
    *("--cuda-graph-bs-prefill", "16", "256"),
)
# The adapter of each request. Four adapters and the plain model take turns in three slots.
ROUNDS = {
    "mixed": ["a", None, "b"],
    "all slots full": ["c", "d", "a"],
    "alone": ["b"],
    "no adapter": [None, None, None],
    "past the prefill graphs": ["d", None, "c"] * 4,
    "more than the slots": ["a", "b", "c", "d", None],
}
# The checkpoints count upwards. So every prompt is a part of this, and is continued like it.
RANDOM, STEPS = 40, 32
TOKENS = torch.randint(256, (RANDOM,), generator=torch.Generator().manual_seed(0)).tolist()
TOKENS += range(64)

every_server = pytest.mark.parametrize("name", SERVERS)


def adapters_of(model: Model) -> list[Adapter]:
    """The last is loaded while the server runs."""
    return [
        Adapter("a", model),
        Adapter("b", model, rank=5, stacked=True),
        Adapter("c", model, rank=8, changed=(2,)),
        Adapter("d", model, stacked=True),
    ]


def ask(server: Server, vocab: int, requests: list[str | None]) -> list[torch.Tensor]:
    """For each request, the log-probabilities after each of the first tokens of TOKENS."""
    prompts = [TOKENS[: RANDOM + 1 + index] for index in range(len(requests))]
    prefill = torch.tensor(server.prefill_logprobs(prompts, vocab, lora_path=requests))
    parts = prefill.split([len(prompt) - 1 for prompt in prompts])
    decoded = server.decode_logprobs(prompts, STEPS, vocab, lora_path=requests)
    for prompt, (tokens, _) in zip(prompts, decoded, strict=True):
        assert prompt + tokens == TOKENS[: len(prompt) + STEPS]
    return [torch.cat([p, torch.tensor(d)]) for p, (_, d) in zip(parts, decoded, strict=True)]


def exercise(server: Server, model: Model, late: tuple) -> Run:
    run = Run(server.folder)
    if run.step("start", server.wait_until_ready, START_SECONDS):
        run.step("compiled early", server.probe, "probe_compilations")
        run.step("load", server.load_adapter, *late)
        for label, requests in ROUNDS.items():
            run.step(label, ask, server, model.vocab, requests)
        run.step("compiled late", server.probe, "probe_compilations")
    print(f"{run.folder.name}: start-up {run.results.get('start')} s, failed {[*run.failures]}")
    return run


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """By server: what it answered, and what the merged weights give for each adapter."""
    chosen = {item.callspec.params["name"] for item in request.session.items if ours(item)}
    pending, references = {}, {}
    with ThreadPoolExecutor(len(SERVERS)) as pool, contextlib.ExitStack() as stack:
        for name in sorted(chosen):
            (model, backend), folder = SERVERS[name], tmp_path_factory.mktemp(name)
            *initial, late = [(each.name, each.write(folder)) for each in adapters_of(model)]
            paths = [f"{adapter}={path}" for adapter, path in initial]
            server = Server(
                write_sglang_checkpoint(model, folder / "model"),
                "metashuffle",
                results_folder(tmp_path_factory) / f"sglang-lora-{name}",
                (*OPTIONS, "--lora-backend", backend, "--lora-paths", *paths),
            )
            pending[name] = pool.submit(exercise, stack.enter_context(server), model, late)
        for name in pending:
            model, folder = SERVERS[name][0], tmp_path_factory.mktemp("reference")
            references[name] = {
                each and each.name: dequantized_logprobs(model, TOKENS, folder, each)
                for each in (None, *adapters_of(model))
            }
        return {name: (future.result(), references[name]) for name, future in pending.items()}


def compare(answer: torch.Tensor, reference: list[torch.Tensor], rows: slice) -> logprobs.Agreement:
    return logprobs.agreement(answer[rows], *(each[rows] for each in reference))


def ours(item: pytest.Item) -> bool:
    return item.module.__name__ == __name__


@every_server
@pytest.mark.parametrize("label", ROUNDS)
def test_each_request_gets_its_own_merged_weights_and_no_others(name, label, runs):
    run, references = runs[name]
    precision = "fp8" if quantizes_rows(SERVERS[name][0].precision) else "bf16"
    whole, own, others, nats = [], [], [], []
    for adapter, answer in zip(ROUNDS[label], run[label], strict=True):
        end = len(answer)
        whole.append(compare(answer, references[adapter], slice(end)))
        nats.append((answer - references[adapter][0][:end]).abs().median(1).values.max().item())
        for rows in (slice(end - STEPS + 1), slice(end - STEPS + 1, end)):  # Prefill, and decode.
            errors = {key: compare(answer, each, rows).error for key, each in references.items()}
            own.append(errors.pop(adapter))
            others += errors.values()
    print(f"\n{name}, {label}: {max(whole, key=lambda each: each.error)}", end="")
    print(f"  worst position {max(nats):.3f} nats  worst phase {max(own):.3f}", end="")
    print(f"  nearest other weights {min(others):.3f}", end="")
    assert not [str(each) for each in whole if each.strays or not each.holds(precision)]
    assert max(own) <= SERVED_ERROR[precision] < min(others)


@every_server
def test_graphs_serve_the_adapters_and_none_of_our_kernels_compiles_late(name, runs):
    run, _ = runs[name]
    prefill = bool(re.search("Prefill batch.*cuda graph: True", run.log))
    print(
        f"\n{name}: prefill graphs: {prefill}; compiled late: {set(run['compiled late'])}", end=""
    )
    assert "MetaShuffle: provider triton" in run.log
    assert "failed to build" not in run.log
    assert set(re.findall(r"Decode batch.*cuda graph: (\w+)", run.log)) == {"True"}
    assert OUR_KERNELS & set(run["compiled early"])
    assert not OUR_KERNELS & set(run["compiled late"])
