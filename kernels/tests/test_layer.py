"""The layer against a float32 reference, over precisions, routing rules and options."""

import pytest
import torch
from cases import (
    DEVICE,
    FP8,
    LLAMA4,
    PRECISIONS,
    assert_rows_close,
    capture,
    dtype_of,
    make_layer,
    on_gpu,
    poisoned,
    randn,
    random_weights,
    reference_experts,
    reference_moe,
    run_experts,
    run_moe,
    worst_row,
)

import metashuffle_kernels as ms

E, D, F = 4, 256, 256
TOP2 = ms.Routing(2, renormalize=True)
PROVIDERS = ["triton", "torch", *on_gpu("triton-portable")]


def inputs(tokens, precision, experts=E, hidden=D):
    dtype = dtype_of(precision)
    return randn(tokens, hidden, dtype=dtype), randn(tokens, experts, dtype=dtype)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    "precision",
    [*PRECISIONS, "fp32", "fp8-static", "fp8-block64x128", "fp8-block128x64", "fp8-block32"],
)
def test_precisions(precision, provider):
    weights, sizes = (
        random_weights(E, D, F, precision),
        [1, 13, 100, 1500][: 2 if DEVICE == "cpu" else 4],
    )
    layer = make_layer(weights, TOP2, precision, max(sizes), provider)
    for tokens in sizes:
        x, logits = inputs(tokens, precision)
        got = layer(x, logits, **poisoned(layer, x))
        assert_rows_close(got, reference_moe(x, logits, weights, TOP2), precision)


@pytest.mark.parametrize("provider", ["triton", "torch"])
@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(700)])
@pytest.mark.parametrize(
    "routing",
    [
        LLAMA4,
        ms.Routing(1),
        ms.Routing(3),
        ms.Routing(3, scoring="sigmoid", renormalize=True),
        ms.Routing(2, weight_on_input=True),
    ],
    ids=str,
)
def test_routing_rules(routing, tokens, provider):
    weights, (x, logits) = random_weights(6, 64, 64, "fp16"), inputs(tokens, "fp32", 6, 64)
    got = run_moe(x.half(), logits, weights, routing, "fp16", provider=provider)
    assert_rows_close(got, reference_moe(x.half(), logits, weights, routing), "fp16")


@pytest.mark.parametrize("provider", ["triton", "torch"])
@pytest.mark.parametrize(
    ("experts", "routing", "biased"),
    [
        (256, ms.Routing(8, "sigmoid", True, groups=8, top_groups=4, scaling_factor=2.5), True),
        (384, ms.Routing(8, "sigmoid", True, scaling_factor=2.827), True),
        (160, ms.Routing(6, groups=8, top_groups=3, scaling_factor=16), False),
        (15, ms.Routing(4, renormalize=True, groups=3, top_groups=2), True),
    ],
    ids=["deepseek-v3", "kimi-k2", "deepseek-v2", "uneven"],
)
def test_groups_correction_bias_and_scaling_factor(experts, routing, biased, provider):
    sizes = [1, 9] if DEVICE == "cpu" else [1, 9, 700]
    weights = random_weights(experts, 32, 32, "fp16")
    bias = randn(experts) * 0.2 if biased else None
    layer = make_layer(weights, routing, "fp16", max(sizes), provider, correction_bias=bias)
    for tokens in sizes:
        x, logits = inputs(tokens, "fp16", experts, 32)
        want = reference_moe(x, logits, weights, routing, bias=bias)
        assert_rows_close(layer(x, logits, **poisoned(layer, x)), want, "fp16")
        if biased:
            bias.normal_(std=0.2)  # it is read in place


@pytest.mark.parametrize("provider", ["triton", "torch"])
def test_nan_logits_rank_last_under_a_correction_bias(provider):
    routing = ms.Routing(2, "sigmoid", groups=4, top_groups=2)
    weights, (x, logits) = random_weights(12, 32, 32, "fp32"), inputs(3, "fp32", 12, 32)
    bias = randn(12) * 0.2
    logits[0, [0, 5]], logits[2] = torch.nan, torch.nan
    got = run_moe(x, logits, weights, routing, "fp32", correction_bias=bias, provider=provider)
    for row in (0, 1):
        bias_without = bias.masked_fill(logits[row].isnan(), -torch.inf)
        rows = (x[row, None], logits[row, None].nan_to_num())
        want = reference_moe(*rows, weights, routing, bias=bias_without)
        assert_rows_close(got[row, None], want, "fp32")
    assert (got[2] == 0).all()


@pytest.mark.parametrize("provider", ["triton", "torch"])
def test_masked_experts_that_a_correction_bias_picks_weigh_nothing(provider):
    weights, (x, logits) = random_weights(E, 32, 32, "fp32"), inputs(1, "fp32", E, 32)
    bias, logits[0, :2] = torch.tensor([2.0, 2, 0, 0], device=DEVICE), -torch.inf
    got = run_moe(x, logits, weights, TOP2, "fp32", correction_bias=bias, provider=provider)
    assert (got == 0).all()


@pytest.mark.parametrize("provider", ["triton", "torch"])
@pytest.mark.parametrize(
    ("activation", "precision", "biased", "routing"),
    [
        (ms.Activation("gelu"), "fp16", False, TOP2),
        (ms.Activation("gelu_tanh", limit=1.5), "fp16", True, TOP2),
        (ms.Activation("silu"), "fp8-channel", True, LLAMA4),
        (ms.Activation("relu2"), "fp16", True, LLAMA4),
        (ms.Activation("relu2"), "fp8-block", False, TOP2),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_activations_and_biases(activation, precision, biased, routing, provider):
    sizes, width = ([1, 13], 144) if DEVICE == "cpu" else ([1, 13, 200, 1500], 336)
    weights = random_weights(E, 128, width, precision, activation.gated, biased)
    layer = make_layer(weights, routing, precision, max(sizes), provider, activation=activation)
    for tokens in sizes:
        x, logits = inputs(tokens, precision, hidden=128)
        want = reference_moe(x, logits, weights, routing, activation)
        assert_rows_close(layer(x, logits, **poisoned(layer, x)), want, precision)


@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(1500)])
@pytest.mark.parametrize("precision", ["bf16", "fp8-channel"])
def test_llama4(precision, tokens):
    weights, (x, logits) = random_weights(E, D, F, precision), inputs(tokens, precision)
    got = run_moe(x, logits, weights, LLAMA4, precision)
    assert_rows_close(got, reference_moe(x, logits, weights, LLAMA4), precision)


@pytest.mark.parametrize("provider", ["triton", "torch"])
@pytest.mark.parametrize("tokens", [2, 13, *on_gpu(1500)])
@pytest.mark.parametrize("top_k", [1, 3])
def test_expert_map_and_padding_mask(top_k, tokens, provider):
    weights, (x, logits) = random_weights(2, 64, 64, "bf16"), inputs(tokens, "bf16", 4, 64)
    expert_map = torch.tensor([1, -1, -1, 0], dtype=torch.int32, device=DEVICE)
    layer = make_layer(weights, ms.Routing(top_k), "bf16", tokens, provider, expert_map=expert_map)
    mask = torch.arange(tokens, device=DEVICE) % 3 == 1
    scores, ids = logits.float().softmax(1).sort(dim=1, descending=True, stable=True)
    ids = expert_map[ids[:, :top_k]].masked_fill(mask[:, None], -1)
    want = reference_experts(x, ids, scores, weights)
    x[mask], logits[mask] = torch.nan, torch.nan
    assert_rows_close(layer(x, logits, padding_mask=mask, **poisoned(layer, x)), want, "bf16")


@pytest.mark.parametrize("provider", ["triton", "torch"])
@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(1500)])
@pytest.mark.parametrize(("precision", "groups"), [("fp8-channel", 1), ("fp8-block", 2)])
def test_input_that_is_already_fp8(precision, groups, tokens, provider):
    weights, logits = random_weights(E, D, F, precision), inputs(tokens, precision)[1]
    x = (randn(tokens, D) * 64).to(FP8)
    scale = (torch.rand(tokens, groups, device=DEVICE) + 0.2) / 64
    layer = make_layer(weights, TOP2, precision, tokens, provider)
    got = layer(x, logits, x_scale=scale, **poisoned(layer, x, torch.bfloat16))
    exact = x.float() * scale.repeat_interleave(D // groups, dim=1)
    assert_rows_close(got, reference_moe(exact, logits, weights, TOP2), precision)


@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(1500)])
def test_static_scales_clip_as_in_torch(tokens):
    weights, (x, logits) = random_weights(E, D, F, "fp8-static"), inputs(tokens, "fp8-static")
    x = x * 8
    want = run_moe(x, logits, weights, TOP2, "fp8-static", provider="torch").float()
    assert worst_row(want, reference_moe(x, logits, weights, TOP2)) > 0.3
    assert worst_row(run_moe(x, logits, weights, TOP2, "fp8-static"), want) < 0.05


@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(1500)])
@pytest.mark.parametrize("precision", ["bf16", "fp8-channel"])
def test_shared_expert(precision, tokens):
    weights, shared = random_weights(E, D, F, precision), random_weights(1, D, 128, precision)
    x, logits = inputs(tokens, precision)
    one = torch.ones(tokens, 1, device=DEVICE)
    want = reference_moe(x, logits, weights, LLAMA4) + reference_experts(
        x, one.long() - 1, one, shared
    )
    layer = make_layer(weights, LLAMA4, precision, tokens, shared_expert=shared)
    assert_rows_close(layer(x, logits, **poisoned(layer, x)), want, precision)
    assert_rows_close(layer(x, logits, out=x), want, precision)


@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(1500)])
def test_strided_and_misaligned_tensors(tokens):
    wide = random_weights(2 * E, 70, 67, "fp16")
    weights = ms.ExpertWeights(wide.w13[::2, 3:131, 1:65], wide.w2[::2, 2:66, 3:])
    x = randn(tokens, 131, dtype=torch.float16)[:, 1:129:2]
    ids = torch.randint(E, (2, tokens), device=DEVICE).T
    scores = torch.rand(2, tokens, device=DEVICE).half().T
    got = run_experts(x, ids, scores, weights, "fp16")
    assert_rows_close(got, reference_experts(x, ids, scores, weights), "fp16")


@pytest.mark.parametrize("tokens", [1, 5, *on_gpu(3000)])
def test_the_most_experts_and_slots(tokens):
    weights, routing = random_weights(1024, 16, 16, "fp32"), ms.Routing(16)
    x, logits = inputs(tokens, "fp32", 1024, 16)
    got = run_moe(x, logits, weights, routing, "fp32")
    assert_rows_close(got, reference_moe(x, logits, weights, routing), "fp32")


@pytest.mark.gpu
def test_the_most_tokens():
    weights, routing = random_weights(1024, 64, 64, "bf16"), ms.Routing(16, renormalize=True)
    x, logits = inputs(131072, "bf16", 1024, 64)
    assert_rows_close(
        ms.moe(x, logits, weights, routing), reference_moe(x, logits, weights, routing), "bf16"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 13, 1500])
@pytest.mark.parametrize("precision", ["bf16", "fp8-block"])
def test_graph_replays_with_new_routing(precision, tokens):
    weights, shared = random_weights(E, D, F, precision), random_weights(1, D, 128, precision)
    x, logits = inputs(tokens, precision)
    layer = make_layer(weights, TOP2, precision, 1500, shared_expert=shared)
    graph, out = capture(lambda: layer(x, logits))
    for _ in range(3):
        x.normal_()
        logits.normal_()
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, layer(x, logits))


def test_a_workspace_serves_every_smaller_batch():
    layer = make_layer(random_weights(E, D, F, "fp8-block"), TOP2, "fp8-block", 300)
    sizes = [layer.workspace_bytes(tokens) for tokens in range(301)]
    assert sizes == sorted(sizes)
    assert sizes[-1] > sizes[1]
