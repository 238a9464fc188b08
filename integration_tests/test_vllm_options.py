"""Each option of vLLM's MoE layer is honoured: routing rules, activations, biases, invariance."""

import dataclasses

import pytest
import torch
from checkpoints import Model, write_config
from vllm_blocks import DEVICE, engine_config
from vllm_layers import Layer

pytestmark = pytest.mark.usefixtures("single_rank")

FUSED, GIVEN_IDS = "MetaShuffleRoutedExperts", "MetaShuffleExperts"
SMALL = Model("qwen3")


def build(model, folder, **options):
    return Layer(model, engine_config(write_config(model, folder)), **options)


def grouped(groups, top_groups, factor=1.0):
    return {
        "use_grouped_topk": True,
        "num_expert_group": groups,
        "topk_group": top_groups,
        "routed_scaling_factor": factor,
    }


@pytest.mark.parametrize(
    ("options", "experts_class"),
    [
        pytest.param({"renormalize": False}, FUSED, id="unnormalized"),
        pytest.param({"scoring_func": "sigmoid"}, GIVEN_IDS, id="sigmoid"),
        pytest.param(grouped(4, 2), GIVEN_IDS, id="groups"),
        pytest.param(grouped(1, 1, 2.5), GIVEN_IDS, id="scaling"),
    ],
)
def test_rules_without_a_correction_bias(options, experts_class, tmp_path):
    layer = build(SMALL, tmp_path, **options)
    assert layer.experts_class == experts_class
    layer.assert_right(20)


@pytest.mark.parametrize(
    ("experts", "options", "experts_class"),
    [
        pytest.param(256, grouped(8, 4, 2.5), FUSED, id="deepseek-v3"),
        pytest.param(384, grouped(1, 1, 2.827), FUSED, id="kimi-k2"),
        pytest.param(160, grouped(1, 1, 2.5), FUSED, id="glm-4.5"),
        pytest.param(32, {}, FUSED, id="no-groups"),
        pytest.param(32, grouped(4, 2, 2.5) | {"renormalize": False}, GIVEN_IDS, id="unnormalized"),
    ],
)
def test_rules_with_a_correction_bias(experts, options, experts_class, tmp_path):
    """One expert that differs from the choice of vLLM's router puts its row far out of bounds."""
    model = dataclasses.replace(SMALL, experts=experts, top_k=8, width=64)
    bias = 0.1 * torch.randn(experts, generator=torch.Generator().manual_seed(2))
    options = options | {"scoring_func": "sigmoid", "e_score_correction_bias": bias.to(DEVICE)}
    layer = build(model, tmp_path, **options)
    assert layer.experts_class == experts_class
    for count in (1, 40):
        layer.assert_right(count)


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        pytest.param("bf16", {"swiglu_limit": 0.5}, id="limit"),
        pytest.param("bf16", {"activation": "gelu"}, id="gelu"),
        pytest.param("channel", {"activation": "gelu_tanh"}, id="gelu-tanh-fp8"),
        pytest.param("bf16", {"activation": "relu2_no_mul"}, id="relu2"),
        pytest.param("block", {"activation": "relu2_no_mul"}, id="relu2-fp8"),
        pytest.param("bf16", {"has_bias": True}, id="biases"),
        pytest.param("block", {"has_bias": True}, id="biases-fp8"),
        pytest.param("bf16", {"has_bias": True, "scoring_func": "sigmoid"}, id="biases-given-ids"),
    ],
)
def test_activations_and_biases(precision, options, tmp_path):
    layer = build(dataclasses.replace(SMALL, precision=precision), tmp_path, **options)
    for count in (1, 70):
        layer.assert_right(count)


@pytest.mark.parametrize("invariant", [True, False])
def test_batch_invariance_follows_vllms_switch(invariant, tmp_path, monkeypatch):
    """In FP8, where a lone row is otherwise not quantised."""
    monkeypatch.setenv("METASHUFFLE_PROVIDER", "triton")
    model = dataclasses.replace(SMALL, precision="block", width=128)
    config = engine_config(write_config(model, tmp_path))
    # Set only now, since vLLM would set further variables for the whole process.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    layer = Layer(model, config)
    x, logits = layer.inputs(24)
    assert torch.equal(layer(x, logits)[:1], layer(x[:1], logits[:1])) == invariant
