"""Two ranks, each a process on vLLM's CPU platform, give the whole block's output together.

Run as a script, this file is one of the ranks.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import Model, write_checkpoint

FUSED, GIVEN_IDS = "MetaShuffleRoutedExperts", "MetaShuffleExperts"
TENSOR = {"tensor_parallel_size": 2}
DATA = {"data_parallel_size": 2}
EXPERT = {"enable_expert_parallel": True}

# The model, vLLM's options, and the experts class and local shape of w2 that must come of them.
LAYOUTS = {
    "tensor": (Model("llama4", "channel", top_k=1), TENSOR, FUSED, (8, 256, 128)),
    "tensor-splits-a-block": (Model("qwen3", "block", width=384), TENSOR, FUSED, (8, 256, 192)),
    "expert": (Model("qwen3"), TENSOR | EXPERT, FUSED, (4, 256, 256)),
    "expert-given-ids": (Model("deepseek", "block"), TENSOR | EXPERT, GIVEN_IDS, (4, 256, 256)),
    "data": (Model("qwen3"), DATA, GIVEN_IDS, (8, 256, 128)),
    "data-and-expert": (Model("llama4", top_k=1), DATA | EXPERT, GIVEN_IDS, (4, 256, 256)),
    "load-balancing": (Model("qwen3"), TENSOR | EXPERT, GIVEN_IDS, (5, 256, 256)),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Both ranks' output. One pair of processes runs all the layouts, since starting is slow."""
    folder = tmp_path_factory.mktemp("ranks")
    for name, (model, *_) in LAYOUTS.items():
        write_checkpoint(model, folder / name)
    environment = os.environ | {
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "METASHUFFLE_PROVIDER": "torch",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    ranks = []
    try:
        for rank in range(2):
            with open(folder / f"{rank}.log", "w") as log:
                command = [sys.executable, __file__, str(folder), str(rank)]
                ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for process in ranks:
            process.wait(timeout=300)
    finally:
        for process in ranks:
            process.kill()
    return [(folder / f"{rank}.log").read_text() for rank in range(2)]


@pytest.mark.parametrize("check", [*LAYOUTS, "other-all2all-is-refused"])
def test_both_ranks_pass(check, logs):
    for log in logs:
        assert f"passed: {check}\n" in log, log[-4000:]


def all_gatherv(communicator, tensors, dim=0, sizes=None):
    parts = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensors, group=communicator.device_group)
    return [torch.cat(pieces, dim) for pieces in zip(*parts, strict=True)]


def reduce_scatterv(communicator, tensor, dim=0, sizes=None, **_):
    return communicator.all_reduce(tensor).split(sizes, dim)[communicator.rank_in_group]


def run_rank(folder: Path, rank: int) -> None:
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm_blocks import Loaded, bare_layer, engine_config

    # Data parallelism needs two collectives that vLLM implements for GPUs only.
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, rank, f"file://{folder}/store", rank, "gloo")

    def configure(name, options):
        if "data_parallel_size" in options:
            options = options | {"data_parallel_rank": rank}
        config = engine_config(folder / name, **options)
        distributed.destroy_model_parallel()
        with set_current_vllm_config(config):
            distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size, 1)
        return config

    for name, (model, options, experts_class, w2_shape) in LAYOUTS.items():
        config = configure(name, options)
        if name == "load-balancing":
            # vLLM offers its balancer on GPUs only, so we switch it on after that check.
            config.parallel_config.enable_eplb = True
            config.parallel_config.eplb_config.num_redundant_experts = 2
        loaded = Loaded.load(model, config)
        assert loaded.experts_class == experts_class
        assert loaded.routed_experts.w2_weight.shape == w2_shape
        if name == "load-balancing":
            # With no balancer running, ids stay as they are: the first replica of each expert.
            loaded.block.experts.router.eplb_state = None
        if "data_parallel_size" in options:  # Each rank has a batch of its own.
            x = loaded.tokens((20, 33)[rank], seed=rank)
            output = loaded(x, num_tokens_across_dp=torch.tensor([20, 33], dtype=torch.int32))
        else:
            x = loaded.tokens(20)
            output = loaded(x)
        loaded.assert_right(x, output)
        print(f"passed: {name}", flush=True)

    config = configure("data", DATA | EXPERT)
    config.parallel_config.all2all_backend = "deepep_low_latency"
    with pytest.raises(ValueError, match="pass --all2all-backend allgather_reducescatter"):
        bare_layer(config)
    print("passed: other-all2all-is-refused", flush=True)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
