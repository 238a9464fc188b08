"""Activations with parameters, square-root-softplus scores, and top-k up to 32."""

import math

import pytest
import torch
from cases import (
    DEVICE,
    assert_rows_close,
    dtype_of,
    forced_layer,
    on_gpu,
    poisoned,
    randn,
    random_weights,
)

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_kernels.layer import BoundLayer
from metashuffle_kernels.problem import Parameters, Spec

# The bounds are low enough for projections of unit variance to reach them.
ACTIVATIONS = {
    "gpt-oss": ms.Activation("silu", limit=1.0, alpha=1.702, beta=1.0),
    "swiglustep": ms.Activation("swiglustep", limit=1.0),
    "situ": ms.Activation("situ", gate_cap=0.7, up_cap=2.0),
}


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
