"""What happens to a layer after it is built: copies, changed weights, gradients and threads."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import DEVICE, make_layer, randn, random_weights
from torch.testing._internal.two_tensor import TwoTensor

import metashuffle_kernels as ms

TOP2 = ms.Routing(2)
every_provider = pytest.mark.parametrize("provider", ["triton", "triton-portable", "torch"])


def batch(tokens=3):
    return randn(tokens, 64, dtype=torch.bfloat16), randn(tokens, 4, dtype=torch.bfloat16)


def through_a_file(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_provider
@pytest.mark.parametrize("precision", ["bf16", "fp8-block64"])
def test_copies_work_and_own_their_weights(precision, provider):
    weights, shared = (random_weights(e, 64, 64, precision) for e in (4, 1))
    options = {"shared_expert": shared, "correction_bias": randn(4)}
    layer, (x, logits) = make_layer(weights, TOP2, precision, 3, provider, **options), batch()
    want, copies = layer(x, logits), [copy.deepcopy(layer), through_a_file(layer)]
    copies.append(pickle.loads(pickle.dumps(layer)))
    weights.w2.zero_()
    for other in copies:
        assert other.provider == layer.provider
        assert torch.equal(other(x, logits), want)
    assert not torch.equal(layer(x, logits), want)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        weights = random_weights(4, 64, 64, "fp8-channel")
        tensors = (weights.w13, weights.w2, weights.w13_scale, weights.w2_scale)
        self.held = torch.nn.ParameterList(torch.nn.Parameter(t, False) for t in tensors)
        routing = ms.Routing(2, renormalize=True, scaling_factor=2.5)
        self.layer = make_layer(ms.ExpertWeights(*self.held), routing, "fp8-channel", 3, "torch")

    def forward(self, x, logits):
        return self.layer(x, logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copied_modules_layer_reads_that_modules_parameters(duplicate):
    block, other, inputs = duplicate(Block()), Block(), batch()
    block.load_state_dict(other.state_dict())
    assert torch.equal(block(*inputs), other(*inputs))


def test_an_exported_module_can_be_saved():
    weights, inputs, file = random_weights(4, 64, 64, "bf16"), batch(), io.BytesIO()
    block = Block()
    block.layer = make_layer(weights, ms.Routing(2, scaling_factor=2.5), "bf16", 3, "torch")
    del block.held
    torch.export.save(torch.export.export(block, inputs), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(loaded(*inputs), block(*inputs))


def test_an_output_that_autograd_may_not_write_still_gets_the_result():
    weights, (x, logits) = random_weights(4, 64, 64, "bf16"), batch()
    layer, out = make_layer(weights, TOP2, "bf16", 3), torch.cat([x, x]).chunk(2)[0]
    want = layer(x, logits)
    with pytest.raises(RuntimeError, match="no backward pass"):
        layer(x.requires_grad_(), logits, out=out).sum().backward()
    assert torch.equal(out, want)


CHANGES = {
    "strides": lambda tensor: tensor.mT.contiguous().mT,
    "dtype": lambda tensor: tensor.half(),
    "shape": lambda tensor: tensor[:, :32],
}


@every_provider
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("whose", [0, 1], ids=["routed", "shared"])
def test_weights_that_change_form_are_refused(whose, change, provider):
    weights, shared = both = [random_weights(e, 64, 64, "bf16") for e in (4, 1)]
    layer = make_layer(weights, TOP2, "bf16", 3, provider, shared_expert=shared)
    both[whose].w13.data = CHANGES[change](both[whose].w13)
    with pytest.raises(ValueError, match="than when it was built"):
        layer(*batch())
    with pytest.raises((TypeError, ValueError), match="w13"):
        ms.moe(*batch(), weights, TOP2, shared_expert=shared, provider=provider)


@every_provider
def test_weights_may_move_to_other_memory(provider):
    weights, (x, logits) = random_weights(4, 64, 64, "bf16"), batch()
    layer = make_layer(weights, TOP2, "bf16", 3, provider)
    before, weights.w2.data = layer(x, logits), weights.w2 * 2
    assert torch.equal(layer(x, logits), before * 2)


def test_a_tensor_subclass_without_memory_of_its_own_is_refused():
    weights = random_weights(4, 64, 64, "bf16")
    with pytest.raises(TypeError, match="w2 is a TwoTensor, whose values the kernels cannot read"):
        ms.ExpertWeights(weights.w13, TwoTensor(weights.w2, weights.w2))
    assert ms.ExpertWeights(torch.nn.Parameter(weights.w13), weights.w2).gated


@every_provider
def test_an_activation_that_a_provider_does_not_know_is_refused(provider, caplog):
    unknown = ms.Activation()
    object.__setattr__(unknown, "name", "mish")
    weights = random_weights(4, 64, 64, "bf16")
    with pytest.raises(ValueError, match="'mish'"):
        make_layer(weights, TOP2, "bf16", 3, provider, activation=unknown)(*batch())
    caplog.clear()  # the tuned kernels refuse it first, which is logged


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("entry", ["moe", "layer", "weights", "ops", "ops in place", "out"])
def test_forward_works_and_backward_raises(entry, compiled):
    weights, (x, logits) = random_weights(4, 64, 64, "bf16"), batch()
    layer = make_layer(weights, TOP2, "bf16", 3)
    sizes = torch.tensor([1, 0, 2, 0], device=DEVICE)

    def forward(x):
        if entry == "ops":
            return ms.ops.grouped_gemm(x, weights.w2.flatten(0, 1), sizes) + x
        if entry == "ops in place":
            out, rows = torch.zeros_like(x, dtype=torch.float32), torch.arange(3, device=DEVICE)
            options = {"_output_tensor": out, "_scatter_add_indices": rows}
            ms.ops.grouped_gemm(x.half(), weights.w2.flatten(0, 1).half(), sizes, **options)
            return out + x
        if entry == "out":
            layer(hidden := x * 1, logits, out=hidden)
            return hidden
        if entry == "moe":
            return ms.moe(x, logits, weights, TOP2, provider="triton") + x
        return layer(x, logits).add_(x)

    want = forward(x)
    (weights.w13 if entry == "weights" else x).requires_grad_()
    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    got = (torch.compile(forward, fullgraph=True, backend=backend) if compiled else forward)(x)
    assert torch.equal(got, want)
    with pytest.raises(RuntimeError, match="has no backward pass, since it is for inference"):
        got.sum().backward()


@pytest.mark.gpu
def test_one_thread_calls_while_another_captures():
    weights, shared = (random_weights(e, 64, 64, "bf16") for e in (4, 1))
    layer, (x, logits) = make_layer(weights, TOP2, "bf16", 40, shared_expert=shared), batch(40)
    want, own_stream = layer(x, logits), torch.cuda.Stream()

    def call_eagerly():
        with torch.cuda.stream(own_stream):
            out = layer(x, logits)
        own_stream.synchronize()
        return out

    graph = torch.cuda.CUDAGraph()
    with (
        ThreadPoolExecutor(1) as thread,
        torch.cuda.graph(graph, capture_error_mode="thread_local"),
    ):
        captured = layer(x, logits)
        eager = thread.submit(call_eagerly).result()
    graph.replay()
    assert torch.equal(eager, want)
    assert torch.equal(captured, want)
