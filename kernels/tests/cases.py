"""Random layers and a float32 reference, shared by the kernel tests."""

import re
from functools import partial

import pytest
import torch
from tolerances import assert_rows_close as assert_rows_close
from tolerances import row_errors as row_errors
from tolerances import worst_row as worst_row
from torch.nn.functional import gelu, silu

import metashuffle_kernels as ms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP8 = torch.float8_e4m3fn
FP8_SCHEMES = ["fp8-channel", "fp8-block", "fp8-tensor"]
PRECISIONS = ["bf16", "fp16", *FP8_SCHEMES]
LLAMA4 = ms.Routing(1, scoring="sigmoid", weight_on_input=True)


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


def dense_expert(weights, expert):
    """The gate (if any), up and down matrices in float32."""
    halves = 1 + weights.gated
    matrices = [*weights.w13[expert].float().chunk(halves), weights.w2[expert].float()]
    if weights.w13_scale is None:
        return matrices
    s13, s2 = weights.w13_scale[expert], weights.w2_scale[expert]
    scales = [*([s13] * halves if s13.dim() == 0 else s13.chunk(halves)), s2]
    for i, (w, s) in enumerate(zip(matrices, scales, strict=True)):
        if s.dim() and s.shape != (len(w), 1):
            rows, columns = weights.block_shape or (128, 128)
            s = s.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(w), : w.shape[1]]
        matrices[i] = w * s
    return matrices


def reference_routes(logits, routing, bias=None):
    def best(values, count):
        return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]

    logits = logits.float()
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = (logits if bias is None else scores + bias).view(len(logits), routing.groups, -1)
    if routing.groups > 1:
        group_merits = merits.topk(1 if bias is None else 2).values.sum(2)
        dropped = torch.full_like(group_merits, -torch.inf)
        merits = merits + dropped.scatter(1, best(group_merits, routing.top_groups), 0)[:, :, None]
    ids = best(merits.flatten(1), routing.top_k)
    scores = scores.gather(1, ids)
    scores = scores / scores.sum(1, keepdim=True) if routing.renormalize else scores
    return ids, scores * routing.scaling_factor


GATES = {"silu": silu, "gelu": gelu, "gelu_tanh": partial(gelu, approximate="tanh")}
SWIGLU = ms.Activation()


def reference_experts(x, ids, scores, weights, weight_on_input=False, activation=SWIGLU):
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        score = scores[rows, slots, None].float()
        *w13, w2 = dense_expert(weights, expert)
        b13, b2 = (0 if b is None else b[expert] for b in (weights.w13_bias, weights.w2_bias))
        h = (x[rows].float() * (score if weight_on_input else 1)) @ torch.cat(w13).T + b13
        if activation.name == "relu2":
            h = h.relu() ** 2
        else:
            (gate, up), limit = h.chunk(2, 1), activation.limit or torch.inf
            h = GATES[activation.name](gate.clamp(max=limit)) * up.clamp(-limit, limit)
        y = h @ w2.T + b2
        out.index_add_(0, rows, y if weight_on_input else y * score)
    return out


def reference_moe(x, logits, weights, routing, activation=SWIGLU, bias=None):
    routes = reference_routes(logits, routing, bias)
    return reference_experts(x, *routes, weights, routing.weight_on_input, activation)


def poisoned(layer, x, dtype=None):
    """Keyword arguments with an output and a workspace whose bytes are NaN in every float type."""
    out = torch.full(x.shape, torch.nan, dtype=dtype or x.dtype, device=x.device)
    size = layer.workspace_bytes(len(x))
    return {"out": out, "workspace": torch.full((size,), 255, dtype=torch.uint8, device=x.device)}


def make_layer(weights, routing, precision, tokens, provider="triton", **options):
    """A layer that compiles no more than a batch of `tokens` needs."""
    options = {"dtype": dtype_of(precision), "max_tokens": max(tokens, 1), **options}
    return ms.MoELayer(weights, routing, provider=provider, **options)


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


def on_gpu(*values):
    """Parameters that are too large for the interpreter, or reach kernels that it cannot run."""
    return [
        pytest.param(*(v if isinstance(v, tuple) else (v,)), marks=pytest.mark.gpu) for v in values
    ]
