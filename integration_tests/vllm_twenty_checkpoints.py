"""The twenty of `served_models.py` as small checkpoints for vLLM.

Each has its language model's real architecture, `quantization_config`, routing rule and top-k, and
its routed experts under their real names and in their real packing. All else is left to noise.
"""

import copy
import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import quantized_checkpoints
import torch
from checkpoints import Model, expert_biases, expert_weights, quantize, rounded
from safetensors.torch import save_file
from served_models import CONFIGS, HF_QUANT_CONFIGS

import metashuffle_kernels as ms

VOCAB, EXPERTS = 256, 32
_SWIGLU_OAI = ms.Activation("silu", limit=7.0, alpha=1.702, beta=1.0)
_NUMBERED = ("w1", "w3", "w2")

_SMALL = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": VOCAB,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_LATENT = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_LATENT |= {"v_head_dim": 128, "num_key_value_heads": 4}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 512}

# MiMo's checkpoint brings its own config class.
_OWN_CONFIG = """from transformers import PretrainedConfig

class Config(PretrainedConfig):
    model_type = "mimo_v2"
"""


@dataclass(frozen=True)
class Small:
    model_class: str  # Under `vllm`.
    precision: str
    config: dict = field(default_factory=dict)  # What `served_models.py` lacks, or has too large.
    experts: str = "model.layers.{}.mlp.experts"
    projections: tuple[str | None, ...] = ("gate_proj", "up_proj", "down_proj")
    activation: ms.Activation = field(default_factory=ms.Activation)
    layers: tuple[int, ...] = (0,)  # Those with experts.
    suffixes: dict = field(default_factory=dict)
    stacking: str | None = None  # All experts in one tensor: "each" projection's, or "fused".
    starts: bool = True  # Whether its attention does without FlashMLA, DeepGEMM and the like.


def _deepseek_v4(model_class: str, **config: object) -> Small:
    config |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "compress_ratios": [0, 0]}
    config |= {"head_dim": 512, "num_key_value_heads": 1, "sliding_window": 128, **_INDEXER}
    return Small(
        *(model_class, "mxfp4-native", config, "layers.{}.ffn.experts", _NUMBERED),
        activation=ms.Activation("silu", limit=10.0),
        layers=(0, 1),
        suffixes={"weight_scale": "scale"},
        starts=False,
    )


_MODELS = "model_executor.models"
_V4 = _deepseek_v4("models.deepseek_v4.nvidia.model.DeepseekV4ForCausalLM", num_hash_layers=1)
_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
_GPT_OSS = Small(
    f"{_MODELS}.gpt_oss.GptOssForCausalLM",
    "mxfp4-native",
    {"hidden_size": 320, "intermediate_size": 160, "moe_intermediate_size": 160, "head_dim": 64}
    | {"sliding_window": 128, "rope_theta": 150000, "max_position_embeddings": 131072}
    | {"rope_scaling": _YARN | {"original_max_position_embeddings": 4096, "truncate": False}},
    activation=_SWIGLU_OAI,
    stacking="gpt-oss",
)
_QWEN35 = "models.qwen3_5.Qwen3_5MoeForCausalLM"
_FULL_ATTENTION = {"layer_types": ["full_attention"], "shared_expert_intermediate_size": 256}

TWENTY = {
    "DeepSeek-V4.1-Flash": _deepseek_v4(
        "models.deepseek_v41.nvidia.model.DeepseekV41LLMForCausalLM", kv_source_layer_ids=[1]
    ),
    "DeepSeek-V4-Flash": _V4,
    "DeepSeek-V4-Pro": _V4,
    "MiMo-V2.6-Flash": Small(
        f"{_MODELS}.mimo_v2.MiMoV2ForCausalLM",
        "mxfp4-native",
        {"hybrid_layer_pattern": [0], "moe_layer_freq": [1], "layernorm_epsilon": 1e-5}
        | {"v_head_dim": 128, "attention_bias": False, "rope_theta": 5000000}
        | {"auto_map": {"AutoConfig": "own.Config"}},
    ),
    "gpt-oss-120b": _GPT_OSS,
    "gpt-oss-20b": _GPT_OSS,
    "Kimi-K3": Small(
        "models.kimi_k3.KimiLinearForCausalLM",
        "mxfp4",
        _LATENT | {"routed_expert_hidden_size": 128, "mla_use_nope": True},
        "model.layers.{}.block_sparse_moe.experts",
        _NUMBERED,
        ms.Activation("situ", gate_cap=4.0, up_cap=25.0),
        starts=False,
    ),
    "Kimi-K2.5": Small(f"{_MODELS}.deepseek_v2.DeepseekV3ForCausalLM", "int4", _LATENT),
    "MiniMax-M3": Small(
        "models.minimax_m3.MiniMaxM3SparseForCausalLM",
        "bf16",
        {"shared_intermediate_size": 256, "moe_layer_freq": [1]},
        "model.layers.{}.block_sparse_moe.experts",
        _NUMBERED,
        _SWIGLU_OAI,
        starts=False,
    ),
    "Step-3.7-Flash-FP8": Small(
        f"{_MODELS}.step3p5.Step3p5ForCausalLM",
        "block",
        {"swiglu_limits": [7.0], "share_expert_dim": 256, "moe_layers_enum": "0"}
        | {"num_attention_groups": 2},
        "model.layers.{}.moe",
        activation=ms.Activation("swiglustep", limit=7.0),
        stacking="each",
    ),
    "Nemotron-3-Super-FP8": Small(
        f"{_MODELS}.nemotron_h.NemotronHForCausalLM",
        "modelopt",
        {"hybrid_override_pattern": "*E", "moe_latent_size": 128}
        | {"moe_shared_expert_intermediate_size": 256},
        "backbone.layers.{}.mixer.experts",
        (None, "up_proj", "down_proj"),
        ms.Activation("relu2"),
        layers=(1,),
    ),
    "GLM-5.3-Flash": Small(
        "models.glm5next.Glm5NextForCausalLM",
        "block",
        _LATENT
        | _INDEXER
        | {"qk_rope_head_dim": 0, "mlp_layer_types": ["sparse"], "mhc": False}
        | {"mla_use_nope": True},
        activation=ms.Activation("silu", limit=10.0),
        starts=False,
    ),
    "GLM-5.2-FP8": Small(
        "models.deepseek_v32.GlmMoeDsaForCausalLM", "block", _LATENT | _INDEXER, starts=False
    ),
    "DeepSeek-V3.2": Small(
        "models.deepseek_v32.DeepseekV32ForCausalLM", "block", _LATENT | _INDEXER, starts=False
    ),
    "MiniMax-M2.7": Small(
        f"{_MODELS}.minimax_m2.MiniMaxM2ForCausalLM",
        "block",
        {"rotary_dim": 64},
        "model.layers.{}.block_sparse_moe.experts",
        _NUMBERED,
    ),
    "Qwen3.8-Flash-Next-FP8": Small(
        "models.qwen4_exp.Qwen4ExpForCausalLM", "block", _FULL_ATTENTION, starts=False
    ),
    "Qwen3.5-397B-FP8": Small(_QWEN35, "block", _FULL_ATTENTION),
    "Qwen3.5-35B-A3B": Small(_QWEN35, "bf16", _FULL_ATTENTION, stacking="fused"),
    "Qwen3-30B-A3B": Small(f"{_MODELS}.qwen3_moe.Qwen3MoeForCausalLM", "bf16"),
    "Gemma-4-26B-A4B": Small(
        f"{_MODELS}.gemma4.Gemma4ForCausalLM",
        "bf16",
        {"moe_intermediate_size": 192, "hidden_size_per_layer_input": 0, "global_head_dim": 128}
        | {"layer_types": ["full_attention"], "vocab_size_per_layer_input": VOCAB},
        "model.layers.{}.experts",
        activation=ms.Activation("gelu_tanh"),
        stacking="fused",
    ),
}


def config(name: str) -> dict:
    small, whole = TWENTY[name], copy.deepcopy(CONFIGS[name])
    text = whole.get("text_config", whole)
    text |= _SMALL | dict.fromkeys(text.keys() & _COUNTS, EXPERTS) | small.config
    text["num_hidden_layers"] = small.layers[-1] + 1
    if name == "DeepSeek-V4.1-Flash":  # Its config class flattens the two.
        return whole
    text["architectures"] = [small.model_class.rpartition(".")[2]]
    if quantization := whole.get("quantization_config"):
        text["quantization_config"] = quantization
    if name == "Kimi-K3":  # vLLM does this to the checkpoint with the vision tower.
        text["quantization_config"]["quant_method"] = "mxfp4"
    return text


def write(name: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(name)))
    if name in HF_QUANT_CONFIGS:
        beside = HF_QUANT_CONFIGS[name] | {"producer": {"name": "modelopt"}}
        (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    if "auto_map" in TWENTY[name].config:
        (folder / "own.py").write_text(_OWN_CONFIG)
    tensors = {
        f"{TWENTY[name].experts.format(layer)}.{key}": tensor.contiguous().clone()
        for layer in TWENTY[name].layers
        for key, tensor in _expert_tensors(name, layer).items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


@lru_cache(maxsize=2)  # A model has at most two layers with experts.
def dequantized(name: str, layer: int) -> ms.ExpertWeights:
    """The experts that a layer of the checkpoint stands for."""
    small, model = TWENTY[name], _sizes(name)
    gate, up, down = (rounded(matrix, small.precision) for matrix in _matrices(name, layer))
    if small.projections[0] is None:
        return ms.ExpertWeights(up, down, gated=False)
    biases = {}
    if small.stacking == "gpt-oss":
        *b13, b2 = expert_biases(model, layer)
        biases = {"w13_bias": torch.cat(b13, 1), "w2_bias": b2}
    return ms.ExpertWeights(torch.cat([gate, up], 1), down, **biases)


def hidden_size(name: str) -> int:
    return (_SMALL | TWENTY[name].config)["hidden_size"]


def _sizes(name: str) -> Model:
    sizes = _SMALL | TWENTY[name].config
    narrower = sizes.get("routed_expert_hidden_size") or sizes.get("moe_latent_size")
    hidden, width = narrower or sizes["hidden_size"], sizes["moe_intermediate_size"]
    return Model("qwen3", hidden=hidden, width=width, experts=EXPERTS)


def _matrices(name: str, layer: int) -> tuple[torch.Tensor, ...]:
    """Gate and up are large enough to reach the activation's limits and caps, if it has any."""
    activation = TWENTY[name].activation
    gain = 8 if activation.limit or activation.gate_cap else 1
    gate, up, down = expert_weights(_sizes(name), layer)
    return gate * gain, up * gain, down / gain**2


def _expert_tensors(name: str, layer: int) -> dict[str, torch.Tensor]:
    small = TWENTY[name]
    pairs = zip(_matrices(name, layer), (8.0, 8.0, 64.0), strict=True)
    three = [quantize(matrix, small.precision, largest) for matrix, largest in pairs]
    if small.stacking == "gpt-oss":
        biases = expert_biases(_sizes(name), layer)
        biased = (each | {"bias": bias} for each, bias in zip(three, biases, strict=True))
        return quantized_checkpoints.gpt_oss_tensors(*biased)
    if small.stacking == "fused":
        gate, up, down = (each["weight"] for each in three)
        return {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
    stacked = {
        f"{projection}.{small.suffixes.get(suffix, suffix)}": tensor
        for projection, tensors in zip(small.projections, three, strict=True)
        for suffix, tensor in tensors.items()
        if projection
    }
    if small.suffixes:  # DeepSeek's files have types of their own for the same bytes.
        types = {"weight": torch.int8, "scale": torch.float8_e8m0fnu}
        stacked = {key: t.view(types[key.partition(".")[2]]) for key, t in stacked.items()}
    if small.stacking == "each":
        return stacked
    return {f"{e}.{key}": t for key, tensors in stacked.items() for e, t in enumerate(tensors)}
