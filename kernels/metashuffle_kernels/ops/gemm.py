"""Grouped GEMMs over rows that are already sorted by group."""

import torch

from metashuffle_kernels.checks import check_dense_rows, check_int, check_tensor
from metashuffle_kernels.inference import written_without_backward
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8, INDEX_DTYPES, MAX_EXPERTS


def grouped_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    m_sizes: torch.Tensor,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: torch.Tensor | None = None,
    _scatter_add_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiply each group of rows by its own matrix, without reading the sizes back.

    Args:
        x: [M, inner], float; the groups follow each other from row 0.
        w: [G·N, inner], of the same dtype.
        m_sizes: [G] int32 or int64. Groups are cut off at row M, and a negative size counts as 0.
        use_fast_accum: matters in FP8 only; 16-bit products are always summed in float32.
        _use_warp_specialization: False rules out the warp-specialised kernel.
        _output_tensor, _scatter_add_indices: [rows, N] and [M]. Row i of the result is added to row
            `_scatter_add_indices[i]` of this tensor, which is returned. The adds are atomic, so
            bits can vary between runs where an index repeats. An index outside it adds nothing.

    Returns:
        [M, N] in the dtype of x. Rows past the last group are undefined, and cost nothing.
    """
    check_tensor("x", x, ("M", "inner"), FLOAT_DTYPES)
    out = _check(x, w, m_sizes, x.dtype, _output_tensor, _scatter_add_indices)
    options = (_scatter_add_indices, not use_fast_accum, _use_warp_specialization)
    with torch.no_grad():
        _grouped_gemm(x, w, m_sizes, None, None, out, *options)
    return written_without_backward(out, (x, w))


def grouped_gemm_fp8_rowwise(
    x: torch.Tensor,
    w: torch.Tensor,
    m_sizes: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    use_fast_accum: bool = True,
    *,
    _use_warp_specialization: bool = True,
    _output_tensor: torch.Tensor | None = None,
    _scatter_add_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`grouped_gemm` on float8_e4m3fn, with a bfloat16 result.

    Args:
        x_scale, w_scale: float32, one for each row of x and of w.
        use_fast_accum: False moves the sums out of the tensor cores' short accumulator every 128
            terms.
    """
    check_tensor("x", x, ("M", "inner"), (FP8,))
    out = _check(x, w, m_sizes, torch.bfloat16, _output_tensor, _scatter_add_indices)
    check_tensor("x_scale", x_scale, None, (torch.float32,), x.device, count=x.shape[0])
    check_tensor("w_scale", w_scale, None, (torch.float32,), x.device, count=w.shape[0])
    options = (_scatter_add_indices, not use_fast_accum, _use_warp_specialization)
    with torch.no_grad():
        _grouped_gemm(x, w, m_sizes, x_scale, w_scale, out, *options)
    return written_without_backward(out, (x, w, x_scale, w_scale))


def _check(
    x: torch.Tensor,
    w: torch.Tensor,
    m_sizes: torch.Tensor,
    dtype: torch.dtype,
    out: torch.Tensor | None,
    indices: torch.Tensor | None,
) -> torch.Tensor:
    """Check what the two functions share, and return the tensor to write."""
    check_tensor("w", w, ("G·N", x.shape[1]), (x.dtype,), x.device)
    check_dense_rows("w", w)
    check_tensor("m_sizes", m_sizes, ("G",), INDEX_DTYPES, x.device)
    groups = int(m_sizes.shape[0])
    check_int("the number of groups in m_sizes", groups, 1, MAX_EXPERTS)
    if w.numel() == 0 or w.shape[0] % groups:
        raise ValueError(f"w must hold {groups} matrices of one size, got shape {list(w.shape)}")
    columns = w.shape[0] // groups
    if out is None and indices is None:
        return x.new_empty((x.shape[0], columns), dtype=dtype)
    if out is None or indices is None:
        raise ValueError(
            "_output_tensor and _scatter_add_indices go together; pass both or neither"
        )
    check_tensor("_output_tensor", out, ("rows", columns), FLOAT_DTYPES, x.device)
    check_dense_rows("_output_tensor", out)
    check_tensor("_scatter_add_indices", indices, (x.shape[0],), INDEX_DTYPES, x.device)
    return out


@torch.library.custom_op("metashuffle::grouped_gemm", mutates_args=("out",))
def _grouped_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    sizes: torch.Tensor,
    x_scale: torch.Tensor | None,
    w_scale: torch.Tensor | None,
    out: torch.Tensor,
    indices: torch.Tensor | None,
    precise: bool,
    specialize: bool,
) -> None:
    from metashuffle_kernels.ops import launches  # loads Triton

    if len(x) == 0:
        return
    w = w.unflatten(0, (len(sizes), -1))
    if x_scale is not None and w_scale is not None:
        x_scale, w_scale = x_scale.reshape(-1, 1), w_scale.reshape(len(sizes), -1, 1)
    if launches.uses_kernels(x.device, fp8=x_scale is not None):
        launches.grouped_gemm(x, w, sizes, x_scale, w_scale, out, indices, precise, specialize)
        return

    ends = sizes.clamp(min=0).cumsum(0).tolist()
    for group, rows in enumerate(map(slice, [0, *ends[:-1]], ends)):
        y = x[rows].float() @ w[group].float().T
        if x_scale is not None and w_scale is not None:
            y *= x_scale[rows] * w_scale[group].T
        if indices is None:
            out[rows] = y
        else:
            inside = (indices[rows] >= 0) & (indices[rows] < len(out))
            out.index_add_(0, indices[rows][inside], y[inside].to(out.dtype))
