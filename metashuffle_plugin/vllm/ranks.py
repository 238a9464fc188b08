"""How vLLM spreads a layer over ranks: the layouts that we serve, and the rows that reach us."""

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig

from metashuffle_kernels.limits import MAX_BATCHED_ROWS, MAX_TOKENS
from metashuffle_plugin.vllm.formats import ALL_TO_ALL, ONLY_BFLOAT16

_ALL_GATHER, *_TO_OWNERS = ALL_TO_ALL


def refusal(config: FusedMoEConfig) -> str | None:
    """Why we cannot serve this layout, or None if we can. All ranks get the same answer."""
    parallel = config.moe_parallel_config
    experts, ranks, backend = config.num_experts, config.ep_size, parallel.all2all_backend
    if parallel.use_passthrough_all2all or (_sends_to_owners(config) and backend not in _TO_OWNERS):
        return (
            f"the all2all backend {backend} is not supported; "
            "pass --all2all-backend deepep_low_latency or deepep_high_throughput"
        )
    if _sends_to_owners(config) and backend in ONLY_BFLOAT16 and config.in_dtype != torch.bfloat16:
        return f"{backend} returns results only in bfloat16; pass --dtype bfloat16"
    if experts < ranks:
        return (
            f"its {experts} experts leave some of {ranks} ranks idle; drop --enable-expert-parallel"
        )
    if _sends_to_owners(config) and experts % ranks:
        return (
            f"{backend} cannot split {experts} experts evenly over {ranks} ranks; "
            f"pass --all2all-backend {_ALL_GATHER}"
        )
    if config.use_batched_activation_format:
        rows = config.num_experts * config.max_num_tokens  # A rank's slabs, all together.
        if rows > MAX_BATCHED_ROWS:
            return (
                f"{backend} sets {rows} rows aside on each rank, and the limit is "
                f"{MAX_BATCHED_ROWS}; lower --max-num-batched-tokens"
            )
    elif (tokens := _received_tokens(config, _drafted_tokens())) > MAX_TOKENS:
        return (
            f"a batch can reach {tokens} tokens, and the limit is {MAX_TOKENS}; "
            "lower --max-num-batched-tokens"
        )
    # It builds experts without showing them the layer and its weights.
    if get_current_vllm_config().parallel_config.enable_elastic_ep:
        return "elastic expert parallelism is not supported; drop --enable-elastic-ep"
    return None


def rows_travel(config: FusedMoEConfig) -> bool:
    """Whether ranks hold different tokens, and send them to each other."""
    return max(config.dp_size, config.pcp_size, config.sp_size) > 1


def may_span_hosts() -> bool:
    """Of the data-parallel ranks. Ray places them itself."""
    parallel = get_current_vllm_config().parallel_config
    elsewhere = parallel.data_parallel_size - parallel.data_parallel_size_local
    return bool(elsewhere > 0 or parallel.data_parallel_backend == "ray")


def input_scale_group(config: FusedMoEConfig, quant: FusedMoEQuantConfig) -> int | None:
    """The columns that share a scale if rows are to travel as FP8, or None to have them whole.

    Block scales are the only ones that every all2all carries. For the other schemes, some would
    take one scale for the whole batch.
    """
    travel = config.dp_size > 1 or config.moe_parallel_config.use_all2all_kernels
    return quant.block_shape[1] if travel and quant.block_shape is not None else None


def id_dtype(config: FusedMoEConfig) -> torch.dtype:
    return (
        torch.int64 if config.use_deepep_ht_kernels or config.use_deepep_v2_kernels else torch.int32
    )


def max_tokens(config: FusedMoEConfig) -> int:
    """The most rows that we prepare for, with room for padding and for drafted tokens."""
    return min(2 * _received_tokens(config), MAX_TOKENS)


def _drafted_tokens() -> int:
    """A separate draft model runs one row more than its target for each request."""
    engine = get_current_vllm_config()
    draft = engine.speculative_config
    separate = draft is not None and engine.model_config is draft.draft_model_config
    return engine.scheduler_config.max_num_seqs if separate and draft.method == "draft_model" else 0


def _received_tokens(config: FusedMoEConfig, drafted: int = 0) -> int:
    tokens = config.max_num_tokens + drafted
    if _sends_to_owners(config):  # Without sequence parallelism, each TP rank sends its own copy.
        return tokens * config.ep_size // config.sp_size
    return tokens * config.dp_size * config.pcp_size


def _sends_to_owners(config: FusedMoEConfig) -> bool:
    parallel = config.moe_parallel_config
    return parallel.use_all2all_kernels and parallel.all2all_backend != _ALL_GATHER
