"""A trained model's weights and activations go through our kernels and match Transformers."""

import os

import granite
import pytest
import torch
from safetensors.torch import load_file

import metashuffle_kernels as ms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAST_LAYER = 23

# The largest error of a row, relative to its length. Transformers runs in float32 and we in BF16,
# which rounds the activation, each route's result and the output to 8 bits.
TOLERANCE = 0.01


@pytest.fixture(scope="module")
def recorded():
    return granite.record([0, granite.SLICE_LAYER, LAST_LAYER])


def assert_matches(case, rows):
    x, logits, expected = (case[name][rows].to(DEVICE) for name in ("x", "logits", "expected"))
    weights = ms.ExpertWeights(case["w13"].to(DEVICE), case["w2"].to(DEVICE))
    routing = ms.Routing(int(case["top_k"]), scoring="softmax", renormalize=True)
    output = ms.moe(x, logits, weights, routing, provider="triton")
    errors = (output.float() - expected).norm(dim=1) / expected.norm(dim=1)
    print(f"{len(x)} tokens on {DEVICE}: largest row error {errors.max():.4f}")
    assert errors.max() < TOLERANCE


def test_whole_layer_at_prefill(recorded):
    assert_matches(granite.layer_case(*recorded[granite.SLICE_LAYER]), slice(12))


@pytest.mark.parametrize("layer", [0, LAST_LAYER])
def test_slice_at_decode(layer, recorded):
    assert_matches(granite.slice_case(*recorded[layer]), slice(1))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 16, 64, 2048])
def test_slice_on_the_gpu(tokens, request):
    """Needs no download if METASHUFFLE_GRANITE_SLICE names a file that granite.py wrote."""
    if path := os.environ.get("METASHUFFLE_GRANITE_SLICE"):
        case = load_file(path)
    else:
        case = granite.slice_case(*request.getfixturevalue("recorded")[granite.SLICE_LAYER])
    assert_matches(case, torch.arange(tokens) % len(case["x"]))
