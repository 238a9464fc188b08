"""vLLM's own all-to-all code around our experts, on two CPU ranks. Only the wire is a stand-in.

With -s, each mode prints how far it lies from one rank's result. Run as a script, this file is one
of the ranks.
"""

import os
import re
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import two_ranks
from checkpoints import Model, write_checkpoint
from tolerances import BLOCK, worst_row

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
OVERLAPPED = ("low-latency-fp8-blocks", "low-latency-round-robin", "nixl-fp8-blocks")
BALANCED = ("low-latency-fp8-blocks", "low-latency-int4", "nixl-fp8-blocks")
CHECKS = [*MODES, *(f"{name}-overlapped" for name in OVERLAPPED)]
CHECKS += [f"{name}-balanced" for name in BALANCED]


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


@pytest.mark.parametrize("check", CHECKS)
def test_two_ranks_match_one(check, logs):
    found = [re.search(f"^passed: {check} (.+) (.+) (.+)$", log, re.M) for log in logs]
    assert all(found), "\n".join(log[-4000:] for log in logs)
    difference, size, row = (max(float(match[n]) for match in found) for n in (1, 2, 3))
    print(f"\n{check:>34}: up to {difference:.4f} in values up to {size:.1f}, worst row {row:.2%}")


def test_refusals(logs):
    for log in logs:
        assert "passed: refusals\n" in log, log[-4000:]


def configure(folder: Path, rank: int, backend: str | None, **options):
    """Without a backend, each rank stands alone."""
    ranks = {"data_parallel_size": 2, "data_parallel_rank": rank, "enable_expert_parallel": True}
    options = ranks | options if backend else options
    config = engine_config(folder, max_num_batched_tokens=SLAB, max_model_len=SLAB, **options)
    distributed.destroy_model_parallel()
    with set_current_vllm_config(config):
        distributed.initialize_model_parallel(1, 1)
    if backend:
        config.parallel_config.all2all_backend = backend  # vLLM's CPU platform takes none of them.
    return config


def manager(backend: str):
    group = distributed.get_ep_group().cpu_group
    if backend == V2:  # Its own manager asks NCCL about the network.
        buffer, sizes = deep_ep_wire.ElasticBuffer(group, SLAB), {"dp_world_size": 2}
        return SimpleNamespace(
            rank=group.rank(), world_size=2, get_handle=lambda _: buffer, **sizes
        )
    return {
        LOW_LATENCY: all2all.DeepEPLLAll2AllManager,
        THROUGHPUT: all2all.DeepEPHTAll2AllManager,
        NIXL: all2all.NixlEPAll2AllManager,
    }[backend](group)


def full_of_nan(empty, *sizes, **options) -> torch.Tensor:
    tensor = empty(*sizes, **options)
    if not tensor.is_meta:
        tensor.untyped_storage().fill_(255)
    return tensor


def wired(backend: str):
    return patch.object(all2all_utils, "get_ep_all2all_manager", partial(manager, backend))


def load(model: Model, config):
    with (
        wired(config.parallel_config.all2all_backend),
        patch("torch.empty", partial(full_of_nan, torch.empty)),
    ):
        return Loaded.load(model, config)


class Mode:
    """One of `MODES` on this rank, with a batch of its own, and what one rank makes of that."""

    def __init__(self, folder: Path, rank: int, alone: dict) -> None:
        self.folder, self.rank = folder, rank
        self.backend, self.model, self.options, self.dtype = MODES[folder.name]
        if self.model not in alone:
            loaded = Loaded.load(self.model, configure(folder, rank, None))
            x = loaded.tokens(TOKENS[rank], seed=rank)
            alone[self.model] = x, loaded(x).float()
        self.x, self.expected = alone[self.model]
        self.sizes = {"num_tokens_across_dp": torch.tensor(TOKENS, dtype=torch.int32)}

    def configure(self):
        return configure(self.folder, self.rank, self.backend, **self.options)

    def report(self, output: torch.Tensor, suffix: str = "") -> None:
        worst = worst_row(output, self.expected)
        assert worst < BLOCK["fp8" if quantizes_rows(self.model.precision) else "bf16"], worst
        sizes = (f"{t.abs().max():f}" for t in (output - self.expected, self.expected))
        print(f"passed: {self.folder.name}{suffix}", *sizes, worst, flush=True)

    def plain(self) -> None:
        loaded, x = load(self.model, self.configure()), self.x
        experts, received = loaded.routed_experts.quant_method.moe_kernel.fused_experts, []
        apply = experts.apply
        experts.apply = lambda **call: (received.append(call["hidden_states"]), apply(**call))[1]
        loaded.assert_right(x, output := loaded(x, **self.sizes))
        (rows,) = received
        assert rows.dtype == self.dtype
        if self.backend in (LOW_LATENCY, NIXL):
            assert rows.shape == (4, 2 * experts.max_num_tokens, 2048), rows.shape
        if self.folder.name in RELOADED:
            with wired(self.backend):
                loaded.reload(replace(self.model, seed=1), Path(f"{self.folder}-new"))
            loaded.assert_right(x, loaded(x, **self.sizes))
        self.report(output)

    def overlapped(self) -> None:
        config, probe = self.configure(), Probe()
        config.parallel_config.enable_dbo = True  # vLLM's CPU platform has switched it off.
        loaded = load(self.model, config)
        probe.get_model = lambda: loaded.module
        probe.probe_wire()
        output = in_micro_batches(loaded, self.x)
        assert probe.probe_wire() == {"dispatches": 2, "overlapped": 1, "shared": 2, "hidden": 2}
        self.report(output, "-overlapped")

    def balanced(self) -> None:
        config = self.configure()
        # vLLM offers its balancer on GPUs only, so we switch it on after that check.
        config.parallel_config.enable_eplb = config.parallel_config.enable_dbo = True
        config.parallel_config.eplb_config.num_redundant_experts = 2
        loaded = load(self.model, config)
        assert len(loaded.routed_experts.w2_weight) == 5

        def under(placement: torch.Tensor) -> torch.Tensor:
            vllm_cpu_ranks.route_to_replicas(loaded.block.experts.router, placement)
            return in_micro_batches(loaded, self.x)

        old = torch.tensor([0, 1, 2, 3, 4, 5, 6, 7, 0, 1])
        new = torch.tensor([7, 5, 0, 6, 3, 2, 3, 4, 1, 7])
        before = under(old)
        assert worst_row(under(new), before.float()) > 0.5
        vllm_cpu_ranks.move_experts(loaded.routed_experts, old, new)
        after = under(new)
        assert worst_row(after, before.float()) < BLOCK["bf16"]
        self.report(after, "-balanced")


def in_micro_batches(loaded, x: torch.Tensor) -> torch.Tensor:
    """Each half in a thread, taking turns through vLLM's own contexts. There are no streams."""
    stream, ready = object(), threading.Barrier(3)
    forward_contexts = [create_forward_context(None, loaded.config) for _ in range(2)]
    contexts = ubatching.make_ubatch_contexts(2, stream, stream, forward_contexts, ready)

    @torch.inference_mode()
    def run(context, half: torch.Tensor) -> torch.Tensor:
        with context:
            try:
                return loaded.block(half.clone())
            except BaseException:  # The other thread would wait for this one for ever.
                traceback.print_exc()
                os._exit(1)

    with (
        patch("vllm.utils.torch_utils.prev_set_stream"),
        override_forward_context(None),
        ThreadPoolExecutor(2) as pool,
    ):
        outputs = pool.map(run, contexts, x.chunk(2))
        ready.wait()
        contexts[0].cpu_wait_event.set()
        return torch.cat(list(outputs))


def check_refusals(folder: Path, rank: int) -> None:
    config = configure(folder, rank, LOW_LATENCY)
    with pytest.raises(ValueError, match="cannot split 7 experts evenly"):
        bare_layer(config, experts=7)
    config.scheduler_config.max_num_batched_tokens = 8192
    with pytest.raises(ValueError, match=r"sets 8388608 rows aside .* lower --max-num-batched"):
        bare_layer(config, experts=1024)
    with pytest.raises(ValueError, match="only in bfloat16; pass --dtype bfloat16"):
        bare_layer(configure(folder, rank, THROUGHPUT, dtype="float16"), params_dtype=torch.float16)


def check_many_ranks(folder: Path, rank: int) -> None:
    """A layer's config, widened to more ranks than there are, each with 16,384 tokens."""
    config = configure(folder, rank, THROUGHPUT)
    layer = bare_layer(config, experts=128).moe_config

    def refusal(count: int) -> str | None:
        wide = copy(layer)
        wide.moe_parallel_config = replace(layer.moe_parallel_config, dp_size=count, ep_size=count)
        wide.max_num_tokens = 16384
        with set_current_vllm_config(config):
            return ranks.refusal(wide)

    assert refusal(32) is refusal(64) is None
    assert "can reach 2097152 tokens, and the limit is 1048576" in refusal(128)


if __name__ == "__main__":
    import deep_ep_wire
    import interpreter_fixes

    interpreter_fixes.apply()  # vLLM quantises the rows that it sends with a Triton kernel.

    import vllm_cpu_ranks
    from block_reference import quantizes_rows
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed.device_communicators import all2all
    from vllm.forward_context import create_forward_context, override_forward_context
    from vllm.model_executor.layers.fused_moe import all2all_utils
    from vllm.v1.worker import ubatching
    from vllm_blocks import Loaded, bare_layer, engine_config
    from vllm_probe import Probe

    from metashuffle_plugin.vllm import ranks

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
    one_rank = {}
    for name in MODES:
        mode = Mode(root / name, this, one_rank)
        mode.plain()
        if name in OVERLAPPED:
            mode.overlapped()
        if name in BALANCED:
            mode.balanced()
    check_refusals(root / "low-latency-bf16", this)
    check_many_ranks(root / "low-latency-bf16", this)
    print("passed: refusals", flush=True)
