"""Meta's own MetaShuffling kernels, from FBGEMM GenAI."""

from functools import cache, partial
from unittest.mock import patch

import torch

import metashuffle_kernels as ms
from metashuffle_kernels.providers import fbgemm_wheel
from metashuffle_plugin.bench.cases import Case
from metashuffle_plugin.bench.peers.pytorch import Layer


def refusal(case: Case) -> str | None:
    if case.llama4 and case.activation == "silu" and case.precision in ("bf16", "fp8-row"):
        return None
    return "it takes Llama 4's top-1 routing and SwiGLU, in BF16 or per-channel FP8"


def layer(case: Case, weights: ms.ExpertWeights) -> Layer:
    from triton import runtime, testing

    moe = fbgemm_wheel.kernels()
    w13, w2 = weights.w13.view(-1, case.hidden), weights.w2.view(-1, case.width)
    # By default its autotuner spends 125 ms on each of up to 72 settings of each GEMM. It still
    # tries them all here, so that the peer is as fast as it can be.
    brief_benchmark = partial(testing.do_bench, warmup=1, rep=6)
    # It also asks the driver for the card's properties twice for each setting, which is slow.
    driver = runtime.driver.active.utils

    @patch.object(testing, "do_bench", brief_benchmark)
    @patch.object(driver, "get_device_properties", cache(driver.get_device_properties))
    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores = logits.sigmoid()
        counts, experts, tokens = moe.index_shuffling(scores, 0, case.local)
        sizes = counts[: case.local]
        listed = {"valid_token_count": counts[-1:] if case.ep > 1 else None}
        scatter = {"_output_tensor": torch.zeros_like(x), "_scatter_add_indices": tokens}
        if weights.w13_scale is None or weights.w2_scale is None:
            rows = moe.gather_scale_dense_tokens(x, tokens, experts, scores, **listed)
            inner = moe.silu_mul(*moe.grouped_gemm(rows, w13, sizes).chunk(2, 1), **listed)
            return moe.grouped_gemm(inner, w2, sizes, **scatter)
        gemm = moe.grouped_gemm_fp8_rowwise
        rows, scale = moe.gather_scale_quant_dense_tokens(x, tokens, experts, scores, **listed)
        both = gemm(rows, w13, sizes, scale, weights.w13_scale.flatten())
        inner, scale = moe.silu_mul_quant(*both.chunk(2, 1), **listed)
        return gemm(inner, w2, sizes, scale, weights.w2_scale.flatten(), **scatter)

    return forward
