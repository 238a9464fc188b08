"""SGLang's DeepEP dispatchers around our experts, on two ranks. Only the wire is a stand-in.

The ranks are on the CPU, or both on one GPU. With `-s`, each case prints its largest difference
from one rank's result. Run as a script, this file is one of the ranks.
"""

import json
import os
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import two_ranks
from block_reference import assert_block_matches, assert_rows_match
from checkpoints import Model
from sglang_server import worker_variables, write_sglang_checkpoint
from tolerances import worst_row

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# The expert in each slot, before and after a move. Two of the eight experts have a replica.
PLACEMENT, REBALANCED = [0, 1, 2, 3, 4, 5, 6, 7, 0, 1], [7, 5, 2, 6, 0, 3, 1, 4, 2, 7]
REPLICAS = {
    "enable_eplb": True,
    "ep_num_redundant_experts": 2,
    "init_expert_location": json.dumps({"physical_to_logical_map": [PLACEMENT]}),
}
# Each model, the rows that our experts must get, and SGLang's options.
MODELS = {
    "bf16": (Model("qwen3"), BF16, {}),
    "fp8-blocks": (Model("deepseek", "block", hidden=512), FP8, {}),
    "fp8-channels": (Model("glm", "channel"), BF16, {}),
    "int4": (Model("deepseek", "int4"), BF16, {}),
    "nvfp4": (Model("qwen3", "nvfp4-modelopt"), BF16, {}),
    "fused-shared-expert": (Model("deepseek"), BF16, {"enforce_shared_experts_fusion": True}),
    "rebalanced": (Model("qwen3"), BF16, REPLICAS),
}
SCHEDULES = {
    "one-batch": [name for name in MODELS if name != "rebalanced"],
    "overlap-decode": ["bf16", "fp8-blocks"],
    "overlap-prefill": ["bf16", "fp8-blocks", "int4", "rebalanced"],
}
CASES = [
    f"{mode} {schedule} {name}"
    for schedule, names in SCHEDULES.items()
    for name in names
    for mode in ("normal", "low_latency")
    if (mode, schedule) != ("normal", "overlap-decode")
]
# The tokens of each rank's two micro-batches.
HALVES = ([20, 0], [17, 16])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def logs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (model, *_) in MODELS.items():
        write_sglang_checkpoint(model, folder / name)
    variables = worker_variables(folder / "fp8-channels") | {"TORCHDYNAMO_DISABLE": "1"}
    if request.param == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return two_ranks.run(__file__, folder, os.environ | variables, timeout=540)


@pytest.mark.parametrize("case", CASES)
def test_both_ranks_pass(case, logs):
    found = []
    for log in logs:
        match = re.search(rf"passed: {case} (\S+) (\S+)\n", log)
        assert match, log[max(log.find("Traceback"), 0) :][:8000]
        found.append([float(figure) for figure in match.groups()])
    element, row = map(max, *found)
    print(f"\n{case}: differs from one rank by up to {element:.4f}, or {row:.2%} of a row", end="")


def run_block(loaded, case: str, rank: int) -> tuple[torch.Tensor, ...]:
    """The rank's tokens, their routing weights and experts, and the block's output."""
    import sglang_overlap
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    mode, schedule, name = case.split()
    model, block = loaded.model, loaded.block
    layer, received = block.experts.metashuffle._layer(), []
    for method in ("experts", "batched"):
        serve = getattr(layer, method)
        setattr(
            layer,
            method,
            lambda x, *a, serve=serve, **k: (received.append(x), serve(x, *a, **k))[1],
        )
    x = loaded.tokens(53).split([*map(sum, HALVES)])[rank].to(block.gate.weight.device)
    routes = []
    block.topk.register_forward_hook(lambda *call: routes.append([t.clone() for t in call[-1][:2]]))
    if overlap := schedule != "one-batch":
        phase = ForwardMode.DECODE if schedule == "overlap-decode" else ForwardMode.EXTEND
        output = sglang_overlap.run(loaded.module.model.layers[0], x.split(HALVES[rank]), phase)
        routes = [[t[: -sglang_overlap.PADDING] for t in pair] for pair in routes]
    else:
        batch = SimpleNamespace(num_token_non_padded=None, forward_mode=ForwardMode.DECODE)
        batch.moe_num_token_non_padded = lambda: None
        output = block(x.clone(), batch)
    calls = [(2 + (mode != "normal"), MODELS[name][1])] * (1 + overlap)
    assert [(rows.ndim, rows.dtype) for rows in received] == calls

    weights, ids = (torch.cat(each)[:, : model.top_k] for each in zip(*routes, strict=True))
    if name == "fused-shared-expert":  # Each rank has a slot for it, after its own four.
        assert block.experts.num_local_experts == 5
        ids = ids - ids // 5
    if name == "rebalanced":
        ids = ids.new_tensor(REBALANCED)[ids]
    assert_block_matches(model, x, (weights, ids), output)
    return x, weights, ids, output


def load(folder: Path, case: str, rank: int, **options: object):
    from sglang.srt import distributed
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.eplb import expert_location
    from sglang.srt.eplb.expert_location_updater import ExpertLocationUpdater
    from sglang.srt.runtime_context import get_resources
    from sglang_blocks import Loaded, configure

    mode, schedule, name = case.split()
    model, _, own = MODELS[name]
    options |= {"moe_a2a_backend": "deepep", "deepep_mode": mode, "tp_size": 2, **own}
    options |= {"enable_two_batch_overlap": schedule != "one-batch"}
    distributed.destroy_model_parallel()
    arguments = configure(folder / name, disable_custom_all_reduce=True, **options)
    get_resources().buffers.pop("deepep_ep_state", None)  # It keeps its first mode.
    card = 0 if torch.cuda.is_available() else rank
    distributed.init_distributed_environment(2, rank, local_rank=card, backend="gloo")
    distributed.initialize_model_parallel(backend="gloo")
    if name != "rebalanced":
        return Loaded.under(arguments, model)
    config = ModelConfig.from_server_args(arguments)
    placement = expert_location.compute_initial_expert_location_metadata(config, rank)
    expert_location.set_global_expert_location_metadata(placement, allow_overwrite=True)
    loaded = Loaded.under(arguments, model)
    moved = expert_location.ExpertLocationMetadata.init_by_mapping(config, [REBALANCED], rank)
    weights = loaded.block.get_moe_weights()
    on_host = [weight.cpu() for weight in weights]  # gloo sends nothing from a GPU.
    ExpertLocationUpdater().update({0: on_host}, moved, [0], 1, rank)
    torch._foreach_copy_(weights, on_host)
    return loaded


def compare_with_one_rank(folder: Path, results: dict, **options: object) -> None:
    """On the same tokens and routes."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang_blocks import Loaded, single_rank

    with single_rank():
        for name in dict.fromkeys(case.split()[2] for case in results):
            model = MODELS[name][0]
            loaded = Loaded.load(
                model, folder / name, disable_shared_experts_fusion=True, **options
            )
            for case in (case for case in results if case.split()[2] == name):
                x, weights, ids, output = results[case]
                routes = StandardTopKOutput(weights.contiguous(), ids.int().contiguous(), None)
                expected = loaded.block.experts(x, routes).float()
                if model.has_shared_expert:
                    expected += loaded.shared_expert(x)
                assert_rows_match(output, expected.cpu(), fp8=name.startswith("fp8"))
                element, row = (output - expected).abs().max(), worst_row(output, expected)
                print(f"passed: {case} {element} {row}", flush=True)


@torch.no_grad()
def run_rank(folder: Path, rank: int) -> None:
    import sglang_probe

    sglang_probe.allow_plain_cpu()
    import sglang_stand_ins
    from sglang.srt import distributed
    from sglang.srt.distributed import parallel_state
    from sglang.srt.eplb.expert_location import set_global_expert_location_metadata

    options, results = {}, {}
    if torch.cuda.is_available():  # NCCL takes no two ranks on one card.
        options = {"device": "cuda", "attention_backend": "triton"}
        parallel_state.set_custom_all_reduce(False)
        create = parallel_state.init_model_parallel_group
        parallel_state.init_model_parallel_group = sglang_probe.without_nccl(create)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    try:
        for case in CASES:
            with sglang_stand_ins.wire():
                results[case] = run_block(load(folder, case, rank, **options), case, rank)
    except Exception:  # The cases before it still count.
        traceback.print_exc()
    set_global_expert_location_metadata(None, allow_overwrite=True)
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
    compare_with_one_rank(folder, results, **options)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
