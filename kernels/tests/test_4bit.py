"""MXFP4, NVFP4 and INT4, and the faults that other 4-bit kernels have shipped."""

import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from cases import (
    DEVICE,
    FP8,
    assert_rows_close,
    capture,
    dtype_of,
    forced_layer,
    make_layer,
    on_gpu,
    poisoned,
    randn,
    random_4bit,
    random_weights,
    reference_experts,
    reference_moe,
    run_experts,
    run_moe,
    worst_row,
)
from tolerances import assert_exact

import metashuffle_kernels as ms

TOP2, RELU2 = ms.Routing(2, renormalize=True), ms.Activation("relu2")
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
SIZES = [1, 13] if DEVICE == "cpu" else [1, 2, 13, 30, 50, 400]
every_provider = pytest.mark.parametrize("provider", ["triton", "torch"])
every_format = pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4-32z"])


def assert_serves(weights, precision="bf16", routing=TOP2, activation=ms.Activation(), **options):  # noqa: B008
    experts, hidden, _ = weights.w2.shape
    layer = make_layer(weights, routing, precision, SIZES[-1], activation=activation, **options)
    for tokens in SIZES:
        x, logits = (randn(tokens, n, dtype=dtype_of(precision)) for n in (hidden, experts))
        logits[:, 0] += 1  # so that tiles of every height occur
        want = reference_moe(x, logits, weights, routing, activation)
        assert_rows_close(layer(x, logits, **poisoned(layer, x)), want, precision)


@every_provider
@pytest.mark.parametrize(
    "scheme", ["mxfp4", "nvfp4", "int4-32", "int4-64z", "int4-128z", "int4-0z"]
)
def test_formats(scheme, provider):
    assert_serves(random_4bit(4, 256, 128, scheme), provider=provider)


@every_format
def test_float16_activations(scheme):
    weights = random_4bit(4, 160, 96, scheme, biased=True)
    if weights.format == "int4":
        weights = replace(
            weights, w13_scale=weights.w13_scale.half(), w2_scale=weights.w2_scale.half()
        )
    assert_serves(weights, "fp16")


@pytest.mark.parametrize("top_k", [1, 6, *on_gpu(22)])
def test_few_tokens_with_dropped_routes(top_k):
    weights, routing = random_4bit(32, 96, 160, "mxfp4", biased=True), ms.Routing(top_k)
    layer = make_layer(weights, routing, "bf16", 2, router_dtype=torch.int64)
    x, scores = randn(2, 96, dtype=torch.bfloat16), randn(2, top_k).sigmoid()
    ids = torch.randint(32, (2, top_k), device=DEVICE)
    ids[0, ::2] = -1
    got = layer.experts(x, ids, scores.where(ids >= 0, torch.nan), **poisoned(layer, x))
    assert_rows_close(got, reference_experts(x, ids, scores, weights), "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int4-32z", "int4-0"])
def test_fp8_activations(scheme):
    """Channels differ in size by far more than FP8 spans, and each must be right."""
    weights = random_4bit(4, 352, 288, scheme)
    sizes = 2.0 ** torch.randint(-20, 20, (352, 1), device=DEVICE)
    if scheme == "nvfp4":
        sizes = sizes * 0 + 1  # its scales are FP8 themselves
    scale = weights.w2_scale.float()
    scale = scale + sizes.log2() if scheme == "mxfp4" else scale * sizes
    weights = replace(weights, w2_scale=scale.to(weights.w2_scale.dtype))
    layer = make_layer(weights, TOP2, "bf16", 400, fp8_activations=True)
    for tokens, precision in ((13, "bf16"), (400, "fp8")):
        x, logits = randn(tokens, 352, dtype=torch.bfloat16), randn(tokens, 4)
        got = layer(x, logits, **poisoned(layer, x)) / sizes.T
        want = reference_moe(x, logits, weights, TOP2) / sizes.T
        assert_rows_close(got, want, precision)
    assert worst_row(got, want) > 0.02, "a large batch was not multiplied in FP8"


def test_fp8_activations_are_refused_where_they_cannot_be_had():
    build = partial(make_layer, routing=TOP2, precision="bf16", tokens=1, fp8_activations=True)
    with pytest.raises(ValueError, match="goes with MXFP4, NVFP4 or INT4"):
        build(random_weights(4, 64, 64, "bf16"))
    with pytest.raises(ValueError, match="needs provider 'triton' on a Hopper GPU"):
        build(random_4bit(4, 64, 64, "mxfp4"), provider="torch")


@every_format
@pytest.mark.parametrize(("hidden", "width"), [(96, 32), *on_gpu((352, 96), (2880, 736))])
def test_widths_that_no_tile_divides(hidden, width, scheme):
    activation = ms.Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
    assert_serves(random_4bit(4, hidden, width, scheme, biased=True), activation=activation)


@pytest.mark.parametrize(("scheme", "width"), [("nvfp4", 48), ("int4-0", 38)])
def test_widths_that_32_does_not_divide(scheme, width):
    assert_serves(random_4bit(4, 80, width, scheme))


@pytest.mark.gpu
@every_format
@pytest.mark.parametrize("block_m", [16, 128])
def test_blocks_that_take_a_span_of_tiles(block_m, scheme):
    """Neither GEMM's tiles fill their last span, and three blocks claim all the work."""
    weights = random_4bit(4, 800, 480, scheme, biased=True)
    x, logits = randn(300, 800, dtype=torch.bfloat16), randn(300, 4)
    logits += torch.arange(4, device=DEVICE) / 2  # tiles of several heights
    force = f"path=packed,block_m={block_m},up.span=3,down.span=3,up.blocks=3,down.blocks=3"
    layer = forced_layer(force, weights, TOP2, "bf16", 300)
    got = layer(x, logits, **poisoned(layer, x))
    assert_rows_close(got, reference_moe(x, logits, weights, TOP2), "bf16")


def test_no_gate_and_the_weight_on_the_input():
    routing = ms.Routing(1, "sigmoid", weight_on_input=True)
    assert_serves(random_4bit(4, 96, 160, "mxfp4", gated=False), routing=routing, activation=RELU2)


@pytest.mark.parametrize(
    ("format", "stored", "group"),
    [
        ("int8", torch.int8, 64),
        ("int8", torch.int8, 128),
        ("fp8_weight_only", FP8, 128),
        ("mxfp8", FP8, 32),
    ],
)
def test_8_bit_weights_with_16_bit_activations(format, stored, group):
    codes = [(randn(4, n, 128) * 30).clamp(-127, 127).to(stored) for n in (256, 128)]
    scales = [(randn(4, n, 128 // group).sigmoid() + 0.5) / 340 for n in (256, 128)]
    if format == "mxfp8":
        scales = [(scale.log2().round() + 127).to(torch.uint8) for scale in scales]
    assert_serves(ms.ExpertWeights(*codes, *scales, format=format))


def pack(codes):
    codes = torch.as_tensor(codes, device=DEVICE).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def down_projection(format, codes, scales, hidden_values, provider="triton", **options):
    """Rows of `hidden_values` [T, F], squares of powers of two or 0, through `codes` [F or D, F].

    The up projection is the identity, and ReLU² makes those values of their roots.
    """
    width, (one, nil) = hidden_values.shape[1], (9, 8) if format == "int4" else (2, 0)
    eye = torch.eye(width, device=DEVICE)
    unit = {"mxfp4": 127}.get(format, 1)
    up_scale = torch.full((1, width, scales.shape[-1]), unit, device=DEVICE).to(scales.dtype)
    if format == "nvfp4":
        options |= {f"{w}_global_scale": eye[0, :1] for w in ("w13", "w2")}
    w13, w2 = pack(nil + eye * (one - nil))[None], pack(codes).expand(1, width, -1).contiguous()
    scales = scales.to(DEVICE).expand(up_scale.shape).contiguous()
    weights = ms.ExpertWeights.from_4bit(format, w13, w2, up_scale, scales, **options)
    x, ids = hidden_values.to(DEVICE).sqrt().bfloat16(), eye.new_zeros(len(hidden_values), 1).int()
    return run_experts(x, ids, ids + 1.0, weights, "bf16", activation=RELU2, provider=provider)


# Each format's smallest scale, an ordinary one and the largest that leaves 6 or 15 times it finite;
# as stored and as a number.
EXTREMES = {
    "mxfp4": (torch.uint8, [(0, 2.0**-127), (1, 2.0**-126), (130, 8), (252, 2.0**125)]),
    "nvfp4": (FP8, [(2.0**-9,) * 2, (2.0**-6,) * 2, (1.875,) * 2, (448,) * 2]),
    "int4": (torch.bfloat16, [(2.0**-126,) * 2, (0.375,) * 2, (2.0**123,) * 2]),
}


@pytest.mark.parametrize(
    ("provider", "tokens"), [("triton", 32), ("torch", 32), *on_gpu(("triton", 1), ("triton", 8))]
)
@pytest.mark.parametrize("format", EXTREMES)
def test_every_code_in_every_place_at_the_ends_of_the_scales(format, provider, tokens):
    """On Hopper, each number of tokens takes another kernel."""
    dtype, scales = EXTREMES[format]
    codes = (torch.arange(32)[:, None] + torch.arange(32)) % 16
    values = codes - 8.0 if format == "int4" else torch.tensor(E2M1)[codes]
    for stored, number in scales:
        scale = torch.full((2 if format == "nvfp4" else 1,), stored).to(dtype)
        hidden = 2.0**20 if number < 1e-30 else 1.0  # keeps the result a normal number
        batches = (torch.eye(32) * hidden).split(tokens)
        got = torch.cat([down_projection(format, codes, scale, x, provider) for x in batches])
        assert torch.equal(got.double().cpu(), values.T.double() * number * hidden)


def assert_all(out, value):
    assert_exact(out, torch.full(out.shape, float(value), device=DEVICE))


@every_provider
@pytest.mark.parametrize(("code", "value"), [(0, -96), (15, 84)])
def test_int4s_offset(code, value, provider):
    scale = torch.tensor([0.375]).bfloat16()
    assert_all(down_projection("int4", [code] * 32, scale, torch.ones(1, 32), provider), value)


@every_provider
def test_each_rank_has_its_own_zero_points(provider):
    def rank(zero):
        zeros = torch.full((1, 128, 1), zero, dtype=torch.uint8, device=DEVICE)
        scale = torch.tensor([0.5]).bfloat16()
        return down_projection(
            "int4", [9] * 128, scale, torch.ones(1, 128), provider, w2_zero=zeros
        )

    assert_all(rank(3) + rank(12), 192)


@every_provider
def test_nvfp4s_subnormal_scale(provider):
    scale, hidden = torch.full((2,), 2.0**-9).to(FP8), (torch.arange(32) < 16).float()[None]
    assert_all(down_projection("nvfp4", [7] * 32, scale, hidden, provider), 0.1875)


@every_provider
def test_gate_and_up_have_their_own_global_scales(provider):
    w13, w2 = pack([2] * 16 + [0] * 16).repeat(1, 64, 1), pack(torch.eye(32) * 2)[None]
    ones = [torch.ones(1, n, 2, device=DEVICE).to(FP8) for n in (64, 32)]
    scales = {"w13_global_scale": [[2, 0.25]], "w2_global_scale": [1.0]}
    scales = {name: torch.tensor(value, device=DEVICE) for name, value in scales.items()}
    weights = ms.ExpertWeights.from_4bit("nvfp4", w13, w2, *ones, **scales)
    x = torch.ones(1, 32, dtype=torch.bfloat16, device=DEVICE)
    assert_all(run_moe(x, x[:, :1], weights, ms.Routing(1), "bf16", provider=provider), 128)


def test_shards_that_are_padded_where_they_cut_a_block_add_up():
    first = down_projection("mxfp4", [2] * 64, torch.tensor([127, 128]).byte(), torch.ones(1, 64))
    rest = down_projection(
        "mxfp4", [2] * 32 + [0] * 32, torch.tensor([129, 0]).byte(), torch.ones(1, 64)
    )
    assert_all(first + rest, 224)


@every_format
def test_shards_that_are_views_add_up_beside_a_shared_expert_in_another_format(scheme):
    whole, shared = random_4bit(4, 64, 128, scheme), random_weights(1, 64, 32, "fp8-channel")
    x, logits, total = randn(5, 64, dtype=torch.bfloat16), randn(5, 4), 0
    for rank in range(2):
        cuts = {
            name: t.chunk(2, 2)[rank]
            if name[1] == "2"
            else t.unflatten(1, (2, 2, -1))[:, :, rank].flatten(1, 2)
            for name, t in vars(whole).items()
            if getattr(t, "ndim", 0) == 3
        }
        options = {"shared_expert": shared} if rank else {}
        total += run_moe(x, logits, replace(whole, **cuts), TOP2, "bf16", **options).float()
    total -= run_moe(x, logits[:, :1], shared, ms.Routing(1), "bf16")
    assert_rows_close(total, reference_moe(x, logits, whole, TOP2), "bf16", slack=2)


@every_format
def test_a_reload_reaches_layers_and_graphs_and_copies_are_their_own(scheme):
    weights, other = (random_4bit(4, 256, 128, scheme) for _ in range(2))
    x, logits = (randn(5, n, dtype=torch.bfloat16) for n in (256, 4))
    layer = make_layer(weights, TOP2, "bf16", 5)
    before, copy = layer(x, logits), pickle.loads(pickle.dumps(layer))
    graph, out = capture(lambda: layer(x, logits)) if x.is_cuda else (None, None)
    for name, tensor in vars(other).items():
        if isinstance(tensor, torch.Tensor):
            getattr(weights, name).copy_(tensor)
    assert_rows_close(layer(x, logits), reference_moe(x, logits, other, TOP2), "bf16")
    assert torch.equal(copy(x, logits), before)
    if graph is not None:
        graph.replay()
        assert torch.equal(out, layer(x, logits))


def test_dropped_routes_batch_invariance_and_compilation():
    weights, tokens = random_4bit(2, 64, 64, "nvfp4"), SIZES[-1]
    local = torch.tensor([1, -1, -1, 0], dtype=torch.int32, device=DEVICE)
    options = {"expert_map": local, "batch_invariant": True, "router_dtype": torch.int64}
    layer = make_layer(weights, TOP2, "bf16", tokens, **options)
    x, scores = randn(tokens, 64, dtype=torch.bfloat16), randn(tokens, 2).sigmoid()
    ids = torch.randint(4, (tokens, 2), device=DEVICE).index_fill_(0, local[3:].long(), 0)
    got = layer.experts(x, ids, scores, **poisoned(layer, x))
    assert_rows_close(got, reference_experts(x, local[ids], scores, weights), "bf16")
    assert torch.equal(layer.experts(x[:1], ids[:1], scores[:1]), got[:1])
    compiled = torch.compile(layer.experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, ids, scores), got)


def poison(tensor, value):
    bad = tensor.float().index_fill(0, torch.tensor([1], device=DEVICE), value)
    return bad.to(tensor.dtype)


BAD = {
    "w2_scale has 2 scales for a row of 48.*cuts a group": (
        "mxfp4",
        lambda w: {"w13": w.w13[:, :96], "w13_scale": w.w13_scale[:, :96], "w2": w.w2[..., :24]},
    ),
    "w13_scale has 3 scales for a row of 128": (
        "int4-32",
        lambda w: {"w13_scale": w.w13_scale[..., :3]},
    ),
    "w2_scale must have dtype torch.uint8": ("mxfp4", lambda w: {"w2_scale": w.w2_scale.float()}),
    "w13_scale holds a NaN.*expert 1": ("mxfp4", lambda w: {"w13_scale": poison(w.w13_scale, 255)}),
    "w2_scale holds a NaN": ("nvfp4", lambda w: {"w2_scale": poison(w.w2_scale, torch.nan)}),
    "w2_global_scale holds a NaN": ("nvfp4", lambda w: {"w2_global_scale": w.w2_global_scale / 0}),
    "w2_global_scale must be of type Tensor": ("nvfp4", lambda w: {"w2_global_scale": None}),
    "w2_zero must be from 0 to 15": ("int4-32z", lambda w: {"w2_zero": w.w2_zero + 16}),
    "w13_zero goes with another format": ("mxfp4", lambda w: {"w13_zero": w.w13_scale}),
    "format must be one of": ("mxfp4", lambda w: {"format": "fp4"}),
    r"w13 .* must have shape \[2, 128, 64\]": ("mxfp4", lambda w: {"w13": w.w13[..., :32]}),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    scheme, change = BAD[message]
    weights = random_4bit(2, 128, 64, scheme)
    given = {k: v for k, v in vars(weights).items() if v is not None and k != "gated"}
    with pytest.raises((TypeError, ValueError), match=message):
        ms.ExpertWeights.from_4bit(**given | change(weights))
