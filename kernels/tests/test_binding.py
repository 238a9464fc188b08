"""Launches that were bound once serve other tensors exactly as Triton's own launcher would."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from cases import (
    DEVICE,
    FP8,
    LLAMA4,
    assert_rows_close,
    dtype_of,
    make_layer,
    poisoned,
    randn,
    random_in,
    reference_moe,
    through_triton,
)

import metashuffle_kernels as ms
from metashuffle_kernels import paths, recent, tuning
from metashuffle_kernels.binding import chain, driver, graphs, stand_ins
from metashuffle_kernels.paths import batched
from metashuffle_kernels.prepared import as_batched
from metashuffle_kernels.problem import Batch, Call, Parameters, Spec, describe
from metashuffle_kernels.tuning.target import Target

HOPPER = Target(90, sms=132)
SCHEMES = ["bf16", "fp16", "fp8-block", "fp8-static", "mxfp4", "nvfp4", "int4-32z"]


def weights_in(scheme, experts=8):
    return random_in(scheme, experts, 256, 128, biased=True)


def views_in(value):
    value = getattr(value, "base", value)  # of a tensor descriptor
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for field in value:
            yield from views_in(field)


def assert_relocates(build, call):
    addresses = stand_ins.addresses(call, call.workspace)
    want = [*views_in([launch.args for launch in build(call)])]
    got = [*views_in([launch.args for launch in build(stand_ins.stand_in_call(call))])]
    assert len(got) == len(want) > 10
    for view, real in zip(got, want, strict=True):
        number, offset = stand_ins.place_of(view)
        assert addresses[number] + offset == real.data_ptr()
        assert (view.dtype, view.shape, view.stride()) == (real.dtype, real.shape, real.stride())


@pytest.mark.parametrize("tokens", [1, 24, 600])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_stand_ins_lead_back_to_the_tensors(scheme, tokens):
    bias, table = randn(9)[1:], torch.arange(8, device=DEVICE).int()
    parameters = Parameters(weights_in(scheme), None, table, bias)
    problem = describe(Spec(ms.Routing(2), dtype_of(scheme)), parameters)
    x, mask = randn(tokens, 256, dtype=dtype_of(scheme)), (randn(tokens + 3) > 1)[3:]
    workspace = torch.empty(1 << 22, dtype=torch.uint8, device=DEVICE)
    call = Call(parameters, Batch(x, randn(tokens, 8), padding_mask=mask), x, workspace)
    choice = tuning.choose(problem, HOPPER, tuning.bucket(tokens))
    assert_relocates(lambda each: paths.forward(problem, choice, each), call)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stand_ins_in_the_batched_layout(scheme):
    parameters = Parameters(weights_in(scheme))
    problem = describe(as_batched(Spec(ms.Routing(2), dtype_of(scheme)), "triton"), parameters)
    counts = torch.zeros(9, dtype=torch.int32, device=DEVICE)[1:]
    batch = Batch(randn(8, 5, 256, dtype=FP8), x_scale=randn(8, 2, 5).mT, counts=counts)
    workspace = torch.empty(1 << 20, dtype=torch.uint8, device=DEVICE)
    call = Call(parameters, batch, randn(8, 5, 256, dtype=dtype_of(scheme)), workspace)
    choice = tuning.choose_batched(problem, HOPPER, x_group=128)
    assert_relocates(lambda each: batched.forward(problem, choice, each), call)


def test_a_copy_cannot_be_bound():
    call = Call(Parameters(weights_in("bf16")), Batch(randn(4, 256)), randn(4, 256))
    with pytest.raises(RuntimeError, match="no view"):
        stand_ins.place_of(stand_ins.stand_in_call(call).batch.x.clone())


def test_tables_by_size_stay_bounded():
    table = {}
    for size in range(3 * recent.MOST_ENTRIES):
        recent.remember(table, size, size)
        assert table[size] == size
        assert len(table) <= recent.MOST_ENTRIES


def test_overlaps_are_refused_in_a_call_of_a_known_form():
    layer = make_layer(weights_in("bf16"), ms.Routing(2), "bf16", 4, router_dtype=torch.float32)
    rows, logits, size = randn(9, 256, dtype=torch.bfloat16), randn(4, 8), layer.workspace_bytes(4)
    memory = torch.empty(size + 4096, dtype=torch.uint8, device=DEVICE)
    layer(rows[:4], logits, out=rows[4:8], workspace=memory)
    with pytest.raises(ValueError, match="out overlaps x"):
        layer(rows[:4], logits, out=rows[3:7], workspace=memory)
    inside, beyond = (memory[n : n + 2048].view(torch.bfloat16).view(4, 256) for n in (0, size))
    layer(rows[:4], logits, out=beyond, workspace=memory)
    with pytest.raises(ValueError, match="workspace overlaps out"):
        layer(rows[:4], logits, out=inside, workspace=memory)


@pytest.fixture
def starts(monkeypatch):
    """The bound chains that have started."""
    started, start = [], chain.BoundChain.start
    monkeypatch.setattr(chain.BoundChain, "start", lambda *a: (started.append(a[0]), start(*a)))
    return started


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_bound_calls_equal_tritons(scheme, starts):
    layers = [make_layer(weights_in(scheme), ms.Routing(2), scheme, 600) for _ in range(2)]
    for tokens in (1, 24, 599, 600):
        for layer in layers:
            x, logits = (randn(tokens, n, dtype=dtype_of(scheme)) for n in (256, 8))
            with through_triton() as seen:
                want = layer(x, logits)
            assert len(seen) >= 3
            assert torch.equal(layer(x, logits), want)
            assert torch.equal(layer(x.T.contiguous().T, logits.repeat(1, 2)[:, :8]), want)
            assert torch.equal(layer(x, logits, out=x), want)
    assert (len(starts), len(set(starts))) == (24, 4)


@pytest.mark.gpu
def test_a_mask_may_come_and_go():
    """With K = 1 it adds a launch."""
    weights = weights_in("bf16")
    layer = make_layer(weights, LLAMA4, "bf16", 600)
    x, logits = (randn(600, n, dtype=torch.bfloat16) for n in (256, 8))
    want, mask = layer(x, logits), randn(600) > 0
    assert_rows_close(want, reference_moe(x, logits, weights, LLAMA4), "bf16")
    assert torch.equal(layer(x, logits, padding_mask=mask), want * ~mask[:, None])
    assert torch.equal(layer(x, logits), want)


@pytest.mark.gpu
def test_threads_share_a_chain_on_streams_of_their_own():
    layer = make_layer(weights_in("bf16"), ms.Routing(2), "bf16", 600)
    inputs = [[randn(600, n, dtype=torch.bfloat16) for n in (256, 8)] for _ in range(4)]
    wanted = [layer(*each) for each in inputs]
    torch.cuda.synchronize()

    def serve(n):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(y, wanted[n]) for y in [layer(*inputs[n]) for _ in range(200)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(serve, range(4)))


@pytest.fixture
def as_graphs(monkeypatch):
    """For each start of a chain, whether a graph served it."""
    served, start = [], graphs.Graphs.start
    monkeypatch.setattr(graphs.Graphs, "start", lambda *a: served.append(start(*a)) or served[-1])
    return served


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["bf16", "fp8-block"])
def test_queued_calls_keep_their_own_tensors_and_sizes(scheme, as_graphs):
    """All share one graph, and the GPU starts the first only after the host has made the last."""
    layers = [make_layer(weights_in(scheme), ms.Routing(2), scheme, 600) for _ in range(3)]
    calls = [
        partial(layers[n % 3], *(randn(600 - n, size, dtype=torch.bfloat16) for size in (256, 8)))
        for n in range(60)
    ]
    with through_triton():
        wanted = [call() for call in calls]
    outs = [call().fill_(torch.nan) for call in calls]
    torch.cuda._sleep(1 << 30)
    (awake := torch.cuda.Event()).record()
    for call, out in zip(calls, outs, strict=True):
        call(out=out)
    assert not awake.query()
    assert all(map(torch.equal, outs, wanted))
    assert as_graphs == [True] * 120


@pytest.mark.gpu
def test_a_first_eager_call_leaves_another_streams_capture_whole(as_graphs):
    layer = make_layer(weights_in("bf16"), ms.Routing(2), "bf16", 600)
    x, logits = (randn(300, n, dtype=torch.bfloat16) for n in (256, 8))
    want, eager, graph = layer(x, logits), poisoned(layer, x), torch.cuda.CUDAGraph()
    other = torch.cuda.Stream(priority=-1)
    with torch.cuda.graph(graph):
        captured = layer(x, logits)
        with torch.cuda.stream(other):
            layer(x, logits, **eager)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(captured, want)
    assert torch.equal(eager["out"], want)
    assert as_graphs == [True, False, True]


@pytest.mark.gpu
def test_a_green_contexts_stream_gets_no_graph(as_graphs):
    layer = make_layer(weights_in("bf16"), ms.Routing(2), "bf16", 600)
    x, logits = (randn(600, n, dtype=torch.bfloat16) for n in (256, 8))
    want, share = layer(x, logits), torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(share.Stream()):
        assert torch.equal(layer(x, logits), want)
    assert as_graphs == [True, False]


@pytest.mark.gpu
def test_graphs_that_the_driver_refuses_are_freed_and_reported_once(monkeypatch, caplog, as_graphs):
    called, call = [], driver.call
    monkeypatch.setattr(driver, "call", lambda *a: called.append(a[0]) or call(*a))
    monkeypatch.setattr(driver, "edge", lambda _chained: bytes([255] * 8))
    weights, routing = weights_in("bf16", experts=5), ms.Routing(2)
    layer = make_layer(weights, routing, "bf16", 2)
    for tokens in (1, 2, 2):
        x, logits = (randn(tokens, n, dtype=torch.bfloat16) for n in (256, 5))
        assert_rows_close(layer(x, logits), reference_moe(x, logits, weights, routing), "bf16")
    assert caplog.text.count("cuGraphAddDependencies") == 1
    assert called.count("cuGraphCreate") == called.count("cuGraphDestroy") == 2
    assert as_graphs == [False] * 3


@pytest.mark.gpu
def test_another_convention_is_left_to_triton(monkeypatch, caplog, starts):
    monkeypatch.setattr(driver, "parameter_sizes", lambda _function: None)
    weights, routing = weights_in("bf16", experts=7), ms.Routing(2)
    x, logits = (randn(2, n, dtype=torch.bfloat16) for n in (256, 7))
    got = make_layer(weights, routing, "bf16", 2)(x, logits)
    assert_rows_close(got, reference_moe(x, logits, weights, routing), "bf16")
    assert "slower launcher" in caplog.text
    assert not starts
