"""Bad input is refused with a message that names the argument and its value."""

import os
import subprocess
import sys

import pytest
import torch
from cases import DEVICE, FP8, make_layer, randn, random_weights

import metashuffle_kernels as ms
from metashuffle_kernels import settings, support

W, W8 = random_weights(4, 64, 32, "fp32"), random_weights(4, 64, 32, "fp8-channel")
X, LOGITS, TOP2 = randn(3, 64), randn(3, 4), ms.Routing(2)
IDS, SIZES = LOGITS[:, :2].int(), torch.ones(4, dtype=torch.int32, device=DEVICE)
BUFFER = randn(1000, 64)


def moe(x=X, logits=LOGITS, weights=W, routing=TOP2, **options):
    return ms.moe(x, logits, weights, routing, **{"provider": "torch", **options})


def call(x=X, **options):
    return make_layer(W, TOP2, "fp32", 3)(x, LOGITS, **options)


def fp8_weights(**changes):
    scales = {"w13_scale": W8.w13_scale, "w2_scale": W8.w2_scale}
    return ms.ExpertWeights(W8.w13, W8.w2, **scales | changes)


def gemm(x=X, w=W.w13.flatten(0, 1), sizes=SIZES, **options):  # noqa: B008
    return ms.ops.grouped_gemm(x, w, sizes, **options)


BAD_VALUES = {
    "top_k must be from 1 to 32, got 33": lambda: ms.Routing(33),
    "top_k must be from 1 to 4, got 5": lambda: moe(routing=ms.Routing(5)),
    "top_groups must be from 1 to 2, got 3": lambda: ms.Routing(1, groups=2, top_groups=3),
    "groups must divide the 4 experts": lambda: moe(routing=ms.Routing(1, groups=3)),
    "top_k must be from 1 to 2, got 3": lambda: moe(routing=ms.Routing(3, groups=2)),
    "groups must be at most 2": lambda: moe(
        routing=ms.Routing(1, groups=4), correction_bias=randn(4)
    ),
    "scaling_factor must be positive, got nan": lambda: ms.Routing(1, scaling_factor=torch.nan),
    r"correction_bias must have shape \[4\]": lambda: moe(correction_bias=randn(5)),
    r"w2_bias must have shape \[4, 64\]": lambda: ms.ExpertWeights(W.w13, W.w2, w2_bias=randn(64)),
    "'relu2' has no gate": lambda: ms.Activation("relu2", limit=7),
    "scoring.*'tanh'": lambda: ms.Routing(1, "tanh"),
    "limit must be positive.*-1": lambda: ms.Activation(limit=-1),
    r"w13.*\[4, 64, 64\], got \[4, 32, 64\]": lambda: ms.ExpertWeights(W.w13[:, :32], W.w2),
    "w13 is used in place.*contiguous": lambda: ms.ExpertWeights(W.w13.mT, W.w2),
    "1024, got 1025": lambda: random_weights(1025, 2, 2, "fp32"),
    "w13_scale goes with": lambda: ms.ExpertWeights(W.w13, W.w2, W8.w13_scale),
    "need both": lambda: fp8_weights(w2_scale=None),
    r"\[4, 64, 1\] and \[4\]; expected": lambda: fp8_weights(w2_scale=W8.w2_scale[:, 0, 0]),
    "block_shape.*got 48": lambda: fp8_weights(block_shape=(48, 128)),
    "input_scale must hold one value": lambda: fp8_weights(input_scale=randn(4)),
    "FP8 weights need dtype": lambda: ms.MoELayer(W8, TOP2),
    r"x must have shape \[T, 64\], got \[1, 3, 64\]": lambda: moe(X[None]),
    r"router_logits must have shape \[3, 4\], got \[3, 3\]": lambda: moe(logits=LOGITS[:, :3]),
    "x is on meta": lambda: moe(X.to("meta")),
    "provider must be one of.*'cutlass'": lambda: moe(provider="cutlass"),
    r"shared_expert.w2 must have shape \[1, 64, F\]": lambda: moe(shared_expert=W),
    "4 tokens, over the limit of 3": lambda: call(randn(4, 64)),
    "1048577 tokens": lambda: moe(X[:1].expand(1048577, 64)),
    "out must be contiguous": lambda: call(out=randn(64, 3).T),
    "out overlaps x": lambda: call(BUFFER[:3], out=BUFFER[1:4]),
    "workspace overlaps out": lambda: call(out=BUFFER[:3], workspace=BUFFER),
    "workspace has 16 bytes": lambda: call(workspace=randn(4)),
    "go with FP8 weights": lambda: call(X.to(FP8), x_scale=randn(3, 1)),
    r"topk_weights must have shape \[3, 2\]": lambda: ms.experts(
        X, IDS, LOGITS, W, provider="torch"
    ),
    "expert_index_end must be from 2 to 4, got 1": lambda: ms.ops.index_shuffling(LOGITS, 2, 1),
    "w must hold 3 matrices": lambda: gemm(sizes=SIZES[:3]),
    "pass both or neither": lambda: gemm(_output_tensor=X),
}
BAD_TYPES = {
    "top_k must be an int, got 2.0": lambda: ms.Routing(2.0),
    "renormalize must be of type bool": lambda: ms.Routing(2, "softmax", "yes"),
    "w2 must have dtype.*got torch.int8": lambda: ms.ExpertWeights(W.w13, W.w2.to(torch.int8)),
    "w2_scale must have dtype torch.float32": lambda: fp8_weights(w2_scale=W8.w2_scale.half()),
    "x must have dtype torch.float32, got torch.float16": lambda: moe(X.half()),
    "weights must be of type ExpertWeights": lambda: moe(weights=(W.w13, W.w2)),
    "activation must be of type Activation, got str": lambda: moe(activation="silu"),
    "expert_map must have dtype torch.int32": lambda: moe(expert_map=SIZES.long()),
    "padding_mask must have dtype torch.bool": lambda: call(padding_mask=SIZES[:3]),
    "topk_ids must have dtype": lambda: ms.experts(X, LOGITS, LOGITS, W),
    "m_sizes must have dtype": lambda: gemm(sizes=SIZES.float()),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_arguments(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError, match=message):
        (BAD_VALUES | BAD_TYPES)[message]()


def test_bad_settings(monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "fastest")
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "1")
    with pytest.raises(ValueError, match=r"METASHUFFLE_PROVIDER.*'fastest'"):
        ms.MoELayer(W, TOP2)
    with pytest.raises(ValueError, match=r"METASHUFFLE_FALLBACK must be one of 'engine'"):
        settings.fallback_to_engine()


def test_support_is_answered_without_weights():
    layer = {"experts": 8, "top_k": 2, "hidden": 64, "width": 64, "device": DEVICE}
    layer |= {"dtype": torch.bfloat16, "weight_dtype": torch.bfloat16}
    assert support.refusal(**layer) is None
    assert "2048" in support.refusal(**layer | {"experts": 2048})
    assert "'mish'" in support.refusal(**layer | {"activation": "mish"})
    assert "uint8" in support.refusal(**layer | {"weight_dtype": torch.uint8})


def test_support_is_answered_for_an_activation_with_all_its_options():
    layer = {"experts": 8, "top_k": 2, "hidden": 1024, "width": 1024, "device": DEVICE}
    layer |= {"dtype": torch.bfloat16, "weight_dtype": torch.bfloat16}
    situ = ms.Activation("situ", gate_cap=4.0)
    assert support.refusal(**layer, activation=situ) is None
    assert "needs a gate_cap" in support.refusal(**layer, activation="situ")
    assert "put it in the Activation" in support.refusal(**layer, activation=situ, limit=7.0)


def test_weights_that_a_host_will_quantise_are_judged_in_their_format():
    layer = {"experts": 8, "top_k": 2, "hidden": 64, "width": 64, "device": DEVICE, "format": "fp8"}
    assert support.refusal(**layer, dtype=torch.bfloat16, weight_dtype=torch.bfloat16) is None
    assert "e5m2" in support.refusal(**layer, dtype=torch.bfloat16, weight_dtype=torch.float8_e5m2)


def test_cpu_tensors_outside_the_interpreter():
    """They go to torch without loading our kernels, and asking for the kernels names the fix."""
    program = """
import sys, torch, metashuffle_kernels as ms
weights = ms.ExpertWeights(torch.ones(1, 2, 1), torch.ones(1, 1, 1))
print(ms.MoELayer(weights, ms.Routing(1)).provider, "metashuffle_kernels.stages" in sys.modules)
ms.MoELayer(weights, ms.Routing(1), provider="triton")
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "torch False\n"
    assert "set TRITON_INTERPRET=1" in result.stderr
