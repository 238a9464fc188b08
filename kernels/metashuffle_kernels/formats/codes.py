"""4-bit weights as Hopper's kernels see them: codes that are decoded in registers.

A *quad* is four adjacent codes, 16 bits. A format's `expand` turns two quads into four pairs of
16-bit floats with a few bit operations, the nth pair holding the nth code of each quad.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants, linked
from metashuffle_kernels.formats.base import Format, Projection


class Groups(NamedTuple):
    """One value for each group of a channel's weights, [E, parts·channels, groups]."""

    data: torch.Tensor | None
    EXPERT_STRIDE: tl.constexpr
    CHANNEL_STRIDE: tl.constexpr


class Codes(NamedTuple):
    """What goes with a `tiles.Weights`. A weight is its expanded code times its group's scale."""

    scale: Groups  # without data if a channel is one group, whose scale then multiplies its sum
    zero: Groups
    EXPAND: tl.constexpr
    GROUP: tl.constexpr


def as_codes(format: Format, projection: Projection) -> Codes:
    assert projection.scale is not None
    group = projection.data.shape[2] * format.PACKING // projection.scale.shape[2]
    scale = None if format.block(projection) == (1, 0) else projection.scale
    tables = (as_groups(scale), as_groups(projection.zero))
    return Codes(*tables, linked(format.expand), *constants(group))


def as_groups(table: torch.Tensor | None) -> Groups:
    return Groups(table, *constants(*((0, 0) if table is None else table.stride()[:2])))


@triton.jit
def load_groups(
    table: Groups, expert: tl.tensor, row: tl.tuple, group: tl.tuple, mask: tl.tensor
) -> tl.tensor:
    """As stored, so that nothing waits for them yet. An absent table gives a placeholder.

    `row` and `group` are each the sum of a scalar and of a term that a loop does not change.
    """
    if table.data is None:
        values = tl.cast(0, tl.int32)
    else:
        first = table.data + expert.to(tl.int64) * table.EXPERT_STRIDE
        first += row[0] * table.CHANNEL_STRIDE + group[0]
        values = tl.load(first + row[1] * table.CHANNEL_STRIDE + group[1], mask, other=0.0)
    return values


@triton.jit
def expand_by(PTX: tl.constexpr, quads: tl.tensor, operands: tl.tensor) -> tl.tuple:
    """Run `PTX` on two quads in $4 and their operands in $5, for the pairs in $0 to $3."""
    return tl.inline_asm_elementwise(
        PTX,
        "=&r,=&r,=&r,=&r,r,r",
        [quads, operands],
        dtype=(operands.dtype, operands.dtype, operands.dtype, operands.dtype),
        is_pure=True,
        pack=2,
    )
