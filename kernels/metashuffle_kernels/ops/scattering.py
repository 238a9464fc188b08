"""Experts' results added to their tokens' rows, in place.

The adds are atomic, so bits can vary between runs where an index repeats. An index outside the
output adds nothing. Rows are of any float dtype, and indices and counts are int32 or int64.
"""

import torch

from metashuffle_kernels.checks import check_dense_rows, check_int, check_tensor, flat_values
from metashuffle_kernels.inference import written_without_backward
from metashuffle_kernels.limits import FLOAT_DTYPES, INDEX_DTYPES, MAX_EXPERTS


def scatter_add_dense_tokens(
    out_tokens: torch.Tensor,
    in_tokens: torch.Tensor,
    token_indices: torch.Tensor,
    valid_token_count: torch.Tensor | None = None,
) -> None:
    """Add row i of `in_tokens` [routes, D] to row `token_indices[i]` of `out_tokens` [T, D].

    Args:
        valid_token_count: one integer on the device; only rows before it are added.
    """
    _check(out_tokens, in_tokens, token_indices, ("routes",))
    valid = flat_values("valid_token_count", valid_token_count, INDEX_DTYPES, out_tokens.device)
    _add(in_tokens[None], valid, token_indices, out_tokens)


def scatter_add_padded_tokens(
    in_tokens: torch.Tensor,
    token_counts: torch.Tensor,
    token_indices: torch.Tensor,
    out_tokens: torch.Tensor,
) -> None:
    """`scatter_add_dense_tokens`, with each route read from the rank that holds its expert.

    Args:
        in_tokens: [ranks, routes, D]. Each rank has the next E / ranks experts.
        token_counts: [E], the routes of each expert, which follow each other from route 0. A
            negative count is taken as 0, and routes past the sum are not added.
        token_indices, out_tokens: [routes] and [T, D].
    """
    _check(out_tokens, in_tokens, token_indices, ("ranks", "routes"))
    check_tensor("token_counts", token_counts, ("E",), INDEX_DTYPES, out_tokens.device)
    ranks, experts = int(in_tokens.shape[0]), int(token_counts.shape[0])
    check_int("the number of experts in token_counts", experts, 1, MAX_EXPERTS)
    if ranks == 0 or experts % ranks:
        raise ValueError(
            f"token_counts must have equally many experts for each of the {ranks} ranks of "
            f"in_tokens; got {experts} experts"
        )
    _add(in_tokens, token_counts, token_indices, out_tokens)


def scatter_add_along_first_dim(Dst: torch.Tensor, Src: torch.Tensor, Index: torch.Tensor) -> None:
    """Add row i of `Src` [rows, D] to row `Index[i]` of `Dst` [T, D]."""
    _check(Dst, Src, Index, ("rows",), ("Dst", "Src", "Index"))
    _add(Src[None], None, Index, Dst)


def _check(
    out: torch.Tensor,
    rows: torch.Tensor,
    tokens: torch.Tensor,
    leading: tuple[str, ...],
    names: tuple[str, str, str] = ("out_tokens", "in_tokens", "token_indices"),
) -> None:
    check_tensor(names[0], out, ("T", "D"), FLOAT_DTYPES)
    check_dense_rows(names[0], out)
    check_tensor(names[1], rows, (*leading, out.shape[1]), FLOAT_DTYPES, out.device)
    check_tensor(names[2], tokens, (rows.shape[-2],), INDEX_DTYPES, out.device)


def _add(
    parts: torch.Tensor, counts: torch.Tensor | None, tokens: torch.Tensor, out: torch.Tensor
) -> None:
    with torch.no_grad():
        _scatter_add(parts, counts, tokens, out)
    written_without_backward(out, [parts])


@torch.library.custom_op("metashuffle::scatter_add", mutates_args=("out",))
def _scatter_add(
    parts: torch.Tensor, counts: torch.Tensor | None, tokens: torch.Tensor, out: torch.Tensor
) -> None:
    from metashuffle_kernels.ops import launches  # loads Triton

    if parts.numel() == 0 or len(out) == 0:
        return
    if launches.uses_kernels(out.device, fp8=False):
        launches.add(parts, counts, tokens, out)
        return

    ends = [len(tokens)]
    if counts is not None:
        ends = counts.clamp(min=0).view(len(parts), -1).sum(1).cumsum(0).tolist()
    for part, rows in zip(parts, map(slice, [0, *ends], ends), strict=True):
        inside = (tokens[rows] >= 0) & (tokens[rows] < len(out))
        out.index_add_(0, tokens[rows][inside], part[rows][inside].to(out.dtype))
