"""The benchmark's calls into vLLM, followed on the CPU as far as the CUDA kernels.

The conversions, the configs and the modular kernel are vLLM's own. What needs a GPU is replaced
by functions that are held to the originals' signatures.
"""

import json
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch

from metashuffle_plugin.bench import reference, timing
from metashuffle_plugin.bench.cases import PRESETS, Case
from metashuffle_plugin.bench.layer_suite import BF16_TOLERANCE
from metashuffle_plugin.bench.operands import Source
from metashuffle_plugin.bench.peers import PEERS, vllm_checkpoint, vllm_runner

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_bench.py runs the peers")

CPU = torch.device("cpu")
MOE = "vllm.model_executor.layers.fused_moe"
EXPERTS = {
    "vllm-triton": "triton_moe.TritonExperts",
    "vllm-humming": "fused_humming_moe.HummingIndexedExperts",
    "vllm-humming-grouped": "fused_humming_moe.HummingGroupedExperts",
    "vllm-openai": "gpt_oss_triton_kernels_moe.UnfusedOAITritonExperts",
    "vllm-wna16": "triton_moe.TritonWNA16Experts",
    "vllm-marlin": "marlin_moe.MarlinExperts",
}
FUSED_OPENAI = "gpt_oss_triton_kernels_moe.OAITritonMxfp4ExpertsMonolithic"
H100 = SimpleNamespace(
    **{"name": "NVIDIA H100", "is_ppu": False, "sm_version": 90, "sm_major": 9, "sm_count": 132},
    **{"index": 0, "max_smem_size": 227 * 1024, "l2_cache_size": 50 * 2**20},
)
CASES = [
    *(
        replace(case, experts=4 * case.ep, top_k=2, hidden=256, width=128)
        for case in PRESETS.values()
    ),
    Case("padded", "mxfp4", 4, 2, 160, 96, "swigluoai"),
    Case("top-1", "int4-g64-zp", 4, 1, 256, 128),
    Case("by-row", "int4-row", 4, 2, 256, 128, "gelu"),
    Case("no-gate", "nvfp4", 4, 2, 256, 128, "relu2"),
    Case("capped", "mxfp4", 4, 2, 256, 128, "situ"),
]
ENTRANTS = [
    pytest.param(peer, case, id=f"{peer}-{case.name}-{case.precision}")
    for peer in EXPERTS
    for case in CASES
    if not PEERS[peer].refusal(case) and (peer, case.activation) != ("vllm-openai", "situ")
]


@pytest.fixture
def replaced():
    """Replaces a function for the test, and gives the record of its calls."""
    with ExitStack() as stack:
        yield lambda name, by: stack.enter_context(patch(name, autospec=True, side_effect=by))


@pytest.fixture
def hopper(replaced, monkeypatch):
    """The libraries see an H100, and leave the order of the weights as it is."""
    import humming.device
    import humming.transform
    from humming.tune import get_heuristics_config
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    def top_k(hidden_states, gating_output, topk, renormalize):
        best, ids = gating_output.float().softmax(-1).topk(topk)
        return best / best.sum(-1, keepdim=True) if renormalize else best, ids.int(), None

    def repack(b_q_weight, size_k, size_n, num_bits, **_):
        assert b_q_weight.shape[-2:] == (size_k * num_bits // 32, size_n)
        return b_q_weight.reshape(*b_q_weight.shape[:-2], size_k // 16, -1)

    def two_tunings(**given):
        """Humming's whole table takes seconds to work out."""
        ranges = (0, 4), (4, 2**30)
        return [
            [low, high, get_heuristics_config(shape_m=low + 1, **given)] for low, high in ranges
        ]

    def check_and_pad(config, tensors, **_):
        return humming.transform.check_and_pad_tensors(config, tensors)

    replaced(f"{MOE}.fused_topk", top_k)
    replaced("vllm._custom_ops.gptq_marlin_repack", repack)
    replaced("vllm._custom_ops.gptq_marlin_moe_repack", repack)
    replaced("humming.transform.transform_humming_tensors", check_and_pad)
    replaced("humming.ops.convert_weight", lambda *_, check_only: torch.tensor(False))
    replaced("vllm.utils.humming.get_heuristics_config", two_tunings)
    replaced(f"{MOE}.experts.fused_humming_moe.create_humming_locks", lambda _: None)
    for kind in (*EXPERTS.values(), FUSED_OPENAI):
        monkeypatch.setattr(experts_class(kind), "_supports_current_device", lambda *_: True)
    monkeypatch.setattr(humming.device.DeviceInfo, "__new__", lambda *_: H100)
    monkeypatch.setattr(humming.device.current_device, "_value", H100)
    monkeypatch.setattr(current_platform, "get_device_capability", lambda: DeviceCapability(9, 0))
    monkeypatch.setattr(current_platform, "supports_fp8", lambda: True)
    on_cuda = Mock(wraps=current_platform, is_cuda_alike=lambda: True)
    monkeypatch.setattr(f"{MOE}.config.current_platform", on_cuda)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)


def experts_class(name):
    return resolve_name(f"{MOE}.experts.{name}")


def operands(case, tokens=3):
    source = Source(CPU)
    logits = source.logits(1, tokens, case.experts, case.top_k, 0.0)
    return source.weights(case), source.normal(tokens, case.hidden).bfloat16(), logits[0]


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("peer", "case"), ENTRANTS)
def test_a_call_reaches_the_kernels_with_the_cases_options(peer, case, replaced):
    fused = peer == "vllm-openai" and case.activation == "swigluoai"
    kind = FUSED_OPENAI if fused else EXPERTS[peer]
    apply = replaced(f"{MOE}.experts.{kind}.apply", lambda *_, **given: given["hidden_states"])
    if case.stored.format == "fp8":
        replaced(
            f"{MOE}.prepare_finalize.no_dp_ep.moe_kernel_quantize_input",
            lambda x, *_, **__: (x, None),
        )
    weights, x, logits = operands(case)
    assert PEERS[peer].build(case, weights)(x, logits).shape == x.shape

    (experts,), given = apply.call_args
    assert type(experts) is experts_class(kind)
    assert given["hidden_states"].shape == (len(x), experts.moe_config.hidden_dim)
    assert given["apply_router_weight_on_input"] == case.llama4
    quant_config, ours = experts.quant_config, reference.activation(case)
    assert (quant_config.w1_bias is not None, quant_config.w2_bias is not None) == (
        case.biased,
    ) * 2
    assert (quant_config.w2_zp is not None) == case.stored.zero_points
    assert (quant_config.quant_dtype is not None) == case.stored.in_fp8
    assert len(given["w1"]) == 4 if case.ep > 1 else given["expert_map"] is None
    if not fused:
        theirs = experts.activation_config
        assert (theirs.clamp_limit, theirs.alpha, theirs.beta) == (
            ours.limit,
            ours.alpha,
            ours.beta,
        )
        assert theirs.activation_situ_beta == ours.gate_cap
        assert theirs.activation_situ_linear_beta == ours.up_cap
    if "humming" in peer:
        for name in ("w13", "w2"):
            ((_, _, tuning),) = json.loads(getattr(experts, f"{name}_tuning_config_str"))
            table = json.loads(json.dumps(getattr(experts, f"{name}_tuning_config")))
            assert [tuning] == [t for low, high, t in table if low < len(x) * case.top_k <= high]


@pytest.mark.usefixtures("hopper")
def test_what_vllm_would_turn_down_is_skipped_with_the_reason():
    case = Case("capped", "mxfp4", 4, 2, 256, 128, "situ")
    with pytest.raises(timing.Skip, match=r"does not support .*SITU"):
        PEERS["vllm-openai"].build(case, operands(case)[0])
    case = Case("narrow", "int4-g32", 4, 2, 96, 128)
    with pytest.raises(timing.Skip, match="Marlin not supported"):
        PEERS["vllm-marlin"].build(case, operands(case)[0])


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("precision", "top_k"), [("int4-g64-zp", 2), ("int4-g32", 1)])
def test_wna16_gives_the_reference_in_tritons_interpreter(precision, top_k, replaced):
    def align(topk_ids, block_size, num_experts, expert_map):
        """One block for each expert, filled up with a route that does not exist."""
        order = torch.full((num_experts, block_size), topk_ids.numel(), dtype=torch.int32)
        for expert, block in enumerate(order):
            (routes,) = (topk_ids.flatten() == expert).nonzero(as_tuple=True)
            block[: len(routes)] = routes
        return order.flatten(), torch.arange(num_experts).int(), torch.tensor([order.numel()]).int()

    def swiglu(self, activation, output, input):
        gate, up = input.float().chunk(2, -1)
        output.copy_(torch.nn.functional.silu(gate) * up)

    replaced(f"{MOE}.experts.triton_moe.moe_align_block_size", align)
    replaced(f"{MOE}.experts.triton_moe.TritonExperts.activation", swiglu)
    replaced("vllm._custom_ops.moe_sum", lambda routes, out: torch.sum(routes, 1, out=out))
    case = Case("small", precision, 2, top_k, 128, 128)
    weights, x, logits = operands(case)
    got = PEERS["vllm-wna16"].build(case, weights)(x, logits)
    (want,) = reference.layer_output(case, weights, x, logits[None])
    assert reference.row_error(got, want) < BF16_TOLERANCE


def test_padded_gpt_oss_weights_give_the_reference_by_vllms_definitions():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.activation import SwigluOAIAndMul
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes

    def project(rows, name):
        codes, scale, bias = (
            getattr(module, name + end)[0] for end in ("_weight", "_weight_scale", "_bias")
        )
        scale = (scale.float() - 127).exp2().repeat_interleave(32, dim=1)
        return rows @ (break_fp4_bytes(codes, torch.float32) * scale).T + bias

    case = Case("one", "mxfp4", 2, 2, 96, 32, "swigluoai")
    larger, (weights, x, _) = replace(case, hidden=128, width=64), operands(case)
    config = vllm_runner.moe_config(larger, "triton", CPU)
    module = vllm_checkpoint.loaded(larger, vllm_checkpoint.widened(weights, larger), config)
    gate_and_up = project(torch.nn.functional.pad(x.float(), (0, 32)), "w13")
    assert gate_and_up.max() > 7, "the limit has no effect"
    with set_current_vllm_config(VllmConfig()):
        got = project(SwigluOAIAndMul().forward_native(gate_and_up), "w2")
    only_first = torch.tensor([0, -torch.inf]).expand(1, len(x), 2)
    (want,) = reference.layer_output(case, weights, x, only_first)
    assert reference.row_error(got[:, :96], want) < 1e-5
