"""Real `vllm serve` over DeepEP itself, on two GPUs, gives one GPU's log-probabilities."""

from functools import partial
from importlib.util import find_spec

import logprobs
import pytest
import torch
from checkpoints import Model, write_checkpoint
from engines import serve
from local_server import results_folder
from serve_runs import agreements, logprobs_at

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() < 2 or not find_spec("deep_ep"), reason="needs two GPUs and deep_ep"
)

MODEL = Model("qwen3", "block", hidden=2048, width=256, experts=16, top_k=4)
RANKS = ("--data-parallel-size", "2", "--enable-expert-parallel", "--max-num-batched-tokens", "256")
OVERLAP = ("--enable-dbo", "--dbo-decode-token-threshold", "4")
MODES = {
    "high-throughput": ("deepep_high_throughput",),
    "low-latency": ("deepep_low_latency",),
    "low-latency-overlapped": ("deepep_low_latency", *OVERLAP),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "qwen3")


@pytest.fixture(scope="module")
def one_gpu(checkpoint, tmp_path_factory):
    factors = (1, logprobs.LOW, logprobs.HIGH)
    steps = {factor: partial(logprobs_at, model=MODEL, factor=factor) for factor in factors}
    folder = results_folder(tmp_path_factory) / "deepep-reference"
    return serve("vllm", checkpoint, "triton", folder, ("--enforce-eager",), steps)


@pytest.mark.parametrize("mode", MODES)
def test_two_gpus_match_one(mode, checkpoint, one_gpu, tmp_path_factory):
    folder = results_folder(tmp_path_factory) / f"deepep-{mode}"
    options = (*RANKS, "--all2all-backend", *MODES[mode])
    steps = {1: partial(logprobs.collect, vocab=MODEL.vocab)}
    ours = serve("vllm", checkpoint, "metashuffle", folder, options, steps)
    found = agreements({(mode, "ours"): ours, (mode, "triton"): one_gpu}, mode, 1)
    assert not {phase: str(a) for phase, a in found.items() if not a.holds(MODEL.precision)}
    assert "MetaShuffle: provider triton" in ours.log
