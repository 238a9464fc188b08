"""Weights as the kernels see them: the one place that knows where a weight and its scale are."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants, linked
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.sizes import cdiv


class Weights(NamedTuple):
    """A `Projection` in its `Format`."""

    data: torch.Tensor
    scale: torch.Tensor | None  # see Format.sum_scale
    bias: torch.Tensor | None
    table: torch.Tensor | None  # see Format.table
    lookup: Any  # see Format.lookup
    DECODE: tl.constexpr
    PACKING: tl.constexpr
    PARTS: tl.constexpr
    CHANNELS: tl.constexpr  # of one part
    INNER: tl.constexpr
    EXPERT_STRIDE: tl.constexpr
    CHANNEL_STRIDE: tl.constexpr
    SCALE_CHANNELS: tl.constexpr  # under one scale; 0 for all
    SCALE_INNER: tl.constexpr  # under one scale; 0 for all
    SCALE_EXPERT_STRIDE: tl.constexpr
    SCALE_PART_STRIDE: tl.constexpr
    SCALE_CHANNEL_STRIDE: tl.constexpr
    SCALE_INNER_STRIDE: tl.constexpr
    BIAS_STRIDE: tl.constexpr
    TABLE_INNER: tl.constexpr  # under one entry
    TABLE_EXPERT_STRIDE: tl.constexpr
    TABLE_CHANNEL_STRIDE: tl.constexpr


class Place(NamedTuple):
    """Where the weights of a tile are. The fields broadcast to its shape, whatever that is."""

    expert: tl.tensor
    part: tl.tensor
    channels: tl.tensor
    inner: tl.tensor
    mask: tl.tensor  # false outside the matrix, where any finite value will do


def as_weights(format: Format, projection: Projection) -> Weights:
    data, parts, bias = projection.data, projection.parts, projection.bias
    scale, block = format.sum_scale(projection), format.block(projection)
    table, lookup = format.table(projection), format.lookup(projection)
    channels, inner = data.shape[1] // parts, data.shape[2] * format.PACKING
    by_expert, by_channel, by_inner = (0, 0, 0) if scale is None else (*scale.stride(), 0, 0)[:3]
    by_part = cdiv(channels, block[0] or channels) * by_channel
    layout = constants(
        *(format.PACKING, parts, channels, inner, *data.stride()[:2]),
        *(*block, by_expert, by_part, by_channel, by_inner, 0 if bias is None else bias.stride(0)),
        *((0, 0, 0) if table is None else (inner // table.shape[2], *table.stride()[:2])),
    )
    return Weights(data, scale, bias, table, lookup, linked(format.decode), *layout)


@triton.jit
def stored_row(w: Weights, part: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """The order of gate and up: where a channel is among its expert's."""
    return channel + part * w.CHANNELS


@triton.jit
def channel_pointers(
    w: Weights, expert: tl.tensor, part: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    offset = expert.to(tl.int64) * w.EXPERT_STRIDE
    return w.data + (offset + stored_row(w, part, channel).to(tl.int64) * w.CHANNEL_STRIDE)


@triton.jit
def load_stored(w: Weights, at: Place, ONCE: tl.constexpr = False) -> tl.tensor:
    """For `decode`. Weights that are read only ONCE are the first to leave the caches."""
    POLICY: tl.constexpr = "evict_first" if ONCE else ""
    pointers = channel_pointers(w, at.expert, at.part, at.channels) + at.inner // w.PACKING
    return tl.load(pointers, at.mask, other=0.0, eviction_policy=POLICY)


@triton.jit
def decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    """The weights at `at`, from the element of `w.data` that holds each, however it was fetched."""
    return w.DECODE.value.function(w, stored, at, DTYPE)


@triton.jit
def as_stored(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    """The decoder of a native format. `stored` may be a buffer in shared memory."""
    return stored


@triton.jit
def converted(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    """The decoder of a format whose codes are numbers of their own dtype."""
    return stored.to(tl.float32).to(DTYPE)


@triton.jit
def table_entry(w: Weights, at: Place) -> tl.tensor:
    row = stored_row(w, at.part, at.channels) * w.TABLE_CHANNEL_STRIDE
    pointers = w.table + at.expert.to(tl.int64) * w.TABLE_EXPERT_STRIDE
    pointers = pointers + (row + at.inner // w.TABLE_INNER)
    return tl.load(pointers, at.mask, other=0)


@triton.jit
def inner_scale(w: Weights, at: Place, first: tl.tensor) -> tl.tensor:
    """The scales at a place whose channels start at `first`, a multiple of their count."""
    ONE_BLOCK: tl.constexpr = at.channels.numel <= w.SCALE_CHANNELS
    return sum_scale(w, at.expert, at.part, first if ONE_BLOCK else at.channels, at.inner)


@triton.jit
def sum_scale(
    w: Weights, expert: tl.tensor, part: tl.constexpr, channel: tl.tensor, inner: tl.tensor
) -> tl.tensor:
    return as_float32(tl.load(sum_scale_pointer(w, expert, part, channel, inner)))


@triton.jit
def sum_scale_pointer(
    w: Weights, expert: tl.tensor, part: tl.tensor, channel: tl.tensor, inner: tl.tensor
) -> tl.tensor:
    """To the scale of the weight at (channel, inner). A channel past the end reads as the last."""
    if w.SCALE_CHANNELS == 1 and w.SCALE_INNER:  # only so many scales can pass 2³¹
        expert = expert.to(tl.int64)
    pointer = w.scale + (expert * w.SCALE_EXPERT_STRIDE + part * w.SCALE_PART_STRIDE)
    if w.SCALE_CHANNELS:
        block = tl.minimum(channel, w.CHANNELS - 1) // w.SCALE_CHANNELS
        pointer = pointer + block * w.SCALE_CHANNEL_STRIDE
    if w.SCALE_INNER:
        pointer = pointer + inner // w.SCALE_INNER * w.SCALE_INNER_STRIDE
    return pointer


@triton.jit
def as_float32(scale: tl.tensor) -> tl.tensor:
    """A scale in uint8 is an exponent, e8m0."""
    if scale.dtype.is_uint8():  # 2^-127 is subnormal
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def channel_bias(
    w: Weights, expert: tl.tensor, part: tl.constexpr, channel: tl.tensor
) -> tl.tensor:
    """A channel past the end reads as the last."""
    row = stored_row(w, part, tl.minimum(channel, w.CHANNELS - 1))
    return tl.load(w.bias + (expert * w.BIAS_STRIDE + row)).to(tl.float32)
