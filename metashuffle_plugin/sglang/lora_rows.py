"""SGLang maps a whole batch's rows to their adapters, also in a module that sees only some of them.

Such a module gives rows another request's adapter, and its kernels reach past its tensors. So a
batch with adapters is not split for overlap, and any other cause is refused.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel

from metashuffle_plugin.hosts.fallback import UnsupportedError

logger = logging.getLogger(__name__)

_FEED_FORWARD = (".gate_up_proj", ".down_proj")


def keep_whole(vote: Callable[..., tuple[bool, int]], voter: Any, batch: Any) -> tuple[bool, int]:
    """The ranks split their batches only if all vote to. An idle rank has no batch."""
    split, mode = vote(voter, batch)
    requests = () if batch is None else batch.reqs
    return split and all(request.lora_id is None for request in requests), mode


def check(adapted: Mapping[str, Any]) -> None:
    """`adapted` are the modules that SGLang has wrapped in the model's layers, by name."""
    if reason := _refusal(adapted):
        raise UnsupportedError(
            f"MetaShuffle cannot serve LoRA, since rows would get the wrong adapters: {reason}."
        )
    if get_exec().overlap.enable_two_batch_overlap:
        logger.warning(
            "MetaShuffle runs each batch that has a LoRA adapter whole and without CUDA graphs, "
            "since SGLang would give its halves the wrong adapters. If most requests have one, "
            "drop --enable-two-batch-overlap."
        )


def _refusal(adapted: Mapping[str, Any]) -> str | None:
    parallel = get_parallel()
    if not adapted:
        return None
    if parallel.enable_prefill_cp and parallel.attn_cp_size > 1:
        return "each rank's layers see a part of a prompt; drop --enable-prefill-cp"
    if get_exec().features.enable_decoder_swa_bounded_replay:
        return "late layers see only a prompt's end; pass --no-enable-decoder-swa-bounded-replay"
    # Under DeepEP or --moe-dense-tp-size 1, ranks that do not share an MLP share out its rows.
    cuts_rows = not get_moe_a2a_backend().is_none() or parallel.moe_dense_tp_size == 1
    if cuts_rows and parallel.attn_tp_size > 1:
        for name, module in adapted.items():
            if name.endswith(_FEED_FORWARD) and _ranks_that_share(module.base_layer) == 1:
                return (
                    f"each rank's {name} sees a part of a batch; leave gate_proj, up_proj and "
                    "down_proj out of the adapters and of --lora-target-modules, or pass an "
                    "--attn-dp-size equal to --tp-size"
                )
    return None


def _ranks_that_share(linear: Any) -> int:
    return get_group_rank_size(linear.tp_group)[1]
