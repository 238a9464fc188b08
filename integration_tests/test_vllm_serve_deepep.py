"""Real `vllm serve` over DeepEP itself, on two GPUs, gives one GPU's log-probabilities."""

from importlib.util import find_spec

import pytest
import torch
import vllm_wide
from checkpoints import write_checkpoint
from engines import serve
from local_server import results_folder
from vllm_wide import EXPERTS, MODEL, MODES, OVERLAP, Rows

pytestmark = pytest.mark.skipif(
    torch.cuda.device_count() < 2 or not find_spec("deep_ep"), reason="needs two GPUs and deep_ep"
)

RANKS = ("--data-parallel-size", "2", "--api-server-count", "1", *EXPERTS)
SERVERS = {
    "high-throughput": MODES["high-throughput"],
    "low-latency": MODES["low-latency"],
    "high-throughput-overlapped": MODES["high-throughput"] + OVERLAP,
    "low-latency-overlapped": MODES["low-latency"] + OVERLAP,
    "balanced-mtp-overlapped": MODES["balanced-mtp"] + OVERLAP,
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(MODEL, tmp_path_factory.mktemp("checkpoints") / "glm")


@pytest.fixture(scope="module")
def one_gpu(checkpoint, tmp_path_factory):
    return vllm_wide.one_rank(checkpoint, results_folder(tmp_path_factory) / "deepep-reference")


@pytest.mark.parametrize("mode", SERVERS)
def test_two_gpus_match_one(mode, checkpoint, one_gpu, tmp_path_factory):
    folder = results_folder(tmp_path_factory) / f"deepep-{mode}"
    steps = {Rows.ALONE: vllm_wide.alone, Rows.BUSY: vllm_wide.busy}
    ours = serve("vllm", checkpoint, "metashuffle", folder, RANKS + SERVERS[mode], steps)
    for step in steps:
        vllm_wide.assert_same_logprobs(ours, step, one_gpu)
    assert "MetaShuffle: provider triton" in ours.log
