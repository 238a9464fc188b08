"""Two ranks, each a process on the CPU, give the whole layer's output together.

Run as a script, this file is one of the ranks.
"""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
import two_ranks
from block_reference import assert_block_matches
from checkpoints import Model
from sglang_server import worker_variables, write_sglang_checkpoint

QWEN3, DEEPSEEK = Model("qwen3"), Model("deepseek")
EXPERT = {"ep_size": 2}
FUSED_SHARED = {"enforce_shared_experts_fusion": True}

# The expert in each slot, before and after a move. Two of the eight experts have a replica.
PLACEMENT, REBALANCED = [0, 1, 2, 3, 4, 5, 6, 7, 0, 1], [7, 5, 2, 6, 0, 3, 1, 4, 2, 7]
REPLICAS = {
    "enable_eplb": True,
    "ep_num_redundant_experts": 2,
    "init_expert_location": json.dumps({"physical_to_logical_map": [PLACEMENT]}),
}

# The model and SGLang's options; then whether we must route, and the local shape of w2.
LAYOUTS = {
    "tensor": (Model("llama4", "channel", top_k=1), {}, True, (8, 256, 128)),
    "tensor-splits-a-block": (Model("qwen3", "block", width=384), {}, True, (8, 256, 192)),
    "tensor-grouped-routing": (DEEPSEEK, {}, True, (8, 256, 128)),
    "tensor-splits-an-mxfp4-group": (
        Model("gpt_oss", "mxfp4-native", width=96),
        {},
        True,
        (8, 256, 32),
    ),
    "tensor-int4-zeros": (Model("qwen3", "int4-zeros"), {}, True, (8, 256, 64)),
    "tensor-splits-an-awq-group": (Model("qwen3", "awq", width=384), {}, True, (8, 256, 96)),
    "tensor-nvfp4": (Model("qwen3", "nvfp4-modelopt"), {}, True, (8, 256, 64)),
    "expert-mxfp4": (Model("gpt_oss", "mxfp4-native"), EXPERT, False, (4, 256, 128)),
    "expert": (Model("qwen3", "block"), EXPERT, False, (4, 256, 256)),
    "expert-and-shared-expert": (DEEPSEEK, EXPERT | FUSED_SHARED, False, (5, 256, 256)),
    "load-balancing": (QWEN3, EXPERT | REPLICAS, False, (5, 256, 256)),
    "load-balancing-awq": (Model("qwen3", "awq"), EXPERT | REPLICAS, False, (5, 256, 128)),
    "load-balancing-nvfp4": (
        Model("qwen3", "nvfp4-modelopt"),
        EXPERT | REPLICAS,
        False,
        (5, 256, 128),
    ),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Both ranks' output. One pair of processes runs all the layouts, since starting is slow."""
    folder = tmp_path_factory.mktemp("ranks")
    for name, (model, *_) in LAYOUTS.items():
        write_sglang_checkpoint(model, folder / name)
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
    environment = os.environ | worker_variables() | on_cpu
    return two_ranks.run(__file__, folder, environment, timeout=300)


@pytest.mark.parametrize("check", LAYOUTS)
def test_both_ranks_pass(check, logs):
    for log in logs:
        assert f"passed: {check}\n" in log, log[-4000:]


def check_sum_of_ranks(loaded, we_route: bool) -> None:
    from sglang.srt.layers.moe.topk import BypassedTopKOutput, select_experts

    model, block, x = loaded.model, loaded.block, loaded.tokens(40)
    logits = loaded.logits(x)
    routes = block.topk.forward_cuda(x, logits) if we_route else block.topk(x, logits)
    assert isinstance(routes, BypassedTopKOutput) == we_route
    output = block.experts(x, routes).float()
    if model.has_shared_expert and not block.experts.num_fused_shared_experts:
        output += loaded.shared_expert(x)
    torch.distributed.all_reduce(output)

    block.topk.topk_config.torch_native = True
    weights, ids, _ = select_experts(x, logits, block.topk.topk_config, layer_id=0)
    assert_block_matches(model, x, (weights[:, : model.top_k], ids[:, : model.top_k]), output)


@torch.no_grad()
def run_rank(folder: Path, rank: int) -> None:
    from sglang.srt import distributed
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.eplb import expert_location
    from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater
    from sglang_blocks import Loaded, configure
    from sglang_probe import allow_plain_cpu

    from metashuffle_plugin.sglang import translation

    allow_plain_cpu()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    for name, (model, options, we_route, w2_shape) in LAYOUTS.items():
        distributed.destroy_model_parallel()
        arguments = configure(folder / name, tp_size=2, disable_custom_all_reduce=True, **options)
        distributed.init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
        distributed.initialize_model_parallel(backend="gloo")
        config = ModelConfig.from_server_args(arguments)
        if "enable_eplb" in options:
            placement = expert_location.compute_initial_expert_location_metadata(config, rank)
            expert_location.set_global_expert_location_metadata(placement, allow_overwrite=True)
        loaded = Loaded.under(arguments, model)
        w2 = translation.weights(loaded.block.experts).w2
        assert w2.shape == w2_shape
        check_sum_of_ranks(loaded, we_route)
        if "enable_eplb" in options:
            before = w2.clone()
            moved = expert_location.ExpertLocationMetadata.init_by_mapping(
                config, [REBALANCED], rank
            )
            ExpertLocationUpdater().update({0: loaded.block.get_moe_weights()}, moved, [0], 1, rank)
            assert not torch.equal(w2, before)
            check_sum_of_ranks(loaded, we_route)
        print(f"passed: {name}", flush=True)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
