"""The building blocks in `ms.ops`."""

import pytest
import torch
from cases import DEVICE, FP8, assert_rows_close, capture, on_gpu, randn

import metashuffle_kernels as ms
from metashuffle_kernels.ops import launches


@pytest.fixture(params=["kernels", "torch"])
def _both_ways(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(launches, "uses_kernels", lambda *_, **__: False)


def assert_sorted(result, ids, experts, tokens, kept=None):
    """`ids` [listed tokens, K] are the experts that should have been picked."""
    kept = kept or range(experts)
    routes = sorted((e, t) for t, row in enumerate(ids.tolist()) for e in row if e in kept)
    counts, got_experts, got_tokens = (t.tolist() for t in result)
    want = torch.tensor([e for e, _ in routes], dtype=torch.int64).bincount(minlength=experts)
    assert counts == [*want.tolist(), tokens, len(routes)]
    assert got_experts[: len(routes)] == [e - kept.start for e, _ in routes]
    assert got_tokens[: len(routes)] == [t for _, t in routes]


def best(scores, top_k):
    return scores.float().sort(dim=1, descending=True, stable=True).indices[:, :top_k]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [(1, 1), (16, 1), (60, 3), (1024, 16), *on_gpu((128, 1), (8, 2), (256, 8), (512, 10))],
)
def test_index_shuffling(experts, top_k, dtype):
    for tokens in (
        [0, 1, 5, 33, 100] if DEVICE == "cpu" else [0, 1, 5, 16, 33, 100, 256, 1000, 40001]
    ):
        scores = (randn(tokens, experts) * 8).round().to(dtype) / 8  # with many ties, and -0
        result = ms.ops.index_shuffling(scores, top_k=top_k)
        assert_sorted(result, best(scores, top_k), experts, tokens)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("tokens", [20, 300])
def test_index_shuffling_of_some_experts_and_tokens(tokens):
    scores, valid = randn(tokens, 16), torch.tensor([tokens - 7], dtype=torch.int32, device=DEVICE)
    result = ms.ops.index_shuffling(scores, 4, 12, valid, 2)
    assert_sorted(result, best(scores[:-7], 2), 16, tokens, range(4, 12))


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nan_ranks_below_minus_infinity(dtype):
    nan, inf = torch.nan, torch.inf
    scores = [[nan, -inf, -nan, -1], [nan, nan, nan, nan], [0, inf, nan, inf], [-0.0, 0, -1, 0]]
    result = ms.ops.index_shuffling(torch.tensor(scores, dtype=dtype, device=DEVICE), top_k=2)
    assert_sorted(result, torch.tensor([[3, 1], [0, 1], [1, 3], [0, 1]]), 4, 4)


def grouped_reference(x, w, sizes):
    groups = zip(x[: sum(sizes)].split(sizes), w.chunk(len(sizes)), strict=True)
    return torch.cat([rows @ matrix.T for rows, matrix in groups])


SIZES = pytest.mark.parametrize(
    "sizes",
    [
        [3, 0, 9],
        [70, 0, 1, 129],
        pytest.param([1, 0, 2, 131, *[1] * 16], id="past a band of tiles"),
        pytest.param([2, *[0] * 300, 19, 1], id="too many groups to search"),
        *on_gpu([700, 0, 1, 1290, 64]),
    ],
    ids=str,
)


@pytest.mark.usefixtures("_both_ways")
@SIZES
@pytest.mark.parametrize(("columns", "inner"), [(144, 272), (50, 37)])
def test_grouped_gemm(sizes, columns, inner):
    x, w = (randn(n, inner, dtype=torch.bfloat16) for n in (sum(sizes) + 5, len(sizes) * columns))
    got = ms.ops.grouped_gemm(x, w, torch.tensor(sizes, device=DEVICE))
    assert got.shape == (len(x), columns)
    assert_rows_close(got[:-5], grouped_reference(x.float(), w.float(), sizes), "bf16")


@pytest.mark.usefixtures("_both_ways")
@SIZES
def test_grouped_gemm_fp8_rowwise(sizes):
    x, w = (randn(n, 272, dtype=FP8) for n in (sum(sizes), len(sizes) * 144))
    x_scale, w_scale = (torch.rand(len(t), device=DEVICE) + 0.1 for t in (x, w))
    got = ms.ops.grouped_gemm_fp8_rowwise(
        x, w, torch.tensor(sizes, device=DEVICE).int(), x_scale, w_scale
    )
    assert got.dtype == torch.bfloat16
    want = grouped_reference(x.float() * x_scale[:, None], w.float() * w_scale[:, None], sizes)
    assert_rows_close(got, want, "bf16")


@pytest.mark.usefixtures("_both_ways")
@SIZES
def test_grouped_gemm_adds_into_a_tensor(sizes):
    rows = sum(sizes)
    x, w, out = (randn(n, 64, dtype=torch.float16) for n in (rows + 5, len(sizes) * 64, rows))
    indices = torch.cat([torch.randint(rows, (rows,)), torch.full((5,), -(2**30))]).to(DEVICE)
    want = out.float().index_add(0, indices[:rows], grouped_reference(x.float(), w.float(), sizes))
    options = {"_output_tensor": out, "_scatter_add_indices": indices}
    assert ms.ops.grouped_gemm(x, w, torch.tensor(sizes, device=DEVICE), **options) is out
    assert_rows_close(out, want, "fp16")


@pytest.mark.gpu
def test_many_rows_added_to_a_float32_output():
    x, w = (randn(rows, 1024, dtype=torch.bfloat16) for rows in (2048, 1024))
    out, indices = torch.zeros(2048, 1024, device=DEVICE), torch.randperm(2048, device=DEVICE)
    options = {"_output_tensor": out, "_scatter_add_indices": indices}
    ms.ops.grouped_gemm(x, w, torch.tensor([2048], device=DEVICE), **options)
    assert_rows_close(out[indices], x.float() @ w.float().T, "fp16")


@pytest.mark.gpu
def test_the_blocks_replay_in_a_graph():
    scores, x, w = (
        randn(*shape, dtype=torch.bfloat16) for shape in ((512, 4), (512, 64), (256, 64))
    )

    def call():
        counts, _, tokens = ms.ops.index_shuffling(scores)
        return ms.ops.grouped_gemm(x[tokens], w, counts[:4])

    graph, out = capture(call)
    scores.normal_()
    graph.replay()
    assert torch.equal(out, call())


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("rows", [2, *on_gpu(512)])
def test_grouped_gemm_adds_nothing_outside_its_tensor(rows):
    x, w, around = (randn(n, 64, dtype=torch.float16) for n in (rows, 64, 8))
    before, indices = around.clone(), torch.tensor([-1, 3] * (rows // 2), device=DEVICE)
    options = {"_output_tensor": around[2:4], "_scatter_add_indices": indices}
    ms.ops.grouped_gemm(x, w, torch.tensor([rows], device=DEVICE), **options)
    assert torch.equal(around, before)
