"""A token on the wire: one row of 32-bit words, so that one collective carries all of it."""

from typing import NamedTuple

import torch

from metashuffle_kernels.limits import FP8

WORD = torch.int32
# A row of this word has only dropped routes, so no expert reads it.
PADDING = -1


class Tokens(NamedTuple):
    """The fields of a row, in their order."""

    x: torch.Tensor  # [T, D], in FP8 if the weights are
    ids: torch.Tensor  # [T, K] int32, global; -1 if dropped
    weights: torch.Tensor  # [T, K] float32
    x_scale: torch.Tensor | None  # [T, 1] float32, if x is FP8


def check_row(hidden: int, dtype: torch.dtype) -> None:
    if hidden % (step := WORD.itemsize // dtype.itemsize):
        raise ValueError(
            f"rows travel as 32-bit words, so in {dtype} D must be a multiple of {step}; "
            f"got {hidden}: pad the weights and x"
        )


def pack(tokens: Tokens) -> torch.Tensor:
    return torch.cat([_retype(field, WORD) for field in tokens if field is not None], dim=1)


def unpack(rows: torch.Tensor, dtype: torch.dtype, top_k: int) -> Tokens:
    """`dtype` is that of x."""
    routes = [top_k, top_k, 1] if dtype == FP8 else [top_k, top_k]
    x, ids, weights, *scale = rows.split([rows.shape[1] - sum(routes), *routes], dim=1)
    x_scale = _retype(scale[0], torch.float32) if scale else None
    return Tokens(_retype(x, dtype), _retype(ids, WORD), _retype(weights, torch.float32), x_scale)


def _retype(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The same bytes, contiguous and as `dtype`."""
    rows, columns = len(matrix), matrix.shape[1] * matrix.itemsize // dtype.itemsize
    flat = matrix.contiguous().as_strided((matrix.numel(),), (1,))
    if flat.storage_offset() * flat.itemsize % dtype.itemsize:
        flat = flat.clone()
    return flat.view(dtype).view(rows, columns)
