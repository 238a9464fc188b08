"""Units: for each channel of 4-bit weights, a power of two in which they fit FP8.

They are found anew in each call, so that weights may be reloaded or moved in place.
"""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.formats.tiles import as_float32
from metashuffle_kernels.sizes import cdiv, ceil_pow2
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous

_ROWS = tl.constexpr(128)


def find_units(scale: torch.Tensor, units: torch.Tensor) -> Launch:
    """`scale` is [E, channels, groups], and `units` float32 [E, channels]."""
    experts, channels, groups = scale.shape
    block = min(ceil_pow2(groups), 32 // scale.itemsize)
    args = (scale, units, channels, groups, *scale.stride()[:2], block)
    grid = (cdiv(channels, _ROWS.value), experts)
    return Launch(_units_kernel, grid, args, units, early=scale, releases_early=True)


@triton.jit
def _units_kernel(
    scale: tl.tensor,
    units: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    CHANNEL_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    expert, channel = tl.program_id(1).to(tl.int64), tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    rows = scale + expert * EXPERT_STRIDE + tl.minimum(channel, CHANNELS - 1) * CHANNEL_STRIDE
    largest = tl.zeros([_ROWS, BLOCK], tl.float32)
    for first in tl.range(0, GROUPS, BLOCK, loop_unroll_factor=4):
        group = first + tl.arange(0, BLOCK)[None, :]
        scales = tl.load(rows[:, None] + group, group < GROUPS, other=0.0)
        largest = tl.maximum(largest, tl.abs(as_float32(scales)))
    exponent = tl.max(largest, axis=1).to(tl.int32, bitcast=True) >> 23
    # The largest scale becomes 8 or more and under 16, and no code is larger than 15.
    unit = (tl.maximum(exponent - 3, 1) << 23).to(tl.float32, bitcast=True)
    tl.store(units + expert * CHANNELS + channel, unit, channel < CHANNELS)
    if tl.program_id(0) + expert == 0:  # only the end of the kernel has to follow the one before
        wait_for_previous(CHAINED)
