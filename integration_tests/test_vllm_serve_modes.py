"""Real vLLM: new weights and vLLM's routes under graphs, batch invariance, and the example.

All engines start together. The variables of test_vllm_serve.py apply.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import logprobs
import pytest
from checkpoints import Model, write_checkpoint
from local_server import START_SECONDS, results_folder
from our_kernels import OUR_KERNELS
from serve_runs import Run, agreements, logprobs_at
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm_server import SMALL_SERVER, Server, late_compilations

pytestmark = pytest.mark.gpu

# With one layer, FP8 noise flips no later route.
DEEPSEEK = Model("deepseek", "block", hidden=2048, experts=16, top_k=4, heads=16)
QWEN3 = Model("qwen3", "block", hidden=512, experts=16, top_k=4)
EAGER = (*SMALL_SERVER, "--enforce-eager")
# A rule that we leave to vLLM's router. Its factor keeps the size of the experts' output.
OTHER_RULE = ("--hf-overrides", json.dumps({"norm_topk_prob": False, "routed_scaling_factor": 0.8}))
EXAMPLE = Path(__file__).parents[1] / "examples" / "vllm_generate.py"


def reference(run: Run, checkpoints: dict[str, Path], options: tuple[str, ...] = ()) -> None:
    with Server(checkpoints["new"], "triton", run.folder, EAGER + options) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            for factor in (1, logprobs.LOW, logprobs.HIGH):
                run.step(factor, logprobs_at, server, DEEPSEEK, factor)


def updated(run: Run, checkpoints: dict[str, Path]) -> None:
    with Server(checkpoints["old"], "metashuffle", run.folder) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            run.step(0, logprobs.collect, server, DEEPSEEK.vocab)
            run.step("reload", server.reload_weights, checkpoints["new"])
            run.step(1, logprobs.collect, server, DEEPSEEK.vocab)


def given_ids(run: Run, checkpoints: dict[str, Path]) -> None:
    with Server(checkpoints["new"], "metashuffle", run.folder, SMALL_SERVER + OTHER_RULE) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            run.step(1, logprobs.collect, server, DEEPSEEK.vocab)


def invariant(run: Run, checkpoints: dict[str, Path]) -> None:
    def largest_differences() -> list[float]:
        """Of four prompts' log-probabilities, between a batch of 16 and each alone."""
        prompts = [[(7 * n + t) % QWEN3.vocab for t in range(1 + 9 * n)] for n in range(16)]
        together = server.decode_logprobs(prompts, 8, QWEN3.vocab)
        differences = []
        for n in (0, 1, 8, 15):
            ((_, alone),) = server.decode_logprobs([prompts[n]], 8, QWEN3.vocab)
            pairs = zip(chain(*alone), chain(*together[n][1]), strict=True)
            differences.append(max(abs(a - b) for a, b in pairs))
        return differences

    variables = {"VLLM_BATCH_INVARIANT": "1"}
    with Server(checkpoints["qwen3"], "metashuffle", run.folder, EAGER, variables) as server:
        if run.step("start", server.wait_until_ready, START_SECONDS):
            run.step("differences", largest_differences)


def example(run: Run, checkpoints: dict[str, Path]) -> None:
    options = {"kv_cache_memory_bytes": 300_000_000, "gpu_memory_utilization": 0.1}
    options |= {"max_num_seqs": 4, "enforce_eager": True}
    command = [sys.executable, EXAMPLE, "abc", "--model", checkpoints["qwen3"], "--max-tokens", "8"]
    command += ["--options", json.dumps(options)]

    def finish() -> None:
        subprocess.run(command, stdout=log, stderr=log, timeout=START_SECONDS, check=True)

    run.folder.mkdir(parents=True, exist_ok=True)
    with open(run.folder / "server.log", "w") as log:
        run.step("start", finish)


def write_tokenizer(folder: Path) -> None:
    """One token a byte, with the letters in order: the checkpoints recite the alphabet."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


ROLES = {
    "updated": updated,
    "updated-triton": reference,
    "given-ids": given_ids,
    "given-ids-triton": partial(reference, options=OTHER_RULE),
    "invariant": invariant,
    "example": example,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    scratch, results = tmp_path_factory.mktemp("checkpoints"), results_folder(tmp_path_factory)
    written = {"old": replace(DEEPSEEK, seed=1), "new": DEEPSEEK, "qwen3": QWEN3}
    checkpoints = {name: write_checkpoint(model, scratch / name) for name, model in written.items()}
    write_tokenizer(checkpoints["qwen3"])
    items = (item for item in request.session.items if item.module is request.module)
    selected = {item.callspec.params["role"] for item in items}
    selected |= {f"{role}-triton" for role in selected} & ROLES.keys()
    found = {role: Run(results / f"modes-{role}") for role in selected}
    with ThreadPoolExecutor(len(found)) as pool:
        list(pool.map(lambda role: ROLES[role](found[role], checkpoints), found))
    for run in found.values():
        run.save()
    return found


def verdicts(runs, role: str, step: int) -> set[bool]:
    """Whether each phase agrees with the server on vLLM's own router and kernels."""
    both = {(role, "ours"): runs[role], (role, "triton"): runs[f"{role}-triton"]}
    return {found.holds(DEEPSEEK.precision) for found in agreements(both, role, step).values()}


def assert_served_from_graphs(run: Run, experts_class: str) -> None:
    assert experts_class in run.log
    assert "Graph capturing finished" in run.log
    assert not late_compilations(run.log) & OUR_KERNELS


@pytest.mark.parametrize("role", ["updated"])
def test_captured_graphs_serve_reloaded_weights(role, runs):
    """The reference has the new weights from the start."""
    assert runs[role]["reload"] is None
    assert verdicts(runs, role, 0) == {False}
    assert verdicts(runs, role, 1) == {True}
    assert_served_from_graphs(runs[role], "MetaShuffleRoutedExperts")


@pytest.mark.parametrize("role", ["given-ids"])
def test_captured_graphs_serve_the_routes_of_vllms_router(role, runs):
    assert verdicts(runs, role, 1) == {True}
    assert_served_from_graphs(runs[role], "MetaShuffleExperts")


@pytest.mark.parametrize("role", ["invariant"])
def test_a_prompts_logprobs_do_not_depend_on_its_batch(role, runs):
    assert runs[role]["differences"] == [0, 0, 0, 0]
    assert "MetaShuffle: provider triton" in runs[role].log


@pytest.mark.parametrize("role", ["example"])
def test_the_example_generates_text_on_our_kernels(role, runs):
    run = runs[role]
    assert run["start"] is None
    assert "abcdefghijk\n" in run.log
    assert "MetaShuffle: provider triton" in run.log
