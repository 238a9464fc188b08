"""Activations as the kernels see them, and the one place that knows where their scales are."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants


class Rows(NamedTuple):
    """Activations, [rows, columns]."""

    data: Any  # a tensor on the host, and a pointer in a kernel
    scale: torch.Tensor | None  # float32 [rows, groups], or one static value
    STRIDE: tl.constexpr
    SCALE_STRIDE: tl.constexpr  # 0 for a static scale
    GROUP: tl.constexpr  # the columns under one scale; 0 for all


def as_rows(data: torch.Tensor, scale: torch.Tensor | None = None, group: int = 0) -> Rows:
    """`scale` is [rows, groups] and contiguous."""
    return Rows(
        data, scale, *constants(data.stride(0), 0 if scale is None else scale.shape[1], group)
    )


def with_static_scale(rows: Rows, scale: torch.Tensor | None) -> Rows:
    return rows if scale is None else Rows(rows.data, scale, rows.STRIDE, *constants(0, 0))


def tma_can_read(tensor: torch.Tensor) -> bool:
    strides = [stride * tensor.itemsize for stride in tensor.stride()[:-1]]
    return tensor.stride(-1) == 1 and all(n % 16 == 0 for n in (tensor.data_ptr(), *strides))


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy in the one layout that the kernels are compiled for."""
    if not tensor.is_contiguous() or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if tensor.dim() == 2 and tensor.stride(0) != tensor.shape[1]:
        # A single row counts as contiguous whatever its stride.
        tensor = tensor.as_strided(tensor.shape, (tensor.shape[1], 1))
    return tensor


@triton.jit
def row_pointers(rows: Rows, row: tl.tensor) -> tl.tensor:
    return rows.data + row.to(tl.int64) * rows.STRIDE


@triton.jit
def row_scale(rows: Rows, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(row_scale_pointer(rows, row, column))


@triton.jit
def row_scale_pointer(rows: Rows, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """To the scale of the element at (row, column), which must lie inside the matrix."""
    pointer = rows.scale + row * rows.SCALE_STRIDE
    if rows.GROUP:
        pointer = pointer + column // rows.GROUP
    return pointer
