"""Combine and split shuffling: received rows from rank order to expert order, and back."""

from typing import Any

import torch

from metashuffle_kernels.checks import check_int, check_tensor, check_type
from metashuffle_kernels.inference import without_backward
from metashuffle_kernels.limits import INDEX_DTYPES, MAX_EXPERTS


def combine_shuffling(
    tokens: torch.Tensor,
    token_counts: torch.Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Reorder rows that are sorted by rank and then by expert, to expert and then rank.

    Args:
        tokens: [T, D], of any dtype.
        token_counts: [ranks, E] int32 or int64, the rows of each rank for each expert. A negative
            count is taken as 0, and no row past T is touched.
        expert_start, expert_end: only the rows of experts in this range are moved.
        is_padded: each rank's rows start at a multiple of T / ranks.

    Returns:
        The rows, [T, D], undefined past the last that was moved. And in the dtype of
        `token_counts`, the rows of each expert in the range, followed by their sum.
    """
    start, end = _check(tokens, token_counts, expert_start, expert_end, is_padded)
    with torch.no_grad():
        out, totals = _regroup(tokens, token_counts, start, end, is_padded, True, False)
    return without_backward(out, [tokens]), totals


def split_shuffling(
    tokens: torch.Tensor,
    token_counts: torch.Tensor,
    expert_start: int | None = None,
    expert_end: int | None = None,
    is_padded: bool = False,
    init_with_zeros: bool = False,
) -> torch.Tensor:
    """Put each row back where `combine_shuffling` with the same arguments took it from.

    Returns:
        [T, D]. The other rows are zero with `init_with_zeros`, and otherwise undefined.
    """
    start, end = _check(tokens, token_counts, expert_start, expert_end, is_padded)
    check_type("init_with_zeros", init_with_zeros, bool)
    with torch.no_grad():
        out, _ = _regroup(tokens, token_counts, start, end, is_padded, False, init_with_zeros)
    return without_backward(out, [tokens])


def _check(
    tokens: torch.Tensor, counts: torch.Tensor, start: int | None, end: int | None, padded: bool
) -> tuple[int, int]:
    check_tensor("tokens", tokens, ("T", "D"), None)
    check_tensor("token_counts", counts, ("ranks", "E"), INDEX_DTYPES, tokens.device)
    check_type("is_padded", padded, bool)
    ranks, experts = map(int, counts.shape)
    if ranks == 0:
        raise ValueError("token_counts must have a row for each rank, and has none")
    check_int("the number of experts in token_counts", experts, 1, MAX_EXPERTS)
    if padded and tokens.shape[0] % ranks:
        raise ValueError(
            f"with is_padded, tokens must have equally many rows for each of {ranks} ranks; "
            f"got {tokens.shape[0]} rows"
        )
    start, end = 0 if start is None else start, experts if end is None else end
    check_int("expert_start", start, 0, experts - 1)
    check_int("expert_end", end, start + 1, experts)
    return start, end


@torch.library.custom_op("metashuffle::regroup", mutates_args=())
def _regroup(
    rows: torch.Tensor,
    counts: torch.Tensor,
    start: int,
    end: int,
    padded: bool,
    to_experts: bool,
    zeroed: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    from metashuffle_kernels.ops import launches  # loads Triton

    out, totals = _empty(rows, counts, start, end)
    if zeroed:
        out.zero_()
    rank_rows = len(rows) // len(counts) if padded else 0
    if launches.uses_kernels(rows.device, fp8=False):
        launches.regroup_rows(rows, counts, range(start, end), rank_rows, to_experts, out, totals)
        return out, totals

    counts = counts.long().clamp(min=0)
    spans = torch.full_like(counts[:, 0], rank_rows) if rank_rows else counts.sum(1)
    starts = (spans.cumsum(0) - spans)[:, None] + counts.cumsum(1) - counts
    starts, sizes = (t[:, start:end].T for t in (starts, counts))
    totals[:-1], totals[-1] = sizes.sum(1), sizes.sum()

    ends = sizes.flatten().cumsum(0)
    by_expert = torch.arange(min(int(ends[-1]), len(rows)), device=rows.device)
    segment = torch.searchsorted(ends, by_expert, right=True)
    by_rank = by_expert + ((starts + sizes).flatten() - ends)[segment]
    by_expert, by_rank = by_expert[by_rank < len(rows)], by_rank[by_rank < len(rows)]
    source, target = (by_rank, by_expert) if to_experts else (by_expert, by_rank)
    out[target] = rows[source]
    return out, totals


def _empty(
    rows: torch.Tensor, counts: torch.Tensor, start: int, end: int, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return rows.new_empty(rows.shape), counts.new_empty(end - start + 1)


_regroup.register_fake(_empty)
