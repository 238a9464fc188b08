"""Twenty checkpoints that users serve on Hopper: the parts of config.json that bear on the experts.

The values are those of the config copies in NVIDIA's aiconfigurator 0.12. Those named in REBUILT
have no faithful copy there. They follow the engines' model files and other public code, and their
attention heads and layer counts are guesses. Attention's other fields are left out.
"""

import json
from pathlib import Path

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_DEEPSEEK_FP8 = BLOCK_FP8 | {"fmt": "e4m3", "scale_fmt": "ue8m0"}
_SIGMOID_WITH_BIAS = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}


def _text(kind, layers, heads, hidden, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden}
    return {"model_type": kind, "dtype": "bfloat16", **sizes, **more}


def _routed(experts, top_k, width, key="n_routed_experts"):
    sizes = {key: experts, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    return sizes | {"hidden_act": "silu"}


def _flat(architecture, text, **more):
    return {"architectures": [architecture], **text, **more}


def _nested(architecture, kind, text, **more):
    return {"architectures": [architecture], "model_type": kind, "text_config": text, **more}


def _deepseek_v4(kind, layers, heads, hidden, experts, width, scaling):
    return _text(kind, layers, heads, hidden, **_routed(experts, 6, width)) | {
        "n_shared_experts": 1,
        "scoring_func": "sqrtsoftplus",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": scaling,
        "swiglu_limit": 10.0,
    }


def _deepseek_v3(kind, layers, heads, hidden, experts, scaling=2.5, dense=3, **more):
    text = _text(kind, layers, heads, hidden, **_routed(experts, 8, 2048), **_SIGMOID_WITH_BIAS)
    shared = {"n_shared_experts": 1, "first_k_dense_replace": dense}
    return text | shared | {"routed_scaling_factor": scaling} | more


def _gpt_oss(layers, experts):
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return _flat(
        "GptOssForCausalLM",
        _text("gpt_oss", layers, 64, 2880, intermediate_size=2880, hidden_act="silu"),
        num_local_experts=experts,
        num_experts_per_tok=4,
        experts_per_token=4,
        swiglu_limit=7.0,
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": [*kept, "lm_head"]},
    )


def _kimi_4bit(packing, **weights):
    weights |= {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
    weights |= {"dynamic": False, "actorder": None}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    dense = r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"
    return {
        "quant_method": "compressed-tensors",
        "format": packing,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", dense],
        "kv_cache_scheme": None,
        "quantization_status": "compressed",
    }


def _qwen(kind, layers, heads, hidden, experts, top_k, width):
    routed = _routed(experts, top_k, width, "num_experts")
    return _text(kind, layers, heads, hidden, **routed, shared_expert_intermediate_size=width)


_V4 = {"expert_dtype": "fp4", "num_hash_layers": 3, "quantization_config": _DEEPSEEK_FP8}
_QWEN35 = ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe")

CONFIGS = {
    "DeepSeek-V4.1-Flash": _nested(
        "DeepseekV41ForCausalLM",
        "deepseek_v41",
        _deepseek_v4("deepseek_v41_text", 40, 64, 5120, 384, 2304, 1.5),
        quantization_config=_DEEPSEEK_FP8 | {"weight_block_size": [32, 32], "expert_dtype": "fp4"},
    ),
    "DeepSeek-V4-Flash": _flat(
        "DeepseekV4ForCausalLM", _deepseek_v4("deepseek_v4", 43, 64, 4096, 256, 2048, 1.5), **_V4
    ),
    "DeepSeek-V4-Pro": _flat(
        "DeepseekV4ForCausalLM", _deepseek_v4("deepseek_v4", 61, 128, 7168, 384, 3072, 2.5), **_V4
    ),
    "MiMo-V2.6-Flash": _flat(
        "MiMoV2ForCausalLM",
        _text("mimo_v2", 48, 64, 4096, **_routed(256, 8, 2048), **_SIGMOID_WITH_BIAS),
        quantization_config=BLOCK_FP8 | {"fmt": "e4m3", "store_dtype": "mxfp4"},
    ),
    "gpt-oss-120b": _gpt_oss(36, 128),
    "gpt-oss-20b": _gpt_oss(24, 32),
    "Kimi-K3": _nested(
        "KimiK3ForConditionalGeneration",
        "kimi_k3",
        _text("kimi_linear", 93, 96, 7168, routed_expert_hidden_size=3584, latent_moe_use_norm=True)
        | {"num_experts": 896, "num_experts_per_token": 16, "moe_intermediate_size": 3072}
        | {"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
        | {"moe_router_activation_func": "sigmoid", "moe_renormalize": True}
        | {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
        | {"num_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.0},
    ),
    "Kimi-K2.5": _nested(
        "KimiK25ForConditionalGeneration",
        "kimi_k25",
        _deepseek_v3("kimi_k2", 61, 64, 7168, 384, scaling=2.827, dense=1)
        | {"quantization_config": _kimi_4bit("pack-quantized", type="int")},
    ),
    "MiniMax-M3": _nested(
        "MiniMaxM3SparseForConditionalGeneration",
        "minimax_m3_vl",
        _text("minimax_m3_vl_text", 60, 64, 6144, intermediate_size=3072, n_shared_experts=1)
        | {"num_local_experts": 128, "num_experts_per_tok": 4, "shared_intermediate_size": 3072}
        | {"hidden_act": "swigluoai", "swiglu_alpha": 1.702, "swiglu_limit": 7.0}
        | {"scoring_func": "sigmoid", "use_routing_bias": True, "routed_scaling_factor": 2.0},
    ),
    "Step-3.7-Flash-FP8": _nested(
        "Step3p7ForConditionalGeneration",
        "step3p7",
        _text("step3p5", 45, 64, 4096, moe_num_experts=288, moe_top_k=8, moe_intermediate_size=1280)
        | {"swiglu_limits": [0.0] * 43 + [7.0] * 2, "share_expert_dim": 1280}
        | {"moe_router_activation": "sigmoid", "use_moe_router_bias": True, "need_fp32_gate": True}
        | {"norm_expert_weight": True, "moe_router_scaling_factor": 3.0},
        quantization_config=BLOCK_FP8,
    ),
    "Nemotron-3-Super-FP8": _flat(
        "NemotronHForCausalLM",
        _text("nemotron_h", 88, 32, 4096, moe_latent_size=1024, moe_intermediate_size=2688)
        | {"n_routed_experts": 512, "num_experts_per_tok": 22, "routed_scaling_factor": 5.0}
        | {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "mlp_bias": False}
        | {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 5376}
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True},
    ),
    "GLM-5.3-Flash": _nested(
        "Glm5NextForConditionalGeneration",
        "glm5_next",
        _deepseek_v3("glm5_next_text", 45, 64, 4096, 288, swiglu_limit=10.0),
        quantization_config=BLOCK_FP8,
    ),
    "GLM-5.2-FP8": _flat(
        "GlmMoeDsaForCausalLM",
        _deepseek_v3("glm_moe_dsa", 78, 64, 6144, 256, moe_router_dtype="float32"),
        quantization_config=BLOCK_FP8
        | {"fmt": "e4m3", "modules_to_not_convert": ["lm_head", "model.layers.5.mlp.gate"]},
    ),
    "DeepSeek-V3.2": _flat(
        "DeepseekV32ForCausalLM",
        _deepseek_v3("deepseek_v32", 61, 128, 7168, 256, n_group=8, topk_group=4),
        quantization_config=_DEEPSEEK_FP8,
    ),
    "MiniMax-M2.7": _flat(
        "MiniMaxM2ForCausalLM",
        _text("minimax_m2", 62, 48, 3072, intermediate_size=1536, hidden_act="silu")
        | {"num_local_experts": 256, "num_experts_per_tok": 8, "shared_intermediate_size": 0}
        | {"scoring_func": "sigmoid", "use_routing_bias": True},
        quantization_config=BLOCK_FP8
        | {"fmt": "float8_e4m3fn"}
        | {"modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"]},
    ),
    "Qwen3.8-Flash-Next-FP8": _nested(
        "Qwen4ExpForConditionalGeneration",
        "qwen4_exp",
        _qwen("qwen4_exp_text", 48, 24, 2560, 512, 10, 640),
        quantization_config=BLOCK_FP8,
    ),
    "Qwen3.5-397B-FP8": _nested(
        *_QWEN35,
        _qwen("qwen3_5_moe_text", 60, 32, 4096, 512, 10, 1024),
        quantization_config=BLOCK_FP8,
    ),
    "Qwen3.5-35B-A3B": _nested(*_QWEN35, _qwen("qwen3_5_moe_text", 40, 16, 2048, 256, 8, 512)),
    "Qwen3-30B-A3B": _flat(
        "Qwen3MoeForCausalLM",
        _text("qwen3_moe", 48, 32, 2048, **_routed(128, 8, 768, "num_experts")),
        intermediate_size=6144,
        norm_topk_prob=True,
    ),
    "Gemma-4-26B-A4B": _nested(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        _text("gemma4_text", 30, 16, 2816, enable_moe_block=True, intermediate_size=2112)
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"hidden_activation": "gelu_pytorch_tanh"},
    ),
}
CONFIGS["Kimi-K3"]["text_config"]["quantization_config"] = _kimi_4bit(
    "mxfp4-pack-quantized", type="float", scale_dtype="torch.uint8"
)
# ModelOpt's hf_quant_config.json, which lies beside config.json.
HF_QUANT_CONFIGS = {
    "Nemotron-3-Super-FP8": {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
    }
}
REBUILT = (
    *("DeepSeek-V4.1-Flash", "MiMo-V2.6-Flash", "Step-3.7-Flash-FP8"),
    *("GLM-5.3-Flash", "Qwen3.8-Flash-Next-FP8"),
)


def write(name: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name], indent=1))
    if name in HF_QUANT_CONFIGS:
        (folder / "hf_quant_config.json").write_text(json.dumps(HF_QUANT_CONFIGS[name]))
    return folder
