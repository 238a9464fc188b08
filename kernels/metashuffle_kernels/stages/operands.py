"""Matrices as the kernels see them, and the one place that knows where their FP8 scales are."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.stages.launch import cdiv, constants


class Rows(NamedTuple):
    """Activations, [rows, columns]."""

    data: Any  # a tensor on the host, and a pointer in a kernel
    scale: torch.Tensor | None  # float32 [rows, groups], or one static value
    STRIDE: tl.constexpr
    SCALE_STRIDE: tl.constexpr  # 0 for a static scale
    GROUP: tl.constexpr  # the columns under one scale; 0 for all


class Weights(NamedTuple):
    """One matrix for each expert, [E, HALVES·ROWS, COLUMNS]. Gate and up are the two halves."""

    data: torch.Tensor
    scale: torch.Tensor | None
    bias: torch.Tensor | None  # [E, HALVES·ROWS]
    HALVES: tl.constexpr
    ROWS: tl.constexpr
    COLUMNS: tl.constexpr
    EXPERT_STRIDE: tl.constexpr
    ROW_STRIDE: tl.constexpr
    SCALE_ROWS: tl.constexpr  # the rows under one scale; 0 for all
    SCALE_COLUMNS: tl.constexpr  # the columns under one scale; 0 for all
    SCALE_EXPERT_STRIDE: tl.constexpr
    SCALE_HALF_STRIDE: tl.constexpr
    SCALE_ROW_STRIDE: tl.constexpr
    SCALE_COLUMN_STRIDE: tl.constexpr
    BIAS_STRIDE: tl.constexpr


def as_rows(data: torch.Tensor, scale: torch.Tensor | None = None, group: int = 0) -> Rows:
    """`scale` is [rows, groups] and contiguous."""
    return Rows(
        data, scale, *constants(data.stride(0), 0 if scale is None else scale.shape[1], group)
    )


def as_static_rows(data: torch.Tensor, scale: torch.Tensor) -> Rows:
    return Rows(data, scale, *constants(data.stride(0), 0, 0))


def as_weights(
    data: torch.Tensor,
    scale: torch.Tensor | None,
    block: tuple[int, int],
    bias: torch.Tensor | None = None,
    halves: int = 1,
) -> Weights:
    rows, columns = data.shape[1] // halves, data.shape[2]
    expert, row, column = (0, 0, 0) if scale is None else (*scale.stride(), 0, 0)[:3]
    half = cdiv(rows, block[0]) * row if block[0] else 0
    layout = (rows, columns, *data.stride()[:2], *block, expert, half, row, column)
    bias_stride = 0 if bias is None else bias.stride(0)
    return Weights(data, scale, bias, *constants(halves, *layout, bias_stride))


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
    """The scale of the element at (row, column), which must lie inside the matrix."""
    pointer = rows.scale + row * rows.SCALE_STRIDE
    if rows.GROUP:
        pointer = pointer + column // rows.GROUP
    return tl.load(pointer)


@triton.jit
def weight_pointers(w: Weights, expert: tl.tensor, half: tl.constexpr, row: tl.tensor) -> tl.tensor:
    offset = expert.to(tl.int64) * w.EXPERT_STRIDE
    return w.data + (offset + (row + half * w.ROWS).to(tl.int64) * w.ROW_STRIDE)


@triton.jit
def weight_scale(
    w: Weights, expert: tl.tensor, half: tl.constexpr, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """The scale of the element at (row, column). A row past the end reads as the last one."""
    pointer = w.scale + (expert * w.SCALE_EXPERT_STRIDE + half * w.SCALE_HALF_STRIDE)
    if w.SCALE_ROWS:
        pointer = pointer + tl.minimum(row, w.ROWS - 1) // w.SCALE_ROWS * w.SCALE_ROW_STRIDE
    if w.SCALE_COLUMNS:
        pointer = pointer + column // w.SCALE_COLUMNS * w.SCALE_COLUMN_STRIDE
    return tl.load(pointer)


@triton.jit
def weight_bias(w: Weights, expert: tl.tensor, half: tl.constexpr, row: tl.tensor) -> tl.tensor:
    """The bias of a row of weights. A row past the end reads as the last one."""
    offset = expert * w.BIAS_STRIDE + half * w.ROWS + tl.minimum(row, w.ROWS - 1)
    return tl.load(w.bias + offset).to(tl.float32)
