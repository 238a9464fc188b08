"""The layer under torch.compile: one graph, whatever T is."""

import pytest
import torch
from cases import DEVICE, make_layer, randn, random_weights

import metashuffle_kernels as ms

ROUTING = ms.Routing(2, renormalize=True, groups=2, top_groups=1, scaling_factor=2.5)
LIMITED = ms.Activation(limit=1.5)


@pytest.mark.parametrize("entry", ["moe", "experts", "layer", "ops"])
@pytest.mark.parametrize("precision", ["fp16", "fp8-block64"])
def test_one_graph_serves_every_batch_size(entry, precision):
    weights, shared = (random_weights(e, 64, 64, precision, biased=e > 1) for e in (4, 1))
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    options = {"activation": LIMITED, "shared_expert": shared, "provider": "triton"}
    options["correction_bias"] = randn(4)
    layer = make_layer(weights, ROUTING, precision, 64, **options) if entry == "layer" else None
    w = randn(4 * 16, 64, dtype=dtype)

    def forward(x, logits):
        if entry == "moe":
            return ms.moe(x, logits, weights, ROUTING, **options) * 2
        if entry == "experts":
            scores, ids = logits.topk(2)
            return ms.experts(x, ids, scores, weights, weight_on_input=True, provider="triton") * 2
        if entry == "layer":
            return layer(x, logits, padding_mask=logits[:, 0] > 1) * 2
        counts, _, tokens = ms.ops.index_shuffling(logits)
        return ms.ops.grouped_gemm(x[tokens], w, counts[:4]) * 2

    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend=backend)
    for call, tokens in enumerate([9, 2, 33]):
        x, logits = randn(tokens, 64, dtype=dtype), randn(tokens, 4)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert torch.equal(compiled(x, logits), forward(x, logits))
