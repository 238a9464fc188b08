"""Speculative decoding on our kernels gives what the engine's own backend gives without it.

The model is a random GLM-4.5 with a layer for multi-token prediction, in the engine that is
installed. All three servers start together. The variables of test_vllm_serve.py apply.
"""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint
from engines import ENGINES, assert_served_by_us, kernel_names, serve
from local_server import results_folder

pytestmark = pytest.mark.gpu

MODEL = Model("glm", hidden=1024, width=128, experts=64, top_k=8, layers=2, draft=True)
DRAFTED, NEW_TOKENS = 3, 25  # The first new token is prefill's, and six full steps give the rest.
BATCHES = {"alone": [1, 1, 1, 1], "together": [16]}


def vllm_options(method: str, **fields: object) -> tuple[str, ...]:
    config = {"method": method, "num_speculative_tokens": DRAFTED, **fields}
    return ("--speculative-config", json.dumps(config))


def sglang_options(*options: str) -> tuple[str, ...]:
    """The shared expert stays apart, as in vLLM, so that the probe finds the routed ones alone."""
    return ("--disable-shared-experts-fusion", *options)


OPTIONS = {
    "vllm": {
        "plain": (),
        "ngram": vllm_options("ngram", prompt_lookup_min=2, prompt_lookup_max=4),
        "mtp": vllm_options("mtp"),
    },
    "sglang": {
        "plain": sglang_options(),
        "ngram": sglang_options("--speculative-algorithm", "NGRAM"),
        "mtp": sglang_options(
            *("--speculative-algorithm", "NEXTN", "--speculative-eagle-topk", "1"),
            *("--speculative-num-steps", str(DRAFTED)),
            *("--speculative-num-draft-tokens", str(DRAFTED + 1)),
        ),
    },
}


def counting(start: int, length: int) -> list[int]:
    return [(start + step) % MODEL.vocab for step in range(length)]


def prompts(count: int, seed: int) -> list[list[int]]:
    """Each ends as it began. So an n-gram foresees how the model counts on, and then is misled."""
    generator = random.Random(seed)
    return [
        [*counting(start, 21), *generator.choices(range(MODEL.vocab), k=12), *counting(start, 4)]
        for start in generator.sample(range(MODEL.vocab), count)
    ]


def continuations(batch: list[list[int]]) -> list[list[int]]:
    return [counting(prompt[-1] + 1, NEW_TOKENS) for prompt in batch]


def drafts(server) -> dict:
    return server.speculate(prompts(16, seed=100), NEW_TOKENS)


def drafts_without_experts(server) -> dict:
    assert server.probe("probe_silence_draft") == {"layers": 1}
    return drafts(server)


def decoded(server, factor: float) -> dict[str, torch.Tensor]:
    """For each kind of batch, the log-probabilities [positions, vocab] of every token."""
    if factor != 1:
        assert server.probe("probe_scale_experts", factor) == {"layers": MODEL.layers}
    rows = {kind: [] for kind in BATCHES}
    for kind, sizes in BATCHES.items():
        for seed, size in enumerate(sizes):
            batch = prompts(size, seed)
            answers = server.decode_logprobs(batch, NEW_TOKENS, MODEL.vocab)
            assert [tokens for tokens, _ in answers] == continuations(batch)
            rows[kind] += [row for _, positions in answers for row in positions[1:NEW_TOKENS]]
    return {kind: torch.tensor(values) for kind, values in rows.items()}


def at(*factors: float) -> dict:
    return {factor: partial(decoded, factor=factor) for factor in factors}


SPECULATING = {"drafts": drafts, "kernels": kernel_names} | at(1, logprobs.LOW)
ROLES = {
    "plain": ("triton", at(1, logprobs.LOW, logprobs.HIGH)),
    "ngram": ("metashuffle", SPECULATING),
    "mtp": ("metashuffle", SPECULATING | {"silenced": drafts_without_experts}),
}
every_method = pytest.mark.parametrize("method", ["ngram", "mtp"])


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def runs(engine, tmp_path_factory):
    checkpoint = write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "glm")
    results, pending = results_folder(tmp_path_factory), {}
    with ThreadPoolExecutor(len(ROLES)) as pool:
        for role, (backend, steps) in ROLES.items():
            folder = results / f"speculation-{engine}-{role}"
            job = (engine, checkpoint, backend, folder, OPTIONS[engine][role], steps)
            pending[role] = pool.submit(serve, *job)
    return {role: future.result() for role, future in pending.items()}


def counts(run, step: str) -> tuple[int, int]:
    """The accepted and the proposed tokens. Whatever they are, the answers must be right."""
    found = run[step]
    print(f"\n{run.folder.name} {step}: {found['accepted']} of {found['proposed']} accepted")
    assert found["tokens"] == continuations(prompts(16, seed=100))
    return found["accepted"], found["proposed"]


@every_method
def test_our_kernels_run_and_the_engines_do_not(method, engine, runs):
    """The profile takes in the draft, whose experts are shown to be at work below."""
    assert_served_by_us(engine, runs[method])


@every_method
def test_verified_logprobs_match_plain_decoding_on_the_engines_backend(method, runs):
    """The bounds are those of plain serving, and experts that give a tenth less must break them."""
    yardstick = [runs["plain"][factor] for factor in (1, logprobs.LOW, logprobs.HIGH)]
    verdicts = {}
    for factor in (1, logprobs.LOW):
        for kind, rows in runs[method][factor].items():
            agreement = logprobs.agreement(rows, *(answer[kind] for answer in yardstick))
            print(f"\n{runs[method].folder.name} x{factor} {kind:>8}: {agreement}", end="")
            verdicts[factor, kind] = agreement.holds("bf16")
    assert verdicts == {(factor, kind): factor == 1 for factor, kind in verdicts}


def test_some_ngrams_are_accepted_and_some_rejected(runs):
    accepted, proposed = counts(runs["ngram"], "drafts")
    assert 16 * NEW_TOKENS / 4 <= accepted < proposed


def test_the_draft_is_right_because_of_its_experts(runs):
    accepted, proposed = counts(runs["mtp"], "drafts")
    assert accepted > 0.8 * proposed
    accepted, proposed = counts(runs["mtp"], "silenced")
    assert accepted < 0.1 * proposed
