"""SGLang's two front doors lead to our experts, on the GPU if there is one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import logprobs
import pytest
import torch
from checkpoints import Model
from sglang_reference import dequantized_logprobs
from sglang_server import Server, prepare, write_sglang_checkpoint
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[1] / "examples" / "sglang_engine.py"
MODEL = Model("qwen3", hidden=1024, width=128, experts=16, top_k=4, layers=2)
SERVING = "It serves 2 of 2 MoE layers, and routes 2"
PROMPT = torch.randint(MODEL.vocab, (60,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_sglang_checkpoint(MODEL, tmp_path_factory.mktemp("launch") / "model")


def test_a_server_matches_transformers_and_follows_changes_of_its_weights(checkpoint, tmp_path):
    with Server(checkpoint, "metashuffle", tmp_path) as server:
        reference = dequantized_logprobs(MODEL, PROMPT[:-1], tmp_path / "reference")
        server.wait_until_ready(600)
        assert SERVING in server.log()
        for factor in (1, logprobs.LOW):
            server.probe("probe_scale_experts", factor)
            answer = torch.tensor(server.prefill_logprobs([PROMPT], MODEL.vocab))
            agreement = logprobs.agreement(answer, *reference)
            print(f"\nx{factor}: {agreement}")
            assert agreement.holds("bf16") == (factor == 1)
        server.reload_weights()
        answer = torch.tensor(server.prefill_logprobs([PROMPT], MODEL.vocab))
        assert logprobs.agreement(answer, *reference).holds("bf16")


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_ranks_with_dp_attention_match_transformers(checkpoint, tmp_path):
    """One prompt leaves a rank without tokens, and two give the ranks unequal batches."""
    options = ("--tp-size", "2", "--attn-dp-size", "2")
    with Server(checkpoint, "metashuffle", tmp_path, options) as server:
        reference = dequantized_logprobs(MODEL, PROMPT[:-1], tmp_path / "reference")
        server.wait_until_ready(600)
        assert server.log().count("It serves 2 of 2 MoE layers, and routes 0") == 2
        for prompts in ([PROMPT], [PROMPT, PROMPT[:25]]):
            answer = torch.tensor(server.prefill_logprobs(prompts, MODEL.vocab))
            expected = [torch.cat([rows[: len(p) - 1] for p in prompts]) for rows in reference]
            assert logprobs.agreement(answer, *expected).holds("bf16")


def run(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | variables
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_example_generates_text_with_the_engine_class(checkpoint, tmp_path):
    numbers = Tokenizer(WordLevel({str(token): token for token in range(MODEL.vocab)}, "0"))
    numbers.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="0").save_pretrained(checkpoint)
    options = {
        "device": "cuda" if torch.cuda.is_available() else "cpu",
        "attention_backend": "torch_native",
        "sampling_backend": "pytorch",
        "max_total_tokens": 4096,
    }
    paths = [str(tmp_path), str(Path(__file__).parent), os.getenv("PYTHONPATH")]
    variables = prepare(tmp_path) | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    flags = ("--model", checkpoint, "--max-new-tokens", 3, "--options", json.dumps(options))
    output = run(EXAMPLE, "7 8", *flags, **variables)
    assert SERVING in output
    assert "7 8 9 10 11" in output


def test_registering_loads_no_kernels_and_may_be_repeated():
    script = """
import sys
from sglang.srt.arg_groups.choices import MOE_RUNNER_BACKEND_CHOICES
from metashuffle_plugin.sglang import register

before = set(sys.modules)
register()
register()
assert MOE_RUNNER_BACKEND_CHOICES.count("metashuffle") == 1
assert set(sys.modules) - before <= {"sglang.srt.arg_groups.resolution_hooks"}
assert "metashuffle_kernels" not in sys.modules
"""
    run("-c", script)
