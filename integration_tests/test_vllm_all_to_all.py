"""vLLM's own all-to-all code around our experts, on two CPU ranks. Only the wire is a stand-in.

Run as a script, this file is one of the ranks.
"""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import two_ranks
from checkpoints import Model, write_checkpoint

LOW_LATENCY, NIXL, THROUGHPUT = "deepep_low_latency", "nixl_ep", "deepep_high_throughput"
V2 = "deepep_v2"
model_of = partial(Model, hidden=2048, width=128)  # The low-latency kernels take no smaller one.
DEEPSEEK, LLAMA4 = model_of("deepseek", "block"), model_of("llama4", "channel", top_k=1)
GPT_OSS = Model("gpt_oss", "mxfp4-native", width=96)  # vLLM pads it, as it does the real one.
INT4 = model_of("qwen3", "int4")
ROUND_ROBIN = {"expert_placement_strategy": "round_robin"}
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
SLAB, TOKENS = 64, (20, 33)

# The backend, the model and further options; then the rows that our experts must get.
MODES = {
    "low-latency-bf16": (LOW_LATENCY, model_of("qwen3"), {}, BF16),
    "low-latency-fp8-blocks": (LOW_LATENCY, DEEPSEEK, {}, FP8),
    "low-latency-round-robin": (LOW_LATENCY, DEEPSEEK, ROUND_ROBIN, FP8),
    "low-latency-weight-on-input": (LOW_LATENCY, LLAMA4, {}, BF16),
    "low-latency-mxfp4": (LOW_LATENCY, GPT_OSS, {}, BF16),
    "low-latency-int4": (LOW_LATENCY, INT4, {}, BF16),
    "low-latency-awq": (LOW_LATENCY, model_of("qwen3", "awq"), {}, BF16),
    "low-latency-nvfp4": (LOW_LATENCY, model_of("qwen3", "nvfp4"), {}, BF16),
    "low-latency-padded": (LOW_LATENCY, Model("llama4", "channel", top_k=1), {}, BF16),
    "nixl-fp8-blocks": (NIXL, DEEPSEEK, {}, FP8),
    "nixl-int4": (NIXL, INT4, {}, BF16),
    "throughput-fp8-blocks": (THROUGHPUT, DEEPSEEK, {}, FP8),
    "throughput-weight-on-input": (THROUGHPUT, LLAMA4, {}, BF16),
    "v2-fp8-blocks": (V2, DEEPSEEK, {}, FP8),
    "v2-weight-on-input": (V2, LLAMA4, {}, BF16),
    "v2-int4": (V2, INT4, {}, BF16),
    "throughput-mxfp4": (THROUGHPUT, GPT_OSS, {}, BF16),
}
RELOADED = ("low-latency-fp8-blocks", "low-latency-int4", "low-latency-padded")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (_, model, *_) in MODES.items():
        write_checkpoint(model, folder / name)
    for name in RELOADED:
        write_checkpoint(replace(MODES[name][1], seed=1), folder / f"{name}-new")
    on_cpu = {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    on_cpu |= {"METASHUFFLE_PROVIDER": "torch", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return two_ranks.run(__file__, folder, os.environ | on_cpu, timeout=400)


@pytest.mark.parametrize("check", [*MODES, "refusals"])
def test_both_ranks_pass(check, logs):
    for log in logs:
        assert f"passed: {check}\n" in log, log[-4000:]


def configure(folder: Path, rank: int, backend: str, **options):
    ranks = {"data_parallel_size": 2, "data_parallel_rank": rank, "enable_expert_parallel": True}
    config = engine_config(
        folder, max_num_batched_tokens=SLAB, max_model_len=SLAB, **ranks | options
    )
    distributed.destroy_model_parallel()
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel(1, 1)
    config.parallel_config.all2all_backend = backend  # vLLM's CPU platform takes none of them.
    return config


def manager(rank: int, backend: str) -> SimpleNamespace:
    kind = deep_ep_wire.NixlBuffer if backend == NIXL else deep_ep_wire.Buffer
    group = distributed.get_ep_group().cpu_group
    buffer = kind(group, low_latency_mode=backend != THROUGHPUT)
    if backend == V2:
        buffer = deep_ep_wire.ElasticBuffer(group, SLAB)
    sizes = dict.fromkeys(("world_size", "dp_world_size", "max_num_ep_ranks"), 2)
    return SimpleNamespace(rank=rank, get_handle=lambda _: buffer, **sizes)


def full_of_nan(empty, *sizes, **options) -> torch.Tensor:
    tensor = empty(*sizes, **options)
    if not tensor.is_meta:
        tensor.untyped_storage().fill_(255)
    return tensor


def check_mode(folder: Path, rank: int, backend: str, model: Model, options, dtype) -> None:
    config = configure(folder, rank, backend, **options)
    with (
        patch.object(all2all_utils, "get_ep_all2all_manager", lambda: manager(rank, backend)),
        patch("torch.empty", partial(full_of_nan, torch.empty)),
    ):
        loaded = Loaded.load(model, config)
    experts, received = loaded.routed_experts.quant_method.moe_kernel.fused_experts, []
    apply = experts.apply
    experts.apply = lambda **call: (received.append(call["hidden_states"]), apply(**call))[1]
    x = loaded.tokens(TOKENS[rank], seed=rank)
    sizes = {"num_tokens_across_dp": torch.tensor(TOKENS, dtype=torch.int32)}
    loaded.assert_right(x, loaded(x, **sizes))
    (rows,) = received
    assert rows.dtype == dtype
    if backend in (LOW_LATENCY, NIXL):
        assert rows.shape == (4, 2 * experts.max_num_tokens, 2048), rows.shape
    if folder.name in RELOADED:
        with patch.object(all2all_utils, "get_ep_all2all_manager", lambda: manager(rank, backend)):
            loaded.reload(replace(model, seed=1), folder.with_name(f"{folder.name}-new"))
        loaded.assert_right(x, loaded(x, **sizes))


def check_refusals(folder: Path, rank: int) -> None:
    config = configure(folder, rank, LOW_LATENCY)
    with pytest.raises(ValueError, match="cannot split 7 experts evenly"):
        bare_layer(config, experts=7)
    config.scheduler_config.max_num_batched_tokens = 8192
    with pytest.raises(ValueError, match=r"sets 8388608 rows aside .* lower --max-num-batched"):
        bare_layer(config, experts=1024)
    with pytest.raises(ValueError, match="only in bfloat16; pass --dtype bfloat16"):
        bare_layer(configure(folder, rank, THROUGHPUT, dtype="float16"), params_dtype=torch.float16)


if __name__ == "__main__":
    import deep_ep_wire
    import interpreter_fixes

    interpreter_fixes.apply()  # vLLM quantises the rows that it sends with a Triton kernel.

    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm_blocks import Loaded, bare_layer, engine_config

    deep_ep_wire.install()
    from vllm.model_executor.layers.fused_moe.prepare_finalize import (
        deepep_ht,
        deepep_ll,
        deepep_v2,
        nixl_ep,
    )

    for module in (deepep_ht, deepep_ll, deepep_v2, nixl_ep):  # vLLM imports these only for a GPU.
        names = [name for name in vars(module) if name.endswith(("PrepareAndFinalize", "_SHAPE"))]
        vars(all2all_utils).update({name: getattr(module, name) for name in names})

    root, this = Path(sys.argv[1]), int(sys.argv[2])
    torch.compiler.set_stance("force_eager")  # vLLM compiles some helpers, which takes long.
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, this, f"file://{root}/store", this, "gloo")
    for name, mode in MODES.items():
        check_mode(root / name, this, *mode)
        print(f"passed: {name}", flush=True)
    check_refusals(root / "low-latency-bf16", this)
    print("passed: refusals", flush=True)
