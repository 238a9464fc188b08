"""LoRA on the routed experts over two CPU ranks, against merged weights.

Run as a script, this file is one of the ranks.
"""

import os
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import sglang_adapters as adapters
import sglang_stand_ins
import torch
import two_ranks
from block_reference import assert_rows_match, quantizes_rows
from checkpoints import Model
from sglang_adapters import Adapter
from sglang_server import worker_variables, write_sglang_checkpoint
from tolerances import worst_row

QWEN3, DEEPSEEK = Model("qwen3", experts=4), Model("deepseek")
WITH_Q_LORA = {"json_model_override_args": '{"q_lora_rank": 128}', "load_format": "dummy"}
LENGTH = 8
# The model, SGLang's options, and whether the experts share the outer factors.
LAYOUTS = {
    "tensor": (QWEN3, {}, False),
    "tensor-int4": (Model("deepseek", "int4"), {}, True),
    "tensor-padded-mxfp4": (Model("gpt_oss", "mxfp4-native", width=96, experts=4), {}, False),
    "expert": (QWEN3, {"ep_size": 2}, False),
    "expert-fp8": (replace(QWEN3, precision="block"), {"ep_size": 2}, True),
    "dp-attention": (QWEN3, {"attn_dp_size": 2, "lora_backend": "triton"}, False),
}
# Options under which an adapter for the experts is refused, and the one that its message names.
REFUSED = {
    "moe-a2a-backend": {"moe_a2a_backend": "deepep"},
    "enable-two-batch-overlap": {"moe_a2a_backend": "deepep", "enable_two_batch_overlap": True},
    "enable-eplb": {"ep_size": 2, "enable_eplb": True},
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (model, *_) in LAYOUTS.items():
        write_sglang_checkpoint(model, folder / name)
    write_sglang_checkpoint(DEEPSEEK, folder / "deepseek")
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1"}
    return two_ranks.run(__file__, folder, os.environ | worker_variables() | on_cpu, timeout=300)


@pytest.mark.parametrize("name", [*LAYOUTS, *REFUSED, "cut-rows"])
def test_both_ranks_pass(name, logs):
    for log in logs:
        line = re.search(f"passed: {name}(,.*)?\n", log)
        assert line, log[-4000:]
    print(f"\n{line[0].strip()}", end="")


def start(folder: Path, model: Model, rank: int, **options: object):
    from sglang.srt import distributed
    from sglang_blocks import Loaded, configure

    lora = {"enable_lora": True, "lora_backend": "torch_native", "max_lora_rank": adapters.MAX_RANK}
    options = lora | {"lora_target_modules": adapters.TARGETS} | options
    distributed.destroy_model_parallel()
    arguments = configure(folder, tp_size=2, disable_custom_all_reduce=True, **options)
    distributed.init_distributed_environment(2, rank, local_rank=rank, backend="gloo")
    distributed.initialize_model_parallel(backend="gloo")
    loaded = Loaded.under(arguments, model)
    return loaded, adapters.manager(loaded.module, 3)


def prepare_own_requests(manager, requests: list[Adapter | None], rank: int) -> None:
    """Under DP attention, the first rank has one request and the second has the others."""
    from sglang.srt.layers.dp_attention import DpPaddingMode

    own = requests[1:] if rank else requests[:1]
    batch = adapters.batch([each and each.name for each in own], LENGTH)
    batch.global_num_tokens_cpu = [LENGTH, LENGTH * (len(requests) - 1)]
    batch.global_num_tokens_gpu = torch.tensor(batch.global_num_tokens_cpu)
    batch.global_num_tokens_for_logprob_cpu = batch.dp_local_start_pos = None
    batch.dp_padding_mode, batch.is_extend_in_batch = DpPaddingMode.SUM_LEN, True
    with sglang_stand_ins.integer_all_reduce():
        manager.prepare_lora_batch(batch)


def check_layout(folder: Path, name: str, rank: int) -> float:
    model, options, shared = LAYOUTS[name]
    loaded, manager = start(folder, model, rank, experts_shared_outer_loras=shared, **options)
    first = Adapter("first", model, shared_outer=shared)
    requests = [first, None, replace(first, name="second", rank=5, stacked=True)]
    adapters.load(manager, *requests[::2], pinned=manager.attn_dp_enabled)
    if manager.attn_dp_enabled:
        prepare_own_requests(manager, requests, rank)
    else:
        adapters.prepare(manager, requests, LENGTH)
    block, x = loaded.block, loaded.tokens(3 * LENGTH)
    routes = block.topk.forward_native(x, loaded.logits(x))
    expected = adapters.expected(model, requests, x, routes)
    output = block.experts(x, routes).float()
    torch.distributed.all_reduce(output)
    assert_rows_match(output, expected, fp8=quantizes_rows(model.precision))
    return worst_row(output, expected)


def check_cut_rows(folder: Path, rank: int) -> None:
    """Each cause is refused, also under the fallback, and its fixes work."""
    begin = partial(start, folder, DEEPSEEK, rank, lora_target_modules=["all"])
    deepep = partial(begin, moe_a2a_backend="deepep")
    for fallback in ({}, {"METASHUFFLE_FALLBACK": "engine"}):
        fix = "shared_experts.* sees only a part .* --attn-dp-size 2 --lora-backend triton"
        with patch.dict(os.environ, fallback), pytest.raises(ValueError, match=fix):
            deepep()
    deepep(lora_target_modules=["q_proj", "o_proj"])
    deepep(attn_dp_size=2, lora_backend="triton")
    with pytest.raises(ValueError, match="wrong adapters; drop --enable-prefill-cp"):
        deepep(attn_cp_size=2, enable_prefill_cp=True, cp_strategy="zigzag")
    with pytest.raises(ValueError, match=r"with_mqa: .* drop --enable-attn-tp-input-scattered"):
        begin(enable_attn_tp_input_scattered=True, **WITH_Q_LORA)
    begin(**WITH_Q_LORA)


@torch.no_grad()
def run_rank(folder: Path, rank: int) -> None:
    from sglang_probe import allow_plain_cpu

    allow_plain_cpu()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    with sglang_stand_ins.no_pinned_memory(), sglang_stand_ins.wire():
        for flag, options in REFUSED.items():
            _, manager = start(
                folder / "tensor", QWEN3, rank, lora_target_modules=["all"], **options
            )
            with pytest.raises(AssertionError, match=f"changes routed experts .* drop --{flag},"):
                adapters.load(manager, Adapter("first", QWEN3))
            print(f"passed: {flag}", flush=True)
        check_cut_rows(folder / "deepseek", rank)
        print("passed: cut-rows", flush=True)
        for name in LAYOUTS:
            row = check_layout(folder / name, name, rank)
            print(f"passed: {name}, within {row:.2%} of a row of the merged weights", flush=True)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
