"""Every field of vLLM's routers and MoE configs, by what we do about it."""

from vllm.model_executor.layers.fused_moe import config
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, ScaleDesc

from metashuffle_plugin.hosts.fields import Fields

# What a router repeats of its layer. We read the layer, so the two must agree.
ROUTING_RULE = """top_k global_num_experts renormalize scoring_func use_grouped_topk
    num_expert_group topk_group routed_scaling_factor e_score_correction_bias
    custom_routing_function"""
ROUTER = Fields(
    handled=f"{ROUTING_RULE} eplb_state _hash_indices_table num_fused_shared_experts",
    idle="_routing_replay_out capture_fn image_sentinel_lo shared_expert_weight skip_padding",
    bias_vl=None,
)
# The idle fields are for vLLM's loader and runner, or for kernels of its own.
LAYER = Fields(
    handled="""num_experts experts_per_token hidden_dim intermediate_size_per_partition activation
        device routing_method moe_parallel_config in_dtype router_logits_dtype moe_backend
        max_num_tokens has_bias is_lora_enabled has_hash_routing require_decomposed_backend
        swiglu_limit swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta""",
    idle="""intermediate_size num_local_experts num_logical_experts hidden_dim_unpadded
        intermediate_size_per_partition_unpadded intermediate_pad tp_shard_with_padding
        elastic_ep_max_dp_size shared_expert_prefix skip_final_all_reduce max_capture_size
        _defer_moe_finalize defer_moe_finalize_max_num_tokens rocm_aiter_fmoe_enabled
        is_fused_shared_expert_requested qat_activation_key use_mxfp4_w4a4_dsv4""",
)
RANKS = Fields(
    handled="pcp_size dp_size ep_size sp_size use_ep all2all_backend enable_eplb",
    idle="tp_size tp_rank pcp_rank dp_rank ep_rank mori_ep_v2",
)
SCHEME = Fields(handled="dtype scale scale2 symmetric")
SCALE = Fields(handled="dtype static group_shape")
# The gemm1 fields repeat the layer's SwiGLU options.
QUANTIZATION = Fields(
    handled="_a1 _a2 _w1 _w2",
    idle="gemm1_alpha gemm1_beta gemm1_clamp_limit is_scale_swizzled mx_alignment",
    is_scale_transposed=False,
)
OPERAND = Fields(handled="dtype shape scale bias", alpha_or_gscale=None, zp=None)


def cover(layer: config.FusedMoEConfig) -> bool:
    """Whether we know every field. The quantisation's configs do not exist until the load."""
    return (
        LAYER.cover(layer)
        and RANKS.cover(layer.moe_parallel_config)
        and SCHEME.cover(QuantKey)
        and SCALE.cover(ScaleDesc)
        and QUANTIZATION.cover(config.FusedMoEQuantConfig)
        and OPERAND.cover(config.FusedMoEQuantDesc)
    )


def layer_refusal(layer: config.FusedMoEConfig, *keys: QuantKey | None) -> str | None:
    reasons = [LAYER.refusal(layer), RANKS.refusal(layer.moe_parallel_config)]
    reasons += [SCHEME.refusal(key) or SCALE.refusal(key.scale) for key in keys if key is not None]
    return next(filter(None, reasons), None)


def weights_refusal(quant: config.FusedMoEQuantConfig) -> str | None:
    reasons = map(OPERAND.refusal, (quant._a1, quant._a2, quant._w1, quant._w2))
    return QUANTIZATION.refusal(quant) or next(filter(None, reasons), None)
