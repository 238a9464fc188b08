"""LoRA beside our layers, and servers whose experts can take none. All is on the CPU."""

import json

import pytest
import sglang_adapters
import sglang_blocks
import sglang_stand_ins
import torch
import vllm_adapters as adapters
from block_reference import assert_rows_match
from checkpoints import Model
from safetensors.torch import load_file
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.lora.lora_config import load_adapter_config
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.runtime_context import get_exec
from sglang_blocks import Loaded, server_args
from sglang_server import write_sglang_checkpoint

from metashuffle_plugin.fallback import UnsupportedError

QWEN3, GLM = Model("qwen3"), Model("glm")
MLP, ATTENTION = ["gate_proj", "up_proj", "down_proj"], ["q_proj", "k_proj", "v_proj", "o_proj"]
LORA = {"enable_lora": True, "max_lora_rank": adapters.RANK, "lora_backend": "torch_native"}
# An option under which the routed experts get no slots.
NO_SLOTS = {"max_lora_rank": 513}
PLACEMENT = json.dumps({"physical_to_logical_map": [[*range(8)][::-1]]})


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), sglang_stand_ins.no_pinned_memory(), torch.no_grad():
        yield


def start(model, folder, targets, *initial, **options):
    """The model and its manager, as SGLang's model runner builds them."""
    loaded = Loaded.load(model, folder, lora_target_modules=targets, **LORA | options)
    return loaded, sglang_adapters.manager(loaded.module, 2, initial)


def adapter(factors, folder):
    return LoRARef(lora_name="ours", lora_path=str(adapters.write(factors, folder)), pinned=False)


@pytest.mark.parametrize("targets", [None, MLP, ["all"]], ids=["inferred", "named", "all"])
def test_an_adapter_on_the_shared_expert_gives_the_merged_weights_result(targets, tmp_path):
    base = write_sglang_checkpoint(GLM, tmp_path / "base")
    factors = adapters.draw(base, "shared_experts")
    merged = Loaded.load(GLM, adapters.merge(factors, base, tmp_path / "merged"))
    x = merged.tokens(32)
    expected = torch.cat([merged.block(x[:16]), Loaded.load(GLM, base).block(x[16:])]).float()

    reference = adapter(factors, tmp_path / "adapter")
    loaded, manager = start(GLM, base, targets, reference)
    ids = [reference.lora_id, None]
    manager.fetch_new_loras(set(ids))
    manager.prepare_lora_batch(sglang_adapters.batch(ids, 16))

    assert_rows_match(loaded.block(x), expected)
    assert ("down_proj_moe" in manager.memory_pool.A_buffer) == (targets is not None)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        (NO_SLOTS, "restart with --moe-runner-backend auto"),
        ({"lora_backend": "triton_v2"}, "pass --lora-backend csgmv"),
        ({"init_expert_location": PLACEMENT}, "drop --init-expert-location"),
    ],
)
def test_where_experts_get_no_slots_only_their_adapters_are_refused(options, fix, tmp_path):
    base = write_sglang_checkpoint(QWEN3, tmp_path / "base")
    beside = adapter(adapters.draw(base, "self_attn"), tmp_path / "beside")
    _, manager = start(QWEN3, base, ["all"], beside, **options)
    assert not [name for name in manager.memory_pool.A_buffer if "moe" in name]
    reference = adapter(adapters.draw(base, "self_attn", "experts.3."), tmp_path / "adapter")
    with pytest.raises(UnsupportedError, match=f"ours: it changes routed experts .*{fix}"):
        start(QWEN3, base, None, reference, **options)


@pytest.mark.parametrize(("model", "targets"), [(QWEN3, ATTENTION), (QWEN3, ["all"]), (GLM, MLP)])
def test_it_is_refused_when_it_comes_later_from_disk_or_as_tensors(model, targets, tmp_path):
    base = write_sglang_checkpoint(model, tmp_path / "base")
    _, manager = start(model, base, targets, **NO_SLOTS)
    reference = adapter(adapters.draw(base, "experts.3."), tmp_path / "adapter")
    tensors = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    config = load_adapter_config(reference.lora_path)
    for result in (
        manager._load_lora_adapter(reference),
        manager.load_lora_adapter_from_tensors(reference, tensors, config),
    ):
        assert not result.success
        assert "it changes routed experts" in result.error_message
    assert not manager.loras


@pytest.mark.parametrize(
    ("module", "routed"),
    [
        ("mlp.experts.base_layer", True),  # PEFT's `target_parameters`.
        ("block_sparse_moe.experts.0.w1", True),
        ("block_sparse_moe.input_linear", True),
        ("moe.down_proj", True),
        ("shared_mlp.input_linear", False),
        ("mlp.shared_experts.down_proj", False),
    ],
)
def test_each_models_name_for_its_experts_is_known(module, routed, tmp_path):
    _, manager = start(GLM, write_sglang_checkpoint(GLM, tmp_path), ["all"], **NO_SLOTS)
    tensors = {f"base_model.model.model.layers.0.{module}.lora_A.weight": torch.zeros(8, 256)}
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": "all-linear"}
    reference = LoRARef(lora_name="ours", lora_path="tensors", pinned=False)
    result = manager.load_lora_adapter_from_tensors(reference, tensors, config)
    assert result.success != routed
    assert ("it changes routed experts" in result.error_message) == routed


@pytest.mark.parametrize(
    ("model", "name", "options"), [(QWEN3, "down_proj", NO_SLOTS), (GLM, "experts", {})]
)
def test_a_target_that_could_reach_nothing_is_refused(model, name, options, tmp_path):
    with pytest.raises(UnsupportedError, match=f"named {name}.* --lora-target-modules"):
        start(model, write_sglang_checkpoint(model, tmp_path), [*ATTENTION, name], **options)


def test_late_layers_that_see_only_a_prompts_end_take_no_adapters(tmp_path):
    """SGLang admits the option only on a GPU, so it is set once the model is loaded."""
    base = write_sglang_checkpoint(QWEN3, tmp_path)
    loaded = Loaded.load(QWEN3, base, lora_target_modules=ATTENTION, **LORA)
    with (
        get_exec().features.override(enable_decoder_swa_bounded_replay=True),
        pytest.raises(UnsupportedError, match="pass --no-enable-decoder-swa-bounded-replay"),
    ):
        sglang_adapters.manager(loaded.module, 2)


def test_the_fix_works_and_those_who_do_not_select_us_see_no_change(tmp_path):
    base = write_sglang_checkpoint(QWEN3, tmp_path / "base")
    reference = adapter(adapters.draw(base, "experts."), tmp_path / "adapter")
    loaded, manager = start(QWEN3, base, None, reference, moe_runner_backend="auto")
    assert type(loaded.block.experts).__name__ == "FusedMoEWithLoRA"
    assert "down_proj_moe" in manager.memory_pool.A_buffer


@pytest.mark.parametrize(
    ("targets", "options", "runner"),
    [(ATTENTION, NO_SLOTS, "triton"), (MLP, NO_SLOTS, "auto"), (MLP, {}, "triton")],
)
def test_the_fallback_takes_targets_without_slots(targets, options, runner, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    write_sglang_checkpoint(QWEN3, tmp_path)
    arguments = server_args(tmp_path, lora_target_modules=targets, **LORA | options)
    assert resolved_view(arguments).moe_runner_backend == runner


def test_the_fallback_reads_the_targets_of_initial_adapters(tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    base = write_sglang_checkpoint(QWEN3, tmp_path / "base")
    path = adapters.write(adapters.draw(base, "experts."), tmp_path / "adapter")
    arguments = server_args(base, lora_paths=[f"ours={path}"], **NO_SLOTS)
    assert resolved_view(arguments).moe_runner_backend == "auto"


def test_the_shared_expert_is_never_fused_out_of_an_adapters_reach(tmp_path):
    options = LORA | {"lora_target_modules": MLP}
    write_sglang_checkpoint(GLM, tmp_path)
    assert resolved_view(server_args(tmp_path, **options)).disable_shared_experts_fusion
    with pytest.raises(UnsupportedError, match="drop --enforce-shared-experts-fusion"):
        server_args(tmp_path, enforce_shared_experts_fusion=True, **options)
