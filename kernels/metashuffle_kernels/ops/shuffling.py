"""Index shuffling: top-k, sort by expert and count."""

from typing import Any

import torch

from metashuffle_kernels.checks import check_int, check_tensor, flat_values
from metashuffle_kernels.limits import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    MAX_EXPERTS,
    MAX_TOP_K,
    PIECE_TOKENS,
)
from metashuffle_kernels.options import Routing
from metashuffle_kernels.reference import route

Shuffled = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def index_shuffling(
    routing_scores: torch.Tensor,
    expert_index_start: int | None = None,
    expert_index_end: int | None = None,
    valid_token_count: torch.Tensor | None = None,
    top_k: int = 1,
) -> Shuffled:
    """Pick each token's best experts, and list the routes by expert and then by token.

    Args:
        routing_scores: [T, E], float. Ties go to the lower id, and NaN ranks last.
        expert_index_start, expert_index_end: only routes to experts in this range are listed.
        valid_token_count: one integer on the device; only tokens before it are listed.
        top_k: K.

    Returns:
        Three int32 tensors. The counts, [E + 2]: the listed routes of each expert, then T, then
        their sum. The routes' experts, counted from `expert_index_start`, and their tokens, each
        [T·K]; entries past the sum are undefined.
    """
    check_tensor("routing_scores", routing_scores, ("T", "E"), FLOAT_DTYPES)
    tokens, experts = routing_scores.shape[0], int(routing_scores.shape[1])
    if tokens > PIECE_TOKENS:
        raise ValueError(f"routing_scores has {tokens} tokens, over the limit of {PIECE_TOKENS}")
    check_int("the number of experts in routing_scores", experts, 1, MAX_EXPERTS)
    check_int("top_k", top_k, 1, min(experts, MAX_TOP_K))
    start = 0 if expert_index_start is None else expert_index_start
    end = experts if expert_index_end is None else expert_index_end
    check_int("expert_index_start", start, 0, experts)
    check_int("expert_index_end", end, start, experts)
    valid = flat_values("valid_token_count", valid_token_count, INDEX_DTYPES, routing_scores.device)
    return _index_shuffling(routing_scores, start, end, valid, top_k)


@torch.library.custom_op("metashuffle::index_shuffling", mutates_args=())
def _index_shuffling(
    scores: torch.Tensor, start: int, end: int, valid: torch.Tensor | None, top_k: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    from metashuffle_kernels.ops import launches  # loads Triton

    counts, experts, tokens = result = _empty(scores, start, end, valid, top_k)
    if len(scores) == 0:
        return counts.zero_(), experts, tokens
    if launches.uses_kernels(scores.device, fp8=False):
        launches.index_shuffling(scores, range(start, end), valid, top_k, result)
        return result

    rows = scores if valid is None else scores[: max(int(valid), 0)]
    ids, routes = route(rows, Routing(top_k))[0].flatten().sort(stable=True)
    listed = (ids >= start) & (ids < end)
    ids, routes = ids[listed], routes[listed]
    counts[:-2] = ids.bincount(minlength=scores.shape[1])
    counts[-2], counts[-1] = len(scores), len(ids)
    experts[: len(ids)] = ids - start
    tokens[: len(ids)] = routes // top_k
    return result


def _empty(scores: torch.Tensor, _start: int, _end: int, _valid: Any, top_k: int) -> Shuffled:
    def ints(size: int) -> torch.Tensor:
        return scores.new_empty(size, dtype=torch.int32)

    tokens, experts = scores.shape
    return ints(experts + 2), ints(tokens * top_k), ints(tokens * top_k)


_index_shuffling.register_fake(_empty)
