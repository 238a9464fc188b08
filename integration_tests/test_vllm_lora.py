"""Under --enable-lora, an adapter gives what its merged weights give, or it is refused."""

import re
from dataclasses import replace

import pytest
import torch
import vllm_adapters
from checkpoints import Model, write_checkpoint, write_config
from safetensors.torch import load, save_file
from tolerances import BLOCK, TOLERANCE, row_errors, worst_row
from vllm.config import set_current_vllm_config
from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.platforms import current_platform
from vllm_adapted import LORA, Adapted, expert_lora_on_the_cpu
from vllm_adapters import OnExperts
from vllm_blocks import DEVICE, Loaded, bare_layer, engine_config, forward_pass
from vllm_layers import Layer

import metashuffle_kernels as ms
from metashuffle_plugin.hosts.fallback import UnsupportedError

pytestmark = pytest.mark.usefixtures("single_rank", "expert_lora")

QWEN3, GLM = Model("qwen3", experts=4), Model("glm")
GPT_OSS = Model("gpt_oss", "mxfp4-native", hidden=192, width=96, experts=4)
EXPERTS = "model.layers.0.mlp.experts"
TOKENS = 24
MIXED = [0, 1, 2] * 8  # Every slot is taken, and some tokens have no adapter.
AROUND = {"lora_target_modules": ["qkv_proj", "o_proj", "gate", "gate_up_proj", "down_proj"]}


@pytest.fixture
def expert_lora():
    with expert_lora_on_the_cpu():
        yield


def serve(model, folder, **options):
    config = engine_config(write_checkpoint(model, folder / "base"), **LORA | options)
    return Adapted(Loaded.load(model, config), folder)


FORMATS = [
    *("bf16", "block", "channel", "int4-zeros", "awq", "gptq-int8"),
    *("mxfp4", "nvfp4-modelopt", "mxfp8"),
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("static", "modelopt")),  # No CPU op.
]


@pytest.mark.parametrize("precision", FORMATS)
def test_every_format_gives_the_merged_result_also_after_a_reload(precision, tmp_path):
    served = serve(replace(QWEN3, precision=precision), tmp_path)
    assert served.loaded.experts_class == "MetaShuffleAdaptedExperts"
    served.assert_right(MIXED)
    second = replace(served.loaded.model, seed=1)
    served.loaded.reload(second, write_checkpoint(second, tmp_path / "second"))
    served.assert_right(MIXED)


def test_a_reload_takes_pefts_names_too(tmp_path):
    served, second = serve(QWEN3, tmp_path), replace(QWEN3, seed=1)
    path = write_checkpoint(second, tmp_path / "second") / "layer-0.safetensors"
    names = re.compile(r"(experts\.\d+\.\w+\.)")
    save_file({names.sub(r"\1base_layer.", n): t for n, t in load(path.read_bytes()).items()}, path)
    served.loaded.reload(second, path.parent)
    served.assert_right(MIXED)


MIXED_FORMS, SHARED = {"enable_mixed_moe_lora_format": True}, {"enable_moe_shared_loras": True}
STACKS = ["experts.w1", "experts.w2", "experts.w3"]
FORMS = {
    "shared-experts": (GLM, "2d", {}),
    "weight-on-input": (Model("llama4", top_k=1, experts=4), "2d", {}),
    "gpt-oss-bf16": (replace(GPT_OSS, precision="bf16"), "3d", {}),
    "gpt-oss-converted": (GPT_OSS, "3d", MIXED_FORMS),
    "3d-converted": (QWEN3, "3d", MIXED_FORMS),
    "shared-factors": (QWEN3, "shared", SHARED),
    "own-rank": (QWEN3, "2d", {"max_lora_rank": 64, "max_expert_lora_rank": 12}),
    "targeted": (QWEN3, "2d", {"lora_target_modules": ["experts"]}),
    "targeted-by-stack": (QWEN3, "shared", SHARED | {"lora_target_modules": STACKS}),
    "targeted-by-expert": (QWEN3, "2d", {"lora_target_modules": ["experts.0.up_proj"]}),
    "fully-sharded-on-one-rank": (QWEN3, "2d", {"fully_sharded_loras": True}),
}


@pytest.mark.parametrize(("model", "form", "options"), FORMS.values(), ids=FORMS)
def test_every_form_gives_the_merged_result(model, form, options, tmp_path):
    serve(model, tmp_path, **options).assert_right(MIXED, form)


@pytest.mark.parametrize("model", [QWEN3, GPT_OSS], ids=["halves", "interleaved"])
def test_our_kernels_read_fused_gate_and_up_in_place(model, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    monkeypatch.setattr(Qwen3MoeForCausalLM, "is_3d_moe_weight", True)  # As Qwen3.5 has it.
    serve(model, tmp_path).assert_right(MIXED, "3d")


def test_experts_without_a_gate(tmp_path):
    config = engine_config(write_config(QWEN3, tmp_path), **LORA)
    layer, adapter = Layer(QWEN3, config, activation="relu2_no_mul"), OnExperts(QWEN3, 1)
    with set_current_vllm_config(config):
        wrapper = FusedMoEWithLoRA(layer.runner)
        wrapper.create_lora_weights(2, config.lora_config)
        punica = get_punica_wrapper(256, 64, DEVICE, lora_config=config.lora_config)
        wrapper.set_mapping(punica)
    up, _, down = adapter.pairs()
    wrapper.set_lora(1, *map(list, zip(up, down, up, strict=True)))
    punica.update_metadata(LoRAMapping((7,) * TOKENS, (7,), True), [None, 7], 3, QWEN3.vocab)
    w1, w2 = layer.matrices.values()
    layer.matrices["w1"], _, layer.matrices["w2"] = adapter.merged((w1, w1, w2))
    layer.assert_right(TOKENS)


def test_swapped_adapters_leave_nothing_behind(tmp_path):
    served = serve(QWEN3, tmp_path)
    for numbers in (MIXED, [3, 2, 0, 3], [1], [4, 3] * 20, [0] * 5):
        served.assert_right(numbers)

    x, attention = served.loaded.tokens(TOKENS), vllm_adapters.draw(tmp_path / "base", "o_proj")
    served.activate([], [0] * TOKENS)
    plain = served.loaded(x)
    served.activate([served.add(1), served.request(5, attention)], [0, 1, 5] * 8)
    # On a GPU a batch with adapters may take other kernels, which round otherwise.
    rounding = 0 if DEVICE == "cpu" else TOLERANCE["bf16"].worst
    unchanged = row_errors(served.loaded(x), plain.float()) <= rounding
    assert unchanged.tolist() == [True, False, True] * 8


def test_a_batch_without_adapters_launches_nothing_for_them(tmp_path, monkeypatch):
    served, experts, calls = serve(QWEN3, tmp_path), ms.MoELayer.experts, []

    def record(*arguments, **options):
        calls.append(options.get("adapter_ids"))
        return experts(*arguments, **options)

    served.assert_right(MIXED)
    monkeypatch.setattr(ms.MoELayer, "experts", record)
    served.assert_right([0] * TOKENS)
    assert calls == [None]


@torch.inference_mode()
def through_the_layer(loaded, x):
    """The MoE block's output beside the attention's projections. Its scores need a KV cache."""
    attention = loaded.module.model.layers[0].self_attn
    with forward_pass(loaded.config, len(x)):
        qkv = attention.qkv_proj(x)[0]
        projected = attention.o_proj(qkv[:, : attention.q_size].contiguous())[0]
    return {"attention": projected.float(), "block": loaded(x).float()}


@pytest.mark.parametrize(
    ("model", "parts", "options", "experts_class"),
    [
        (GLM, ["shared_experts", ".experts."], {}, "MetaShuffleAdaptedExperts"),
        (replace(QWEN3, top_k=4), ["mlp.gate."], {}, "MetaShuffleAdaptedExperts"),
        (Model("glm", "int4"), ["shared_experts"], AROUND, "MetaShuffleRoutedExperts"),
    ],
    ids=["with-the-experts", "router", "experts-left-out"],
)
def test_adapters_around_the_experts_give_the_merged_checkpoints_result(
    model, parts, options, experts_class, tmp_path
):
    served, base = serve(model, tmp_path, **options), tmp_path / "base"
    assert served.loaded.experts_class == experts_class
    factors = {
        1: vllm_adapters.draw(base, "self_attn"),
        2: vllm_adapters.draw(base, "self_attn", *parts, seed=1),
    }
    numbers = torch.arange(TOKENS) // (TOKENS // 3)
    served.activate([served.request(*each) for each in factors.items()], numbers.tolist())
    x = served.loaded.tokens(TOKENS)
    got = through_the_layer(served.loaded, x)
    merged = [vllm_adapters.merge(factors.get(n, {}), base, tmp_path / str(n)) for n in range(3)]
    wanted = [through_the_layer(Loaded.load(model, engine_config(m)), x) for m in merged]

    for number, want in enumerate(wanted):
        rows = numbers == number
        for part in want:
            assert worst_row(got[part][rows], want[part][rows]) < BLOCK["bf16"], (number, part)
    for part in got:  # Or an adapter that did nothing would pass.
        assert worst_row(wanted[2][part], wanted[0][part]) > 10 * BLOCK["bf16"]


def renamed(factors, old, new):
    return {name.replace(old, new): pair for name, pair in factors.items()}


def only(factors, part):
    return {name: pair for name, pair in factors.items() if name.endswith(part)}


def assert_refused(served, factors, message):
    """And that it takes the place of no other adapter."""
    for number in (1, 2):
        attention = vllm_adapters.draw(served.folder / "base", "o_proj")
        served.manager.add_adapter(served.request(number, attention))
    with pytest.raises(UnsupportedError, match=f"adapter 'adapter-3': .*{message}"):
        served.manager.add_adapter(served.request(3, factors))
    assert served.manager.list_adapters() == {1, 2}


TWO_D, THREE_D = OnExperts(QWEN3, 3).factors(), OnExperts(GPT_OSS, 3, "3d").factors()
SKIPPED = "a name that vLLM would skip"
DROPPED_BY_VLLM = {
    "one-matrix": (QWEN3, only(TWO_D, "3.down_proj"), r"experts\.0\.gate_proj' is missing"),
    "gate-and-up": (GPT_OSS, only(THREE_D, "base_layer"), r"mlp\.experts' is missing"),
    "down": (GPT_OSS, only(THREE_D, "experts"), r"experts\.base_layer' is missing"),
    "fused-for-2d": (QWEN3, only(THREE_D, "base_layer"), SKIPPED),
    "another-prefix": (QWEN3, renamed(TWO_D, "model.", "decoder."), SKIPPED),
    "steps-name": (GLM, renamed(only(TWO_D, "0.down_proj"), "mlp.experts.0", "moe"), SKIPPED),
}


@pytest.mark.parametrize(
    ("model", "factors", "message"), DROPPED_BY_VLLM.values(), ids=DROPPED_BY_VLLM
)
def test_what_vllm_would_drop_is_refused(model, factors, message, tmp_path):
    assert_refused(serve(model, tmp_path), factors, message)


def resized(model, form="2d", **sizes):
    return OnExperts(replace(model, **sizes), 3, form).factors()


GATE, UP, DOWN = OnExperts(QWEN3, 3).pairs()
UNSHARED = dict(zip((f"{EXPERTS}.w{n}" for n in (1, 3, 2)), (GATE, UP, DOWN), strict=True))
LOWER_RANK = {f"{EXPERTS}.1.up_proj": (UP[0][1, :4].clone(), UP[1][1, :, :4].clone())}
SHAPES, LOW = "has factors of .* made for this model", {"max_expert_lora_rank": 4}
MISSHAPEN = {
    "narrow": (QWEN3, {}, resized(QWEN3, width=QWEN3.width // 2), SHAPES),
    "wide": (QWEN3, {}, resized(QWEN3, width=QWEN3.width * 2), SHAPES),
    "hidden-fused": (GPT_OSS, {}, resized(GPT_OSS, "3d", hidden=128), SHAPES),
    "unequal-ranks": (QWEN3, {}, TWO_D | LOWER_RANK, SHAPES),
    "unshared": (QWEN3, SHARED, UNSHARED, r"takes \[1, 8, .*drop --enable-moe-shared-loras"),
    "rank": (QWEN3, LOW, TWO_D, "rank 8, .* 4; raise --max-expert-lora-rank"),
    "rank-fused": (GPT_OSS, LOW, THREE_D, "rank 8, .* 4; raise --max-expert-lora-rank"),
}


@pytest.mark.parametrize(
    ("model", "options", "factors", "message"), MISSHAPEN.values(), ids=MISSHAPEN
)
def test_what_does_not_fit_the_slots_is_refused(model, options, factors, message, tmp_path):
    assert_refused(serve(model, tmp_path, **options), factors, message)


def test_another_stages_experts_are_left_to_it(tmp_path):
    served = serve(QWEN3, tmp_path)
    served.loaded.module.model.layers.append(PPMissingLayer())
    assert served.manager.add_adapter(served.request(1, renamed(TWO_D, "layers.0", "layers.1")))


@pytest.mark.parametrize(
    ("options", "fix"),
    [(AROUND, "add experts to it"), ({"lora_dtype": "float16"}, "drop --lora-dtype")],
    ids=["targets", "dtype"],
)
@pytest.mark.parametrize("layer", [0, 5], ids=["this-stage", "another-stage"])
def test_experts_that_take_no_adapters_refuse_them(options, fix, layer, tmp_path):
    served = serve(QWEN3, tmp_path, **options)
    assert served.loaded.experts_class == "MetaShuffleRoutedExperts"
    factors = renamed(TWO_D, "layers.0", f"layers.{layer}")
    assert_refused(served, factors, rf"changes routed experts, such as .*mlp\.experts.*{fix}")


@pytest.mark.skipif(DEVICE != "cpu", reason="needs vLLM's CPU platform")
def test_vllms_own_cpu_platform_refuses_them(tmp_path, monkeypatch):
    own = type(current_platform).get_punica_wrapper
    with monkeypatch.context() as patches:
        patches.setattr(current_platform, "get_punica_wrapper", own)
        assert_refused(serve(QWEN3, tmp_path), TWO_D, "none for experts on cpu")


@pytest.mark.parametrize("model", [GLM, GPT_OSS], ids=["2d", "3d"])
def test_warm_up_adapters_reach_the_experts(model, tmp_path):
    served = serve(model, tmp_path)
    request = LoRARequest("warm-up", 1, "/none")
    assert served.manager.add_dummy_lora(request, vllm_adapters.RANK)
    served.activate([request], [1])
    assert served.loaded.block.experts.adapter_enabled[0] == 1


@pytest.mark.parametrize(
    ("options", "experts_class"),
    [
        ({}, "MetaShuffleAdaptedExperts"),
        ({"lora_dtype": "float16"}, "TritonExperts"),
        ({"lora_dtype": "float16", "lora_target_modules": ["o_proj"]}, "MetaShuffleRoutedExperts"),
    ],
)
def test_the_fallback_leaves_vllm_the_layers_whose_adapters_we_would_refuse(
    options, experts_class, tmp_path, monkeypatch
):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    monkeypatch.setattr(TritonExperts, "_supports_current_device", lambda: True)
    runner = bare_layer(engine_config(write_config(QWEN3, tmp_path), **LORA | options))
    assert runner.routed_experts.quant_method.experts_cls.__name__ == experts_class


def test_a_width_that_vllm_pads_is_served_without_adapters(tmp_path):
    """vLLM refuses to pad FP8 shards for experts that take adapters."""
    model = Model("qwen3", "block", width=640)
    config = engine_config(write_config(model, tmp_path), enable_lora=True)
    runner = bare_layer(config, width=640, tp_size=8, quant_config=config.quant_config)
    assert runner.moe_config.intermediate_size_per_partition == 128
    assert "does not pad adapters" in runner.routed_experts.metashuffle_lora_obstacle
