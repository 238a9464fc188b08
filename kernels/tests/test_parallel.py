"""The expert-parallel layer on 2, 4 and 8 real ranks: gloo, or NCCL where there is a GPU.

A function that is no test runs on every rank.
"""

import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from cases import (
    DEVICE,
    LLAMA4,
    assert_rows_close,
    capture,
    random_4bit,
    random_weights,
    reference_experts,
    reference_moe,
    reference_routes,
)
from parallel_cases import ROUTINGS, Model, Observer, Reads
from tolerances import assert_exact
from world import World, groups

import metashuffle_kernels as ms

pytestmark = pytest.mark.xdist_group("parallel")
both_modes = pytest.mark.parametrize("mode", ["eager", "graph"])
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="is for gloo ranks")

# Ranks, and those of one host. More than four take too long to take turns on one GPU.
GRIDS = [(2, 1), (4, 1), (4, 2), *(pytest.param(8, tp, marks=cpu_only) for tp in (1, 4))]
DEEPSEEK = ms.Routing(8, "sigmoid", True, groups=4, top_groups=3, scaling_factor=2.5)
MODELS = {
    "bf16": Model(),
    "llama4-fp8-channel": Model("fp8-channel", LLAMA4),
    "fp8-block": Model("fp8-block", DEEPSEEK, shared=False, corrected=True),
    "fp32-uneven": Model("fp32", ms.Routing(3), placement="uneven"),
}
ON_KERNELS = Model(provider="triton", experts=4, width=64, max_tokens=5, routing=ms.Routing(2))


@pytest.fixture(scope="module")
def world():
    """From a size to its world, which is started again only if a test ended it."""
    started = {}

    def of_size(size):
        if size not in started or not started[size].alive:
            started[size] = World(size)
        return started[size]

    yield of_size
    for each in started.values():
        each.close()


def match_one_rank(model, mode):
    layer, most = model.layer(mode), model.max_tokens
    ragged = [most, 0, 1, 3, most - 1, 2, 0, 9][model.host]
    batches = [(most, "all-to-one"), (ragged, "skewed"), (most - ragged, "even"), (0, "even")]
    for tokens, routing in batches:
        x, logits = model.batch(tokens, routing)
        got = layer(x, logits)
        model.check(got, x, logits)
        assert torch.equal(layer(x, logits), got)


@both_modes
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("ranks", "tp"), GRIDS)
def test_matches_one_rank(world, ranks, tp, model, mode):
    world(ranks).run(match_one_rank, replace(MODELS[model], tp=tp), mode)


@both_modes
@pytest.mark.parametrize(
    ("ranks", "model"),
    [
        pytest.param(4, Model(tp=2, placement="whole experts"), id="whole experts in a host"),
        pytest.param(2, Model(tp=2), id="one host"),
        pytest.param(2, Model("fp8-static"), id="static scales"),
        pytest.param(2, replace(ON_KERNELS, precision="fp8-static"), id="kernels, static scales"),
        pytest.param(4, replace(ON_KERNELS, precision="fp8-channel", tp=2), id="kernels, FP8"),
    ],
)
def test_other_layouts_match_one_rank(world, ranks, model, mode):
    world(ranks).run(match_one_rank, model, mode)


def drop_routes(model, mode):
    layer, (x, logits) = model.layer(mode), model.batch(5)
    ids, scores = reference_routes(logits, model.routing)
    ids[0], ids[1, 1], ids[2, 0] = -1, -1, ids[2, 1]
    want = reference_experts(x, ids, scores, model.whole()[0])
    ids[0, 0], ids[1, 1] = 2**32 + 1, model.experts
    padding = torch.arange(5, device=DEVICE) == 3
    want += reference_moe(x, logits[:, :1], model.whole()[1], ms.Routing(1))
    x[3], want[3] = torch.nan, 0
    strided = x.T.contiguous().T
    assert_rows_close(layer.experts(strided, ids, scores, padding_mask=padding), want, "bf16")
    assert not layer(x, logits, padding_mask=torch.ones_like(padding)).any()


@both_modes
@pytest.mark.parametrize("provider", ["triton", pytest.param("torch", marks=cpu_only)])
def test_given_routes_and_padding(world, provider, mode):
    world(4).run(drop_routes, replace(ON_KERNELS, provider=provider, tp=2), mode)


def cancel_across_ranks(mode, provider):
    """Each rank's sum is past float16's range, at 102,400 and -76,800, and the total is not."""
    w13, w2 = (torch.zeros(1, rows, 16, dtype=torch.float16, device=DEVICE) for rows in (32, 16))
    w13[:, [0, 16], 0], w2[:, :, 0] = 320, [1, -0.75][dist.get_rank()]
    options = {"max_tokens": 1, "mode": mode, "provider": provider}
    layer = ms.ExpertParallelLayer(
        ms.ExpertWeights(w13, w2), ms.Routing(2), groups(1)[0], **options
    )
    x, ids = torch.ones_like(w2[0, :1]), torch.arange(2, device=DEVICE)[None]
    out = layer.experts(x.requires_grad_(), ids, ids * 0.0 + 1)
    assert_exact(out, torch.full(x.shape, 25600.0, device=DEVICE))
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@both_modes
@pytest.mark.parametrize("provider", ["triton", pytest.param("torch", marks=cpu_only)])
def test_float16_sums_of_ranks_do_not_overflow_and_have_no_gradient(world, provider, mode):
    world(2).run(cancel_across_ranks, mode, provider)


def share_4_bit_experts():
    torch.manual_seed(0)
    whole, routing, rank = random_4bit(4, 64, 32, "int4-32z"), ms.Routing(2), dist.get_rank()
    own = {name: t.chunk(2)[rank] for name, t in vars(whole).items() if torch.is_tensor(t)}
    options = {"max_tokens": 5, "dtype": torch.bfloat16}
    layer = ms.ExpertParallelLayer(replace(whole, **own), routing, groups(1)[0], **options)
    x, logits = Model(experts=4, hidden=64).batch(5)
    assert_rows_close(layer(x, logits), reference_moe(x, logits, whole, routing), "bf16")


def test_4_bit_experts_on_two_ranks(world):
    world(2).run(share_4_bit_experts)


def overflow_one_call():
    model = Model("fp32", ms.Routing(1), shared=False, experts=2, hidden=16, width=16)
    model = replace(model, max_tokens=70_000)
    x, logits = model.batch(model.max_tokens, "all-to-one")
    model.check(model.layer("eager")(x, logits), x, logits)


@cpu_only
def test_a_rank_can_get_more_rows_than_one_layer_call_takes(world):
    world(2).run(overflow_one_call)


def bytes_sent(model, mode, tokens, routing, deduplicated=True):
    """By kind, the bytes that this rank sends to other hosts and inside its own."""
    layer = model.layer(mode) if deduplicated else model.layer(mode, tp_group=None)
    with Observer() as seen:
        layer(*model.batch(tokens, routing))
    across, inside = Counter(), Counter()
    for target, kind, size in seen.transfers:
        (inside if target // model.tp == model.host else across)[kind] += size
    return across, inside


def visits(model, tokens, routing, own_too=False):
    """The other hosts that hold an expert of a token, summed over this host's tokens."""
    ids, _ = reference_routes(model.batch(tokens, routing)[1], model.routing, model.bias)
    hosts = (ids // (model.experts // model.hosts)).tolist()
    return sum(len({host for host in row if own_too or host != model.host}) for row in hosts)


def row_bytes(model):
    """Of a token on its way out, and of a result."""
    x = model.hidden + 4 if model.precision.startswith("fp8") else 2 * model.hidden
    return x + 8 * model.routing.top_k, 2 * model.hidden


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("name", ["bf16", "fp8-block"])
def test_eager_mode_sends_each_token_once_and_no_padding(world, name, routing):
    model, tokens = MODELS[name], 13
    out, back = row_bytes(model)
    sent = [across for across, _ in world(4).run(bytes_sent, model, "eager", tokens, routing)]
    needed = world(4).run(visits, model, tokens, routing)
    assert [rank["rows"] for rank in sent] == [rows * out for rows in needed]
    assert sum(rank["results"] for rank in sent) == sum(needed) * back
    assert [rank["counts"] for rank in sent] == [3 * 8] * 4


@pytest.mark.parametrize("name", ["bf16", "llama4-fp8-channel", "fp8-block"])
def test_graph_mode_sends_max_tokens_rows_whatever_k_is(world, name):
    model = MODELS[name]
    out, back = (3 * model.max_tokens * size for size in row_bytes(model))
    for across, _ in world(4).run(bytes_sent, model, "graph", 13, "skewed"):
        assert across == {"rows": out, "results": back}


@both_modes
@pytest.mark.parametrize(("ranks", "tp"), [(4, 2), pytest.param(8, 4, marks=cpu_only)])
def test_deduplication_cuts_cross_host_bytes_by_the_tp_size(world, ranks, tp, mode):
    model, hosts, tokens = Model(tp=tp, routing=ms.Routing(2), max_tokens=20), ranks // tp, 20
    arguments = (bytes_sent, model, mode, tokens, "even")
    with_it, without = (world(ranks).run(*arguments, each) for each in (True, False))
    for kind in ("rows", "results"):
        across = [sum(across[kind] for across, _ in run) for run in (with_it, without)]
        assert across[0] * tp == across[1] > 0

    # Inside a host, all that arrives is gathered and scattered, and then the output is gathered.
    arrived = hosts * hosts * tokens
    if mode == "eager":
        arrived = sum(world(ranks).run(visits, model, tokens, "even", True)) // tp
    out, back = row_bytes(model)
    assert sum(inside["rows"] for _, inside in with_it) == (tp - 1) * arrived * out
    results = (tp - 1) * (arrived + hosts * tokens) * back
    assert sum(inside["results"] for _, inside in with_it) == results


def observe(model, mode):
    layer, observed = model.layer(mode), []
    layer(*model.batch(model.max_tokens))
    for routing in ("even", "all-to-one"):
        batch = model.batch(model.max_tokens, routing)
        with Observer() as seen, Reads() as reads:
            layer(*batch)
        observed.append((seen.operators, reads.calls))
    return observed


def test_graph_mode_reads_no_value_and_has_static_shapes(world):
    model = replace(ON_KERNELS, precision="fp8-channel", tp=2)
    for (even, reads), (all_to_one, more_reads) in world(4).run(observe, model, "graph"):
        assert reads == more_reads == []
        assert even == all_to_one


def test_eager_mode_reads_values_once_and_has_dynamic_shapes(world):
    model = replace(ON_KERNELS, precision="fp8-channel", tp=2)
    for (even, reads), (all_to_one, more_reads) in world(4).run(observe, model, "eager"):
        assert reads == more_reads == ["tolist"]
        assert even != all_to_one


@contextmanager
def no_blocking_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def replay(model):
    layer, tokens = model.layer("graph"), [model.max_tokens, 1, 0, 7][model.host]
    x, logits = model.batch(tokens)
    graph, out = capture(lambda: layer(x, logits))
    for routing in reversed(ROUTINGS):
        for static, new in zip((x, logits), model.batch(tokens, routing), strict=True):
            static.copy_(new)
        out.fill_(torch.nan)
        graph.replay()
        layer.synchronize()
        model.check(out, x, logits)
        with no_blocking_sync():
            uncaptured = layer(x, logits)
        assert torch.equal(uncaptured, out)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["bf16", "llama4-fp8-channel", "fp8-block"])
@pytest.mark.parametrize(("ranks", "tp"), GRIDS[:3])
def test_graph_replays_with_new_routing(world, ranks, tp, model):
    world(ranks).run(replay, replace(MODELS[model], tp=tp))


def capture_eager_mode():
    layer, batch = Model().layer("eager"), Model().batch(4)
    with pytest.raises(ValueError, match="to capture it, use mode 'graph'"):
        capture(lambda: layer(*batch))


@pytest.mark.gpu
def test_eager_mode_refuses_capture(world):
    world(2).run(capture_eager_mode)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


# What the last rank alone does differently, and the error that all ranks get.
DISAGREEMENTS = {
    "mode must be the same on all ranks, but rank 0 has eager and rank 3 has graph": lambda: {
        "mode": "graph"
    },
    "max_tokens must be the same": lambda: {"max_tokens": 4},
    "routing must be the same": lambda: {"routing": ms.Routing(2, renormalize=True)},
    "activation must be the same": lambda: {"activation": ms.Activation(limit=7.0)},
    "shared_expert must be the same": lambda: {"shared_expert": None},
    "number of experts must be the same": lambda: {"expert_map": int32(-1, -1, 0, 1, -1)},
    "has D=128 F=32 .* and rank 3 has D=128 F=64": lambda: {
        "weights": random_weights(2, 128, 64, "bf16")
    },
    r"expert 1 is on the ranks \[0, 1, 3\]": lambda: {"expert_map": int32(-1, 0, 0, 1)},
    "this rank's 2 experts, got 2": lambda: {"expert_map": int32(-1, -1, 1, 2)},
    "mode must be one of 'eager', 'graph'": lambda: {"mode": "static"},
    "timeout must be a positive number": lambda: {"timeout": 0},
    "D must be a multiple of 2; got 127": lambda: {"weights": random_weights(2, 127, 32, "bf16")},
}
SMALL = replace(ON_KERNELS, provider=None)


def disagree(message):
    overrides = DISAGREEMENTS[message]() if dist.get_rank() == 3 else {}
    with pytest.raises(ValueError, match=message):
        replace(SMALL, tp=2).layer(**{"mode": "eager"} | overrides)


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_one_rank_that_differs_is_an_error_on_all(world, message):
    world(4).run(disagree, message)


def misuse():
    with pytest.raises(ValueError, match="must cross like the columns and rows of a grid"):
        SMALL.layer("eager", tp_group=groups(1)[0])
    with pytest.raises(ValueError, match=r"expert 0 is on the ranks \[\]"):
        SMALL.layer("eager", expert_map=int32(-1, -1, -1, -1))
    with pytest.raises(TypeError, match="group must be of type ProcessGroup"):
        SMALL.layer("eager", group=None)

    layer, (x, logits) = SMALL.layer("graph"), SMALL.batch(6)
    with pytest.raises(ValueError, match="x has 6 tokens, over the max_tokens of 5"):
        layer(x, logits)
    with pytest.raises(ValueError, match=r"router_logits must have shape \[5, 4\]"):
        layer(x[:5], logits[:5, :2])
    SMALL.check(layer(x[:5], logits[:5]), x[:5], logits[:5])

    one_host = replace(SMALL, tp=2)
    with pytest.raises(ValueError, match=r"the same tokens, but have \[2, 3\] rows"):
        one_host.layer("eager")(*one_host.batch(2 + dist.get_rank()))


def test_errors(world):
    world(2).run(misuse)


_prepared = {}


def prepare_to_wait(mode):
    batch = SMALL.batch(5)
    SMALL.layer(mode)(*batch)  # compiles and connects, with patience
    layer = SMALL.layer(mode, timeout=1 if dist.get_rank() == 0 else 60)
    _prepared.update(layer=layer, batch=batch, call=lambda: layer(*batch))
    if mode == "graph" and DEVICE == "cuda":
        _prepared["call"] = capture(_prepared["call"])[0].replay
    torch.zeros(1, device=DEVICE).item()


def wait_in_vain():
    def call_and_wait():
        _prepared["call"]()
        _prepared["layer"].synchronize()

    started = time.monotonic()
    with pytest.raises(TimeoutError, match=r"rank 0 got no answer .* A rank has died"):
        call_and_wait()
    assert time.monotonic() - started < 20
    with pytest.raises(RuntimeError, match="out of step since a call ended in TimeoutError"):
        _prepared["layer"](*_prepared["batch"])


@both_modes
@pytest.mark.parametrize("fate", ["silent", pytest.param("killed", marks=cpu_only)])
def test_a_lost_rank_is_a_timeout(world, fate, mode):
    pair = world(2)
    pair.run(prepare_to_wait, mode)
    if fate == "killed":
        pair.kill(1)
    pair.run(wait_in_vain, ranks=[0])
    pair.close()
