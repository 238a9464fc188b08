"""Transformers' models on our experts: small random ones of several families, and Granite."""

import runpy
import sys
from pathlib import Path

import granite
import perplexity
import pytest
import torch
import transformers
from block_reference import assert_rows_match
from checkpoints import Model, write_checkpoint
from perplexity import DEVICE
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

from metashuffle_kernels.limits import MAX_TOKENS
from metashuffle_plugin.fallback import UnsupportedError
from metashuffle_plugin.transformers import register

OURS = {"experts_implementation": "metashuffle"}
TOKENS = torch.arange(20, device=DEVICE)[None]
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}


@pytest.fixture(autouse=True)
def _registered():
    register()


def load(model, folder, **options):
    loaded = AutoModelForCausalLM.from_pretrained(write_checkpoint(model, folder), **options)
    return loaded.to(DEVICE)


def build(model_type, implementation="metashuffle", **fields):
    config = AutoConfig.for_model(model_type, **SMALL, **fields)
    return AutoModelForCausalLM.from_config(config, experts_implementation=implementation)


def assert_runs_on_us(model):
    """Only our experts have no backward pass."""
    with pytest.raises(NotImplementedError, match=r"MetaShuffle has no backward pass.*grouped_mm"):
        model(TOKENS).logits.sum().backward()


@pytest.mark.parametrize(
    ("family", "provider"),
    [("qwen3", "triton"), ("qwen3", "torch"), ("mixtral", "torch"), ("deepseek", "torch")],
)
def test_logits_match_stock_experts(family, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("METASHUFFLE_PROVIDER", provider)
    model = load(Model(family, width=128), tmp_path, dtype=torch.float32, **OURS)
    assert_runs_on_us(model)
    with torch.no_grad():
        ours = model(TOKENS).logits[0]
        model.set_experts_implementation("eager")
        torch.testing.assert_close(ours, model(TOKENS).logits[0], rtol=0, atol=5e-3)


def test_a_loaded_model_can_switch_to_us(tmp_path):
    model = load(Model("qwen3"), tmp_path)
    model(TOKENS).logits.sum().backward()
    model.set_experts_implementation("metashuffle")
    assert_runs_on_us(model)


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("llama4_text", {"intermediate_size_mlp": 64}, "Llama4TextExperts never calls"),
        ("gpt_oss", {"num_local_experts": 4}, "GptOssExperts has biases"),
        ("mixtral", {"hidden_act": "gelu"}, "other than plain SwiGLU"),
    ],
)
def test_experts_that_we_would_not_serve_are_refused(model_type, fields, cause):
    with pytest.raises(UnsupportedError, match=f"{cause}.*METASHUFFLE_FALLBACK=engine"):
        build(model_type, **fields)
    stock = build(model_type, "eager", **fields)
    with pytest.raises(UnsupportedError, match=cause):
        stock.set_experts_implementation("metashuffle")


def test_a_model_without_experts_is_refused(tmp_path):
    build("llama", "eager").save_pretrained(tmp_path)
    with pytest.raises(UnsupportedError, match="LlamaForCausalLM: it has no experts"):
        AutoModelForCausalLM.from_pretrained(tmp_path, **OURS)


def test_fp8_experts_are_refused(tmp_path):
    """Without a GPU, Transformers would dequantise an FP8 checkpoint, so we convert by hand."""
    model = load(Model("qwen3"), tmp_path)
    transformers.integrations.replace_with_fp8_linear(
        model, quantization_config=transformers.FineGrainedFP8Config()
    )
    with pytest.raises(UnsupportedError, match="FP8Experts has kernels of its own"):
        model.set_experts_implementation("metashuffle")


def test_fallback_leaves_the_model_to_transformers_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    model = build("mixtral", hidden_act="gelu").to(DEVICE)
    assert caplog.text.count("leaves MixtralModel to Transformers") == 1
    assert model.config._experts_implementation != "metashuffle"
    model(TOKENS).logits.sum().backward()


def gelu_model():
    return build("mixtral", "eager", hidden_act="gelu").to(DEVICE)


def built_alone():
    fields = {"moe_intermediate_size": 64, "n_routed_experts": 4, "swiglu_limit": 10.0}
    config = AutoConfig.for_model("deepseek_v4", **SMALL, **fields, **OURS)
    return DeepseekV4Experts(config)


def named_by_hand():
    model = gelu_model()
    model.config._experts_implementation = "metashuffle"
    return model.model.layers[0].mlp.experts


def named_by_a_refused_model():
    model = gelu_model()
    with pytest.raises(UnsupportedError):
        AutoModelForCausalLM.from_config(model.config, **OURS)
    return model.model.layers[0].mlp.experts


def changed_after_loading():
    experts = build("mixtral").model.layers[0].mlp.experts
    experts.act_fn = torch.nn.GELU()
    return experts


@pytest.mark.parametrize(
    ("make", "value", "expected"),
    [
        (built_alone, 20.0, 99.995),
        (named_by_hand, 1.0, 0.8413),
        (named_by_a_refused_model, 1.0, 0.8413),
        (changed_after_loading, 1.0, 0.8413),
    ],
)
@torch.no_grad()
def test_experts_are_checked_where_they_run(make, value, expected, monkeypatch, caplog):
    """All matrices are the identity, so gate and up are both `value`."""
    experts, identity = make().to(DEVICE), torch.eye(64, device=DEVICE)
    experts.gate_up_proj.copy_(identity.repeat(2, 1))
    experts.down_proj.copy_(identity)
    x = identity.new_full((1, 64), value)
    inputs = (x, TOKENS[:, :1], x.new_ones((1, 1)))
    with pytest.raises(UnsupportedError, match="other than plain SwiGLU"):
        experts(*inputs)
    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    for _ in range(2):
        torch.testing.assert_close(
            experts(*inputs), torch.full_like(x, expected), rtol=1e-4, atol=0
        )
    assert caplog.text.count("Experts to Transformers") == 1


def test_weights_that_torchao_has_quantised_are_refused(tmp_path, monkeypatch):
    ao = pytest.importorskip("torchao.quantization")
    int8 = ao.FqnToConfig({r"re:.*\.experts\.down_proj": ao.Int8WeightOnlyConfig()})
    options = {"quantization_config": transformers.TorchAoConfig(int8)}
    refusal = "holds down_proj as Int8Tensor; load unquantised experts"
    with pytest.raises(UnsupportedError, match=refusal):
        load(Model("qwen3"), tmp_path, **options, **OURS)

    model = load(Model("qwen3"), tmp_path, **OURS)
    ao.quantize_(model, int8, filter_fn=None)
    with pytest.raises(UnsupportedError, match=refusal):
        model(TOKENS)

    monkeypatch.setenv("METASHUFFLE_FALLBACK", "engine")
    model = load(Model("qwen3"), tmp_path, **options, **OURS)
    stock = load(Model("qwen3"), tmp_path, **options)
    assert model.config._experts_implementation == stock.config._experts_implementation


def random_experts(dtype, tokens):
    """Mixtral's experts, and their arguments in float32."""
    torch.manual_seed(0)
    experts = build("mixtral", initializer_range=0.2).model.layers[0].mlp.experts
    weights, ids = torch.randn(tokens, 8, device=DEVICE).softmax(1).topk(2)
    return experts.to(DEVICE, dtype), (torch.randn(tokens, 64, device=DEVICE), ids, weights)


def eager(experts, *inputs):
    return type(experts).forward.__wrapped__(experts, *inputs)


@pytest.mark.parametrize("rows", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@torch.no_grad()
def test_autocast_gives_what_the_eager_experts_give(weights, rows):
    experts, (x, *routes) = random_experts(weights, 20)
    x = (1000 * x).to(rows)  # The result is beyond float16.
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, expected = experts(x, *routes), eager(experts, x, *routes)
    assert ours.dtype == expected.dtype
    assert_rows_match(ours, expected.float().cpu())


@torch.no_grad()
def test_a_batch_above_the_layers_limit_is_split():
    experts, inputs = random_experts(torch.float32, MAX_TOKENS + 3)
    assert_rows_match(experts(*inputs), eager(experts, *inputs).cpu())


@torch.no_grad()
def test_the_check_of_each_call_breaks_no_compiled_graph():
    experts, inputs = random_experts(torch.float32, 5)
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), experts(*inputs))


@torch.no_grad()
def test_granites_greedy_text_is_the_same_in_float32():
    model = perplexity.load(torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(granite.MODEL)
    prompt = tokenizer("The three primary colours of light are", return_tensors="pt").to(DEVICE)

    def text():
        tokens = model.generate(**prompt, min_new_tokens=24, max_new_tokens=24, do_sample=False)
        return tokenizer.decode(tokens[0])

    stock = text()
    model.set_experts_implementation("metashuffle")
    assert model.config._experts_implementation == "metashuffle"
    print(f"\n{stock!r}")
    assert text() == stock


def test_granites_perplexity_is_within_half_a_percent_in_bf16():
    model, tokens = perplexity.load(torch.bfloat16), perplexity.paragraphs()

    def measure():
        return perplexity.losses(perplexity.predict(model, tokens), tokens).mean().exp().item()

    stock = measure()
    model.set_experts_implementation("metashuffle")
    ours = measure()
    print(f"\nperplexity {ours:.3f} against {stock:.3f}")
    assert ours == pytest.approx(stock, rel=0.005)


def test_the_example_answers_and_names_the_provider(monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "metashuffle_kernels")
    monkeypatch.setattr("metashuffle_kernels.prepared._cache", {})  # It is announced once.
    question = "What is the capital of France? Answer in one word."
    monkeypatch.setattr(sys, "argv", ["generate.py", question, "--max-new-tokens", "4"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/generate.py"), run_name="__main__")
    assert "Paris" in capsys.readouterr().out
    assert f"provider {'triton' if DEVICE == 'cuda' else 'torch'}" in caplog.text
