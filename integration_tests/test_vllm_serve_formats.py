"""Real vLLM servers on 4-bit checkpoints, with CUDA graphs, beside their dequantised twins.

The twins run on vLLM's Triton backend. All servers that the selected tests need start together.
The variables of test_vllm_serve.py apply, and METASHUFFLE_MODEL may name a folder with Granite.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import granite
import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint, write_dequantized
from engines import serve
from huggingface_hub import snapshot_download
from local_server import results_folder
from our_kernels import OUR_KERNELS
from serve_runs import agreements, logprobs_at
from transformers import AutoTokenizer
from vllm_server import late_compilations

pytestmark = pytest.mark.gpu

_QWEN3 = Model("qwen3", hidden=512, experts=16, top_k=4)
RANDOM = {
    # With a sliding-window layer alone, vLLM's attention decodes wrongly under full graphs.
    "gpt-oss": Model("gpt_oss", "mxfp4-native", 576, 288, experts=16, top_k=4, layers=2),
    "awq": replace(_QWEN3, precision="awq"),
    "nvfp4": replace(_QWEN3, precision="nvfp4-modelopt"),
}
GRANITE = {"granite-int4": "int4", "granite-mxfp4": "mxfp4"}
GRAPHS = ("--cudagraph-capture-sizes", "1", "8", "16", "64")
GRANITE_CACHE = ("--kv-cache-memory-bytes", "700000000")
LARGEST_CHANGE = 0.005  # Of the perplexity.

# vLLM asserts that the whole card has more free memory after a sleep. So the sleepers wait until
# the other servers are gone, and then take turns.
_others_are_gone, _turn = threading.Event(), threading.Lock()


def random_servers(name: str, scratch: Path) -> dict[tuple[str, str], tuple]:
    """Ours starts on other weights, so each later step depends on the reload."""
    model = RANDOM[name]
    old = write_checkpoint(replace(model, seed=1), scratch / f"{name}-old")
    new = write_checkpoint(model, scratch / name)
    twin = write_dequantized(model, scratch / f"{name}-twin")
    collect = partial(logprobs.collect, vocab=model.vocab)

    def after(*actions):
        return lambda server: ([action(server) for action in actions], collect(server))[1]

    def reload(server):
        server.reload_weights(new)

    def sleep(level):
        def sleep_alone(server):
            _others_are_gone.wait()
            with _turn:
                server.sleep_and_wake(level)

        return sleep_alone

    factors = (1, logprobs.LOW, logprobs.HIGH)
    scaled = {factor: partial(logprobs_at, model=model, factor=factor) for factor in factors}
    servers = {
        "ours": (old, "metashuffle", GRAPHS, {0: collect, 1: after(reload)}),
        "triton": (twin, "triton", ("--enforce-eager",), scaled),
        "sleeper": (
            *(new, "metashuffle", (*GRAPHS, "--enable-sleep-mode")),
            {1: after(sleep(1)), 2: after(sleep(2), reload)},
        ),
    }
    return {(name, role): server for role, server in servers.items()}


def granite_servers(name: str, scratch: Path) -> dict[tuple[str, str], tuple]:
    source = os.environ.get("METASHUFFLE_MODEL") or snapshot_download(
        granite.MODEL, allow_patterns=["*.json", "*.safetensors"]
    )
    packed, twin = scratch / name, scratch / f"{name}-twin"
    granite.write_quantized(Path(source), GRANITE[name], packed, twin, "cuda")
    passages = Path(__file__).with_name("passages.txt").read_text("utf-8").strip().split("\n\n")
    prompts = AutoTokenizer.from_pretrained(source)(passages).input_ids
    steps = {"losses": lambda server: [-s for s in chain(*(server.score([p])[0] for p in prompts))]}
    return {
        (name, "ours"): (packed, "metashuffle", GRAPHS + GRANITE_CACHE, steps),
        (name, "triton"): (twin, "triton", ("--enforce-eager", *GRANITE_CACHE), steps),
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """By model and role. A checkpoint that cannot be written fails only its own tests."""
    scratch, results = tmp_path_factory.mktemp("checkpoints"), results_folder(tmp_path_factory)
    items = [item for item in request.session.items if item.module is request.module]
    names = list(dict.fromkeys(item.callspec.params["name"] for item in items))
    sleeps = any("sleep" in item.name for item in items)

    pending, unwritten = {}, {}
    with ThreadPoolExecutor(3 * len(names)) as pool:
        try:
            for name in names:  # In one thread, as Transformers' lazy imports need.
                write = granite_servers if name in GRANITE else random_servers
                try:
                    servers = write(name, scratch)
                except Exception as error:
                    unwritten[name], servers = error, {}
                for key, (checkpoint, backend, *rest) in servers.items():
                    if sleeps or key[1] != "sleeper":
                        arguments = checkpoint, backend, results / "-".join(key), *rest
                        pending[key] = pool.submit(serve, "vllm", *arguments)
            wait(future for (_, role), future in pending.items() if role != "sleeper")
        finally:
            _others_are_gone.set()

    def of(name: str) -> dict:
        if name in unwritten:
            raise unwritten[name]
        return {key: future.result() for key, future in pending.items() if key[0] == name}

    return of


def verdicts(runs, name: str, step: int, role: str) -> set[bool]:
    return {found.holds("bf16") for found in agreements(runs(name), name, step, role).values()}


def assert_served_from_graphs(run) -> None:
    assert "MetaShuffle: provider triton" in run.log
    assert "Graph capturing finished" in run.log
    assert not late_compilations(run.log) & OUR_KERNELS


@pytest.mark.parametrize("name", RANDOM)
def test_captured_graphs_serve_a_reloaded_checkpoint(name, runs):
    assert verdicts(runs, name, 0, "ours") == {False}
    assert verdicts(runs, name, 1, "ours") == {True}
    assert_served_from_graphs(runs(name)[name, "ours"])


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("name", RANDOM)
def test_answers_are_right_after_sleep(name, level, runs):
    assert verdicts(runs, name, level, "sleeper") == {True}


@pytest.mark.parametrize("name", GRANITE)
def test_perplexity_is_that_of_the_dequantised_model(name, runs):
    pair = runs(name)[name, "ours"], runs(name)[name, "triton"]
    ours, twin = (torch.tensor(run["losses"], dtype=torch.float64) for run in pair)
    change, error = (ours - twin).mean().expm1(), (ours - twin).std() / len(ours) ** 0.5
    print(
        f"\n{name}: perplexity {ours.mean().exp():.3f}, dequantised {twin.mean().exp():.3f}: "
        f"{change:+.2%} on {len(ours)} tokens, with a standard error of {error:.2%}"
    )
    assert abs(change) <= LARGEST_CHANGE
    assert_served_from_graphs(pair[0])
