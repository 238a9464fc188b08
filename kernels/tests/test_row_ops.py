"""The building blocks in `ms.ops` that make rows and add them up.

As a script, this compiles their kernels for Hopper and prints a line for each launch.
"""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import DEVICE, FP8, capture, on_gpu, randn
from offline_compile import compile_for
from test_compilation import OTHER_TRITONS

from metashuffle_kernels import ops
from metashuffle_kernels.ops import launches, row_op
from metashuffle_kernels.providers import fbgemm_wheel

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = pytest.mark.parametrize(
    ("width", "dtype"), [(1, FP32), (37, FP16), (1024, BF16), (8200, FP32)], ids=str
)
# The interpreter has no atomic add in bfloat16.
ADDED_SHAPES = pytest.mark.parametrize(
    ("width", "dtype"), [(1, FP32), (37, FP16), (2100, FP32), *on_gpu((5120, BF16))], ids=str
)
STRAYS = [-1, 5, 2**31 - 1, -(2**31), 2**32 + 1]  # none is a row of five
both_ways = pytest.mark.usefixtures("_both_ways")


@pytest.fixture(params=["kernels", "torch"])
def _both_ways(request, monkeypatch):
    """Results start as NaN, so a value that is left unwritten shows."""
    empty = row_op._empty
    monkeypatch.setattr(row_op, "_empty", lambda *a: tuple(t.fill_(torch.nan) for t in empty(*a)))
    if request.param == "torch":
        monkeypatch.setattr(launches, "uses_kernels", lambda *_, **__: False)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randint(end, count):
    return torch.randint(end, (count,), dtype=torch.int32, device=DEVICE)


def whole_numbers(*shape, dtype):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape, device=DEVICE).to(dtype)


def swiglu(gate, up):
    return gate.double() / (1 + (-gate.double()).exp()) * up.double()


def gathered(x, tokens, experts, scores):
    routes = zip(tokens.tolist(), experts.tolist(), strict=True)
    return torch.stack([x[t].double() * scores[t, e].double() for t, e in routes])


def assert_rounded(got, want, dtype):
    """Each value is the nearest in `dtype`, but for float32's error."""
    assert got.dtype == dtype
    info = torch.finfo(dtype)
    slack = {"rtol": info.eps / 2 + 1e-5, "atol": info.smallest_normal * info.eps * 0.501}
    torch.testing.assert_close(got.double(), want, **slack)


def assert_quantized(result, want, bound=torch.inf):
    values, scale = result
    want = want.double().clamp(-bound, bound)
    want_scale = want.abs().amax(-1).clamp(min=1e-12) / 448
    assert scale.dtype == FP32
    torch.testing.assert_close(scale.double(), want_scale, rtol=1e-5, atol=0)
    assert_rounded(values, want / want_scale[..., None], FP8)


@both_ways
@SHAPES
def test_silu_mul(width, dtype):
    gate, up = (randn(5, 2 * width, dtype=dtype) * 3).chunk(2, 1)
    assert_rounded(ops.silu_mul(gate, up), swiglu(gate, up), dtype)
    assert_quantized(ops.silu_mul_quant(gate, up.contiguous()), swiglu(gate, up))


@both_ways
@SHAPES
def test_gather(width, dtype):
    x, scores = randn(5, width, dtype=dtype), randn(3, 5, dtype=dtype).T
    routes = (randint(5, 7), randint(3, 14).long()[::2], scores)
    assert_rounded(ops.gather_scale_dense_tokens(x, *routes), gathered(x, *routes), dtype)
    assert_quantized(ops.gather_scale_quant_dense_tokens(x, *routes), gathered(x, *routes))
    assert torch.equal(ops.gather_along_first_dim(x, routes[0]), x[routes[0]])


@both_ways
@SHAPES
def test_quantize_fp8_row(width, dtype):
    a = randn(width, 5, dtype=dtype).T * tensor([1, 0, 1e-3, 1e3, 1e-14], dtype)[:, None]
    assert_quantized(ops.quantize_fp8_row(a), a)


@both_ways
def test_an_upper_bound_and_a_count_of_valid_rows():
    x, up = randn(6, 40) * tensor([1, 0.01, 9, 1, 1, 1])[:, None], randn(6, 40)
    routes = (tensor([2, 1, 0, 2, 3, 4]), randint(3, 6), randn(6, 3))
    bound, valid = tensor([1.5]), tensor(4, torch.int32)
    for plain, quantized, args, want in [
        (ops.silu_mul, ops.silu_mul_quant, (x, up), swiglu(x, up)),
        (
            ops.gather_scale_dense_tokens,
            ops.gather_scale_quant_dense_tokens,
            (x, *routes),
            gathered(x, *routes),
        ),
    ]:
        assert_rounded(plain(*args, valid)[:4], want[:4], FP32)
        assert_quantized([t[:4] for t in quantized(*args, bound, valid)], want[:4], 1.5)
    assert_quantized(ops.quantize_fp8_row(x, bound), x, 1.5)


@both_ways
@pytest.mark.parametrize(
    ("shape", "counts"), [((), 1), ((3,), [2]), ((2, 3), [0, 2]), ((2, 2, 2), [[1, 9], [-1, 2]])]
)
def test_quantize_fp8_row_of_ragged_matrices_with_padding(shape, counts):
    a, counts = randn(*shape, 21), tensor(counts)
    want = torch.zeros(*shape, 32, device=DEVICE)
    matrices = (t.view(counts.numel(), -1, t.shape[-1]) for t in (a, want))
    for count, matrix, wanted in zip(counts.clamp(min=0).flatten(), *matrices, strict=True):
        wanted[:count, :21] = matrix[:count]
        matrix[count:] = torch.nan
    assert_quantized(ops.quantize_fp8_row(a, None, counts, align_rows_to=16), want)


def test_padding_past_a_power_of_two_is_zero():
    rows, _ = ops.quantize_fp8_row(randn(3, 2048, dtype=BF16), align_rows_to=48)
    assert rows.shape == (3, 2064)
    assert not rows[:, 2048:].view(torch.uint8).any()


def test_quantize_fp8_row_without_triton_and_to_another_device(monkeypatch):
    monkeypatch.delattr(launches, "make")
    a = randn(2, 8)
    assert_quantized(ops.quantize_fp8_row(a, use_triton=False), a)
    result = ops.quantize_fp8_row(a, use_triton=False, output_device=torch.device("meta"))
    assert [t.device.type for t in result] == ["meta", "meta"]


@both_ways
def test_a_nan_stays_in_its_row():
    a = randn(3, 16)
    a[1, 4] = torch.nan
    values, scale = ops.quantize_fp8_row(a, tensor([2.0]))
    assert (values[1, 4].float() * scale[1]).isnan()
    assert_quantized((values[::2], scale[::2]), a[::2], 2.0)


@both_ways
def test_an_index_outside_its_tensor_gathers_zeros():
    x, scores = randn(7, 9)[1:6], randn(7, 5)[1:6]
    strays, fine = tensor([*STRAYS, 2]), tensor([2] * 6)
    want = torch.zeros(6, 9, dtype=torch.float64, device=DEVICE)
    want[5] = x[2]
    assert_rounded(ops.gather_along_first_dim(x, strays), want, FP32)
    for routes in [(strays, fine, scores), (fine, strays, scores)]:
        assert_rounded(ops.gather_scale_dense_tokens(x, *routes), want * scores[2, 2], FP32)
        assert_quantized(ops.gather_scale_quant_dense_tokens(x, *routes), want * scores[2, 2])


@both_ways
@ADDED_SHAPES
@pytest.mark.parametrize("valid", [None, -1, 6, 99])
def test_scatter_add_dense_tokens(width, dtype, valid):
    out, rows = (whole_numbers(n, width, dtype=dtype) for n in (4, 9))
    tokens, want = randint(4, 9), out.clone()
    for i in range(9 if valid is None else min(valid, 9)):
        want[tokens[i]] += rows[i]
    ops.scatter_add_dense_tokens(out, rows, tokens, None if valid is None else tensor([valid]))
    assert torch.equal(out, want)


@both_ways
@ADDED_SHAPES
@pytest.mark.parametrize(
    ("counts", "ranks"),
    [
        ([1, 2, 0, 0, 3, 2], [0, 0, 0, 2, 2, 2, 2, 2]),
        ([0, 1, -4, 2, 1, 0], [0, 1, 1, 2]),
        ([3, 2**31 - 1, 2**31 - 1], [0, 0, 0, 1, 1, 1, 1, 1]),
    ],
    ids=["full", "short", "too many"],
)
def test_scatter_add_padded_tokens(width, dtype, counts, ranks):
    out, parts = whole_numbers(4, width, dtype=dtype), whole_numbers(3, 8, width, dtype=dtype)
    tokens, want = randint(4, 8), out.clone()
    for i, rank in enumerate(ranks):
        want[tokens[i]] += parts[rank, i]
    ops.scatter_add_padded_tokens(parts, tensor(counts, torch.int32), tokens, out)
    assert torch.equal(out, want)


@both_ways
def test_nothing_is_added_outside_the_tensor():
    around, rows = whole_numbers(7, 12, dtype=FP32), whole_numbers(6, 9, dtype=FP16)
    want = around.clone()
    want[3, 1:10] += rows[5]
    ops.scatter_add_along_first_dim(around[1:6, 1:10], rows, tensor([*STRAYS, 2]))
    assert torch.equal(around, want)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.empty(2**18 + 2, 8192, dtype=BF16, device=DEVICE)
    row, last = whole_numbers(1, 8192, dtype=BF16), tensor([len(x) - 1], torch.int32)
    x[-1] = 1
    ops.scatter_add_dense_tokens(x, row, last)
    assert torch.equal(x[-1:], row + 1)
    assert torch.equal(ops.gather_along_first_dim(x, last), row + 1)
    assert_quantized([t[-1:] for t in ops.quantize_fp8_row(x)], row + 1)


def arguments(tokens, width, dtype):
    """Good arguments for each operation. The sums are exact, and the last 3 routes not valid."""
    routes, bound = 2 * tokens, tensor([2.5])
    x, valid = randn(tokens, width, dtype=dtype), tensor([routes - 3], torch.int32)
    indices, halves = randint(max(tokens, 1), routes), randn(routes, 2 * width, dtype=dtype)
    gather = (x, indices, randint(4, routes), randn(4, tokens, dtype=dtype).T)
    out, parts = (whole_numbers(*n, width, dtype=dtype) for n in ([tokens], [2, routes]))
    counts = tensor([tokens // 2, 0, tokens // 3, tokens], torch.int32)
    return {
        "silu_mul": (*halves.chunk(2, 1), valid),
        "silu_mul_quant": (*halves.chunk(2, 1), bound, valid),
        "gather_scale_dense_tokens": (*gather, valid),
        "gather_scale_quant_dense_tokens": (*gather, bound, valid),
        "gather_along_first_dim": (x, indices),
        "quantize_fp8_row": (randn(2, routes, width, dtype=dtype), bound, counts[2:]),
        "scatter_add_dense_tokens": (out, parts[0], indices, valid),
        "scatter_add_padded_tokens": (parts, counts, indices, out),
        "scatter_add_along_first_dim": (out, parts[0], indices),
    }


NAMES = pytest.mark.parametrize(
    "name", [n for n in ops.__all__ if n.startswith(("gather", "quantize", "scatter", "silu"))]
)


def results(name, function, args):
    """The defined part of what a call returns, or a copy of its output that it has added to."""
    if name.startswith("scatter"):
        args, place = list(args), 3 if "padded" in name else 0
        args[place] = args[place].clone()
        assert function(*args) is None
        return [args[place]]
    result = function(*args)
    result = list(result) if "quant" in name else [result]
    return result if name == "quantize_fp8_row" else [t[:-3] for t in result]


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.float(), theirs.float())


@both_ways
@NAMES
@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (3, 0)])
def test_empty_tensors(name, tokens, width):
    rows = results(name, getattr(ops, name), arguments(tokens, width, FP16)[name])[0]
    assert (rows.numel(), rows.shape[-1]) == (0, width)


@NAMES
def test_torch_compile_serves_any_batch_with_one_graph(name):
    torch.compiler.reset()
    function, backend = getattr(ops, name), "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for call, tokens in enumerate([5, 3]):
        args = arguments(tokens, 24, FP16)[name]
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_same(results(name, compiled, args), results(name, function, args))


@NAMES
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_inputs_that_want_gradients_run_and_backward_is_refused(name, compiled):
    torch.compiler.reset()
    function, args = getattr(ops, name), arguments(3, 8, FP32)[name]
    want = results(name, function, args)
    args = [t.detach().requires_grad_(t.is_floating_point()) for t in args]
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    got = results(name, function, args)
    assert_same(got, want)
    with pytest.raises(RuntimeError, match="for inference"):
        got[-1].sum().backward()


@pytest.mark.gpu
@NAMES
def test_a_graph_replays_with_new_values(name):
    function, (args, new) = getattr(ops, name), (arguments(40, 1000, BF16)[name] for _ in range(2))
    graph, got = capture(lambda: results(name, function, args))
    for old, fresh in zip(args, new, strict=True):
        old.copy_(fresh)
    graph.replay()
    assert_same(got, results(name, function, new))


@pytest.mark.parametrize(
    ("name", "argument", "spoil", "message"),
    [
        ("silu_mul", "x1", lambda t: t[:, 1:], r"shape \[6, 8\]"),
        ("silu_mul", "x1", torch.Tensor.half, "dtype torch.float32"),
        ("silu_mul", "valid_token_count", int, "type Tensor"),
        ("silu_mul_quant", "scale_ub", lambda t: t.repeat(2), "one value"),
        ("gather_scale_dense_tokens", "scores", torch.t, r"shape \[3, E\]"),
        ("gather_scale_dense_tokens", "expert_indices", lambda t: t[1:], r"shape \[6\]"),
        ("gather_scale_dense_tokens", "token_indices", torch.Tensor.float, "dtype torch.int32"),
        ("gather_along_first_dim", "Index", lambda t: t.to("meta"), r"meta; move it to \S+$"),
        ("quantize_fp8_row", "a", torch.sum, r"shape \[..., D\]"),
        ("quantize_fp8_row", "zero_start_index_M", lambda t: t[1:], "2 values"),
        ("quantize_fp8_row", "align_rows_to", lambda _: 0, "from 1"),
        ("scatter_add_dense_tokens", "out_tokens", lambda t: t.T.contiguous().T, "in place"),
        ("scatter_add_dense_tokens", "token_indices", lambda t: t[1:], r"shape \[6\]"),
        ("scatter_add_padded_tokens", "token_counts", lambda t: t[1:], "each of the 2 ranks"),
        ("scatter_add_along_first_dim", "Src", lambda t: t[:, 1:], r"shape \[rows, 8\]"),
    ],
)
def test_bad_arguments_are_named(name, argument, spoil, message):
    function = getattr(ops, name)
    given = inspect.signature(function).bind(*arguments(3, 8, FP32)[name]).arguments
    given[argument] = spoil(given.get(argument))
    with pytest.raises((TypeError, ValueError), match=f"^{argument} .*{message}"):
        function(**given)


@pytest.fixture
def namesakes(monkeypatch):
    """All that FBGEMM's MoE module exports, and the quantiser that lives beside its GEMMs."""
    if (refusal := fbgemm_wheel.refusal()) is not None:
        pytest.skip(refusal)
    moe = fbgemm_wheel.kernels()
    tuner = moe.gather_scatter._fbgemm_scatter_add_padded_tokens
    monkeypatch.setattr(tuner, "configs", tuner.configs[:1])  # it would compile 32
    importlib.import_module("fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm")
    exported = {name: f for name, f in vars(moe).items() if callable(f)}
    return exported | {"quantize_fp8_row": torch.ops.triton.quantize_fp8_row}


def parameters(function):
    """The name of each, whether it is keyword-only, and its default."""
    if inspect.isfunction(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.kind == p.KEYWORD_ONLY, p.default) for p in listed]
    return [
        (
            a.name,
            a.kwarg_only,
            a.default_value if a.has_default_value() else inspect.Parameter.empty,
        )
        for a in function.default._schema.arguments
    ]


@pytest.mark.gpu
def test_every_namesake_is_here_with_its_signature(namesakes):
    ours = {name: parameters(getattr(ops, name)) for name in ops.__all__}
    assert ours == {name: parameters(function) for name, function in namesakes.items()}


@pytest.mark.gpu
@NAMES
@pytest.mark.parametrize("tokens", [7, 150])  # FBGEMM tiles otherwise from one row for each SM on
def test_results_equal_the_namesakes(name, tokens, namesakes):
    args = arguments(tokens, 2048, BF16)[name]
    if name == "quantize_fp8_row":
        args = (*args, True, None, 48)
    got, want = (results(name, f, args) for f in (getattr(ops, name), namesakes[name]))
    if "quant" in name:
        torch.testing.assert_close(got.pop(), want.pop(), rtol=1e-5, atol=0)
    if "quant" not in name and "silu" not in name:
        return assert_same(got, want)
    # The last bit of a float32 can tip a value over to its neighbour.
    (ours,), (theirs,), info = got, want, torch.finfo(want[0].dtype)
    assert ours.dtype == theirs.dtype
    slack = {"rtol": info.eps, "atol": info.smallest_normal * info.eps}
    torch.testing.assert_close(ours.float(), theirs.float(), **slack)
    assert (ours.float() != theirs.float()).float().mean() < 0.01


@pytest.mark.parametrize(
    "triton", [None, *OTHER_TRITONS], ids=lambda p: Path(p or "installed").name
)
def test_the_kernels_compile_for_hopper_once_for_all_batches(triton):
    path = os.pathsep.join(filter(None, [triton, os.environ.get("PYTHONPATH")]))
    settings = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, __file__]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    lines = result.stdout.splitlines()
    assert {line.split()[0] for line in lines} == {"_make_rows_kernel", "_scatter_add_kernel"}
    assert lines == lines[:9] * 3


def compile_for_hopper():
    collected = []
    launches.run = lambda _, each: collected.append(each)  # there is no GPU to run it on
    launches.uses_kernels = lambda *_, **__: True
    for tokens in (1, 16, 33):
        for name, args in arguments(tokens, 5120, BF16).items():
            getattr(ops, name)(*args)
    for each in collected:
        kernel = compile_for(90, each)
        print(kernel.name, kernel.hash)


if __name__ == "__main__":
    compile_for_hopper()
