"""SGLang's DeepEP dispatchers around our experts, on two CPU ranks. Only the wire is a stand-in.

Run as a script, this file is one of the ranks.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import two_ranks
from block_reference import assert_block_matches
from checkpoints import Model
from sglang_server import worker_variables, write_sglang_checkpoint

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Each model, and the rows that our experts must get.
MODELS = {
    "bf16": (Model("qwen3"), BF16),
    "fp8-blocks": (Model("deepseek", "block", hidden=512), FP8),
    "fp8-channels": (Model("glm", "channel"), BF16),
    "int4": (Model("deepseek", "int4"), BF16),
    "nvfp4": (Model("qwen3", "nvfp4-modelopt"), BF16),
    "fused-shared-expert": (Model("deepseek"), BF16),
}
CASES = [(name, mode) for name in MODELS for mode in ("normal", "low_latency")]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (model, _) in MODELS.items():
        write_sglang_checkpoint(model, folder / name)
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
    with_glm = worker_variables(folder / "fp8-channels")
    return two_ranks.run(__file__, folder, os.environ | with_glm | on_cpu, timeout=300)


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_both_ranks_pass(name, mode, logs):
    for log in logs:
        assert f"passed: {name} {mode}\n" in log, log[-4000:]


def check_block(loaded, rank: int, mode: str, dtype: torch.dtype) -> None:
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    model, block = loaded.model, loaded.block
    ours, received = block.experts.metashuffle, []
    layer = ours._layer()
    for name in ("experts", "batched"):
        serve = getattr(layer, name)
        setattr(
            layer, name, lambda x, *a, serve=serve, **k: (received.append(x), serve(x, *a, **k))[1]
        )
    x = loaded.tokens(53).split([20, 33])[rank]
    batch = SimpleNamespace(num_token_non_padded=None, forward_mode=ForwardMode.DECODE)
    batch.moe_num_token_non_padded = lambda: None
    routes = []
    block.topk.register_forward_hook(lambda *call: routes.extend(call[-1][:2]))
    output = block(x.clone(), batch)
    assert [(rows.ndim, rows.dtype) for rows in received] == [(2 + (mode != "normal"), dtype)]
    weights, ids = (each[:, : model.top_k] for each in routes)
    if block.experts.num_fused_shared_experts:  # Each rank has a slot for it, after its own four.
        ids = ids - ids // 5
    assert_block_matches(model, x, (weights, ids), output)


@torch.no_grad()
def run_rank(folder: Path, rank: int) -> None:
    import sglang_stand_ins
    from sglang.srt import distributed
    from sglang.srt.runtime_context import get_resources
    from sglang_blocks import Loaded, configure
    from sglang_probe import allow_plain_cpu

    allow_plain_cpu()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    for name, mode in CASES:
        (model, dtype), options = MODELS[name], {"moe_a2a_backend": "deepep", "deepep_mode": mode}
        options["enforce_shared_experts_fusion"] = name == "fused-shared-expert"
        distributed.destroy_model_parallel()
        with sglang_stand_ins.wire():
            arguments = configure(
                folder / name, tp_size=2, disable_custom_all_reduce=True, **options
            )
            get_resources().buffers.pop("deepep_ep_state", None)  # It keeps its first mode.
            distributed.init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
            distributed.initialize_model_parallel(backend="gloo")
            loaded = Loaded.under(arguments, model)
            assert loaded.block.experts.num_local_experts == 4 + (name == "fused-shared-expert")
            check_block(loaded, rank, mode, dtype)
        print(f"passed: {name} {mode}", flush=True)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
