"""A batch of more than 131,072 tokens goes through the layer in pieces."""

import pytest
import torch
from cases import assert_rows_close, make_layer, poisoned, randn, random_weights, reference_moe

import metashuffle_kernels as ms
from metashuffle_kernels import prepared
from metashuffle_kernels.limits import MAX_TOKENS, PIECE_TOKENS

TOP2 = ms.Routing(2)


@pytest.mark.parametrize("provider", ["triton", "torch"])
def test_pieces_give_what_separate_calls_give(provider, monkeypatch):
    weights, shared = (random_weights(e, 64, 64, "fp16") for e in (4, 1))
    layer = make_layer(weights, TOP2, "fp16", 19, provider, shared_expert=shared)
    x, logits, mask = randn(19, 64, dtype=torch.float16), randn(19, 4), randn(19) > 1
    pieces = zip(x.split(9), logits.split(9), mask.split(9), strict=True)
    want = torch.cat([layer(*piece, padding_mask=padding) for *piece, padding in pieces])
    monkeypatch.setattr(prepared, "PIECE_TOKENS", 9)
    monkeypatch.setattr(layer._prepared.provider, "workspace_bytes", lambda _: size)
    size = type(layer._prepared.provider).workspace_bytes(layer._prepared.provider, 9)
    workspace = poisoned(layer, x)["workspace"]
    assert torch.equal(layer(x, logits, padding_mask=mask, out=x, workspace=workspace), want)


@pytest.mark.parametrize("provider", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_most_tokens(provider):
    weights = random_weights(4, 16, 16, "bf16")
    x, logits = (randn(MAX_TOKENS, n, dtype=torch.bfloat16) for n in (16, 4))
    layer = make_layer(weights, TOP2, "bf16", MAX_TOKENS, provider)
    got, some = layer(x, logits, **poisoned(layer, x)), slice(PIECE_TOKENS - 1, None, 1024)
    assert got.isfinite().all()
    assert_rows_close(got[some], reference_moe(x[some], logits[some], weights, TOP2), "bf16")


def test_the_workspace_stops_growing():
    layer = make_layer(random_weights(4, 64, 64, "bf16"), TOP2, "bf16", MAX_TOKENS)
    sizes = [layer.workspace_bytes(tokens) for tokens in (PIECE_TOKENS - 1, PIECE_TOKENS, 2**20)]
    assert sizes[0] < sizes[1] == sizes[2]
