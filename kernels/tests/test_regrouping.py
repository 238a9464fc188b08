"""`ms.ops.combine_shuffling` and `split_shuffling`."""

import pytest
import torch
from cases import DEVICE, FP8, capture, on_gpu, randn

import metashuffle_kernels as ms
from metashuffle_kernels.ops import launches


@pytest.fixture(params=["kernels", "torch"])
def _both_ways(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(launches, "uses_kernels", lambda *_, **__: False)


def sources(counts, kept, rank_rows):
    """For each row in expert order, its place in rank order: label every row, and sort."""
    labelled, row = [], 0
    for rank, sizes in enumerate(counts.tolist()):
        row = rank * rank_rows if rank_rows else row
        for expert, size in enumerate(sizes):
            labelled += [(expert, row + i) for i in range(size) if expert in kept]
            row += size
    return [row for _, row in sorted(labelled)]


def bits(rows):
    return rows.contiguous().view(torch.uint8)


@pytest.mark.usefixtures("_both_ways")
@pytest.mark.parametrize("padded", [False, True], ids=["dense", "padded"])
@pytest.mark.parametrize(
    ("ranks", "experts", "kept", "hidden", "dtype", "most"),
    [
        (1, 1, None, 1, torch.float32, 9),
        (3, 5, None, 40, torch.bfloat16, 4),
        (4, 6, range(2, 5), 33, FP8, 3),
        (2, 2, range(1, 2), 5120, torch.float16, 4),
        (3, 200, None, 8, torch.bfloat16, 0),
        *on_gpu((8, 128, range(16, 32), 5120, torch.bfloat16, 9), (64, 256, None, 7168, FP8, 2)),
    ],
)
def test_there_and_back(ranks, experts, kept, hidden, dtype, most, padded):
    counts = torch.randint(most + 1, (ranks, experts), dtype=torch.int32, device=DEVICE)
    counts[0, -1] += 7
    counts[-1, -1] += 2
    rank_rows = int(counts.sum(1).max()) + 1
    rows = randn(ranks * rank_rows, hidden, dtype=dtype)
    options = (None, None, padded) if kept is None else (kept.start, kept.stop, padded)
    kept = kept or range(experts)
    order = sources(counts, kept, rank_rows * padded)

    combined, totals = ms.ops.combine_shuffling(rows, counts, *options)
    assert (combined.shape, combined.dtype, totals.dtype) == (rows.shape, dtype, counts.dtype)
    assert totals.tolist() == [*counts.sum(0)[kept.start : kept.stop].tolist(), len(order)]
    assert torch.equal(bits(combined)[: len(order)], bits(rows)[order])

    want = torch.zeros_like(bits(rows))
    want[order] = bits(rows)[order]
    assert torch.equal(bits(ms.ops.split_shuffling(combined, counts, *options, True)), want)


@pytest.mark.usefixtures("_both_ways")
def test_no_rows():
    counts = torch.zeros(2, 3, dtype=torch.int64, device=DEVICE)
    for size in (0, 4):
        combined, totals = ms.ops.combine_shuffling(randn(size, 8), counts, is_padded=True)
        assert (combined.shape, totals.tolist()) == ((size, 8), [0] * 4)
        assert not ms.ops.split_shuffling(combined, counts, init_with_zeros=True).any()


@pytest.mark.usefixtures("_both_ways")
def test_wrong_counts_touch_no_row_past_the_end():
    rows = torch.arange(1.0, 5.0, device=DEVICE)[:, None]
    counts = torch.tensor([[-3, 2], [1, 2**40]], device=DEVICE)
    assert ms.ops.split_shuffling(rows, counts).flatten().tolist() == [2, 3, 1, 4]
    counts = torch.tensor([[0, 2**40], [2, 0]], device=DEVICE)
    split = ms.ops.split_shuffling(rows, counts, init_with_zeros=True)
    assert split.flatten().tolist() == [3, 4, 0, 0]


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "error", "message"),
    [
        ((6,), torch.int32, {}, ValueError, r"token_counts must have shape \[ranks, E\]"),
        ((0, 3), torch.int32, {}, ValueError, "a row for each rank"),
        ((2, 3), torch.float32, {}, TypeError, "token_counts must have dtype"),
        ((2, 3), torch.int32, {"is_padded": True}, ValueError, "each of 2 ranks; got 5 rows"),
        ((2, 3), torch.int32, {"expert_start": 3}, ValueError, "expert_start must be from 0 to 2"),
        ((2, 3), torch.int32, {"expert_end": 4}, ValueError, "expert_end must be from 1 to 3"),
    ],
)
def test_errors(shape, dtype, options, error, message):
    for op in (ms.ops.combine_shuffling, ms.ops.split_shuffling):
        with pytest.raises(error, match=message):
            op(randn(5, 8), torch.zeros(shape, dtype=dtype, device=DEVICE), **options)


def test_torch_compile_traces_both():
    def there_and_back(rows, counts):
        return ms.ops.split_shuffling(ms.ops.combine_shuffling(rows, counts)[0] * 2, counts)

    rows, counts = randn(6, 8), torch.tensor([[1, 2], [3, 0]], device=DEVICE)
    compiled = torch.compile(there_and_back, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(rows, counts), rows * 2)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("combine", [True, False], ids=["combine", "split"])
def test_rows_that_want_gradients_are_moved_and_backward_is_refused(combine, compiled):
    def move(rows, counts):
        if combine:
            return ms.ops.combine_shuffling(rows, counts)[0]
        return ms.ops.split_shuffling(rows, counts)

    rows, counts = randn(6, 8), torch.tensor([[1, 2], [3, 0]], device=DEVICE)
    want = move(rows, counts)
    torch.compiler.reset()
    run = torch.compile(move, fullgraph=True, backend="aot_eager") if compiled else move
    got = run(rows.requires_grad_(), counts)
    assert torch.equal(got, want)
    with pytest.raises(RuntimeError, match="has no backward pass, since it is for inference"):
        got.sum().backward()


def test_counts_on_another_device_are_refused():
    rows, counts = randn(6, 8), torch.zeros(2, 3, dtype=torch.int32, device="meta")
    with pytest.raises(ValueError, match=f"token_counts is on meta; move it to {rows.device}$"):
        ms.ops.combine_shuffling(rows, counts)


@pytest.mark.gpu
def test_graph_replays_with_new_counts():
    rows, counts = randn(64, 256), torch.zeros(4, 4, dtype=torch.int32, device=DEVICE)
    graph, (combined, _) = capture(lambda: ms.ops.combine_shuffling(rows, counts, is_padded=True))
    for _ in range(3):
        counts.random_(5)
        graph.replay()
        order = sources(counts, range(4), 16)
        assert torch.equal(combined[: len(order)], rows[order])
