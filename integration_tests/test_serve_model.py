"""A trained model is served as well on our kernels as on the engine's own Triton backend.

    METASHUFFLE_MODEL=FOLDER pytest -s integration_tests/test_serve_model.py

checks any checkpoint that fits one GPU, in the engine that is installed: as it was saved, and with
the engine's on-line FP8. The default is Granite MoE, from the hub. As many of the four servers as
fit the card run side by side. The variables of test_vllm_serve.py apply too.
"""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

import granite
import pytest
import torch
from engines import BACKENDS, ENGINES, THEIR_KERNEL, assert_served_by_us, kernel_names, serve
from huggingface_hub import snapshot_download
from local_server import results_folder
from our_kernels import OUR_KERNELS
from transformers import AutoTokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("precision", ["saved", "fp8"])]

LARGEST_RISE = 0.005  # Of the perplexity.
OPTIONS = {
    "vllm": ("--cudagraph-capture-sizes", "1", "8", "64", "--kv-cache-memory-bytes", "700000000"),
    "sglang": (),
}
SERVER_BYTES = 4 << 30  # Besides its weights.

# Openings that a model can go on from with or without chat training, and what it should say.
FACTS = {
    "The capital of France is": "Paris",
    "The days of the week are Monday, Tuesday,": "Thursday",
    "Water is made of two elements, hydrogen and": "oxygen",
    "The largest planet in the solar system is": "Jupiter",
    "The author of Romeo and Juliet is": "Shakespeare",
    "def add(a, b):\n    return": "a + b",
}
NEW_TOKENS = 32


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A link to the model's folder, since vLLM's servers keep their caches beside it."""
    folder = os.environ.get("METASHUFFLE_MODEL") or snapshot_download(
        granite.MODEL, allow_patterns=["*.json", "*.safetensors"]
    )
    if not Path(folder, "config.json").is_file() or not any(Path(folder).glob("*.safetensors")):
        message = (
            f"set METASHUFFLE_MODEL to a folder with config.json and safetensors, not {folder}"
        )
        pytest.fail(message, pytrace=False)
    link = tmp_path_factory.mktemp("checkpoints") / "model"
    link.symlink_to(Path(folder).resolve())
    return link


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def losses(server, tokenizer) -> list[float]:
    """Of every token of the passages, which are sent one by one and differ widely in length."""
    passages = Path(__file__).with_name("passages.txt").read_text("utf-8").strip().split("\n\n")
    scores = (server.score([prompt])[0] for prompt in tokenizer(passages).input_ids)
    return [-score for score in chain(*scores)]


def answers(server, tokenizer) -> dict:
    """Greedy texts, each decoded alone and then all in one batch.

    `drift` is the mean distance, in nats, from decoding's log-probabilities to those that a
    prefill gives the same tokens.
    """
    prompts = tokenizer(list(FACTS)).input_ids
    decoded = [server.answer([prompt], NEW_TOKENS)[0] for prompt in prompts]
    decoded += server.answer(prompts, NEW_TOKENS)
    distances = []
    for prompt, (tokens, logprobs) in zip(2 * prompts, decoded, strict=True):
        scores = server.score([prompt + tokens])[0][-NEW_TOKENS:]
        distances += [abs(a - b) for a, b in zip(logprobs, scores, strict=True)]
    texts = [tokenizer.decode(tokens) for tokens, _ in decoded]
    return {"texts": texts, "drift": sum(distances) / len(distances)}


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def runs(engine, checkpoint, tokenizer, tmp_path_factory, request):
    """By precision and role: "ours" or "theirs"."""
    items = (item for item in request.session.items if item.module is request.module)
    precisions = {item.callspec.params["precision"] for item in items}
    if "quantization_config" in json.loads((checkpoint / "config.json").read_text()):
        precisions.discard("fp8")
    weights = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    room = torch.cuda.mem_get_info()[0] // (weights + SERVER_BYTES)
    steps = {
        "losses": partial(losses, tokenizer=tokenizer),
        "answers": partial(answers, tokenizer=tokenizer),
        "kernels": kernel_names,
    }
    results, pending = results_folder(tmp_path_factory), {}
    with ThreadPoolExecutor(max(room, 1)) as pool:
        for precision in sorted(precisions):
            options = OPTIONS[engine] + ("--quantization", "fp8") * (precision == "fp8")
            for role, backend in BACKENDS.items():
                folder = results / f"model-{engine}-{precision}-{role}"
                job = (engine, checkpoint, backend, folder, options, steps)
                pending[precision, role] = pool.submit(serve, *job)
    return {key: future.result() for key, future in pending.items()}


@pytest.fixture
def pair(runs, precision):
    if (precision, "ours") not in runs:
        pytest.skip("the checkpoint is quantised already")
    return runs[precision, "ours"], runs[precision, "theirs"]


def test_our_kernels_serve_it(engine, precision, pair):
    ours, theirs = pair
    assert_served_by_us(engine, ours)
    in_fp8 = bool(re.search("MetaShuffle: provider .*float8", ours.log))
    assert in_fp8 or precision == "saved"
    # Large FP8 experts take the grouped GEMM even for one token.
    assert in_fp8 or any("gemv" in kernel for kernel in OUR_KERNELS.intersection(ours["kernels"]))
    assert any(THEIR_KERNEL in kernel for kernel in theirs["kernels"])


def test_perplexity_is_no_worse(pair):
    for run in pair:
        if "losses" in run.results:
            print(f"\n{run.folder.name}: perplexity {torch.tensor(run['losses']).mean().exp():.3f}")
    ours, theirs = (torch.tensor(run["losses"], dtype=torch.float64) for run in pair)
    change = ours - theirs
    rise, error = change.mean().expm1(), change.std() / len(change) ** 0.5
    print(f"ours is {rise:+.2%} on {len(change)} tokens, with a standard error of {error:.2%}")
    assert rise <= LARGEST_RISE


def test_greedy_answers_are_right(pair):
    """Rounding can tip one opening another way, after which two backends write different texts."""
    right = []
    for run in pair:
        texts = run["answers"]["texts"]
        right.append(sum(a in b for a, b in zip(2 * [*FACTS.values()], texts, strict=True)))
        print(f"\n{run.folder.name}: {right[-1]} of {len(texts)} answers hold their fact")
        for opening, text in zip(FACTS, texts, strict=False):
            print(f"  {opening + text!r}")
    ours, theirs = right
    assert theirs > len(FACTS), "the model knows too little, even on the engine's own kernels"
    assert ours >= theirs - 2  # That opening, alone and in the batch.


def test_decoding_agrees_with_prefill(pair):
    """The perplexity comes from prefills, and decoding runs other kernels."""
    ours, theirs = (run["answers"]["drift"] for run in pair)
    print(f"\n{pair[0].folder.name}: decoding is {ours:.4f} nats off prefill; theirs {theirs:.4f}")
    assert ours <= 2 * theirs + 0.02
