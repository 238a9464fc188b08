"""Under --enable-lora, adapters around the experts are served and those on them are refused."""

import pytest
import torch
import vllm_adapters
from checkpoints import Model, write_checkpoint, write_config
from tolerances import BLOCK, worst_row
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.lora.layers import LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm_blocks import DEVICE, Loaded, bare_layer, engine_config, forward_pass

from metashuffle_plugin.hosts.fallback import UnsupportedError
from metashuffle_plugin.vllm import lora

pytestmark = pytest.mark.usefixtures("single_rank")

QWEN3, GLM = Model("qwen3"), Model("glm")
EXPERTS = "model.layers.0.mlp.experts"
TOKENS = 24


class Adapted:
    """A checkpoint under vLLM's LoRA manager, as its model runner sets that up."""

    def __init__(self, model, folder, **options):
        self.folder, self.checkpoint = folder, write_checkpoint(model, folder / "base")
        config = engine_config(self.checkpoint, enable_lora=True, max_loras=2, **options)
        self.loaded = Loaded.load(model, config)
        with set_current_vllm_config(config):
            self.manager = LRUCacheWorkerLoRAManager(config, torch.device(DEVICE), {})
            self.manager.create_lora_manager(self.loaded.module, config)

    def request(self, number, factors):
        path = vllm_adapters.write(factors, self.folder / f"adapter-{number}")
        return LoRARequest(f"adapter-{number}", number, str(path))

    def activate(self, requests, numbers):
        """`numbers` names each token's adapter, or is 0."""
        mapping = LoRAMapping(tuple(numbers), tuple(numbers[:1]), is_prefill=True)
        self.manager.set_active_adapters(set(requests), mapping)

    def merged(self, number, factors):
        folder = vllm_adapters.merge(factors, self.checkpoint, self.folder / f"merged-{number}")
        return Loaded.load(self.loaded.model, engine_config(folder))


@torch.inference_mode()
def through_the_layer(loaded, x):
    """The MoE block's output beside the attention's projections. Its scores need a KV cache."""
    attention = loaded.module.model.layers[0].self_attn
    with forward_pass(loaded.config, len(x)):
        qkv = attention.qkv_proj(x)[0]
        projected = attention.o_proj(qkv[:, : attention.q_size].contiguous())[0]
    return {"attention": projected.float(), "block": loaded(x).float()}


@pytest.mark.parametrize(
    ("model", "experts_class"),
    [(GLM, "MetaShuffleRoutedExperts"), (Model("glm", "int4"), "MetaShuffleRoutedExperts")],
    ids=["bf16", "int4"],
)
def test_adapters_around_the_experts_give_the_merged_weights_result(model, experts_class, tmp_path):
    served = Adapted(model, tmp_path)
    assert served.loaded.experts_class == experts_class
    factors = {
        1: vllm_adapters.draw(served.checkpoint, "self_attn"),
        2: vllm_adapters.draw(served.checkpoint, "self_attn", "shared_experts", seed=1),
    }
    numbers = torch.arange(TOKENS) // (TOKENS // 3)
    served.activate([served.request(*each) for each in factors.items()], numbers.tolist())
    x = served.loaded.tokens(TOKENS)
    got = through_the_layer(served.loaded, x)
    wanted = [through_the_layer(served.merged(n, factors.get(n, {})), x) for n in range(3)]

    for number, want in enumerate(wanted):
        rows = numbers == number
        for part in want:
            assert worst_row(got[part][rows], want[part][rows]) < BLOCK["bf16"], (number, part)
    for part in got:  # Or an adapter that did nothing would pass.
        assert worst_row(wanted[2][part], wanted[0][part]) > 10 * BLOCK["bf16"]


def stacked(*modules):
    """PEFT's form for fused experts, with all their factors in one pair."""
    rank = QWEN3.experts * vllm_adapters.RANK
    return {module: (torch.ones(rank, 256), torch.ones(256, rank)) for module in modules}


ON_THE_EXPERTS = {
    "all": lambda base: vllm_adapters.draw(base, "self_attn", ".experts."),
    "one-matrix": lambda base: vllm_adapters.draw(base, "experts.7.down_proj"),
    "stacked": lambda _: stacked(EXPERTS, f"{EXPERTS}.base_layer"),
    "stacked-gate-and-up": lambda _: stacked(f"{EXPERTS}.base_layer"),
    "another-stage": lambda _: stacked("model.layers.5.mlp.experts"),
}


@pytest.mark.parametrize("factors", ON_THE_EXPERTS.values(), ids=ON_THE_EXPERTS)
def test_an_adapter_on_the_experts_is_refused_and_evicts_none(factors, tmp_path):
    served = Adapted(QWEN3, tmp_path)
    for number in (1, 2):
        attention = vllm_adapters.draw(served.checkpoint, "o_proj")
        served.manager.add_adapter(served.request(number, attention))
    message = r"adapter 'adapter-3': it changes routed experts.*mlp\.experts.*--moe-backend auto\.$"
    with pytest.raises(UnsupportedError, match=message):
        served.manager.add_adapter(served.request(3, factors(served.checkpoint)))
    assert served.manager.list_adapters() == {1, 2}


def test_it_is_not_ignored_where_vllm_targets_other_modules(tmp_path):
    served = Adapted(QWEN3, tmp_path, lora_target_modules=["o_proj"])
    request = served.request(1, ON_THE_EXPERTS["all"](served.checkpoint))
    with pytest.raises(UnsupportedError, match="auto and without --lora-target-modules"):
        served.manager.add_adapter(request)


def test_granites_name_for_its_experts_is_known():
    layer, config = "model.layers.0.block_sparse_moe", LoRAConfig()
    lora.check_adapter("shared", ["model.layers.0.shared_mlp.input_linear"], [EXPERTS], config)
    with pytest.raises(UnsupportedError, match="it changes routed experts"):
        lora.check_adapter("routed", [f"{layer}.input_linear"], [f"{layer}.experts"], config)


def test_warm_up_adapters_pass(tmp_path):
    served = Adapted(GLM, tmp_path)
    assert served.manager.add_dummy_lora(LoRARequest("warm-up", 1, "/none"), vllm_adapters.RANK)


@pytest.mark.parametrize(("targets", "ours"), [(None, False), (["o_proj"], True)])
def test_the_fallback_leaves_vllm_the_layers_that_an_adapter_may_reach(
    targets, ours, tmp_path, monkeypatch
):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    monkeypatch.setattr(TritonExperts, "_supports_current_device", lambda: True)
    folder = write_config(QWEN3, tmp_path)
    runner = bare_layer(engine_config(folder, enable_lora=True, lora_target_modules=targets))
    experts = runner.routed_experts.quant_method.experts_cls
    assert experts.__name__.startswith("MetaShuffle") == ours
    assert experts.supports_lora() == runner.moe_config.is_lora_enabled == (not ours)


def test_a_width_that_vllm_pads_is_served(tmp_path):
    """vLLM refuses to pad FP8 shards for experts that take adapters."""
    model = Model("qwen3", "block", width=640)
    config = engine_config(write_config(model, tmp_path), enable_lora=True)
    runner = bare_layer(config, width=640, tp_size=8, quant_config=config.quant_config)
    assert runner.moe_config.intermediate_size_per_partition == 128
