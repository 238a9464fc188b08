"""INT4 whose groups are scattered over the row, as GPTQ's act-order leaves them."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cases import (
    DEVICE,
    assert_rows_close,
    dtype_of,
    make_layer,
    on_gpu,
    randn,
    random_4bit,
    reference_moe,
    run_experts,
    run_moe,
)
from test_compilation import HOPPER_SHARED_BYTES

import metashuffle_kernels as ms

TOP2 = ms.Routing(2, renormalize=True)
every_provider = pytest.mark.parametrize("provider", ["triton", "torch"])


def in_floats(weights):
    """Worked out group by group, with none of the format's code."""
    matrices = []
    for name in ("w13", "w2"):
        packed, scale, zero, g_idx = (
            getattr(weights, name + suffix) for suffix in ("", "_scale", "_zero", "_g_idx")
        )
        codes = torch.stack((packed % 16, packed // 16), dim=-1).flatten(2).float()
        zero = torch.full_like(scale, 8) if zero is None else zero
        terms = (
            (codes - zero[..., group, None]) * scale[..., group, None] * (g_idx == group)[:, None]
            for group in range(scale.shape[2])
        )
        matrices.append(sum(terms))
    return ms.ExpertWeights(*matrices, w13_bias=weights.w13_bias, w2_bias=weights.w2_bias)


@every_provider
@pytest.mark.parametrize("tokens", [1, 13, *on_gpu(400)])
@pytest.mark.parametrize(("scheme", "precision"), [("int4-32z", "bf16"), ("int4-32", "fp16")])
def test_each_column_has_its_groups_scale_and_zero(scheme, precision, tokens, provider):
    weights = scattered(random_4bit(4, 160, 96, scheme, biased=True))
    x, logits = randn(tokens, 160, dtype=dtype_of(precision)), randn(tokens, 4)
    got = run_moe(x, logits, weights, TOP2, precision, provider=provider)
    assert_rows_close(got, reference_moe(x, logits, in_floats(weights), TOP2), precision)


def scattered(weights):
    """Each expert gets an order of its own."""
    indices = {}
    for name in ("w13", "w2"):
        experts, _, groups = getattr(weights, f"{name}_scale").shape
        indices[f"{name}_g_idx"] = (randn(experts, groups * 32).argsort() // 32).int()
    return replace(weights, format="int4_act_order", **indices)


@every_provider
@pytest.mark.parametrize("tokens", [1, 13])
def test_ranks_with_columns_of_every_group_add_up(tokens, provider):
    """Half of 256 hidden values of ½ meet 3 · 1, and half meet 3 · 3."""

    def full(value, *shape, dtype=torch.uint8):
        return torch.full(shape, value, dtype=dtype, device=DEVICE)

    # Gate 32 and up 1/64, from 32 inputs of 1 and codes 1 above their zero.
    w13_scale = full(1, 1, 256, 1, dtype=torch.bfloat16)
    w13_scale[:, 128:] = 2.0**-11
    w2_scale = full(1, 1, 32, 2, dtype=torch.bfloat16)
    w2_scale[..., 1] = 3
    x, ids = full(1, tokens, 32, dtype=torch.bfloat16), full(0, tokens, 1, dtype=torch.int32)
    total = 0
    for g_idx in (torch.arange(256, device=DEVICE)[None] % 2).int().chunk(2, dim=1):
        weights = ms.ExpertWeights.from_4bit(
            *("int4_act_order", full(0x99, 1, 256, 16), full(0xBB, 1, 32, 64), w13_scale, w2_scale),
            w13_g_idx=full(0, 1, 32, dtype=torch.int32),
            w2_g_idx=g_idx,
        )
        total += run_experts(x, ids, ids + 1.0, weights, "bf16", provider=provider)
    assert total.unique().tolist() == [768]


def test_uneven_shards_that_are_views_add_up():
    whole = scattered(random_4bit(4, 64, 96, "int4-32z"))
    x, logits, total = randn(5, 64, dtype=torch.bfloat16), randn(5, 4), 0
    for first, last in ((0, 40), (40, 96)):
        cuts = {
            name: getattr(whole, name).unflatten(1, (2, -1))[:, :, first:last].flatten(1, 2)
            for name in ("w13", "w13_scale", "w13_zero")
        }
        cuts["w2"] = whole.w2[..., first // 2 : last // 2]
        shard = replace(whole, **cuts, w2_g_idx=whole.w2_g_idx[:, first:last])
        total += run_moe(x, logits, shard, TOP2, "bf16").float()
    assert_rows_close(total, reference_moe(x, logits, in_floats(whole), TOP2), "bf16", slack=2)


def test_a_new_index_reaches_compiled_layers_and_not_copies():
    weights = scattered(random_4bit(4, 64, 64, "int4-32z"))
    x, logits = randn(1, 64, dtype=torch.bfloat16), randn(1, 4)
    layer = make_layer(weights, TOP2, "bf16", 1)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    before, copy = compiled(x, logits), pickle.loads(pickle.dumps(layer))
    weights.w2_g_idx.copy_(1 - weights.w2_g_idx)
    want = reference_moe(x, logits, in_floats(weights), TOP2)
    assert_rows_close(compiled(x, logits), want, "bf16")
    assert torch.equal(copy(x, logits), before)


def test_the_general_kernels_compile_for_hopper():
    command = [sys.executable, Path(__file__).with_name("compile_act_order.py")]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    names, shared = zip(*map(str.split, result.stdout.splitlines()), strict=True)
    assert {name for name in names if "gem" in name} == {"gemv_kernel", "_grouped_gemm_kernel"}
    assert max(map(int, shared)) <= HOPPER_SHARED_BYTES


BAD = {
    "w2_g_idx runs from 0 to 1, but w2_scale has groups 0 to 0.*all groups": lambda w: {
        "w2_scale": w.w2_scale[..., :1],
        "w2_zero": None,
    },
    "w13_g_idx runs from -1 to 2": lambda w: {"w13_g_idx": w.w13_g_idx - 1},
    "w13_g_idx must be of type Tensor": lambda w: {"w13_g_idx": None},
    r"w2_g_idx must have shape \[2, 64\]": lambda w: {"w2_g_idx": w.w2_g_idx[:, :32]},
    "w2_g_idx must have dtype torch.int32": lambda w: {"w2_g_idx": w.w2_g_idx.float()},
    "w2_g_idx .* needs stride 1": lambda w: {"w2_g_idx": w.w2_g_idx.T.contiguous().T},
    r"w2_zero must have shape \[2, 128, 2\]": lambda w: {"w2_zero": w.w2_zero[..., :1]},
    "w2_scale has no groups": lambda w: {"w2_scale": w.w2_scale[..., :0]},
    "w13_g_idx goes with another format": lambda w: {"format": "int4"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    weights = scattered(random_4bit(2, 128, 64, "int4-32z"))
    given = {k: v for k, v in vars(weights).items() if v is not None and k != "gated"}
    with pytest.raises((TypeError, ValueError), match=message):
        ms.ExpertWeights.from_4bit(**given | BAD[message](weights))
