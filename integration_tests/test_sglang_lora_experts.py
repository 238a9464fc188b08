"""LoRA on the routed experts, through SGLang's manager and pool on the CPU."""

import contextlib
import re
from dataclasses import replace

import pytest
import sglang_adapters as adapters
import sglang_blocks
import sglang_stand_ins
import torch
from block_reference import assert_rows_match, quantizes_rows
from checkpoints import Model
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang_adapters import MAX_RANK, TARGETS, Adapter
from sglang_blocks import Loaded
from sglang_server import write_sglang_checkpoint

from metashuffle_plugin.fallback import UnsupportedError

LORA = {"enable_lora": True, "max_lora_rank": MAX_RANK, "lora_backend": "torch_native"}
LENGTH = 8


def small(family="qwen3", precision="bf16", **sizes):
    return Model(family, precision, **{"experts": 4, "heads": 2, "width": 128} | sizes)


QWEN3 = small()
FIRST, SECOND = Adapter("first", QWEN3), Adapter("second", QWEN3, rank=5, stacked=True)


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), sglang_stand_ins.no_pinned_memory(), torch.no_grad():
        yield


def start(model, folder, *initial, slots=3, **options):
    options = LORA | {"lora_target_modules": TARGETS} | options
    loaded = Loaded.load(model, write_sglang_checkpoint(model, folder / "base"), **options)
    paths = [adapters.named(each.name, each.write(folder)) for each in initial]
    return loaded, adapters.manager(loaded.module, slots, paths)


def check(loaded, manager, requests, *, length=LENGTH, padding=0):
    """With SGLang's router, and with the logits that it would hand us on a GPU."""
    model, block, real = loaded.model, loaded.block, length * len(requests)
    x = loaded.tokens(real + padding)
    adapters.prepare(manager, requests, length)
    routes = block.topk.forward_native(x, loaded.logits(x))
    expected = adapters.expected(model, requests, x[:real], [t[:real] for t in routes[:2]])
    for given in (routes, block.topk.forward_cuda(x, loaded.logits(x))):
        output = block.experts(x, given)
        assert_rows_match(output[:real], expected, fp8=quantizes_rows(model.precision))
    return output


MODELS = {
    "mixtral": small("mixtral"),
    "llama4-fp8": small("llama4", "channel", top_k=1),
    "deepseek-fp8-blocks": small("deepseek", "block"),
    "fp8-static": small(precision="static"),
    "gpt-oss": small("gpt_oss"),
    "gpt-oss-mxfp4": small("gpt_oss", "mxfp4-native", width=96),
    "nvfp4": small(precision="nvfp4-modelopt"),
    "int4": small("deepseek", "int4"),
    "awq": small(precision="awq"),
    "int8": small(precision="int8"),
    "fp8-weights": small(precision="fp8-weights"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_of_several_adapters_gives_the_merged_weights_result(name, tmp_path):
    first, second = (replace(each, model=MODELS[name]) for each in (FIRST, SECOND))
    loaded, manager = start(MODELS[name], tmp_path, first)
    adapters.load(manager, second)
    check(loaded, manager, [first, None, second])


@pytest.mark.parametrize("backend", ["torch_native", "csgmv", "triton"])
def test_adapters_replace_each_other_with_all_slots_full(backend, tmp_path):
    loaded, manager = start(QWEN3, tmp_path, slots=2, lora_backend=backend)
    gate_only = Adapter("gate", QWEN3, rank=8, changed=(0,))
    down_only = Adapter("down", QWEN3, rank=1, changed=(2,))
    adapters.load(manager, FIRST, SECOND, gate_only, down_only)
    for requests in ([FIRST, SECOND], [down_only, gate_only], [None, FIRST], [SECOND, None]):
        check(loaded, manager, requests)


def test_tokens_without_an_adapter_keep_their_result(tmp_path):
    loaded, manager = start(QWEN3, tmp_path, FIRST)
    mixed = check(loaded, manager, [FIRST, None], padding=3)
    plain = check(loaded, manager, [None, None], padding=3)
    assert torch.equal(mixed[LENGTH:], plain[LENGTH:])
    assert loaded.block.experts.lora_slots.ids(len(plain)) is None


def test_factors_that_all_experts_share_are_held_once(tmp_path):
    first, second = (replace(each, shared_outer=True) for each in (FIRST, SECOND))
    loaded, manager = start(QWEN3, tmp_path, first, second)
    check(loaded, manager, [first, None, second])
    assert manager.memory_pool.A_buffer["gate_up_proj_moe"][0].shape[1] == 1


@pytest.mark.parametrize("backend", ["csgmv", "triton"])
def test_the_ids_that_a_graph_captures_follow_later_batches(backend, tmp_path, monkeypatch):
    loaded, manager = start(QWEN3, tmp_path, FIRST, SECOND, lora_backend=backend)
    slots = loaded.block.experts.lora_slots
    manager.init_cuda_graph_moe_buffers(4, 3, torch.bfloat16, slots)
    with monkeypatch.context() as patch:  # SGLang asks for "cuda" by name.
        patch.setattr(torch, "device", lambda name: contextlib.nullcontext())
        manager.init_decode_cuda_graph_batch_info(4, 1)
    with model_capture_mode():
        adapters.prepare(manager, [None] * 4, 1)
        captured = slots.ids(4)
    for requests in ([None, FIRST, SECOND, FIRST], [SECOND], [None] * 3):
        check(loaded, manager, requests, length=1)
        ids = [manager.memory_pool.get_buffer_id(each.name) if each else -1 for each in requests]
        assert captured.tolist() == ids + [-1] * (4 - len(ids))


def test_the_model_keeps_its_layer_and_the_names_of_its_weights(tmp_path):
    loaded, _ = start(QWEN3, tmp_path, FIRST)
    assert "model.layers.0.mlp.experts.w13_weight" in loaded.module.state_dict()


def test_rows_that_are_not_the_batchs_tokens_stop_the_call(tmp_path):
    loaded, manager = start(QWEN3, tmp_path, FIRST)
    adapters.prepare(manager, [FIRST], LENGTH)
    with pytest.raises(RuntimeError, match="which of the batch's 8 tokens these 3 rows are"):
        loaded.block(loaded.tokens(3))


def test_targets_are_inferred_from_an_adapter_with_mixtrals_names(tmp_path):
    first = replace(FIRST, model=MODELS["mixtral"])
    check(*start(first.model, tmp_path, first, lora_target_modules=None), [first])


def without(suffix):
    return {name: t for name, t in FIRST.tensors().items() if not name.endswith(suffix)}


def renamed(old, new):
    return {name.replace(old, new): tensor for name, tensor in FIRST.tensors().items()}


# Tensors that SGLang would drop, misplace, or stop over in a later batch.
UNFIT = {
    "no place for .*up_proj": lambda: replace(FIRST, changed=(1, 2)).tensors(),
    "no place for .*base_layer": lambda: renamed("0.down_proj", "base_layer"),
    "no place for .*blocks": lambda: renamed("layers", "blocks"),
    "has no .*3.down_proj.lora_B": lambda: without("3.down_proj.lora_B.weight"),
    "past the layer's 4 experts": lambda: renamed("experts.3", "experts.4"),
    r"shape \[4, 5, 128\], and not \[4, 16, 128\]": lambda: replace(SECOND, changed=(2,)).tensors(),
    "restart with --experts-shared-outer": lambda: replace(FIRST, shared_outer=True).tensors(),
    "over each other": lambda: FIRST.tensors() | replace(FIRST, stacked=True).tensors(),
}


def test_an_adapter_that_the_pool_would_not_load_whole_is_refused(tmp_path):
    loaded, manager = start(QWEN3, tmp_path)
    cases = [(message, tensors(), FIRST.config()) for message, tensors in UNFIT.items()]
    cases.append(("ignores its use_rslora", FIRST.tensors(), FIRST.config() | {"use_rslora": True}))
    for message, tensors, config in cases:
        result = manager.load_lora_adapter_from_tensors(adapters.named("first"), tensors, config)
        assert not result.success, message
        assert re.search(message, result.error_message), result.error_message
        assert not manager.loras
    adapters.load(manager, FIRST)
    check(loaded, manager, [FIRST])


def test_another_stages_experts_are_left_to_it_beside_a_vision_tower(tmp_path):
    model = small(layers=2)
    options = LORA | {"lora_target_modules": TARGETS}
    module = Loaded.load(model, write_sglang_checkpoint(model, tmp_path), **options).module
    module.model.layers[1] = PPMissingLayer()
    tower = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))
    module.vision_tower = torch.nn.ModuleDict({"layers": tower})
    adapters.load(adapters.manager(module, 2), Adapter("both", model))


def test_the_fix_for_too_few_targets_works(tmp_path):
    down_only = replace(FIRST, changed=(2,))
    with pytest.raises(UnsupportedError, match="restart with gate_proj, up_proj and down_proj"):
        start(QWEN3, tmp_path / "inferred", down_only, lora_target_modules=None)
    check(*start(QWEN3, tmp_path, down_only), [down_only])
