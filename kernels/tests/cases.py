"""Random layers, and ways to run them, shared by the kernel tests."""

import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import triton
from tolerances import assert_rows_close as assert_rows_close
from tolerances import row_errors as row_errors
from tolerances import worst_row as worst_row

import metashuffle_kernels as ms
from metashuffle_kernels import reference
from metashuffle_kernels.layer import BoundLayer
from metashuffle_kernels.problem import Parameters, Spec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = torch.float8_e4m3fn
FP8_SCHEMES = ["fp8-channel", "fp8-block", "fp8-tensor"]
PRECISIONS = ["bf16", "fp16", *FP8_SCHEMES]
LLAMA4 = ms.Routing(1, scoring="sigmoid", weight_on_input=True)
reference_routes, reference_experts, reference_moe = (
    reference.route,
    reference.experts,
    reference.moe,
)


def dtype_of(precision):
    return {"fp32": torch.float32, "fp16": torch.float16}.get(precision, torch.bfloat16)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def random_weights(experts, hidden, width, precision, gated=True, biased=False):
    """`precision` may also be "fp8-static", or name other blocks, as "fp8-block64x128" does."""
    shapes, options = [(1 + gated, width, hidden), (1, hidden, width)], {"gated": gated}
    if biased:
        for name, (h, n, _) in zip(("w13_bias", "w2_bias"), shapes, strict=True):
            options[name] = randn(experts, h * n, dtype=dtype_of(precision)) / 2
    if not precision.startswith("fp8"):
        w13, w2 = (randn(experts, h * n, k) * k**-0.5 for h, n, k in shapes)
        return ms.ExpertWeights(w13.to(dtype_of(precision)), w2.to(dtype_of(precision)), **options)
    sizes = [int(size) for size in re.findall(r"\d\d+", precision)] or [128]
    rows, columns = sizes[0], sizes[-1]
    values, scales = [], []
    for halves, n, k in shapes:
        shape = ()
        if "channel" in precision:
            shape = (halves * n, 1)
        if "block" in precision:
            shape = (halves * -(-n // rows), -(-k // columns))
        values.append((randn(experts, halves * n, k) * 64).clamp(-448, 448).to(FP8))
        scales.append((torch.rand(experts, *shape, device=DEVICE) + 0.5) * k**-0.5 / 64)
    if sizes != [128]:
        options["block_shape"] = (rows, columns)
    if precision == "fp8-static":
        options["input_scale"] = torch.tensor(6 / 448, device=DEVICE)
        options["intermediate_scale"] = torch.tensor([40 / 448], device=DEVICE)
    return ms.ExpertWeights(*values, *scales, **options)


def random_4bit(experts, hidden, width, scheme, gated=True, biased=False):
    """`scheme` is "mxfp4", "nvfp4", or "int4" with a group and "z" for zero points: "int4-128z"."""
    format, _, size = scheme.partition("-")
    tensors, integers = {}, partial(torch.randint, dtype=torch.uint8, device=DEVICE)
    for name, rows, inner in (("w13", (1 + gated) * width, hidden), ("w2", hidden, width)):
        group = {"mxfp4": 32, "nvfp4": 16}.get(format) or int(size.rstrip("z")) or inner
        spread = torch.rand(experts, rows, inner // group, device=DEVICE) + 0.5
        step, tensors[name] = inner**-0.5 / 4, integers(0, 256, (experts, rows, inner // 2))
        scale = (spread * step).bfloat16()
        if format == "mxfp4":
            scale = (scale.float().log2().round() + 127).to(torch.uint8)
        if format == "nvfp4":
            scale, shape = (
                (spread * 64).to(FP8),
                (experts, 2) if gated and name == "w13" else (experts,),
            )
            tensors[f"{name}_global_scale"] = (torch.rand(shape, device=DEVICE) + 0.5) * step / 64
        tensors[f"{name}_scale"] = scale
        tensors[f"{name}_zero"] = integers(4, 12, scale.shape) if size.endswith("z") else None
        tensors[f"{name}_bias"] = randn(experts, rows, dtype=torch.bfloat16) / 2 if biased else None
    return ms.ExpertWeights.from_4bit(format, **tensors)


def random_in(scheme, experts, hidden, width, **options):
    """For a scheme of `random_4bit`, or a precision of `random_weights`."""
    make = random_4bit if scheme.startswith(("mxfp4", "nvfp4", "int4")) else random_weights
    return make(experts, hidden, width, scheme, **options)


def random_adapters(slots, experts, rank, hidden, width, dtype=torch.bfloat16):
    """They change a projection by about half of its size."""
    up, down = [(rank, hidden), (width, rank)], [(rank, width), (hidden, rank)]
    shapes = (*up, *down, *up)
    return ms.Adapters(
        *((randn(slots, experts, n, k) * (2 * k) ** -0.5).to(dtype) for n, k in shapes)
    )


def quantize(w13, w2, precision):
    """Float32 weights whose sizes are multiples of 128, in `precision`."""
    if not precision.startswith("fp8"):
        return ms.ExpertWeights(w13.to(dtype_of(precision)), w2.to(dtype_of(precision)))
    values, scales = [], []
    for w in (w13, w2):
        experts, rows, columns = w.shape
        blocks = {"fp8-tensor": (rows, columns), "fp8-channel": (1, columns)}
        r, c = blocks.get(precision, (128, 128))
        w = w.view(experts, rows // r, r, columns // c, c)
        scale = w.abs().amax((2, 4), keepdim=True) / 448
        values.append((w / scale).nan_to_num().view(experts, rows, columns).to(FP8))
        scales.append(scale.flatten() if precision == "fp8-tensor" else scale[:, :, 0, :, 0])
    return ms.ExpertWeights(*values, *scales)


def poisoned(layer, x, dtype=None):
    """Keyword arguments with an output and a workspace whose bytes are NaN in every float type."""
    out = torch.full(x.shape, torch.nan, dtype=dtype or x.dtype, device=x.device)
    size = layer.workspace_bytes(len(x))
    return {"out": out, "workspace": torch.full((size,), 255, dtype=torch.uint8, device=x.device)}


def make_layer(weights, routing, precision, tokens, provider="triton", **options):
    """A layer that compiles no more than a batch of `tokens` needs."""
    options = {"dtype": dtype_of(precision), "max_tokens": max(tokens, 1), **options}
    return ms.MoELayer(weights, routing, provider=provider, **options)


def on_both(**choices):
    return ",".join(f"{gemm}.{key}={n}" for gemm in ("up", "down") for key, n in choices.items())


def forced_layer(force, weights, routing, precision, tokens, router_dtype=torch.float32):
    spec = Spec(routing, dtype_of(precision), max_tokens=tokens, provider="triton", force=force)
    return BoundLayer(spec, Parameters(weights), router_dtype)


def run_moe(x, logits, weights, routing, precision, **options):
    layer = make_layer(weights, routing, precision, len(x), router_dtype=logits.dtype, **options)
    return layer(x, logits, **poisoned(layer, x))


def run_experts(x, ids, scores, weights, precision, weight_on_input=False, **options):
    routing = ms.Routing(ids.shape[1], weight_on_input=weight_on_input)
    layer = make_layer(weights, routing, precision, len(x), router_dtype=ids.dtype, **options)
    return layer.experts(x, ids, scores, **poisoned(layer, x))


def capture(call):
    """A CUDA graph of `call`, and the tensor that it writes."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@contextmanager
def through_triton():
    """Calls go through Triton's launcher, as under a profiler. Yields their kernels' names."""
    seen, hooks = [], triton.knobs.runtime.launch_enter_hook
    hooks.add(hook := lambda launch: seen.append(launch.get()["name"]))
    try:
        yield seen
    finally:
        hooks.remove(hook)


def on_gpu(*values):
    """Parameters that are too large for the interpreter, or reach kernels that it cannot run."""
    return [
        pytest.param(*(v if isinstance(v, tuple) else (v,)), marks=pytest.mark.gpu) for v in values
    ]
