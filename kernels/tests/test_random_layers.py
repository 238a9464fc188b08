"""Seeded layers of any shape, routing, precision and strides, against the float32 reference.

METASHUFFLE_TEST_SEEDS sets how many. A failure names its seed, and prints the layer.
"""

import os
import random
from dataclasses import replace

import pytest
import torch
from cases import (
    DEVICE,
    PRECISIONS,
    dtype_of,
    make_layer,
    poisoned,
    randn,
    random_weights,
    reference_experts,
    reference_routes,
)
from tolerances import TOLERANCE, assert_gain_close

import metashuffle_kernels as ms

ON_GPU = DEVICE == "cuda"
SEEDS = int(os.environ.get("METASHUFFLE_TEST_SEEDS", 200 if ON_GPU else 16))


def draw_size(rng, most):
    """Small sizes are as likely as large ones, and most are aligned as in real models."""
    size = round(48 * (most / 48) ** rng.random())
    return size + -size % rng.choice([1, 16, 64, 128, 128])


def draw_routing(rng, experts):
    groups = rng.choice(
        [n for n in (1, 1, 2, 3, 8) if experts % n == 0 and experts >= 2 * n] or [1]
    )
    top_groups = rng.randint(1, groups)
    return ms.Routing(
        rng.randint(1, min(experts // groups * top_groups, 16 if ON_GPU else 4)),
        rng.choice(["softmax", "sigmoid"]),
        renormalize=rng.random() < 0.5,
        weight_on_input=rng.random() < 0.25,
        groups=groups,
        top_groups=top_groups,
        scaling_factor=rng.choice([1, 1, 2.5]),
    )


def with_gaps(tensor):
    """The same values, in rows that lie 16 elements apart."""
    *outer, columns = tensor.shape
    return tensor.new_empty(*outer, columns + 16)[..., :columns].copy_(tensor)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_layer(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    precision = rng.choice([*PRECISIONS, "bf16", "fp8-block", "fp8-block64", "fp8-block32"])
    hidden, width = (draw_size(rng, most) for most in ((5000, 2500) if ON_GPU else (160, 160)))
    experts = rng.choice([1, 2, 6, 8, 24] + [60, 160] * (ON_GPU and hidden * width < 2**20))
    elsewhere = rng.choice([0, 0, experts])
    routing = draw_routing(rng, experts + elsewhere)
    activation = ms.Activation(rng.choice(["silu", "silu", "silu", "gelu", "gelu_tanh", "relu2"]))
    weights = random_weights(
        experts, hidden, width, precision, activation.gated, rng.random() < 0.2
    )
    if strided := rng.random() < 0.25:
        weights = replace(weights, w13=with_gaps(weights.w13), w2=with_gaps(weights.w2))
    bias = randn(experts + elsewhere) * 0.2 if rng.random() < 0.3 else None
    local = torch.randperm(experts + elsewhere, device=DEVICE).int()
    local = local.where(local < experts, -1) if elsewhere else local.sort().values
    sizes = sorted(round((5000 if ON_GPU else 24) ** rng.random()) for _ in range(2 + 2 * ON_GPU))
    print(precision, experts, elsewhere, hidden, width, routing, activation, strided, sizes)

    options = {"activation": activation, "correction_bias": bias, "router_dtype": torch.float32}
    options["expert_map"] = local if elsewhere else None
    layer = make_layer(weights, routing, precision, sizes[-1], **options)
    for tokens in sizes:
        x, logits = randn(tokens, hidden, dtype=dtype_of(precision)), randn(tokens, len(local))
        logits += randn(len(local)) * rng.choice([0, 2])  # some experts are favourites
        ids, scores = reference_routes(logits, routing, bias)
        want = reference_experts(
            x, local[ids], scores, weights, routing.weight_on_input, activation
        )
        got = layer(with_gaps(x) if strided else x, logits, **poisoned(layer, x)).float()
        # Float16 cannot hold the digits of a tiny row, so no row counts as much below the average.
        lengths = want.norm(dim=1)
        errors = (got - want).norm(dim=1) / lengths.clamp(min=lengths.mean() / 10 + 1e-30)
        worst, mean, _ = TOLERANCE[precision.split("-")[0]]
        assert errors.max() < 1.5 * worst
        assert errors.mean() < 1.5 * mean
        assert_gain_close(got, want, precision, slack=1.5)
        assert (got[(local[ids] < 0).all(dim=1)] == 0).all()
