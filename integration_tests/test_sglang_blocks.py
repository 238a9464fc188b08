"""SGLang's own MoE layers give the right output on our experts, or are refused. On the CPU."""

import dataclasses
import pickle

import pytest
import sglang
import sglang_blocks
import torch
from block_reference import assert_block_matches, assert_rows_match
from checkpoints import Model, write_config
from sglang.srt import runtime_context
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.moe.topk import StandardTopKOutput, TopKOutputFormat
from sglang.srt.layers.quantization import fp8
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8Fp8Config
from sglang.srt.layers.quantization.w8a8_int8 import W8A8Int8Config
from sglang_blocks import Loaded, bare_layer, configure, server_args
from sglang_server import write_sglang_checkpoint

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_kernels.options import SWIGLU
from metashuffle_plugin.fallback import UnsupportedError
from metashuffle_plugin.sglang.construction import finish

LLAMA4, QWEN3, DEEPSEEK = Model("llama4", top_k=1), Model("qwen3"), Model("deepseek")
BLOCK_FP8 = fp8.Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])


@pytest.fixture(scope="module", autouse=True)
def _single_rank():
    with sglang_blocks.single_rank():
        yield


@pytest.fixture(autouse=True)
def _selected(_single_rank):
    configure()
    with torch.no_grad():
        yield


def load(model, folder, **options):
    return Loaded.load(model, write_sglang_checkpoint(model, folder), **options)


def case(model, precision, **options):
    name = "-".join([model.family, precision, *map(str, options.values())])
    return pytest.param(dataclasses.replace(model, precision=precision), options, id=name)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        case(LLAMA4, "bf16"),
        case(LLAMA4, "channel"),
        case(QWEN3, "bf16"),
        case(QWEN3, "bf16", dtype="float16"),
        case(QWEN3, "block"),
        case(QWEN3, "static"),
        case(QWEN3, "modelopt"),
        case(Model("mixtral"), "bf16"),
        case(DEEPSEEK, "bf16"),
        case(DEEPSEEK, "block"),
        case(Model("glm"), "bf16"),
    ],
)
def test_block_matches_its_checkpoint(model, options, tmp_path):
    loaded = load(model, tmp_path, **options)
    for count in (1, 5, 70):
        loaded.check(count)


@pytest.mark.parametrize("model", [DEEPSEEK, Model("glm")], ids=["deepseek", "glm"])
def test_the_whole_block_applies_the_scaling_factor_once(model, tmp_path):
    loaded = load(model, tmp_path)
    block, x = loaded.block, loaded.tokens(5)
    assert block.experts.moe_runner_config.routed_scaling_factor > 2
    once = block.experts(x, block.topk.forward_native(x, loaded.logits(x))).float()
    routed = block(x.clone()).float() - loaded.shared_expert(x)
    assert routed.norm().item() == pytest.approx(once.norm().item(), rel=0.05)


def test_deepseeks_shared_expert_is_served_as_one_more_route(tmp_path):
    loaded = load(DEEPSEEK, tmp_path, enforce_shared_experts_fusion=True)
    block, x = loaded.block, loaded.tokens(70)
    assert block.topk.topk_config.output_format == TopKOutputFormat.STANDARD
    routes = block.topk(x, loaded.logits(x))
    assert routes.topk_ids.shape[1] == DEEPSEEK.top_k + 1
    chosen = (routes.topk_weights[:, :-1], routes.topk_ids[:, :-1])
    assert_block_matches(DEEPSEEK, x, chosen, block.experts(x, routes))


@pytest.mark.parametrize("recorded", [False, True], ids=["logits", "ids"])
def test_rows_that_sglang_has_quantised_are_served(recorded, tmp_path, monkeypatch):
    """As under context parallelism, which sends only the FP8 rows."""
    monkeypatch.setenv("SGLANG_OPT_MOE_QUANT_ONCE", "1")
    model = dataclasses.replace(DEEPSEEK, precision="block", width=128)
    loaded = load(model, tmp_path, enable_return_routed_experts=recorded)
    block, x = loaded.block, loaded.tokens(5)
    groups = torch.nn.functional.pad(x.float(), (0, 0, 0, 3), value=1).unflatten(1, (-1, 128))
    scale = groups.abs().amax(2) / 448
    quantized = (groups / scale[..., None]).flatten(1).to(torch.float8_e4m3fn)
    chosen = block.topk.forward_native(x, loaded.logits(x))
    routes = chosen if recorded else block.topk.forward_cuda(x, loaded.logits(x))
    column_major = scale.T.contiguous().T
    output = block.experts(torch.zeros_like(x), routes, pre_quant_input=(quantized, column_major))
    assert_block_matches(model, x, chosen[:2], output.float() + loaded.shared_expert(x))


def test_triton_kernels_serve_the_block_and_say_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    caplog.set_level("INFO")
    loaded = load(dataclasses.replace(LLAMA4, precision="channel", width=128), tmp_path)
    assert "provider triton" in caplog.text
    assert "It serves 1 of 1 MoE layers, and routes 1" in caplog.text
    loaded.check(5)


def test_sglang_routes_when_it_records_the_routes(tmp_path):
    loaded = load(QWEN3, tmp_path, enable_return_routed_experts=True)
    assert loaded.block.topk.topk_config.output_format == TopKOutputFormat.STANDARD


def random_batch(layer, count):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, layer.hidden_size, generator=generator).to(layer.params_dtype)
    logits = torch.randn(count, layer.num_experts, generator=generator)
    return x, StandardTopKOutput(*logits.softmax(1).topk(layer.top_k), logits)


def expected_output(layer, x, routes, activation=SWIGLU):
    biases = {f"{w}_bias": getattr(layer, f"{w}_weight_bias", None) for w in ("w13", "w2")}
    weights = ms.ExpertWeights(layer.w13_weight, layer.w2_weight, gated=activation.gated, **biases)
    scores = routes.topk_weights * (layer.moe_runner_config.routed_scaling_factor or 1)
    return reference.experts(x, routes.topk_ids, scores, weights, activation=activation).detach()


# The layer's arguments, and what SGLang's `triton` runner computes between the two projections.
LAYER_OPTIONS = {
    "limit": ({"swiglu_limit": 0.5}, ms.Activation(limit=0.5)),
    "scaling": ({"routed_scaling_factor": 2.5}, SWIGLU),
    "biases": ({"with_bias": True}, SWIGLU),
    "gelu": ({"activation": "gelu"}, ms.Activation("gelu")),
    "gelu_tanh": ({"activation": "gelu_tanh"}, ms.Activation("gelu_tanh")),
    "swiglustep": ({"gemm1_clamp_limit": 0.5}, ms.Activation("swiglustep", 0.5)),
    "swigluoai": (
        {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
        ms.Activation("silu", 0.5, alpha=1.7, beta=1.0),
    ),
    "situ": (
        {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 2.0},
        ms.Activation("situ", gate_cap=0.5, up_cap=2.0),
    ),
    "top-k 22": ({"experts": 32, "top_k": 22, "size": 64}, SWIGLU),
    "relu2": ({"activation": "relu2", "is_gated": False}, ms.Activation("relu2")),
}


@pytest.mark.parametrize("name", LAYER_OPTIONS)
def test_layer_options_are_honoured(name):
    options, activation = LAYER_OPTIONS[name]
    layer = bare_layer(**options)
    x, routes = random_batch(layer, 20)
    assert_rows_match(layer(x, routes), expected_output(layer, x, routes, activation))


@pytest.mark.parametrize("deterministic", [True, False])
def test_deterministic_inference_makes_a_row_independent_of_its_batch(deterministic):
    configure(enable_deterministic_inference=deterministic)
    layer = bare_layer(params_dtype=torch.float32)
    x, routes = random_batch(layer, 40)
    rows = zip(*(tensor.split(1) for tensor in (x, *routes)), strict=True)
    alone = torch.cat([layer(row, StandardTopKOutput(*route)) for row, *route in rows])
    assert torch.equal(alone, layer(x, routes)) == deterministic


def test_routes_of_other_ranks_and_empty_batches_add_nothing():
    layer = bare_layer()
    x, routes = random_batch(layer, 6)
    routes.topk_weights[:, 1] = 0
    expected = expected_output(layer, x, routes)
    routes.topk_ids[:, 1] = routes.topk_ids[5] = -1
    routes.topk_weights[:, 1] = 1
    output = layer(x, routes)
    assert_rows_match(output[:5], expected[:5])
    assert not output[5].any()
    assert layer(*random_batch(layer, 0)).shape == (0, 256)


def test_a_batch_above_the_layers_limit_is_split():
    layer = bare_layer(size=16)
    x, routes = random_batch(layer, MAX_TOKENS + 3)
    ends = StandardTopKOutput(*(tensor[-6:] for tensor in routes))
    assert_rows_match(layer(x, routes)[-6:], expected_output(layer, x[-6:], ends))


def test_rewritten_and_replaced_weights_are_served():
    layer = bare_layer()
    x, routes = random_batch(layer, 20)
    before = layer(x, routes)
    layer.w2_weight.mul_(2)
    assert torch.equal(layer(x, routes), 2 * before)
    layer.w2_weight = torch.nn.Parameter(2 * layer.w2_weight, requires_grad=False)
    assert torch.equal(layer(x, routes), 4 * before)


def test_torch_compile_keeps_our_experts_at_batch_one():
    """There SGLang swaps in experts of its own, which know nothing of the scaling factor."""
    layer = bare_layer(routed_scaling_factor=2.5)
    x, routes = random_batch(layer, 1)
    expected = layer(x, routes)
    layer.quant_method.enter_torch_compile(num_tokens=1)
    with torch.compiler.set_stance("default"):
        assert torch.equal(torch.compile(layer, backend="eager")(x, routes), expected)


REFUSED_LAYERS = {
    "biases": {"with_bias": True, "quant_config": W8A8Fp8Config(True)},
    "activation is mish": {"activation": "mish"},
    "relu2 with gemm1_clamp_limit": {"activation": "relu2", "gemm1_clamp_limit": 7.0},
    "silu with swiglu_limit": {"gemm1_clamp_limit": 7.0, "swiglu_limit": 10},
    "interleaved": {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 7.0, "quant_config": BLOCK_FP8},
    "silu without a gate": {"is_gated": False},
    "relu2 with a gate": {"activation": "relu2"},
    "swiglu_limit": {"activation": "gelu", "swiglu_limit": 10},
    "scaling factor": {"routed_scaling_factor": 2.5, "apply_router_weight_on_input": True},
    "output apart": {"no_combine": True, "inplace": False},
    "top_k": {"experts": 64, "top_k": 33},
    "W8A8Int8MoEMethod": {"quant_config": W8A8Int8Config({})},
}


@pytest.mark.parametrize("cause", REFUSED_LAYERS)
def test_a_layer_is_refused_or_left_to_sglang(cause, monkeypatch, caplog):
    with pytest.raises(UnsupportedError, match=f"layers.0.mlp.experts: .*{cause}.*FALLBACK=engine"):
        bare_layer(**REFUSED_LAYERS[cause])
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    assert_is_sglangs(bare_layer(**REFUSED_LAYERS[cause]))
    assert "leaves model.layers.0.mlp.experts to SGLang" in caplog.text


def assert_is_sglangs(layer):
    assert layer.quant_method.apply.__module__.startswith("sglang.")
    assert layer.runner.fused_func.__name__ == "fused_experts_none_to_triton"


def test_a_layer_that_changes_while_loading_is_refused_or_given_back(monkeypatch):
    model = torch.nn.ModuleDict({"experts": bare_layer()})
    model.experts.quant_method.w13_swiglu_interleaved = True
    with pytest.raises(UnsupportedError, match="unset SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED"):
        finish(model, draft=False)
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    finish(model, draft=False)
    assert_is_sglangs(model.experts)


def test_a_model_that_puts_its_own_kernel_in_our_place_is_refused():
    """ERNIE 5.5's low-latency plugin does so."""
    model = torch.nn.ModuleDict({"experts": bare_layer()})
    model.experts.quant_method.apply = lambda layer, dispatch_output: dispatch_output
    with pytest.raises(UnsupportedError, match="has put a kernel of its own in our place"):
        finish(model, draft=False)


def test_a_scale_block_across_gate_and_up_is_refused(monkeypatch):
    """Ling 3 asks for that layout. At this width its scales have the very shape of ours."""
    monkeypatch.setattr(fp8, "_is_cuda", True)
    with pytest.raises(UnsupportedError, match=r"shard of 96 columns; raise --ep-size"):
        bare_layer(size=96, quant_config=BLOCK_FP8, allow_fp8_blockwise_tail=True)


@pytest.mark.parametrize(("backend", "block"), [("metashuffle", [64, 64]), ("triton", [64, 128])])
def test_split_scale_blocks_are_made_square_for_us_alone(backend, block):
    configure(moe_runner_backend=backend)
    groups = dict.fromkeys(("tp_group", "attn_tp_group", "moe_tp_group"))
    with runtime_context.get_parallel().override(
        tp_size=4, attn_tp_size=4, moe_tp_size=4, **groups
    ):
        assert bare_layer(quant_config=BLOCK_FP8).quant_method.weight_block_size == block


def test_a_model_that_calls_sglangs_kernel_itself_is_refused(tmp_path):
    """The first DeepSeek MoE does so."""
    fields = {"architectures": ["DeepseekForCausalLM"], "moe_layer_freq": 1}
    write_config(DEEPSEEK, tmp_path, **fields)
    with pytest.raises(UnsupportedError, match="DeepseekForCausalLM: it builds no experts from"):
        Loaded.load(DEEPSEEK, tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    "options",
    [
        {"moe_a2a_backend": "mooncake"},
        {"enable_nvidia_megakernel": True},
        {"cpu_offload_gb": 1},
        {"dwdp_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_is_refused_before_any_process_starts(options):
    flag = next(iter(options)).replace("_", "-")
    with pytest.raises(UnsupportedError, match=f"drop --{flag}"):
        server_args(**options)


def test_another_format_is_refused_or_left_to_auto(tmp_path, monkeypatch):
    write_config(QWEN3, tmp_path, quantization_config={"quant_method": "w4afp8"})
    with pytest.raises(UnsupportedError, match="in the format w4afp8"):
        server_args(tmp_path)
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    assert resolved_view(server_args(tmp_path)).moe_runner_backend == "auto"


def test_a_model_with_kernels_of_its_own_is_refused_before_any_process_starts(tmp_path):
    write_config(QWEN3, tmp_path, architectures=["BeamForCausalLM"], layer_types=["full_attention"])
    with pytest.raises(UnsupportedError, match="BeamForCausalLM can run its experts on a kernel"):
        server_args(tmp_path)


def test_another_version_is_refused_or_left_to_auto_in_the_workers_too(monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(UnsupportedError, match=r"1.1.0 is not supported; install sglang==1.0"):
        server_args()
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    sglang_blocks.publish(pickle.loads(pickle.dumps(server_args())))
    assert_is_sglangs(bare_layer())


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_those_who_do_not_select_us_see_no_change(backend):
    arguments = configure(moe_runner_backend=backend, cpu_offload_gb=1)
    assert resolved_view(arguments).moe_runner_backend == backend
    for options in ({}, REFUSED_LAYERS["activation is mish"]):
        layer = bare_layer(**options)
        assert_is_sglangs(layer)
        assert not hasattr(layer, "metashuffle")
