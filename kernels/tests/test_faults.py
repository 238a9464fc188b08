"""Faults that users of other MoE kernels have hit, each ruled out in every precision."""

from dataclasses import replace

import pytest
import torch
import triton
from cases import (
    DEVICE,
    FP8,
    FP8_SCHEMES,
    PRECISIONS,
    assert_rows_close,
    capture,
    dtype_of,
    make_layer,
    on_gpu,
    poisoned,
    quantize,
    randn,
    random_weights,
    reference_experts,
    reference_moe,
    run_experts,
    run_moe,
)
from tolerances import PRECISE, assert_exact

import metashuffle_kernels as ms

SILU_1 = 0.7311
every_precision = pytest.mark.parametrize("precision", PRECISIONS)
# Repeating a batch takes it from the matrix-vector kernels to small tiles and to large ones.
every_kernel = pytest.mark.parametrize("copies", [1, 12, *on_gpu(600)])


def identity(precision, experts=range(4)):
    """On x = 1, a route to expert e with weight w adds SILU_1 · w · (e + 1) to every column."""
    eye = torch.eye(128, device=DEVICE)
    w13 = torch.stack([torch.cat([eye, eye]) for _ in experts])
    return quantize(w13, torch.stack([eye * (e + 1) for e in experts]), precision)


def routes(ids, weight, precision, copies=1):
    ids = torch.tensor(ids * copies, dtype=torch.int32, device=DEVICE)
    x = torch.ones(len(ids), 128, dtype=dtype_of(precision), device=DEVICE)
    return x, ids, torch.full(ids.shape, weight, device=DEVICE)


def assert_rows_are(out, values):
    want = torch.tensor(values, dtype=torch.float32, device=DEVICE)[:, None].expand(out.shape)
    assert_exact(out, want)


@every_precision
@pytest.mark.parametrize("garbage", [[torch.nan] * 3, [torch.inf, -torch.inf, torch.nan]], ids=str)
def test_garbage_in_padding_rows(precision, garbage):
    weights, routing = random_weights(128, 32, 32, precision), ms.Routing(8)
    x, logits = randn(8, 32, dtype=dtype_of(precision)), randn(8, 128, dtype=dtype_of(precision))
    x[5:], logits[5:] = 0, 0
    clean = run_moe(x, logits, weights, routing, precision)
    x[5:] = logits[5:] = torch.tensor(garbage, device=DEVICE)[:, None]
    assert torch.equal(run_moe(x, logits, weights, routing, precision)[:5], clean[:5])
    counts, experts, _ = ms.ops.index_shuffling(logits, top_k=8)
    assert counts[:128].sum() == 64
    assert ((experts >= 0) & (experts < 128)).all()


@every_precision
@pytest.mark.parametrize(
    ("logits", "dtype"), [([18, 25], torch.float32), ([6.5, 7.5], torch.bfloat16)]
)
def test_saturated_scores(precision, logits, dtype):
    x, logits = routes([[0]], 1.0, precision)[0], torch.tensor([logits], dtype=dtype, device=DEVICE)
    out = run_moe(x, logits, identity(precision, range(2)), ms.Routing(1, "sigmoid"), precision)
    assert_rows_are(out, [2 * SILU_1])


@every_precision
@every_kernel
def test_the_same_expert_twice(precision, copies):
    out = run_experts(*routes([[0, 0]], 0.5, precision, copies), identity(precision), precision)
    assert_rows_are(out, [SILU_1] * copies)


@every_precision
@every_kernel
def test_dropped_routes_and_experts_on_other_ranks(precision, copies):
    x, ids, scores = routes([[0, -1], [-1, -1], [3, 1]], 0.5, precision, copies)
    before = ids.clone()
    out = run_experts(x, ids, scores, identity(precision), precision)
    assert_rows_are(out, [0.3655, 0, 2.193] * copies)
    expert_map = torch.tensor([-1, -1, 0, 1], dtype=torch.int32, device=DEVICE)
    out = run_experts(x, ids, scores, identity(precision, [2, 3]), precision, expert_map=expert_map)
    assert_rows_are(out, [0, 0, 1.462] * copies)
    assert torch.equal(ids, before)


@every_kernel
def test_ids_that_name_no_expert(copies):
    x, ids, scores = routes([[4], [-7], [1], [2**30]], 1.0, "bf16", copies)
    out = run_experts(x, ids, scores, identity("bf16"), "bf16")
    assert_rows_are(out, [0, 0, 2 * SILU_1, 0] * copies)


@every_precision
def test_an_empty_batch(precision):
    x, ids, scores = (t[:0] for t in routes([[0, 0]], 1.0, precision))
    assert run_experts(x, ids, scores, identity(precision), precision).shape == (0, 128)


@pytest.mark.gpu
@every_precision
@every_kernel
@pytest.mark.parametrize("top_k", [1, 2])
def test_a_graph_replayed_with_no_local_route(precision, copies, top_k):
    x, ids, scores = routes([[0] * top_k], 1.0, precision, copies)
    layer = make_layer(
        identity(precision), ms.Routing(top_k), precision, copies, router_dtype=ids.dtype
    )
    graph, out = capture(lambda: layer.experts(x, ids, scores))
    ids.fill_(-1)
    out.fill_(torch.nan)
    graph.replay()
    assert_rows_are(out, [0] * copies)


@pytest.mark.gpu
@every_precision
def test_activation_offsets_past_int32(precision):
    weights, routing = random_weights(8, 8192, 64, precision), ms.Routing(8)
    row, logits = randn(1, 8192, dtype=dtype_of(precision)), randn(1, 8)
    out = run_moe(row.repeat(32769, 1), logits.repeat(32769, 1), weights, routing, precision)
    assert torch.equal(out[-1], out[0])
    assert_rows_close(out[-1:], reference_moe(row, logits, weights, routing), precision)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8-block"])
def test_weight_offsets_past_int32(precision):
    last = random_weights(1, 2048, 1152, precision)

    def as_last_of_1024(tensor):
        if tensor is not None:
            many = tensor.new_empty(1024, *tensor.shape[1:])
            many[-1:] = tensor
            return many

    weights = ms.ExpertWeights(
        *map(as_last_of_1024, (last.w13, last.w2, last.w13_scale, last.w2_scale))
    )
    layer = make_layer(weights, ms.Routing(1), precision, 65536, router_dtype=torch.int32)
    for tokens in (1, 64, 65536):
        x = randn(tokens, 2048, dtype=torch.bfloat16)
        ids = torch.full((tokens, 1), 1023, dtype=torch.int32, device=DEVICE)
        scores = torch.ones(tokens, 1, device=DEVICE)
        want = reference_experts(x[-8:], ids[-8:] * 0, scores[-8:], last)
        assert_rows_close(layer.experts(x, ids, scores)[-8:], want, precision)


def grouped_gemm(x, w, sizes, precision, **options):
    sizes = torch.tensor(sizes, dtype=torch.int32, device=DEVICE)
    if precision != "fp8":
        dtype = dtype_of(precision)
        return ms.ops.grouped_gemm(x.to(dtype), w.to(dtype), sizes, **options)
    ones = [torch.ones(len(t), device=DEVICE) for t in (x, w)]
    return ms.ops.grouped_gemm_fp8_rowwise(x.to(FP8), w.to(FP8), sizes, *ones, **options)


def small_integers(*shape):
    """Their products are exact in every precision."""
    return torch.randint(-1, 2, shape, device=DEVICE).float()


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("rows", [16, *on_gpu(1024)])
def test_unused_rows_do_not_leak(precision, rows):
    x, w = small_integers(rows, 128), small_integers(4, 64, 128)
    x[8:] = torch.nan
    out = grouped_gemm(x, w.flatten(0, 1), [3, 0, 5, 0], precision)
    assert torch.equal(out[:8].float(), torch.cat([x[:3] @ w[0].T, x[3:8] @ w[2].T]))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_sizes_that_sum_past_the_buffer(precision):
    """Under compute-sanitizer, this also shows that nothing outside the tensors is touched."""
    x, w = small_integers(256, 128), small_integers(4, 64, 128)
    out = grouped_gemm(x, w.flatten(0, 1), [64, 128, 192, 256], precision)
    want = torch.cat([x[:64] @ w[0].T, x[64:192] @ w[1].T, x[192:] @ w[2].T])
    assert torch.equal(out.float(), want)


@pytest.mark.parametrize("rows", [16, *on_gpu(1024)])
def test_a_negative_size_counts_as_none(rows):
    x, w = small_integers(rows, 128), small_integers(3, 64, 128)
    out = grouped_gemm(x, w.flatten(0, 1), [3, -5, rows - 3], "bf16")
    assert torch.equal(out.float(), torch.cat([x[:3] @ w[0].T, x[3:] @ w[2].T]))


@every_precision
@pytest.mark.parametrize(
    ("hidden", "width"), [(200, 72), *on_gpu((2880, 360), (256, 64), (256, 192), (400, 704))]
)
def test_widths_that_tiles_do_not_divide(precision, hidden, width):
    weights = random_weights(6, hidden, width, precision)
    sizes = torch.tensor([0, 1, 63, 64, 65, 129], device=DEVICE)
    spread = torch.repeat_interleave(sizes)[torch.randperm(322)][:, None]
    x, scores = (
        randn(322, hidden, dtype=dtype_of(precision)),
        torch.rand(322, 1, device=DEVICE) + 0.1,
    )
    layer = make_layer(weights, ms.Routing(1), precision, 322, router_dtype=torch.int64)
    for ids in (spread, spread * 0 + 5, spread[:20], spread[:1]):
        batch = (x[: len(ids)], ids, scores[: len(ids)])
        got = layer.experts(*batch, **poisoned(layer, batch[0]))
        assert_rows_close(got, reference_experts(*batch, weights), precision)


@pytest.mark.parametrize("tokens", [1, 12, *on_gpu(600)])
def test_a_shard_that_splits_a_scale_block(tokens):
    whole, routing = random_weights(2, 128, 768, "fp8-block"), ms.Routing(1)
    x, logits = randn(tokens, 128, dtype=torch.bfloat16), randn(tokens, 2)
    s13, s2 = (
        s.repeat_interleave(2, 1).repeat_interleave(2, 2) for s in (whole.w13_scale, whole.w2_scale)
    )
    total = 0
    for rank in range(4):
        w13, scale13 = (
            t.unflatten(1, (2, 4, -1))[:, :, rank].flatten(1, 2) for t in (whole.w13, s13)
        )
        w2, scale2 = (t.chunk(4, dim=2)[rank].contiguous() for t in (whole.w2, s2))
        with pytest.raises(ValueError, match="pass block_shape"):
            ms.ExpertWeights(w13, w2, scale13, scale2)
        shard = ms.ExpertWeights(w13, w2, scale13, scale2, block_shape=(64, 64))
        total += run_moe(x, logits, shard, routing, "fp8-block").float()
    assert_rows_close(total, reference_moe(x, logits, whole, routing), "fp8-block")


@every_precision
@every_kernel
def test_the_weight_on_the_input_is_applied_once(precision, copies):
    batch = routes([[0]], 0.5, precision, copies)
    out = run_experts(*batch, identity(precision), precision, weight_on_input=True)
    assert_rows_are(out, [0.1556] * copies)


@every_precision
@every_kernel
def test_a_swiglu_limit_is_honoured(precision, copies):
    x, ids, scores = routes([[0], [0]], 1.0, precision, copies)
    x[0::2], x[1::2] = 3, -2
    out = run_experts(
        x, ids, scores, identity(precision), precision, activation=ms.Activation(limit=1)
    )
    assert_rows_are(out, [SILU_1, 0.2384] * copies)


@every_precision
@every_kernel
def test_biases_and_a_scaling_factor_are_honoured(precision, copies):
    x, ids, scores = routes([[1, -1]], 0.5, precision, copies)
    ones = torch.ones(4, 256, device=DEVICE)
    weights = replace(identity(precision), w13_bias=ones, w2_bias=ones[:, :128] * 3)
    routing = ms.Routing(2, scaling_factor=2.5)
    layer = make_layer(weights, routing, precision, copies, router_dtype=ids.dtype)
    # 2.5 · 0.5 · (2 · silu(2) · 2 + 3)
    assert_rows_are(layer.experts(x, ids, scores, **poisoned(layer, x)), [12.558] * copies)


def test_options_that_we_lack_are_refused():
    weights = identity("bf16")
    with pytest.raises(ValueError, match="'swish9'"):
        ms.Activation("swish9")
    with pytest.raises(ValueError, match="input_scale goes with"):
        ms.ExpertWeights(weights.w13, weights.w2, input_scale=torch.ones(1, device=DEVICE))
    with pytest.raises(ValueError, match="'relu2' needs weights with gated=False"):
        make_layer(weights, ms.Routing(1), "bf16", 1, activation=ms.Activation("relu2"))


@pytest.mark.parametrize("rows", [1, *on_gpu(256)])
def test_precise_accumulation_in_the_grouped_gemm(rows):
    v = torch.ones(4096, device=DEVICE)
    v[0] = 256
    x, w = v.repeat(rows, 1), v.repeat(64, 1)
    out = grouped_gemm(x, w, [rows], "fp8", use_fast_accum=False).float()
    torch.testing.assert_close(out, torch.full_like(out, 69631), rtol=PRECISE, atol=0)
    # The default may lose the ones, as the engines' kernels do, and no more than that.
    fast = grouped_gemm(x, w, [rows], "fp8").float()
    print("fast accumulation gives", fast[0, 0].item())
    assert ((fast >= 65536) & (fast <= 69632)).all()


@every_kernel
@pytest.mark.parametrize(
    ("precision", "precise"), [("fp8-channel", True), ("fp8-tensor", True), ("fp8-block", False)]
)
def test_precise_accumulation_in_the_layer(precision, precise, copies):
    v = torch.ones(4096, device=DEVICE)
    v[0] = 256
    w13, w2 = v.repeat(1, 256, 1), torch.eye(4096, 128, device=DEVICE)[None]
    scaled = quantize(w13, w2, precision)
    weights = ms.ExpertWeights(
        w13.to(FP8), scaled.w2, torch.ones_like(scaled.w13_scale), scaled.w2_scale
    )
    layer = make_layer(weights, ms.Routing(1), precision, copies, precise=precise)
    ones = torch.ones(copies, 1, device=DEVICE)
    out = layer(v.repeat(copies, 1).to(FP8), ones.bfloat16(), x_scale=ones)[:, :128].float().sqrt()
    torch.testing.assert_close(out, torch.full_like(out, 69631), rtol=PRECISE, atol=0)


@every_kernel
@pytest.mark.parametrize("precision", FP8_SCHEMES)
def test_degenerate_scales(precision, copies):
    """What is zero or vanishes adds nothing, and leaves the healthy route beside it intact."""
    x, ids, scores = routes([[0, 1], [2, 3], [2, 3], [2, 3]], 0.5, precision, copies)
    x[1::4], x[2::4] = 0, 1e-38
    healthy = identity("fp32")
    w13, w2 = healthy.w13, healthy.w2
    w13[0], w2[1], w13[3] = 0, 0, w13[3] * 1e-35
    out = run_experts(x, ids, scores, quantize(w13, w2, precision), precision)
    assert_rows_are(out, [0, 0, 0, 1.5 * SILU_1] * copies)


@every_precision
@pytest.mark.parametrize(("tokens", "runs"), [(4, 2), *on_gpu((1, 100), (64, 100), (4096, 100))])
def test_the_same_bits_on_every_run(precision, tokens, runs):
    size = 64 if DEVICE == "cpu" else 1024
    layer = make_layer(random_weights(8, size, size, precision), ms.Routing(8), precision, tokens)
    x, logits = (randn(tokens, n, dtype=dtype_of(precision)) for n in (size, 8))
    first = layer(x, logits)
    for _ in range(runs - 1):
        assert torch.equal(layer(x, logits, **poisoned(layer, x)), first)


@every_precision
@pytest.mark.parametrize("provider", ["triton", "torch"])
def test_a_row_has_the_same_bits_in_any_batch_on_request(precision, provider):
    size, batches = (64, [40]) if DEVICE == "cpu" else (1024, [2, 9, 256, 4096])
    if provider == "torch":
        batches = batches[:1]
    weights, shared = (random_weights(e, size, size, precision) for e in (8, 1))
    options = {"shared_expert": shared, "batch_invariant": True}
    layer = make_layer(weights, ms.Routing(3), precision, 4096, provider, **options)
    row, logits = (randn(1, n, dtype=dtype_of(precision)) for n in (size, 8))
    alone = layer(row, logits)
    for tokens in batches:
        x, others = (randn(tokens, n, dtype=dtype_of(precision)) for n in (size, 8))
        x *= 1000
        x[[0, -1]], others[[0, -1]] = row, logits
        assert torch.equal(layer(x, others)[[0, -1]], alone.expand(2, size))


@pytest.mark.gpu
@every_precision
def test_a_graph_survives_a_larger_call(precision):
    layer = make_layer(identity(precision), ms.Routing(2), precision, 4096)
    x, logits = (randn(4096, n, dtype=dtype_of(precision)) for n in (128, 4))
    graph, out = capture(lambda: layer(x[:8], logits[:8]))
    layer(x, logits)
    bystanders = [
        torch.full((2**n,), torch.nan, device=DEVICE) for n in range(4, 22) for _ in range(4)
    ]
    logits.normal_()
    graph.replay()
    assert torch.equal(out, layer(x[:8], logits[:8]))
    assert all(tensor.isnan().all() for tensor in bystanders)


@every_precision
@every_kernel
def test_weights_reloaded_in_place(precision, copies):
    weights, batch = identity(precision), routes([[0]], 1.0, precision, copies)
    layer = make_layer(weights, ms.Routing(1), precision, copies, router_dtype=torch.int32)
    if DEVICE == "cuda":
        graph, out = capture(lambda: layer.experts(*batch))
    for tensor in (weights.w13, weights.w2, weights.w13_scale, weights.w2_scale):
        if tensor is not None:
            tensor[0], tensor[3] = tensor[3].clone(), tensor[0].clone()
    if DEVICE == "cuda":
        graph.replay()
        assert_rows_are(out, [2.924] * copies)
    assert_rows_are(layer.experts(*batch), [2.924] * copies)


@pytest.mark.gpu
@every_precision
def test_nothing_compiles_or_syncs_under_traffic(precision, monkeypatch):
    weights, routing = random_weights(8, 384, 128, precision), ms.Routing(2)
    x, logits = (randn(4098, n, dtype=dtype_of(precision)) for n in (384, 8))
    ms.moe(x[:7], logits[:7], weights, routing)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        for tokens in (1, 2, 15, 16, 17, 255, 1000, 4097):
            ms.moe(x[1 : tokens + 1], logits[1 : tokens + 1], weights, routing)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
