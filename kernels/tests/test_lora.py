"""LoRA on the experts, against merged weights, on every path and in every format."""

import copy
import os
import time
from dataclasses import replace

import pytest
import torch
from cases import (
    DEVICE,
    LLAMA4,
    assert_rows_close,
    capture,
    dtype_of,
    make_layer,
    on_gpu,
    poisoned,
    randn,
    random_4bit,
    random_adapters,
    random_in,
    random_weights,
    reference_experts,
    reference_routes,
)
from test_act_order import scattered
from tolerances import assert_exact

import metashuffle_kernels as ms
from metashuffle_kernels import prepared, reference
from metashuffle_kernels.layer import BoundLayer
from metashuffle_kernels.problem import Parameters, Spec
from metashuffle_kernels.weights import format_of, projections

TOP2 = ms.Routing(2, renormalize=True)


def merged(weights, adapters, slot):
    """In float32. An id that names no slot gives the weights themselves."""
    format, experts = format_of(weights), range(len(weights.w2))
    w13, w2 = (
        torch.stack([format.dequantize(projection, e, torch.float32) for e in experts])
        for projection in projections(weights)
    )
    if 0 <= slot < len(adapters.up_a):
        up_a, up_b, down_a, down_b, gate_a, gate_b, _ = (
            t if t is None else t[slot].float() for t in adapters
        )
        w13[:, -up_b.shape[1] :] += up_b @ up_a
        w2 += down_b @ down_a
        if weights.gated:
            w13[:, : up_b.shape[1]] += gate_b @ gate_a
    biases = {"w13_bias": weights.w13_bias, "w2_bias": weights.w2_bias}
    return ms.ExpertWeights(w13, w2, gated=weights.gated, **biases)


def expected(x, routes, ids, weights, adapters, *rules):
    want = torch.zeros_like(x, dtype=torch.float32)
    for slot in ids.unique().tolist():
        rows = (t[ids == slot] for t in (x, *routes))
        want[ids == slot] = reference_experts(*rows, merged(weights, adapters, slot), *rules)
    return want


def mixed_ids(tokens, slots):
    """The last slot comes first, and then no adapter."""
    ids = torch.randint(-1, slots, (tokens,), dtype=torch.int32, device=DEVICE)
    ids[:2] = torch.tensor([slots - 1, -1])[:tokens]
    return ids


def check(scheme, weights, adapters, tokens, routing=TOP2, **options):
    spec = Spec(routing, dtype_of(scheme), max_tokens=tokens, **{"provider": "triton"} | options)
    layer = BoundLayer(spec, Parameters(weights, adapters=adapters), torch.float32)
    x = randn(tokens, weights.w2.shape[1], dtype=spec.dtype)
    logits, ids = randn(tokens, len(weights.w2)), mixed_ids(tokens, len(adapters.up_a))
    got = layer(x, logits, adapter_ids=ids, **poisoned(layer, x))
    rules = (routing.weight_on_input, spec.activation)
    want = expected(x, reference_routes(logits, routing), ids, weights, adapters, *rules)
    precision = "fp8" if spec.fp8_activations else "bf16" if "4" in scheme[:5] else scheme
    assert_rows_close(got, want, precision)
    assert torch.equal(got[ids < 0], layer(x, logits)[ids < 0])


PORTABLE = ("bf16", "fp16", "fp32", "fp8-block", "fp8-static", "int4-32z")
ON_HOPPER = [
    *((s, "pipelined") for s in ("bf16", "fp16", "fp8-block", "fp8-channel", "fp8-static")),
    *((s, path) for s in ("mxfp4", "nvfp4") for path in ("few_tokens", "packed")),
    ("bf16", "pipelined,spread=1"),
    ("int4-32z", "packed,block_m=128"),
    ("mxfp4", "packed,block_m=32"),
]


@pytest.mark.parametrize(
    ("scheme", "path"),
    [*((s, path) for s in PORTABLE for path in ("few_tokens", "grouped")), *on_gpu(*ON_HOPPER)],
)
def test_each_token_gets_its_merged_weights_and_the_others_keep_their_bits(scheme, path):
    weights = random_in(scheme, 4, 256, 160, biased=scheme in ("fp16", "mxfp4"))
    tokens = 3 if path == "few_tokens" else 21 if DEVICE == "cpu" else 333
    adapters = random_adapters(3, 4, 16, 256, 160, dtype_of(scheme))
    check(scheme, weights, adapters, tokens, force=f"path={path}")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "rank", "tokens"),
    [("bf16", 64, 4096), ("fp8-block", 16, 2048), ("mxfp4", 64, 1024), ("fp16", 512, 300)],
)
def test_large_batches_and_ranks(scheme, rank, tokens):
    adapters = random_adapters(9, 16, rank, 1024, 384, dtype_of(scheme))
    options = {"fp8_activations": scheme == "mxfp4"}
    check(scheme, random_in(scheme, 16, 1024, 384), adapters, tokens, ms.Routing(4), **options)


@pytest.mark.parametrize("path", ["few_tokens", "grouped", *on_gpu("pipelined")])
def test_weights_on_the_input_of_one_expert_without_a_gate(path):
    weights = random_weights(4, 136, 72, "bf16", gated=False)
    adapters = random_adapters(2, 4, 24, 136, 72)._replace(gate_a=None, gate_b=None)
    check(
        "bf16",
        weights,
        adapters,
        6,
        LLAMA4,
        activation=ms.Activation("relu2"),
        force=f"path={path}",
    )


@pytest.mark.parametrize("provider", ["triton", "torch"])
def test_factors_may_be_shared_interleaved_and_of_any_rank(provider):
    own = random_adapters(2, 4, 5, 64, 48)
    both, shared = torch.stack([own.gate_b, own.up_b], dim=3), own.up_a[:, 1:2]
    views = own._replace(gate_a=shared, up_a=shared, down_b=own.down_b[:, :1].expand(2, 4, 64, 5))
    views = views._replace(gate_b=both[:, :, :, 0], up_b=both[:, :, :, 1])
    check("bf16", random_weights(4, 64, 48, "bf16"), views, 12, provider=provider)


@pytest.mark.parametrize("pattern", ["one slot", "a slot each"])
def test_strips_hold_the_most_that_a_tile_can_give(pattern):
    weights, adapters = random_weights(1, 32, 32, "bf16"), random_adapters(70, 1, 4, 32, 32)
    spec = Spec(ms.Routing(1), torch.bfloat16, provider="triton", force="path=grouped,block_m=64")
    layer = BoundLayer(
        replace(spec, max_tokens=70), Parameters(weights, adapters=adapters), torch.float32
    )
    x, logits = randn(70, 32, dtype=torch.bfloat16), randn(70, 1)
    ids = torch.arange(70, dtype=torch.int32, device=DEVICE) * (pattern == "a slot each")
    got = layer(x, logits, adapter_ids=ids, **poisoned(layer, x))
    want = expected(x, reference_routes(logits, spec.routing), ids, weights, adapters)
    assert_rows_close(got, want, "bf16")


@pytest.mark.parametrize(("provider", "tokens"), [("triton", 2), ("triton", 20), ("torch", 20)])
def test_unused_factors_are_never_read(provider, tokens):
    """Those of a disabled slot, and of the experts of padding and of dropped routes."""
    weights, clean = random_weights(8, 64, 32, "bf16"), random_adapters(3, 8, 8, 64, 32)
    adapters = copy.deepcopy(clean)._replace(enabled=torch.tensor([1, 0, 2], device=DEVICE).int())
    for factor in adapters[:6]:
        factor[1] = factor[:, 0] = torch.nan
    expert_map = torch.tensor([*range(8), -1], dtype=torch.int32, device=DEVICE)
    options = {"adapters": adapters, "expert_map": expert_map, "router_dtype": torch.int64}
    layer = make_layer(weights, TOP2, "bf16", tokens, provider, **options)
    x, scores = randn(tokens, 64, dtype=torch.bfloat16), randn(tokens, 2)
    routes = torch.randint(1, 8, (tokens, 2), device=DEVICE)
    routes[::2, 0], routes[2::6] = 8, 0
    ids = torch.tensor([2, 1, 0, 3, -7] * 4, dtype=torch.int32, device=DEVICE)[:tokens]
    masks = {"adapter_ids": ids, "padding_mask": routes[:, 1] == 0}
    got = layer.experts(x, routes, scores, **masks, **poisoned(layer, x))
    kept = (routes.where(routes % 8 > 0, -1), scores)
    assert_rows_close(got, expected(x, kept, ids.where(ids != 1, -1), weights, clean), "bf16")


@pytest.mark.parametrize("format", ["int8", "int4_act_order"])
def test_formats_of_the_general_kernels(format):
    if format == "int8":
        shapes = [(4, 128, 64), (4, 64, 64)]
        codes = [torch.randint(-127, 128, s, dtype=torch.int8, device=DEVICE) for s in shapes]
        scales = [randn(*s[:2], 2).sigmoid() / 300 for s in shapes]
        weights = ms.ExpertWeights(*codes, *scales, format=format)
    else:
        weights = scattered(random_4bit(4, 64, 64, "int4-32z"))
    check("bf16", weights, random_adapters(2, 4, 8, 64, 64), 12)


def test_in_place_in_pieces_and_whatever_the_batch(monkeypatch):
    monkeypatch.setattr(prepared, "PIECE_TOKENS", 7)
    weights, adapters = random_weights(4, 64, 32, "bf16"), random_adapters(2, 4, 17, 64, 32)
    layer = make_layer(weights, TOP2, "bf16", 10, adapters=adapters, batch_invariant=True)
    x, logits, ids = randn(10, 64, dtype=torch.bfloat16), randn(10, 4), mixed_ids(20, 2)[::2]
    want = expected(x, reference_routes(logits, TOP2), ids, weights, adapters)
    alone = layer(x[:1], logits[:1], adapter_ids=ids[:1])
    assert_rows_close(layer(x, logits, adapter_ids=ids, out=x), want, "bf16")
    assert torch.equal(x[:1], alone)


def test_fp8_rows_with_a_shared_expert():
    weights, shared = (random_weights(e, 256, 128, "fp8-block") for e in (4, 1))
    adapters = random_adapters(2, 4, 8, 256, 128)
    layer = make_layer(weights, TOP2, "fp8", 12, adapters=adapters, shared_expert=shared)
    x, x_scale = reference.quantize(randn(24, 128), None)
    x, x_scale, logits, ids = x.view(12, 256), x_scale.view(12, 2), randn(12, 4), mixed_ids(12, 2)
    got = layer(x, logits, x_scale=x_scale, adapter_ids=ids)
    x = reference.dequantize(x, x_scale, 128)
    want = expected(x, reference_routes(logits, TOP2), ids, weights, adapters)
    assert_rows_close(got, want + reference.moe(x, logits[:, :1], shared, ms.Routing(1)), "fp8")


def unit_layer(provider, dtype=torch.bfloat16, slots=2):
    """One expert whose first hidden value is 64 · x[1] at x[0] = 1, and adapters of zeros."""
    w13, w2 = (torch.zeros(1, n, 32, dtype=dtype, device=DEVICE) for n in (64, 32))
    w13[0, 0, 0], w13[0, 32, 1], w2[0, 0, 0] = 64, 1, 1 / 64
    zeros = (torch.zeros_like(f) for f in random_adapters(slots, 1, 1, 32, 32, dtype)[:6])
    adapters, weights = ms.Adapters(*zeros), ms.ExpertWeights(w13, w2)
    options = {"adapters": adapters, "provider": provider, "max_tokens": 3}
    x = torch.ones(3, 32, dtype=dtype, device=DEVICE)
    return ms.MoELayer(weights, ms.Routing(1), **options), adapters, (x, x[:, :1].clone())


@pytest.mark.parametrize("provider", ["triton", "torch"])
def test_up_does_not_use_the_gates_a(provider):
    layer, adapters, (x, logits) = unit_layer(provider)
    x[:, 2], x[:, 3] = 64, 2
    adapters.gate_a[0, 0, 0, 2] = adapters.up_a[0, 0, 0, 3] = 1
    adapters.gate_b[0, 0, 0, 0] = adapters.up_b[0, 0, 0, 0] = 1
    got = layer(x, logits, adapter_ids=torch.zeros(3, dtype=torch.int32, device=DEVICE))
    assert got[:, 0].tolist() == [(64 + 64) * (1 + 2) / 64] * 3


@pytest.mark.parametrize("how", ["torch", "triton", *on_gpu("graph")])
def test_the_last_slot_counts_and_no_id_is_stale(how):
    layer, adapters, (x, logits) = unit_layer("torch" if how == "torch" else "triton")
    ids = torch.tensor([-1, 0, 1], dtype=torch.int32, device=DEVICE)
    workspace = poisoned(layer, x)["workspace"]

    def call():
        return layer(x, logits, adapter_ids=ids, workspace=workspace)

    if how == "graph":
        graph, out = capture(call)
        call = lambda: (graph.replay(), out)[1]  # noqa: E731
    adapters.down_a[:, 0, 0, 0] = 1 / 64
    adapters.down_b[:, 0, 0, 0] = torch.tensor([10, 100])
    assert call()[:, 0].tolist() == [1, 11, 101]
    ids.fill_(-1)
    assert call()[:, 0].tolist() == [1, 1, 1]


def test_float16_does_not_overflow_between_a_and_b():
    layer, adapters, (x, logits) = unit_layer("triton", torch.float16)
    adapters.down_a[0, 0, 0, 0], adapters.down_b[0, 0, 0, 0] = 2**14, 2**-14
    got = layer(x, logits, adapter_ids=torch.zeros(3, dtype=torch.int32, device=DEVICE))
    assert_exact(got[:, 0], torch.full((3,), 65.0, device=DEVICE))


def test_a_copy_and_a_compiled_call_keep_the_adapters():
    weights, adapters = random_weights(4, 64, 32, "bf16"), random_adapters(2, 4, 4, 64, 32)
    layer = make_layer(weights, TOP2, "bf16", 5, "torch", adapters=adapters)
    x, logits, ids = randn(5, 64, dtype=torch.bfloat16), randn(5, 4), mixed_ids(5, 2)
    want = expected(x, reference_routes(logits, TOP2), ids, weights, adapters)
    for twin in (copy.deepcopy(layer), torch.compile(layer, fullgraph=True, backend="eager")):
        assert_rows_close(twin(x, logits, adapter_ids=ids), want, "bf16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a._replace(gate_a=None), "need adapters with both gate_a and gate_b"),
        (lambda a: a._replace(up_b=a.up_b.float()), "up_b must have dtype torch.bfloat16"),
        (lambda a: a._replace(down_a=a.down_a[:, :, :2]), r"down_a must have shape \[2, E, 4, 32"),
        (lambda a: a._replace(down_b=a.down_b[:, :3]), "this rank's 4 experts, or 1 for all"),
        (lambda a: a._replace(up_b=a.down_a.mT), "up_b is used in place and needs stride 1"),
        (lambda a: a._replace(enabled=a.up_a[:, 0, 0, 0]), "enabled must have dtype torch.int32"),
        (lambda a: random_adapters(1, 1, 513, 64, 32), "rank must be from 1 to 512, got 513"),
        (lambda a: random_adapters(0, 4, 4, 64, 32), "must have a slot"),
        (tuple, "adapters must be of type Adapters"),
    ],
)
def test_wrong_adapters_are_refused(change, message):
    weights, adapters = random_weights(4, 64, 32, "bf16"), random_adapters(2, 4, 4, 64, 32)
    with pytest.raises((TypeError, ValueError), match=message):
        ms.MoELayer(weights, TOP2, adapters=change(adapters), provider="torch")


def test_wrong_ids_are_refused():
    layer, _, (x, logits) = unit_layer("torch")
    ids = torch.zeros(3, dtype=torch.int32, device=DEVICE)
    with pytest.raises(TypeError, match=r"adapter_ids must have dtype torch\.int32"):
        layer(x, logits, adapter_ids=ids.long())
    with pytest.raises(ValueError, match=r"adapter_ids must have shape \[3\]"):
        layer(x, logits, adapter_ids=ids[:2])
    plain = ms.MoELayer(random_weights(1, 32, 32, "bf16"), ms.Routing(1), provider="torch")
    with pytest.raises(ValueError, match="adapter_ids need a layer that was built with adapters"):
        plain(x, logits, adapter_ids=ids)


@pytest.mark.gpu
def test_two_batches_in_flight_while_adapters_are_swapped():
    """For METASHUFFLE_SOAK_SECONDS. Each replay must give the bits of a call that ran alone."""
    slots, sizes = 3, (2, 96, 1500)
    weights, pool = (
        random_weights(32, 1024, 256, "fp8-block"),
        random_adapters(7, 32, 16, 1024, 256),
    )
    held = ms.Adapters(*(factor[:slots].clone() for factor in pool[:6]))
    layer, alone = (
        make_layer(weights, ms.Routing(4), "fp8", max(sizes), adapters=each)
        for each in (held, pool)
    )
    batches = []
    for tokens in sizes * 2:
        given = [randn(tokens, columns, dtype=torch.bfloat16) for columns in (1024, 32)]
        ids = mixed_ids(tokens, slots)
        graph, out = capture(lambda given=given, ids=ids: layer(*given, adapter_ids=ids))
        batches.append((given, ids, graph, out))
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]

    def swap_and_run():
        loaded = torch.randperm(7, device=DEVICE)[:slots]
        for factor, source in zip(held[:6], pool, strict=False):
            factor.copy_(source[loaded])
        pair = [batches[n] for n in torch.randperm(len(batches))[:2]]
        for _, ids, *_ in pair:
            ids.random_(-1, slots)
        torch.cuda.synchronize()
        for stream, (*_, graph, _) in zip(streams, pair, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for given, ids, _, out in pair:
            in_pool = loaded[ids].where(ids >= 0, -1).int()
            assert torch.equal(out, alone(*given, adapter_ids=in_pool))

    swap_and_run()
    before, swaps = torch.cuda.memory_allocated(), 0
    deadline = time.monotonic() + float(os.environ.get("METASHUFFLE_SOAK_SECONDS", "3"))
    while time.monotonic() < deadline:
        swap_and_run()
        swaps += 1
    print(f"\n{swaps} swaps; {before} bytes held before, {torch.cuda.memory_allocated()} after")
    assert torch.cuda.memory_allocated() <= before
