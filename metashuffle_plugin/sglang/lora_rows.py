"""SGLang maps a whole batch's rows to their adapters, also in a module that sees only some of them.

Such a module gives rows another request's adapter, and its kernels reach past its tensors. So a
batch with adapters is not split for overlap, and any other cause is refused. That holds under the
fallback too, since the fault is SGLang's on every backend.
"""

import logging
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.layer_boundary.layout import input_scattered_configured
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from metashuffle_plugin.hosts.fallback import UnsupportedError

logger = logging.getLogger(__name__)


def keep_whole(vote: Callable[..., tuple[bool, int]], voter: Any, batch: Any) -> tuple[bool, int]:
    """The ranks split their batches only if all vote to. An idle rank has no batch."""
    split, mode = vote(voter, batch)
    requests = () if batch is None else batch.reqs
    return split and all(request.lora_id is None for request in requests), mode


def check(wrap_modules: Callable[[Any], None], manager: Any) -> None:
    """Judge the modules that SGLang has wrapped in the model's layers."""
    wrap_modules(manager)
    for name, module in ChainMap(*manager.lora_modules).items():
        if fix := _fix_for_cut_rows(name, module):
            raise UnsupportedError(
                f"MetaShuffle cannot serve LoRA on {name}: it sees only a part of a batch, whose "
                f"rows SGLang would give the wrong adapters; {fix}."
            )
    if get_exec().overlap.enable_two_batch_overlap:
        logger.warning(
            "MetaShuffle runs each batch that has a LoRA adapter whole and without CUDA graphs, "
            "since SGLang would give its halves the wrong adapters. "
            "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK must cover a whole decode batch. "
            "If most requests have an adapter, drop --enable-two-batch-overlap."
        )


def _fix_for_cut_rows(name: str, module: Any) -> str | None:
    parallel = get_parallel()
    if parallel.enable_prefill_cp and parallel.attn_cp_size > 1:
        return "drop --enable-prefill-cp"
    if get_exec().features.enable_decoder_swa_bounded_replay:
        return "pass --no-enable-decoder-swa-bounded-replay"
    if name.endswith(".fused_qkv_a_proj_with_mqa") and input_scattered_configured():
        return "drop --enable-attn-tp-input-scattered"
    # Ranks that share attention, and that each hold a whole MLP, share out its rows.
    if (
        name.endswith((".gate_up_proj", ".down_proj"))
        and (not get_moe_a2a_backend().is_none() or parallel.moe_dense_tp_size == 1)
        and parallel.attn_tp_size > 1
        and get_group_rank_size(module.base_layer.tp_group)[1] == 1
    ):
        return (
            "leave gate_proj, up_proj and down_proj out of the adapters and of "
            "--lora-target-modules, or pin the adapters and pass --attn-dp-size "
            f"{parallel.tp_size} --lora-backend triton"
        )
    return None
