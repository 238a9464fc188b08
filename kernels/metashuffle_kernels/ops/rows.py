"""Rows for a GEMM: gathered, activated or quantised.

The arithmetic is in float32, with one rounding at the end. These arguments recur:

- valid_token_count: one integer on the device. Rows of the result from there on are undefined, and
  cost next to nothing.
- scale_ub: one float on the device, which bounds a row's largest magnitude (not its scale). Values
  beyond it are cut off.

A quantised result is float8_e4m3fn rows, and for each the float32 scale to multiply it by.
"""

import math

import torch

from metashuffle_kernels.checks import check_int, check_tensor, check_type, flat_values
from metashuffle_kernels.limits import FLOAT_DTYPES, INDEX_DTYPES
from metashuffle_kernels.ops.row_op import make_rows

Quantized = tuple[torch.Tensor, torch.Tensor]
_MAX_ALIGNMENT = 2**20


def silu_mul(
    x0: torch.Tensor, x1: torch.Tensor, valid_token_count: torch.Tensor | None = None
) -> torch.Tensor:
    """silu(x0) · x1. All three are [T, D], of one float dtype."""
    return _activate(x0, x1, None, valid_token_count, fp8=False)[0]


def silu_mul_quant(
    x0: torch.Tensor,
    x1: torch.Tensor,
    scale_ub: torch.Tensor | None = None,
    valid_token_count: torch.Tensor | None = None,
) -> Quantized:
    """`silu_mul`, quantised: [T, D] and [T]."""
    return _activate(x0, x1, scale_ub, valid_token_count, fp8=True)


def gather_scale_dense_tokens(
    x: torch.Tensor,
    token_indices: torch.Tensor,
    expert_indices: torch.Tensor,
    scores: torch.Tensor,
    valid_token_count: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each route's token, multiplied by the route's score.

    Args:
        x: [T, D], float.
        token_indices, expert_indices: [routes] int32 or int64. One outside `scores` gives zeros.
        scores: [T, E], float.

    Returns:
        [routes, D] in the dtype of x.
    """
    return _gather(x, token_indices, expert_indices, scores, None, valid_token_count, fp8=False)[0]


def gather_scale_quant_dense_tokens(
    x: torch.Tensor,
    token_indices: torch.Tensor,
    expert_indices: torch.Tensor,
    scores: torch.Tensor,
    scale_ub: torch.Tensor | None = None,
    valid_token_count: torch.Tensor | None = None,
) -> Quantized:
    """`gather_scale_dense_tokens`, quantised: [routes, D] and [routes]."""
    return _gather(x, token_indices, expert_indices, scores, scale_ub, valid_token_count, fp8=True)


def gather_along_first_dim(Data: torch.Tensor, Index: torch.Tensor) -> torch.Tensor:
    """The rows of float `Data` [T, D] that `Index` [rows] names, or zeros where it has none."""
    check_tensor("Data", Data, ("T", "D"), FLOAT_DTYPES)
    check_tensor("Index", Index, ("rows",), INDEX_DTYPES, Data.device)
    return make_rows(Data, Index, Data.shape[1])[0]


def quantize_fp8_row(
    a: torch.Tensor,
    scale_ub: torch.Tensor | None = None,
    zero_start_index_M: torch.Tensor | None = None,
    use_triton: bool = True,
    output_device: torch.device | None = None,
    align_rows_to: int | None = None,
) -> Quantized:
    """Quantise along the last dimension.

    Args:
        a: [..., D], float.
        zero_start_index_M: an integer for each matrix in the last two dimensions. The matrix's rows
            from there on are taken as zeros.
        use_triton: False computes with plain PyTorch.
        output_device: where the results are moved to.
        align_rows_to: rows are padded with zeros to a multiple of this.

    Returns:
        [..., D and its padding], and [...].
    """
    check_tensor("a", a, None, FLOAT_DTYPES)
    if a.dim() == 0:
        raise ValueError("a must have shape [..., D], got []")
    check_type("use_triton", use_triton, bool)
    alignment = 1 if align_rows_to is None else align_rows_to
    check_int("align_rows_to", alignment, 1, _MAX_ALIGNMENT)
    ceiling = flat_values("scale_ub", scale_ub, FLOAT_DTYPES, a.device)
    matrices = math.prod(a.shape[:-2])
    counts = flat_values("zero_start_index_M", zero_start_index_M, INDEX_DTYPES, a.device, matrices)

    rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    width = (a.shape[-1] + alignment - 1) // alignment * alignment
    steps = {"ceiling": ceiling, "counts": counts, "clear": True, "use_triton": use_triton}
    out, scale = make_rows(rows, None, width, fp8=True, **steps)
    out, scale = out.view(*a.shape[:-1], width), scale.view(a.shape[:-1])
    return out.to(device=output_device), scale.to(device=output_device)


def _activate(
    x0: torch.Tensor,
    x1: torch.Tensor,
    ceiling: torch.Tensor | None,
    valid: torch.Tensor | None,
    fp8: bool,
) -> Quantized:
    check_tensor("x0", x0, ("T", "D"), FLOAT_DTYPES)
    check_tensor("x1", x1, x0.shape, (x0.dtype,), x0.device)
    ceiling = flat_values("scale_ub", ceiling, FLOAT_DTYPES, x0.device)
    valid = flat_values("valid_token_count", valid, INDEX_DTYPES, x0.device)
    return make_rows(x0, None, x0.shape[1], fp8=fp8, up=x1, ceiling=ceiling, counts=valid)


def _gather(
    x: torch.Tensor,
    tokens: torch.Tensor,
    experts: torch.Tensor,
    scores: torch.Tensor,
    ceiling: torch.Tensor | None,
    valid: torch.Tensor | None,
    fp8: bool,
) -> Quantized:
    check_tensor("x", x, ("T", "D"), FLOAT_DTYPES)
    check_tensor("token_indices", tokens, ("routes",), INDEX_DTYPES, x.device)
    check_tensor("expert_indices", experts, tokens.shape, INDEX_DTYPES, x.device)
    check_tensor("scores", scores, (x.shape[0], "E"), FLOAT_DTYPES, x.device)
    ceiling = flat_values("scale_ub", ceiling, FLOAT_DTYPES, x.device)
    valid = flat_values("valid_token_count", valid, INDEX_DTYPES, x.device)
    steps = {"experts": experts, "scores": scores, "ceiling": ceiling, "counts": valid}
    return make_rows(x, tokens, x.shape[1], fp8=fp8, **steps)
