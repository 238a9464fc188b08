"""Activations with parameters, square-root-softplus scores, and top-k up to 32."""

import math

import pytest
import torch
import triton
import triton.language as tl
from cases import (
    DEVICE,
    assert_rows_close,
    dtype_of,
    make_layer,
    on_gpu,
    poisoned,
    randn,
    random_weights,
)

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_kernels.layer import BoundLayer
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Batch, Parameters, Spec
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.activation import activate, as_nonlinearity
from metashuffle_kernels.stages.route.shuffle import select
from metashuffle_kernels.stages.route.top_k import as_router
from metashuffle_kernels.tuning import choose_shuffling

# The bounds are low enough for projections of unit variance to reach them.
ACTIVATIONS = {
    "gpt-oss": ms.Activation("silu", limit=1.0, alpha=1.702, beta=1.0),
    "swiglustep": ms.Activation("swiglustep", limit=1.0),
    "situ": ms.Activation("situ", gate_cap=0.7, up_cap=2.0),
}
RELU2 = ms.Activation("relu2")
NEMOTRON = ms.Routing(22, "sigmoid", True, scaling_factor=5.0)


def assert_path_right(path, precision, sizes, routing, activation, bias=None):
    tokens, experts, hidden, width = sizes
    dtype = dtype_of(precision)
    weights = random_weights(experts, hidden, width, precision, activation.gated, biased=True)
    spec = Spec(
        routing, dtype, activation, max_tokens=tokens, provider="triton", force=f"path={path}"
    )
    layer = BoundLayer(spec, Parameters(weights, correction_bias=bias), torch.float32)
    x, logits = randn(tokens, hidden, dtype=dtype), randn(tokens, experts)
    want = reference.moe(x, logits, weights, routing, activation, bias)
    assert_rows_close(layer(x, logits, **poisoned(layer, x)), want, precision)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    ("path", "precision"), [("few_tokens", "bf16"), ("grouped", "fp8-channel")]
)
def test_activation_in_a_layer(path, precision, name):
    assert_path_right(path, precision, (2, 4, 128, 80), ms.Routing(2), ACTIVATIONS[name])


@triton.jit
def _activate_kernel(gate, up, out, rule, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, activate(tl.load(gate + at), tl.load(up + at), rule))


@pytest.mark.parametrize(
    "activation",
    [*ACTIVATIONS.values(), ms.Activation("situ", gate_cap=4), ms.Activation(alpha=0.5, beta=-2)],
    ids=[*ACTIVATIONS, "situ without up_cap", "silu without a limit"],
)
def test_activation_keeps_its_digits_at_every_size(activation):
    sizes = torch.cat([torch.logspace(-8, 1.5, 60), torch.tensor([0, 1e4, 1e18, math.nan])])
    values = torch.cat([sizes, -sizes]).to(DEVICE)
    pairs = torch.cartesian_prod(values, values)
    gate, up = pairs.T.contiguous()
    got = torch.empty_like(up)
    _activate_kernel[(1,)](gate, up, got, as_nonlinearity(activation), len(got), num_warps=16)
    want = reference.activate(pairs.double(), activation)[:, 0].float()
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gelu", {"alpha": 1.702}, "alpha does not go with 'gelu', which takes limit"),
        ("relu2", {"beta": 1.0}, "beta does not go with 'relu2', which takes no options"),
        ("silu", {"up_cap": 25.0}, "up_cap does not go with 'silu'"),
        ("swiglustep", {"limit": 7.0, "beta": 1.0}, "beta does not go with 'swiglustep'"),
        ("situ", {"beta": 4.0}, "beta does not go with 'situ', which takes gate_cap, up_cap"),
        ("situ", {"gate_cap": 4.0, "limit": 7.0}, "limit does not go with 'situ'"),
        ("situ", {"up_cap": 25.0}, "'situ' needs a gate_cap"),
        ("swiglustep", {}, "'swiglustep' needs a limit"),
        ("situ", {"gate_cap": 4.0, "up_cap": -1.0}, "up_cap must be positive, got -1.0"),
        ("situ", {"gate_cap": math.inf}, "gate_cap must be finite, got inf"),
        ("silu", {"alpha": 0}, "alpha must be positive, got 0"),
        ("silu", {"beta": math.nan}, "beta must be finite, got nan"),
    ],
)
def test_a_wrong_option_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        ms.Activation(name, **options)


@pytest.mark.parametrize(
    "activation", [*ACTIVATIONS.values(), ms.Activation(alpha=2), ms.Activation(beta=1)], ids=str
)
def test_fbgemm_refuses_all_but_plain_swiglu(activation):
    weights = random_weights(1, 1024, 1024, "bf16")
    with pytest.raises(ValueError, match="need SwiGLU without a limit, alpha or beta;"):
        make_layer(weights, ms.Routing(1), "bf16", 1, "fbgemm", activation=activation)


def assert_routes_right(logits, routing, bias):
    (tokens, experts), batch = logits.shape, Batch(logits, logits)
    routes = Scratch(logits.device).routes(tokens, routing.top_k)
    router = as_router(routing, experts, range(experts), batch, bias)
    how = choose_shuffling(tokens, experts, experts, routing.top_k)
    launch.run([select(router, batch, routes, None, how)])
    ids, weights = reference.route(logits, routing, bias)
    assert torch.equal(routes.ids.long(), ids)
    torch.testing.assert_close(routes.weights, weights, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    ("biased", "renormalize", "groups"), [(False, False, 1), (False, True, 1), (True, True, 4)]
)
def test_sqrtsoftplus_scores_any_logit(biased, renormalize, groups):
    logits = randn(12, 24) * 3
    logits[1:6] += torch.tensor([-70, -25, -8, 20, 100], device=DEVICE)[:, None]
    logits[6, [3, 7, 20]] = torch.tensor([math.inf, 3e38, 1e30], device=DEVICE)
    logits[7, 2:], logits[8, 2:] = math.nan, -math.inf
    logits[9], logits[10] = math.nan, -1e30
    options = {"groups": groups, "top_groups": min(groups, 2), "scaling_factor": 1.5}
    routing = ms.Routing(6, "sqrtsoftplus", renormalize, **options)
    assert_routes_right(logits, routing, randn(24) if biased else None)


@pytest.mark.parametrize("path", ["few_tokens", "grouped"])
def test_top_22_without_a_gate(path):
    assert_path_right(path, "bf16", (2, 512, 16, 16), NEMOTRON, RELU2, randn(512) / 10)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"), [(1, 512, 22), (9, 1024, 32), (70, 32, 32)]
)
def test_index_shuffling_lists_up_to_32_routes_a_token(tokens, experts, top_k):
    scores = randn(tokens, experts, dtype=torch.bfloat16)
    ids, routes = reference.route(scores, ms.Routing(top_k))[0].flatten().sort(stable=True)
    counts, listed_experts, listed_tokens = ms.ops.index_shuffling(scores, top_k=top_k)
    assert counts.tolist() == [*ids.bincount(minlength=experts).tolist(), tokens, len(ids)]
    assert torch.equal(listed_experts.long(), ids)
    assert torch.equal(listed_tokens.long(), routes // top_k)


@pytest.mark.parametrize(
    ("path", "precision", "sizes", "routing", "activation"),
    on_gpu(
        ("pipelined", "bf16", (300, 512, 256, 128), NEMOTRON, RELU2),
        ("pipelined", "fp8-block", (300, 1024, 256, 128), ms.Routing(32), ACTIVATIONS["gpt-oss"]),
        (
            "pipelined",
            "bf16",
            (300, 256, 256, 128),
            ms.Routing(6, "sqrtsoftplus"),
            ACTIVATIONS["situ"],
        ),
    ),
)
def test_larger_layers(path, precision, sizes, routing, activation):
    assert_path_right(path, precision, sizes, routing, activation)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_options_reach_the_kernels_under_torch_compile(name):
    weights, bias = random_weights(4, 32, 32, "fp16"), randn(4)
    routing, activation = ms.Routing(2, "sqrtsoftplus", True), ACTIVATIONS[name]
    layer = make_layer(weights, routing, "fp16", 2, activation=activation, correction_bias=bias)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, logits = randn(2, 32, dtype=torch.float16), randn(2, 4)
    want = reference.moe(x, logits, weights, routing, activation, bias)
    assert_rows_close(compiled(x, logits), want, "fp16")
