"""The batched layout: rows that arrive by expert, with counts that only the device knows."""

import pickle
from dataclasses import replace

import pytest
import torch
import triton
from cases import (
    DEVICE,
    FP8,
    PRECISIONS,
    assert_rows_close,
    capture,
    dtype_of,
    forced_layer,
    make_layer,
    on_both,
    on_gpu,
    randn,
    random_in,
    reference_experts,
)
from tolerances import assert_exact

import metashuffle_kernels as ms
from metashuffle_kernels import reference, tuning
from metashuffle_kernels.binding.stand_ins import stand_in_call
from metashuffle_kernels.paths import batched
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Batch, Call, Parameters, Spec, describe
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.gemm import tiled
from metashuffle_kernels.stages.operands import as_rows
from metashuffle_kernels.stages.rows import convert
from metashuffle_kernels.stages.rows.interleave import interleave
from metashuffle_kernels.tuning.target import Target

D, F, TOP2 = 256, 128, ms.Routing(2)
# On a GPU, tiles of every height, and an expert with several.
M, COUNTS = (70, [66, 0, 3]) if DEVICE == "cpu" else (400, [0, 397, 1, 64, 65, 0, 128, 33])
every_provider = pytest.mark.parametrize("provider", ["triton", "torch"])


def weights_in(scheme, experts=None, hidden=D, width=F, **options):
    return random_in(scheme, experts or len(COUNTS), hidden, width, **options)


def layer_of(weights, precision="bf16", provider="triton", routing=TOP2, **options):
    return make_layer(weights, routing, precision, 1, provider, router_dtype=torch.int32, **options)


def delivered(counts=COUNTS, slab=M, hidden=D, dtype=torch.bfloat16, x_scales=0):
    """A call's arguments, with NaN past the counts. Scales are column-major, as DeepEP's are."""
    counts = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    unused = ~counted(counts, slab)[..., None]
    x, scale = randn(len(counts), slab, hidden).masked_fill(unused, torch.nan), None
    if x_scales:
        scale = (randn(len(counts), x_scales, slab).sigmoid().mT + 0.25) / 32
        x, dtype, scale = x * 32, FP8, scale.masked_fill_(unused, torch.nan)
    return {"x": x.to(dtype), "counts": counts, "x_scale": scale}


def counted(counts, slab):
    return torch.arange(slab, device=DEVICE) < counts[:, None]


def assert_right(y, weights, call, precision, activation=ms.Activation()):  # noqa: B008
    at = counted(call["counts"], y.shape[1]).nonzero(as_tuple=True)
    x, ids, scale = call["x"][at], at[0][:, None], call["x_scale"]
    if scale is not None:
        x = reference.dequantize(x, scale[at], 128 * (scale.shape[2] > 1))
    want = reference_experts(x, ids, torch.ones_like(ids), weights, activation=activation)
    assert_rows_close(y[at], want, precision)


def assert_serves(layer, weights, call, precision, **rule):
    out = torch.full(call["x"].shape, torch.nan, dtype=dtype_of(precision), device=DEVICE)
    assert layer.batched(**call, out=out) is out
    assert_right(out, weights, call, precision, **rule)


@pytest.fixture(autouse=True)
def _poisoned_scratch(monkeypatch):
    take = Scratch.take

    def poisoned(*arguments, **options):
        tensor = take(*arguments, **options)
        tensor.view(torch.uint8).fill_(255)
        return tensor

    monkeypatch.setattr(Scratch, "take", poisoned)
    if DEVICE == "cpu":  # The interpreter pays for each block, and few of them have to loop.
        monkeypatch.setattr("metashuffle_kernels.stages.route.counts._BLOCKS", 6)
        monkeypatch.setattr(convert, "_BLOCKS", 5)
        monkeypatch.setattr(tiled, "_LOOPING_BLOCKS", 5)


@every_provider
@pytest.mark.parametrize("precision", [*PRECISIONS, "fp32", "fp8-static", "fp8-block64"])
def test_every_precision(precision, provider):
    weights, call = weights_in(precision), delivered(dtype=dtype_of(precision))
    assert_serves(layer_of(weights, precision, provider), weights, call, precision)


@every_provider
@pytest.mark.parametrize(
    ("scheme", "precision"),
    [("mxfp4", "bf16"), ("nvfp4", "fp16"), ("int4-128z", "bf16"), ("int8", "bf16")],
)
def test_weight_only_formats(scheme, precision, provider):
    if scheme == "int8":
        shapes = [(len(COUNTS), 2 * F, D), (len(COUNTS), D, F)]
        codes = [torch.randint(-128, 128, shape, device=DEVICE).to(torch.int8) for shape in shapes]
        scales = [(randn(*shape[:2], 2).sigmoid() + 0.25) / 1024 for shape in shapes]
        weights = ms.ExpertWeights(*codes, *scales, format="int8")
    else:
        weights = weights_in(scheme)
    call = delivered(dtype=dtype_of(precision))
    assert_serves(layer_of(weights, precision, provider), weights, call, precision)


@every_provider
@pytest.mark.parametrize("x_scales", [1, 2])
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel", "bf16", "mxfp4"])
def test_fp8_rows(scheme, x_scales, provider):
    weights, precision = weights_in(scheme), scheme if scheme.startswith("fp8") else "bf16"
    layer = layer_of(weights, provider=provider)
    assert_serves(layer, weights, delivered(x_scales=x_scales), precision)


@every_provider
def test_any_strides_give_the_same_bits(provider):
    layer = layer_of(weights_in("fp8-block", 2), provider=provider)
    x, counts, scale = delivered([5, 5], 5, x_scales=2).values()
    spaced = [t.repeat_interleave(2, dim=-1)[..., 1::2] for t in (x, counts, scale)]
    want = layer.batched(x, counts, x_scale=scale)
    assert torch.equal(layer.batched(x, counts, x_scale=scale.contiguous()), want)
    assert torch.equal(layer.batched(*spaced[:2], x_scale=spaced[2]), want)
    one = scale[:1, :1, :1].expand(2, 5, 2)
    assert torch.equal(*(layer.batched(x, counts, x_scale=s) for s in (one, one.contiguous())))


@every_provider
@pytest.mark.parametrize("scheme", ["bf16", "fp8-block"])
def test_unused_rows_do_not_leak(scheme, provider):
    """Gate and up are the identity, and expert e's down matrix is e + 1 times that."""
    eye, ones = torch.eye(128, device=DEVICE), torch.ones(3, 2, 1, device=DEVICE)
    w13, w2 = eye.repeat(3, 2, 1), torch.stack([eye, 2 * eye, 3 * eye])
    weights = ms.ExpertWeights(w13.bfloat16(), w2.bfloat16())
    if scheme != "bf16":
        weights = ms.ExpertWeights(w13.to(FP8), w2.to(FP8), ones, ones[:, :1].contiguous())
    counts = torch.tensor([2, 0, 8], dtype=torch.int32, device=DEVICE)
    scale = torch.where(live := counted(counts, 8), 1.0, torch.nan)[..., None]
    x = scale.repeat(1, 1, 128).to(FP8)
    y = layer_of(weights, provider=provider).batched(x, counts, x_scale=scale)
    want = torch.tensor([0.7311] * 2 + [2.1932] * 8, device=DEVICE)
    assert_exact(y[live], want[:, None].expand(10, 128))


@every_provider
def test_counts_out_of_range_and_idle_ranks(provider):
    weights = weights_in("bf16", 3)
    layer = layer_of(weights, provider=provider)
    assert_serves(layer, weights, delivered([2**31 - 1, -7, 6], 5), "bf16")
    for slab in (0, 5):
        assert layer.batched(**delivered([0, 0, 0], slab)).shape == (3, slab, D)


@every_provider
def test_the_router_and_the_shared_expert_play_no_part(provider):
    weights, activation = weights_in("fp16", 2, biased=True), ms.Activation("gelu", limit=1.5)
    routing = ms.Routing(1, "sigmoid", weight_on_input=True, scaling_factor=2.5)
    options = {"activation": activation, "shared_expert": weights_in("fp16", 1)}
    options["expert_map"] = torch.tensor([1, -1, 0, -1], dtype=torch.int32, device=DEVICE)
    layer = layer_of(weights, "fp16", provider, routing, **options)
    call = delivered([3, 4], 5, dtype=torch.float16)
    assert_serves(layer, weights, call, "fp16", activation=activation)


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block"])
def test_widths_that_no_tile_divides_and_no_gate(scheme):
    weights, activation = weights_in(scheme, None, 208, 80, gated=False), ms.Activation("relu2")
    layer, call = layer_of(weights, activation=activation), delivered(hidden=208, x_scales=2)
    assert_serves(layer, weights, call, scheme, activation=activation)


def test_memory_is_sized_by_the_local_experts(monkeypatch):
    weights, call = weights_in("fp8-block", 8), delivered([1] + [0] * 7, 16)
    expert_map = torch.full((256,), -1, dtype=torch.int32, device=DEVICE)
    expert_map[40:48] = torch.arange(8)
    layers = [layer_of(weights, expert_map=m, batched=True) for m in (None, expert_map)]
    scratches = []
    monkeypatch.setattr(batched, "Scratch", lambda *a: scratches.append(s := Scratch(*a)) or s)
    for layer in layers:
        assert layer.batched(**call).shape == (8, 16, D)
    assert scratches[0].taken == scratches[-1].taken < 1.1 * 8 * 16 * (D + F)


@every_provider
def test_in_place_and_in_a_copy_of_the_layer(provider):
    weights, call = weights_in("bf16", 2), delivered([5, 5], 5)
    layer = layer_of(weights, provider=provider, batched=True)
    want, other = layer.batched(**call), pickle.loads(pickle.dumps(layer))
    assert torch.equal(other.batched(**call, out=call["x"]), want)
    weights.w2.data = weights.w2.mT.contiguous().mT
    with pytest.raises(ValueError, match="than when it was built"):
        layer.batched(**call)


def test_one_compiled_graph_serves_every_m():
    layer = layer_of(weights_in("fp8-block", 2))
    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(layer.batched, fullgraph=True, dynamic=True, backend=backend)
    for nth, slab in enumerate([5, 9]):
        call = delivered([slab, slab], slab, x_scales=2)
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            assert torch.equal(compiled(**call), layer.batched(**call))


def test_backward_raises():
    layer, call = layer_of(weights_in("bf16", 2), provider="torch"), delivered([2, 2], 2)
    call["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="no backward pass"):
        layer.batched(**call).sum().backward()


BAD_CALLS = {
    r"x must have shape \[2, M, 256\], got \[4, 3, 256\]": lambda x, **_: {"x": x.repeat(2, 1, 1)},
    "x must have dtype": lambda x, **_: {"x": x.half(), "x_scale": None},
    "x has torch.float8_e4m3fn; pass both": lambda **_: {"x_scale": None},
    "x has torch.bfloat16; pass both": lambda x, **_: {"x": x.bfloat16()},
    "over the limit of 4194304": lambda x, **_: {"x": x[:, :1].expand(2, 2**21 + 1, D)},
    "counts must be of type Tensor": lambda **_: {"counts": None},
    "counts must have dtype torch.int32": lambda counts, **_: {"counts": counts.long()},
    r"counts must have shape \[2\]": lambda counts, **_: {"counts": counts[:1]},
    "x_scale must have dtype": lambda x_scale, **_: {"x_scale": x_scale.int()},
    "x_scale must have shape": lambda x_scale, **_: {"x_scale": x_scale[:, :1]},
    "x_scale must have one scale": lambda x_scale, **_: {"x_scale": x_scale.repeat(1, 1, 3)},
    "out must have dtype torch.bfloat16": lambda x, **_: {"out": x.half()},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused(message):
    layer = layer_of(weights_in("bf16", 2), provider="torch")
    call = delivered([3, 3], 3, x_scales=2)
    with pytest.raises((TypeError, ValueError), match=message):
        layer.batched(**call | BAD_CALLS[message](**call))


@pytest.mark.parametrize("force", ["path=grouped,block_m=16", *on_gpu("path=grouped,block_m=64")])
def test_forced_tiles(force):
    weights = weights_in("fp8-block")
    layer = forced_layer(force, weights, TOP2, "fp8-block", 1, torch.int32)
    assert_serves(layer, weights, delivered(x_scales=2), "fp8-block")


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [48, 128])
def test_paired_loads_change_no_bit(rows):
    """On rows as DeepEP delivers them. Each block meets tiles of both heights."""
    weights, call = weights_in("fp8-block", None, 1280, 768), delivered(hidden=1280, x_scales=10)

    def result(paired_rows):
        force = f"path=pipelined,{on_both(blocks=7, paired_rows=paired_rows)}"
        layer = forced_layer(force, weights, TOP2, "fp8-block", 1, torch.int32)
        return layer.batched(
            **call, out=torch.full_like(call["x"], torch.nan, dtype=torch.bfloat16)
        )

    want, live = result(0), counted(call["counts"], M)
    assert_right(want, weights, call, "fp8-block")
    assert torch.equal(result(rows)[live], want[live])


@pytest.mark.parametrize(
    ("slow_memory", "blocks", "rows"), [(True, True, 128), (True, False, 48), (False, True, 48)]
)
def test_tall_tiles_are_paired_only_for_block_fp8_on_slow_memory(slow_memory, blocks, rows):
    matrices = [(8, 2 * 2048, 7168), (8, 7168, 2048)]  # DeepSeek-V3's
    codes = [torch.empty(shape, dtype=FP8, device="meta") for shape in matrices]
    shapes = [(e, n // 128, k // 128) if blocks else (e, n, 1) for e, n, k in matrices]
    scales = [torch.empty(shape, device="meta") for shape in shapes]
    parameters = Parameters(ms.ExpertWeights(*codes, *scales))
    problem = describe(Spec(ms.Routing(1), torch.bfloat16), parameters)
    target = Target(90, 132, slow_memory)
    choice, routed = tuning.choose_batched(problem, target), tuning.choose(problem, target, 8 * 48)
    assert choice.up.paired_rows == choice.down.paired_rows == rows
    assert routed.up.paired_rows == routed.down.paired_rows == 48


def hopper_launches(scheme, dtype, slab, force=""):
    """For tensors without memory."""
    weights = weights_in(scheme, 8)
    held = {name: t.to("meta") for name, t in vars(weights).items() if torch.is_tensor(t)}
    parameters = Parameters(replace(weights, **held))
    problem = describe(Spec(ms.Routing(1), dtype, force=force), parameters)
    x = torch.empty(8, slab, D, dtype=dtype, device="meta")
    call = Call(parameters, Batch(x, counts=x.new_empty(8, dtype=torch.int32)), x)
    return batched.forward(
        problem, tuning.choose_batched(problem, Target(90, 132)), stand_in_call(call)
    )


@pytest.mark.parametrize(
    ("scheme", "dtype", "force", "stages"),
    [
        ("bf16", torch.bfloat16, "", "plan pipelined pipelined"),
        ("fp8-block", torch.bfloat16, "", "plan convert pipelined pipelined"),
        ("fp8-block", torch.bfloat16, "path=grouped", "plan convert looping looping"),
        ("nvfp4", torch.float16, "", "plan convert packed convert packed"),
    ],
)
def test_no_grid_grows_with_m(scheme, dtype, force, stages):
    short, long = (hopper_launches(scheme, dtype, slab, force) for slab in (2**15, 2**19))
    assert [each.kernel.__name__.split("_")[1] for each in long] == stages.split()
    assert [each.grid for each in short] == [each.grid for each in long]
    launch.check_chain(long)


def test_a_path_without_a_plan_cannot_be_forced():
    with pytest.raises(ValueError, match="batched layout has no few_tokens path"):
        hopper_launches("bf16", torch.bfloat16, 1, "path=few_tokens")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_converted_rows_are_what_the_packed_gemm_gets_on_its_own_path(dtype):
    x, scratch = randn(6, 96), Scratch(torch.device(DEVICE))
    got, want = (scratch.rows(6, 96, dtype) for _ in range(2))
    order = torch.arange(6, dtype=torch.int32, device=DEVICE).flip(0)
    launch.run([convert.convert(as_rows(x), order, order[1:2].clone(), got, interleave=True)])
    launch.run([interleave(x.flip(0).to(dtype if want.scale is None else x.dtype), want, False)])
    for ours, theirs in zip(got[:2], want[:2], strict=True):
        if ours is not None:
            assert torch.equal(ours[:4], theirs[:4])
            assert ours[4:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "mxfp4"])
def test_after_warm_up_nothing_compiles_or_syncs(scheme, monkeypatch):
    weights, compiled = weights_in(scheme, 3, 384), []
    layer = layer_of(weights, batched=True)
    sizes = [(slab, x_scales) for slab in (1, 16, 17, 1000) for x_scales in (0, 1, 3)]
    calls = [delivered([slab, 0, 1], slab, 384, x_scales=x_scales) for slab, x_scales in sizes]
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [layer.batched(**call) for call in calls]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []
    for y, call in zip(results, calls, strict=True):
        assert_right(y, weights, call, scheme if scheme.startswith("fp8") else "bf16")


@pytest.mark.gpu
def test_graphs_replay_with_new_counts_on_two_streams_at_once():
    weights = weights_in("fp8-block")
    layer, calls = layer_of(weights, batched=True), [delivered(x_scales=2) for _ in range(2)]
    side = torch.cuda.Stream()

    def both():
        side.wait_stream(main := torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = layer.batched(**calls[0])
        second = layer.batched(**calls[1])
        main.wait_stream(side)
        return first, second

    graph, outputs = capture(both)
    for _ in range(5):
        for call in calls:
            for name, new in delivered(torch.randint(M, (8,)).tolist(), x_scales=2).items():
                call[name].copy_(new)
        graph.replay()
        for y, call in zip(outputs, calls, strict=True):
            assert_right(y, weights, call, "fp8-block")


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "triton-portable"])
def test_offsets_past_2_to_the_31(provider):
    weights, few = weights_in("bf16", 3), delivered([7, 7, 7], 7)
    layer = layer_of(weights, provider=provider)
    x = few["x"].new_empty(3, 2**22 // 3, D)
    x[:, :7] = few["x"]
    assert torch.equal(layer.batched(x, few["counts"], out=x)[:, :7], layer.batched(**few))
