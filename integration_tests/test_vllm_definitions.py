"""The reference, to which the kernels answer, defines activations and scores as vLLM does."""

from importlib.util import module_from_spec

import pytest
import torch
import triton
from checkpoints import Model, write_config
from vllm_blocks import DEVICE, engine_config

import metashuffle_kernels as ms
from metashuffle_kernels import reference

GPT_OSS = ms.Activation("silu", limit=7.0, alpha=1.702, beta=1.0)


@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (GPT_OSS, "SwigluOAIAndMul", ()),
        (ms.Activation(limit=5, alpha=1.3, beta=0.5), "SiluAndMulWithClamp", (5, 1.3, 0.5)),
        (ms.Activation("swiglustep", limit=7.0), "SwigluStepAndMul", ()),
        (ms.Activation("swiglustep", limit=1.0), "SwigluStepAndMul", (1.0,)),
        (ms.Activation("situ", gate_cap=4.0, up_cap=25.0), "SituAndMul", (4.0, 25.0)),
        (ms.Activation("situ", gate_cap=4.0), "SituAndMul", (4.0,)),
    ],
)
def test_activation(ours, name, arguments, tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers import activation

    with set_current_vllm_config(engine_config(write_config(Model("qwen3"), tmp_path))):
        theirs = getattr(activation, name)(*arguments)
    parts = torch.randn(2, 64, 128, device=DEVICE) * 8
    packed, interleaved = torch.cat([*parts], dim=1), parts.permute(1, 2, 0).flatten(1)
    want = theirs.forward_native(interleaved if name == "SwigluOAIAndMul" else packed)
    torch.testing.assert_close(reference.activate(packed, ours), want)


def test_sqrtsoftplus_scores(monkeypatch):
    from vllm.model_executor.layers.fused_moe.router import dsv4_topk

    if DEVICE == "cpu":  # vLLM defines its kernel only for a GPU, but the interpreter can run it.
        monkeypatch.setattr("vllm.triton_utils.triton", triton)
        monkeypatch.setattr("vllm.triton_utils.tl", triton.language)
        monkeypatch.setattr(dsv4_topk.current_platform, "is_cuda", lambda: True)
        monkeypatch.setattr(dsv4_topk.current_platform, "is_arch_support_pdl", lambda: False)
        dsv4_topk = module_from_spec(dsv4_topk.__spec__)
        dsv4_topk.__loader__.exec_module(dsv4_topk)
    torch.manual_seed(0)
    logits, bias = torch.randn(8, 256, device=DEVICE) * 2, torch.randn(256, device=DEVICE) / 2
    logits[0] *= 50
    weights, ids = dsv4_topk.dsv4_topk(logits, bias, torch.int64, 1.5)
    routing = ms.Routing(6, "sqrtsoftplus", renormalize=True, scaling_factor=1.5)
    torch.testing.assert_close(reference.route(logits, routing, bias), (ids, weights))
