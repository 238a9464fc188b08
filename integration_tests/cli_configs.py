"""Of the config.json of real models, the fields that bear on their experts."""

import json


def moe(kind, experts_key, experts, top_k, hidden, heads, **more):
    sizes = {experts_key: experts, "num_experts_per_tok": top_k, "hidden_size": hidden}
    return {"model_type": kind, **sizes, "num_attention_heads": heads, **more}


def quantized(method, **more):
    return {"quantization_config": {"quant_method": method, **more}}


def group(bits=8, kind="float", strategy="channel", targets=("Linear",), **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, **more}
    rows = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    return {"targets": targets, "weights": weights, "input_activations": rows}


def compressed(*groups):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return quantized("compressed-tensors", config_groups=named)


def write(folder, config):
    content = config if isinstance(config, bytes) else json.dumps(config).encode()
    (folder / "config.json").write_bytes(content)
    return folder


BLOCKS = quantized("fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
LLAMA4 = {
    "model_type": "llama4",
    "text_config": moe("llama4_text", "num_local_experts", 128, 1, 5120, 40)
    | {"intermediate_size": 8192, "intermediate_size_mlp": 16384},
    "vision_config": {"hidden_size": 1408, "hidden_act": "gelu", "intermediate_size": 5632},
}
QWEN3 = moe("qwen3_moe", "num_experts", 128, 8, 2048, 32, intermediate_size=6144)
QWEN3 |= {"moe_intermediate_size": 768}
NEXT = moe("qwen3_next", "num_experts", 512, 10, 2048, 16, moe_intermediate_size=512)
MIXTRAL = moe("mixtral", "num_local_experts", 8, 2, 4096, 32, intermediate_size=14336)
DEEPSEEK = moe("deepseek_v3", "n_routed_experts", 256, 8, 7168, 128, moe_intermediate_size=2048)
DEEPSEEK |= {"n_group": 8, "n_shared_experts": 1, "scoring_func": "sigmoid"}
GLM = moe("glm4_moe", "n_routed_experts", 160, 8, 5120, 96, moe_intermediate_size=1536, n_group=1)
KIMI = DEEPSEEK | {"model_type": "kimi_k2", "n_routed_experts": 384, "num_attention_heads": 64}
GRANITE = moe("granitemoe", "num_local_experts", 32, 8, 1024, 16, intermediate_size=512)
GPT_OSS = moe("gpt_oss", "num_local_experts", 32, 4, 2880, 64, intermediate_size=2880)
GPT_OSS |= {"hidden_act": "silu", "swiglu_limit": 7.0}
NEMOTRON = moe("nemotron_h", "n_routed_experts", 128, 6, 2688, 32, moe_intermediate_size=1856)
NEMOTRON |= {"mlp_hidden_act": "relu2"}
