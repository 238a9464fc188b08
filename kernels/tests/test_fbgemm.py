"""The provider on FBGEMM GenAI's real kernels, and `ms.ops` beside their namesakes."""

from importlib import metadata

import pytest
import torch
import triton
from cases import (
    DEVICE,
    FP8,
    LLAMA4,
    assert_rows_close,
    capture,
    make_layer,
    poisoned,
    randn,
    random_weights,
    reference_experts,
    reference_moe,
    reference_routes,
    row_errors,
)

import metashuffle_kernels as ms
from metashuffle_kernels import support
from metashuffle_kernels.providers import fbgemm_wheel
from metashuffle_kernels.tuning import sm90

E, D, F = 16, 1024, 1024
TOKENS = 300


@pytest.fixture
def fbgemm():
    if (refusal := fbgemm_wheel.refusal()) is not None:
        pytest.skip(refusal)
    return fbgemm_wheel.kernels()


def inputs(tokens, experts=E):
    return randn(tokens, D, dtype=torch.bfloat16), randn(tokens, experts, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("precision", "hidden", "width", "cause"),
    [
        ("fp16", 1024, 1024, "bfloat16 activations"),
        ("fp8-block", 1024, 128, "per channel or per tensor"),
        ("fp8-static", 1024, 128, "dynamic activation scales"),
        ("fp8-channel", 512, 128, "hidden size that 1024 divides, not 512"),
        ("bf16", 1024, 768, "width that 1024 divides, not 768"),
    ],
)
def test_layers_that_its_kernels_do_not_cover_are_refused(precision, hidden, width, cause):
    with pytest.raises(ValueError, match=f"'fbgemm' cannot serve this layer.*{cause}"):
        make_layer(random_weights(1, hidden, width, precision), LLAMA4, precision, 1, "fbgemm")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"block_shape": (128, 128)}, "per channel"),
        ({"static_scales": True}, "dynamic"),
        ({"limit": 7.0}, "without a limit"),
        ({"biased": True}, "without biases"),
        ({"batch_invariant": True}, "batch invariance"),
    ],
)
def test_an_engine_learns_of_a_refusal_before_it_loads_weights(option, cause, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "fbgemm")
    layer = {"experts": E, "top_k": 1, "hidden": D, "width": F, "device": DEVICE}
    assert cause in support.refusal(**layer, dtype=torch.bfloat16, weight_dtype=FP8, **option)


def test_a_wheel_for_another_torch_is_refused_without_an_import(tmp_path, monkeypatch):
    record = tmp_path / "fbgemm_gpu_genai-1.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: fbgemm-gpu-genai\nVersion: 1.1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match=r"1\.1\.0 was not built for torch .*; pip install"):
        make_layer(random_weights(1, D, F, "bf16"), LLAMA4, "bf16", 1, "fbgemm")


def test_a_missing_wheel_is_named(monkeypatch):
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    with pytest.raises(ValueError, match="fbgemm-gpu-genai is not installed; pip install"):
        make_layer(random_weights(1, D, F, "bf16"), LLAMA4, "bf16", 1, "fbgemm")


@pytest.mark.gpu
@pytest.mark.usefixtures("fbgemm")
@pytest.mark.parametrize("precision", ["bf16", "fp8-channel", "fp8-tensor"])
@pytest.mark.parametrize("routing", [LLAMA4, ms.Routing(3, renormalize=True)], ids=["top1", "top3"])
def test_the_layer_is_right_and_compiles_nothing_after_warm_up(precision, routing, monkeypatch):
    weights = random_weights(E, D, F, precision)
    layer = make_layer(weights, routing, precision, TOKENS, "fbgemm")
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
    )
    for tokens in (1, 2, 15, 16, 17, 133, TOKENS):
        x, logits = inputs(tokens)
        want = reference_moe(x, logits, weights, routing)
        assert_rows_close(layer(x, logits, **poisoned(layer, x)), want, precision)
        mask = torch.arange(tokens, device=DEVICE) % 3 == 1
        x[mask], logits[mask], want[mask] = torch.nan, torch.nan, 0
        assert_rows_close(layer(x, logits, padding_mask=mask, out=x), want, precision)
    assert compiled == []


@pytest.mark.gpu
@pytest.mark.usefixtures("fbgemm")
def test_given_ids_an_expert_map_and_a_batch_of_several_pieces():
    weights, routing = random_weights(E, D, F, "bf16"), ms.Routing(16)
    expert_map = torch.full((64,), -1, dtype=torch.int32, device=DEVICE)
    expert_map[5::3][:E] = torch.arange(E, device=DEVICE)
    x, logits = inputs(2500, 64)
    ids, scores = reference_routes(logits, routing)
    options = {"expert_map": expert_map, "router_dtype": ids.dtype}
    layer = make_layer(weights, routing, "bf16", len(x), "fbgemm", **options)
    want = reference_experts(x, expert_map[ids], scores, weights)
    assert_rows_close(layer.experts(x, ids, scores, **poisoned(layer, x)), want, "bf16")


@pytest.mark.gpu
@pytest.mark.usefixtures("fbgemm")
@pytest.mark.parametrize("precision", ["bf16", "fp8-channel"])
def test_a_graph_replays_with_new_routing(precision):
    weights, (x, logits) = random_weights(E, D, F, precision), inputs(40)
    layer = make_layer(weights, LLAMA4, precision, TOKENS, "fbgemm")
    graph, out = capture(lambda: layer(x, logits))
    logits.normal_()
    out.fill_(torch.nan)
    graph.replay()
    assert_rows_close(out, reference_moe(x, logits, weights, LLAMA4), precision)


@pytest.mark.gpu
@pytest.mark.usefixtures("fbgemm")
def test_it_takes_over_if_the_tuned_kernels_fail_to_compile(monkeypatch, caplog):
    choose = sm90.tiling
    monkeypatch.setattr(sm90, "tiling", lambda *a: choose(*a)._replace(block_n=48))
    weights, (x, logits) = random_weights(E, D, F, "bf16"), inputs(TOKENS)
    layer = make_layer(weights, LLAMA4, "bf16", TOKENS, provider=None)
    assert layer.provider == "fbgemm"
    assert "tuned for Hopper failed to build" in caplog.text
    caplog.clear()
    assert_rows_close(layer(x, logits), reference_moe(x, logits, weights, LLAMA4), "bf16")


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "top_k"), [(16, 1), (128, 1), (32, 2), (128, 4)])
def test_index_shuffling_equals_its_namesake_but_for_the_order(experts, top_k, fbgemm):
    scores, kept = randn(1000, experts), (4, 12)
    valid = torch.tensor([900], dtype=torch.int32, device=DEVICE)
    results = [
        f(scores, *kept, valid, top_k) for f in (ms.ops.index_shuffling, fbgemm.index_shuffling)
    ]
    ours, theirs = ([t.tolist() for t in result] for result in results)
    assert ours[0] == theirs[0]
    listed = ours[0][-1]
    ours, theirs = ([*zip(r[1][:listed], r[2][:listed], strict=True)] for r in (ours, theirs))
    assert ours == sorted(theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["grouped_gemm", "grouped_gemm_fp8_rowwise"])
def test_the_gemms_equal_their_namesakes(name, fbgemm):
    fp8, sizes = "fp8" in name, torch.tensor([700, 0, 1, 129], dtype=torch.int32, device=DEVICE)
    x, w = (randn(rows, 512, dtype=FP8 if fp8 else torch.bfloat16) for rows in (900, 4 * 256))
    scales = [torch.rand(len(t), device=DEVICE) + 0.1 for t in (x, w)] if fp8 else []
    with fbgemm_wheel.brief_autotuning(fp8):
        theirs = getattr(fbgemm, name)(x, w, sizes, *scales, _use_warp_specialization=False)
    ours = getattr(ms.ops, name)(x, w, sizes, *scales)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert row_errors(ours[:830], theirs[:830].float()).max() < 0.005
