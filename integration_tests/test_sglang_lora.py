"""SGLang's LoRA manager beside our layers, on the CPU. `test_sglang_launch.py` has a server."""

from types import SimpleNamespace

import pytest
import sglang_blocks
import sglang_stand_ins
import torch
import vllm_adapters as adapters
from block_reference import assert_rows_match
from checkpoints import Model
from safetensors.torch import load_file
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.lora_config import load_adapter_config
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_lora, get_server_args
from sglang_blocks import Loaded, server_args
from sglang_server import write_sglang_checkpoint

from metashuffle_plugin.fallback import UnsupportedError

QWEN3, GLM = Model("qwen3"), Model("glm")
MLP, ATTENTION = ["gate_proj", "up_proj", "down_proj"], ["q_proj", "k_proj", "v_proj", "o_proj"]
LORA = {"enable_lora": True, "max_lora_rank": adapters.RANK, "lora_backend": "torch_native"}
REFUSAL = "it changes routed experts .* restart with --moe-runner-backend auto"


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank(), sglang_stand_ins.no_pinned_memory(), torch.no_grad():
        yield


def start(model, folder, targets, *initial, **options):
    """The model and its manager, as SGLang's model runner builds them."""
    loaded = Loaded.load(model, folder, lora_target_modules=targets, **LORA | options)
    manager = LoRAManager(
        *(loaded.module, loaded.module.config, 2, LoadConfig(), torch.bfloat16, get_server_args()),
        lora_backend=get_lora().lora_backend,
        max_lora_rank=adapters.RANK,
        target_modules=targets and set(targets),
        lora_paths=list(initial),
    )
    return loaded, manager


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
    lengths = {"extend_seq_lens_cpu": [16, 16], "extend_num_tokens": 32, "batch_size": 2}
    lengths["extend_seq_lens"] = torch.tensor([16, 16], dtype=torch.int32)
    batch = SimpleNamespace(lora_ids=ids, forward_mode=ForwardMode.EXTEND, **lengths)
    manager.prepare_lora_batch(batch)

    assert_rows_match(loaded.block(x), expected)
    assert type(loaded.block.experts) is FusedMoE
    assert not [name for name in manager.memory_pool.A_buffer if "moe" in name]


@pytest.mark.parametrize("parts", ["experts.3.", "experts.3.down_proj"])
def test_an_adapter_on_routed_experts_is_refused_at_start_up(parts, tmp_path):
    base = write_sglang_checkpoint(QWEN3, tmp_path / "base")
    reference = adapter(adapters.draw(base, "self_attn", parts), tmp_path / "adapter")
    with pytest.raises(RuntimeError, match=f"adapter ours: .*{REFUSAL}"):
        start(QWEN3, base, None, reference)


@pytest.mark.parametrize(("model", "targets"), [(QWEN3, ATTENTION), (QWEN3, ["all"]), (GLM, MLP)])
def test_it_is_refused_when_it_comes_later_from_disk_or_as_tensors(model, targets, tmp_path):
    base = write_sglang_checkpoint(model, tmp_path / "base")
    _, manager = start(model, base, targets)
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
    _, manager = start(GLM, write_sglang_checkpoint(GLM, tmp_path), ["all"])
    tensors = {f"base_model.model.model.layers.0.{module}.lora_A.weight": torch.zeros(8, 256)}
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": "all-linear"}
    reference = LoRARef(lora_name="ours", lora_path="tensors", pinned=False)
    result = manager.load_lora_adapter_from_tensors(reference, tensors, config)
    assert result.success != routed
    assert ("it changes routed experts" in result.error_message) == routed


@pytest.mark.parametrize(("model", "name"), [(QWEN3, "down_proj"), (GLM, "experts")])
def test_a_target_that_names_only_routed_experts_is_refused(model, name, tmp_path):
    with pytest.raises(UnsupportedError, match=f"named {name}. Take that out of --lora-target"):
        start(model, write_sglang_checkpoint(model, tmp_path), [*ATTENTION, name])


def test_the_fix_works_and_those_who_do_not_select_us_see_no_change(tmp_path):
    base = write_sglang_checkpoint(QWEN3, tmp_path / "base")
    reference = adapter(adapters.draw(base, "experts."), tmp_path / "adapter")
    loaded, manager = start(QWEN3, base, None, reference, moe_runner_backend="auto")
    assert type(loaded.block.experts).__name__ == "FusedMoEWithLoRA"
    assert "down_proj_moe" in manager.memory_pool.A_buffer


@pytest.mark.parametrize(("targets", "runner"), [(ATTENTION, "triton"), (MLP, "auto")])
def test_the_fallback_takes_targets_that_allow_experts(targets, runner, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    write_sglang_checkpoint(QWEN3, tmp_path)
    arguments = server_args(tmp_path, lora_target_modules=targets, **LORA)
    assert resolved_view(arguments).moe_runner_backend == runner


def test_the_fallback_reads_the_targets_of_initial_adapters(tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    base = write_sglang_checkpoint(QWEN3, tmp_path / "base")
    path = adapters.write(adapters.draw(base, "experts."), tmp_path / "adapter")
    arguments = server_args(base, lora_paths=[f"ours={path}"], lora_backend="torch_native")
    assert resolved_view(arguments).moe_runner_backend == "auto"


def test_the_shared_expert_is_never_fused_out_of_an_adapters_reach(tmp_path):
    options = LORA | {"lora_target_modules": MLP}
    write_sglang_checkpoint(GLM, tmp_path)
    assert resolved_view(server_args(tmp_path, **options)).disable_shared_experts_fusion
    with pytest.raises(UnsupportedError, match="drop --enforce-shared-experts-fusion"):
        server_args(tmp_path, enforce_shared_experts_fusion=True, **options)
