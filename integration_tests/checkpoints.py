"""Random checkpoints of real MoE architectures, with weights scaled so that the experts matter.

The embedding, and each layer's routed experts, add about one unit of RMS to the residual stream.
The output head is the embedding moved down by one row, so the most likely next token is always
`token + 1`, by a wide margin. Greedy decoding thus feeds the same tokens to any two backends,
while the log-probabilities of all other tokens follow the experts' output closely.
"""

import functools
import json
import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import quantized_checkpoints as packed
import torch
from safetensors.torch import save_file

FP8_MAX = 448.0
BLOCK = 128
HEAD_DIM = 128
DEEPSEEK_SCALING = 2.5


@dataclass(frozen=True)
class Model:
    """`family` is "llama4", "qwen3", "mixtral", "deepseek", "glm" or "gpt_oss".

    `precision` is that of the routed experts; all else stays in BF16, as in Llama 4 Maverick:
    "bf16", "channel" (compressed-tensors FP8), "block" (native FP8), or "static" and "modelopt"
    (per-tensor FP8 with static activation scales, native and from ModelOpt). Or it is one of
    `quantized_checkpoints.PACKINGS`; or several of compressed-tensors' there, joined by "+", which
    the layers take in turn.
    """

    family: str
    precision: str = "bf16"
    hidden: int = 256
    width: int = 256
    experts: int = 8
    top_k: int = 2
    layers: int = 1
    heads: int = 4
    kv_heads: int = 2
    vocab: int = 256
    context: int = 2048
    attention_chunk: int | None = 8192  # Llama 4 only. With None, vLLM can capture full graphs.
    seed: int = 0
    draft: bool = False  # GLM only: one more layer, for multi-token prediction.
    pinned_routes: bool = False  # A token alone decides its experts, and no rounding changes them.

    def precision_of(self, layer: int) -> str:
        precisions = self.precision.split("+")
        return precisions[layer % len(precisions)]

    @property
    def head_dim(self) -> int:
        return 64 if self.family == "gpt_oss" else HEAD_DIM

    @property
    def has_shared_expert(self) -> bool:
        return self.family == "llama4" or self.routes_like_deepseek

    @property
    def routes_like_deepseek(self) -> bool:
        """With sigmoid scores, a correction bias, expert groups and a scaling factor."""
        return self.family in ("deepseek", "glm")

    def block_name(self, layer: int) -> str:
        block = {"llama4": "feed_forward", "mixtral": "block_sparse_moe"}.get(self.family, "mlp")
        return f"model.layers.{layer}.{block}"


def write_checkpoint(model: Model, folder: Path, device: str = "cpu") -> Path:
    """Write the configuration, and the weights in one file a layer. They are drawn on `device`."""
    write_config(model, folder)
    embedding = _normal(model, "embedding", (model.vocab, model.hidden), device)
    head = embedding.roll(1, 0) / math.sqrt(model.hidden)
    if model.pinned_routes:
        embedding[:, : model.experts] = _route_marks(model, device)
    ends = {
        "model.embed_tokens.weight": embedding.bfloat16(),
        "model.norm.weight": torch.ones(model.hidden, dtype=torch.bfloat16),
        "lm_head.weight": head.bfloat16(),
    }
    files = _save(ends, folder / "ends.safetensors")
    for layer in range(model.layers):
        routed = _routed_tensors(model, layer, expert_weights(model, layer, device))
        tensors = _dense_tensors(model, layer, device) | routed
        files |= _save(tensors, folder / f"layer-{layer}.safetensors")
    if model.draft:
        files |= _save(_draft_tensors(model, device), folder / "draft.safetensors")
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_dequantized(model: Model, folder: Path, device: str = "cpu") -> Path:
    """The BF16 checkpoint whose routed experts have the values of `model`'s."""
    plain = replace(model, precision="bf16")
    write_checkpoint(plain, folder, device)
    for layer in range(model.layers):
        precision = model.precision_of(layer)
        matrices = [rounded(m, precision).bfloat16() for m in expert_weights(model, layer, device)]
        tensors = _dense_tensors(model, layer, device) | _routed_tensors(plain, layer, matrices)
        _save(tensors, folder / f"layer-{layer}.safetensors")
    return folder


def write_config(model: Model, folder: Path, **overrides: object) -> Path:
    """Write config.json alone, which is all that `--load-format dummy` needs."""
    config = {
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": model.hidden,
        "intermediate_size": model.width,
        "num_experts_per_tok": model.top_k,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "vocab_size": model.vocab,
        "max_position_embeddings": model.context,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        **_family_config(model),
    }
    if model.precision != "bf16":
        config["quantization_config"] = _quantization_config(model)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides, indent=1))
    return folder


def expert_weights(
    model: Model, layer: int, device: str = "cpu", *, shared: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gate [E, F, D], up [E, F, D] and down [E, D, F] in BF16, before any quantisation."""
    count = 1 if shared else model.experts
    gain = 0.7 if shared else 1.5 * math.sqrt(model.top_k)
    if model.routes_like_deepseek and not shared:
        gain /= DEEPSEEK_SCALING

    def matrix(name: str, rows: int, inner: int, gain: float) -> torch.Tensor:
        key = f"{layer}.{shared}.{name}"
        values = _normal(model, key, (count, rows, inner), device)
        # Blocks differ in size, so that a scale read from the wrong place shows.
        blocks = (count, math.ceil(rows / BLOCK), math.ceil(inner / BLOCK))
        sizes = (0.3 * _normal(model, f"{key}.sizes", blocks, device)).clamp(-0.5, 0.5).exp()
        return (values * _spread(sizes * gain / math.sqrt(inner), rows, inner)).bfloat16()

    return (
        matrix("gate", model.width, model.hidden, 1.0),
        matrix("up", model.width, model.hidden, 1.0),
        matrix("down", model.hidden, model.width, gain),
    )


@functools.lru_cache(1)
def stored_weights(model: Model, layer: int) -> tuple[torch.Tensor, ...]:
    """The same, after the rounding of a weight-only format."""
    precision, matrices = model.precision_of(layer), expert_weights(model, layer)
    if precision not in packed.PACKINGS:
        return matrices
    return tuple(rounded(matrix, precision) for matrix in matrices)


def expert_biases(model: Model, layer: int) -> tuple[torch.Tensor, ...]:
    """gpt-oss's: gate [E, F], up [E, F] and down [E, D], in BF16."""
    rows = {"gate": model.width, "up": model.width, "down": model.hidden}
    keys = {f"{layer}.{name}.bias": (model.experts, count) for name, count in rows.items()}
    return tuple(0.3 * _normal(model, *key, "cpu").bfloat16() for key in keys.items())


def _family_config(model: Model) -> dict:
    if model.family == "llama4":
        return {
            "architectures": ["Llama4ForCausalLM"],
            "model_type": "llama4_text",
            "head_dim": HEAD_DIM,
            "num_local_experts": model.experts,
            "intermediate_size_mlp": model.width,
            "interleave_moe_layer_step": 1,
            "attention_chunk_size": model.attention_chunk,
        }
    if model.family == "qwen3":
        return {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "head_dim": HEAD_DIM,
            "num_experts": model.experts,
            "moe_intermediate_size": model.width,
            "norm_topk_prob": True,
        }
    if model.family == "mixtral":
        return {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "head_dim": HEAD_DIM,
            "num_local_experts": model.experts,
        }
    if model.family == "gpt_oss":
        yarn = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0}
        return {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "head_dim": model.head_dim,
            "num_local_experts": model.experts,
            "sliding_window": 128,
            "swiglu_limit": 7.0,
            "max_position_embeddings": 131072,
            "rope_theta": 150000,
            "rope_scaling": yarn | {"original_max_position_embeddings": 4096, "truncate": False},
        }
    grouped = {
        "n_routed_experts": model.experts,
        "n_shared_experts": 1,
        "moe_intermediate_size": model.width,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": DEEPSEEK_SCALING,
    }
    if model.family == "deepseek":
        return grouped | {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": "deepseek_v3",
            "num_key_value_heads": model.heads,
            "q_lora_rank": None,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
        }
    if model.family == "glm":
        return grouped | {
            "architectures": ["Glm4MoeForCausalLM"],
            "model_type": "glm4_moe",
            "num_nextn_predict_layers": int(model.draft),
            "head_dim": HEAD_DIM,
        }
    raise ValueError(f"unknown family {model.family!r}")


def _quantization_config(model: Model) -> dict:
    unquantized = ["lm_head"] + [
        f"model.layers.{layer}.{name}"
        for layer in range(model.layers + model.draft)
        for name in _dense_shapes(model) | _shared_names(model)
    ]
    if model.precision_of(0) in packed.PACKINGS:
        config = packed.quantization_config(model.precision_of(0), unquantized)
        if "+" in model.precision and "config_groups" in config:
            config["format"] = "mixed-precision"
            config["config_groups"] = {
                f"group_{i}": packed.config_group(
                    model.precision_of(i), [f"re:{model.block_name(i)}.experts"]
                )
                for i in range(model.layers)
            }
        return config
    if model.precision == "channel":
        fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
        scheme = {
            "targets": ["Linear"],
            "weights": fp8 | {"strategy": "channel", "dynamic": False},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": scheme},
            "ignore": unquantized,
        }
    if model.precision == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": unquantized}
    native = {"quant_method": "fp8", "ignored_layers": unquantized}
    if model.precision == "block":
        return native | {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    if model.precision == "static":
        return native | {"activation_scheme": "static"}
    raise ValueError(f"unknown precision {model.precision!r}")


def _block(model: Model) -> str:
    return model.block_name(0).rpartition(".")[2]


def _dense_shapes(model: Model) -> dict[str, tuple[int, int]]:
    """The attention's and the router's matrices, by their name within a layer."""
    hidden, heads, kv_size = model.hidden, model.heads, model.kv_heads * model.head_dim
    if model.family == "deepseek":  # Latent attention, in DeepSeek-V3's sizes.
        attention = {
            "q_proj": (heads * (HEAD_DIM + 64), hidden),
            "kv_a_proj_with_mqa": (512 + 64, hidden),
            "kv_b_proj": (heads * 2 * HEAD_DIM, 512),
        }
    else:
        attention = {
            "q_proj": (heads * model.head_dim, hidden),
            "k_proj": (kv_size, hidden),
            "v_proj": (kv_size, hidden),
        }
    attention["o_proj"] = (hidden, heads * model.head_dim)
    router = "router" if model.family in ("llama4", "gpt_oss") else "gate"
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    return shapes | {f"{_block(model)}.{router}": (model.experts, hidden)}


def _shared_names(model: Model) -> dict[str, int]:
    """The shared expert's matrices: name within a layer, and place in `expert_weights`."""
    if not model.has_shared_expert:
        return {}
    shared = "shared_expert" if model.family == "llama4" else "shared_experts"
    return {f"{_block(model)}.{shared}.{name}": i for i, name in enumerate(_projections(model))}


def _projections(model: Model) -> tuple[str, str, str]:
    return (
        ("w1", "w3", "w2") if model.family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    )


def _dense_tensors(model: Model, layer: int, device: str) -> dict[str, torch.Tensor]:
    tensors = {
        name: _normal(model, f"{layer}.{name}", shape, device) / math.sqrt(shape[1])
        for name, shape in _dense_shapes(model).items()
    }
    if model.pinned_routes:  # The router reads the marks, and layers swap the groups of experts.
        marks = torch.eye(model.experts, model.hidden).roll(layer * model.experts // 2, 0)
        tensors[next(reversed(tensors))] = 0.15 * marks
    if model.has_shared_expert:
        shared = expert_weights(model, layer, device, shared=True)
        tensors |= {name: shared[index][0] for name, index in _shared_names(model).items()}
    norms = {"input_layernorm": model.hidden, "post_attention_layernorm": model.hidden}
    if model.family == "qwen3":
        norms |= {"self_attn.q_norm": HEAD_DIM, "self_attn.k_norm": HEAD_DIM}
    if model.family == "deepseek":
        norms["self_attn.kv_a_layernorm"] = 512
    tensors |= {name: torch.ones(size) for name, size in norms.items()}
    named = {f"model.layers.{layer}.{name}.weight": t.bfloat16() for name, t in tensors.items()}
    if model.family == "gpt_oss":
        sizes = {f"{name}.bias": rows for name, (rows, _) in _dense_shapes(model).items()}
        for name, size in (sizes | {"self_attn.sinks": model.heads}).items():
            values = 0.1 * _normal(model, f"{layer}.{name}", (size,), device)
            named[f"model.layers.{layer}.{name}"] = values.bfloat16()
    if model.routes_like_deepseek:
        size = 0.01 if model.pinned_routes else 0.1
        bias = size * _normal(model, f"{layer}.bias", (model.experts,), device)
        named[f"{model.block_name(layer)}.gate.e_score_correction_bias"] = bias
    return named


def _route_marks(model: Model, device: str) -> torch.Tensor:
    """[vocab, E]: for each token's experts, values far above all that the layers add.

    They lie in one half of the experts, as grouped routing demands. Later experts get more tokens.
    """
    half = model.experts // 2
    scores = _normal(model, "routes", (model.vocab, half), device)
    ids = (scores + torch.linspace(0, 2, half, device=device)).topk(model.top_k).indices
    ids += half * (_normal(model, "groups", (model.vocab, 1), device) > 0)
    sizes = torch.linspace(12, 24, model.top_k, device=device).expand_as(ids)
    return scores.new_zeros(model.vocab, model.experts).scatter(1, ids, sizes)


def _draft_tensors(model: Model, device: str) -> dict[str, torch.Tensor]:
    """A draft layer that finds the next token only if its routed experts work.

    It moves the embedding along by one column, which makes it noise to the output head. Gate and
    up are the same random matrix G, so that Gᵀ maps the activation to about the direction of the
    input. The down matrix is Gᵀ, moved back by one column.
    """
    layer = model.layers
    gate = expert_weights(model, layer, device)[0]
    gain = 2 * math.sqrt(model.top_k * model.hidden / model.width) / DEEPSEEK_SCALING
    matrices = (gate, gate, gain * gate.mT.roll(-1, 1))
    identity = torch.eye(model.hidden)
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), torch.ones(model.hidden))
    own["eh_proj"] = torch.cat([identity.roll(1, 0), 0.1 * identity], 1)
    tensors = {f"model.layers.{layer}.{name}.weight": t.bfloat16() for name, t in own.items()}
    return tensors | _dense_tensors(model, layer, device) | _routed_tensors(model, layer, matrices)


def _routed_tensors(
    model: Model, layer: int, matrices: tuple[torch.Tensor, ...]
) -> dict[str, torch.Tensor]:
    # The largest values that a static scale must cover: of the input, and of the activation.
    pairs = zip(matrices, (8.0, 8.0, 64.0), strict=True)
    three = [quantize(matrix, model.precision_of(layer), largest) for matrix, largest in pairs]
    prefix = f"{model.block_name(layer)}.experts"
    if model.family == "gpt_oss":
        for tensors, bias in zip(three, expert_biases(model, layer), strict=True):
            tensors["bias"] = bias
        return {f"{prefix}.{name}": t for name, t in packed.gpt_oss_tensors(*three).items()}
    return {
        f"{prefix}.{expert}.{name}.{suffix}": tensor
        for name, tensors in zip(_projections(model), three, strict=True)
        for suffix, stacked in tensors.items()
        for expert, tensor in enumerate(stacked.cpu())
    }


def quantize(matrix: torch.Tensor, precision: str, largest: float) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors for one projection, each with E as its first dimension."""
    if precision == "bf16":
        return {"weight": matrix}
    if precision in packed.PACKINGS:
        return packed.pack(precision, matrix)[0]
    count, rows, inner = matrix.shape
    magnitude = matrix.float().abs()
    if precision == "block":
        divisor = torch.nn.functional.max_pool2d(magnitude, BLOCK, ceil_mode=True) / FP8_MAX
        scales = {"weight_scale_inv": divisor}
        divisor = _spread(divisor, rows, inner)
    elif precision == "channel":
        divisor = magnitude.amax(2, keepdim=True) / FP8_MAX
        scales = {"weight_scale": divisor}
    else:
        divisor = magnitude.amax((1, 2), keepdim=True) / FP8_MAX
        input_scale = torch.full((count,), largest / FP8_MAX)
        scales = {"weight_scale": divisor.flatten(), "input_scale": input_scale}
    weight = (matrix / divisor).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return {"weight": weight, **scales}


def rounded(matrix: torch.Tensor, precision: str) -> torch.Tensor:
    """The values that `quantize` stores, in float32."""
    if precision in packed.PACKINGS:
        return packed.pack(precision, matrix)[1]
    tensors = quantize(matrix, precision, largest=1.0)
    if precision == "block":
        return tensors["weight"].float() * _spread(tensors["weight_scale_inv"], *matrix.shape[1:])
    scale = tensors.get("weight_scale", torch.ones(len(matrix), device=matrix.device))
    return tensors["weight"].float() * scale.view(len(matrix), -1, 1)


def _spread(blocks: torch.Tensor, rows: int, inner: int) -> torch.Tensor:
    return blocks.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :rows, :inner]


def _normal(model: Model, key: str, shape: tuple[int, ...], device: str) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{model.seed}.{key}".encode()))
    return torch.randn(shape, generator=generator, device=device)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> dict[str, str]:
    """Returns the entries of the checkpoint's index."""
    # Copies, because safetensors refuses views that share their storage.
    copies = {name: t.to("cpu", copy=True).contiguous() for name, t in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
    return dict.fromkeys(tensors, path.name)
