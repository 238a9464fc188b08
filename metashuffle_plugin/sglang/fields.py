"""Every field of SGLang's routing, runner and quantisation configs, by what we do about it."""

from metashuffle_plugin.hosts.fields import Fields

# TopKConfig. Its scaling factors act only where they are folded in, or on a shared expert's route.
# Our softplus is as exact as the one that `sqrtsoftplus_log1p` asks for.
ROUTING = Fields(
    handled="""top_k use_grouped_topk topk_group num_expert_group renormalize correction_bias
        scoring_func custom_routing_function shared_experts output_format""",
    idle="""routed_scaling_factor fused_shared_experts_scaling_factor torch_native runner_backend
        routing_method_type allow_routed_experts_capture layer_id _correction_bias_dtype_cache
        _correction_bias_cache_key sqrtsoftplus_log1p""",
    apply_routed_scaling_factor_on_output=False,
    fused_gate_packed_ids=False,
)
# SharedExpertsConfig, which is a part of it.
SHARED_ROUTES = Fields(
    idle="fusion_disabled appended_by_layer unfused_layers",
    num_fused_shared_experts=0,
    use_waterfill=False,
)
# MoeRunnerConfig. The last three of the idle fields act only beside options that we refuse, or on
# other runners than `triton`.
RUNNER = Fields(
    handled="""num_experts num_local_experts hidden_size intermediate_size_per_partition top_k
        params_dtype runner_backend activation is_gated apply_router_weight_on_input no_combine
        no_combine_rows routed_scaling_factor gemm1_alpha gemm1_beta gemm1_clamp_limit
        swiglu_limit gate_up_interleaved""",
    idle="""layer layer_id num_fused_shared_experts routing_method_type inplace
        no_combine_keep_router_weight use_tp_all_gather_activation silu_mul_keep_fp32""",
)
# TritonMoeQuantInfo: what SGLang's own kernel would be given.
QUANTIZATION = Fields(
    handled="""w13_weight w2_weight b13 b2 use_fp8_w8a8 per_channel_quant w13_scale w2_scale
        a13_scale a2_scale block_shape w2_block_shape fuse_swiglu_interleaved""",
    use_mxfp8=False,
    use_int8_w8a8=False,
    use_int8_w8a16=False,
    use_int4_w4a16=False,
    w13_zp=None,
    w2_zp=None,
)
