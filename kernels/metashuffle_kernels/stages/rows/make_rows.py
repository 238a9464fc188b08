"""Make rows: each is gathered, scaled, activated and quantised, or any part of that."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels import limits
from metashuffle_kernels.sizes import ceil_pow2
from metashuffle_kernels.stages.activation import Nonlinearity, activate
from metashuffle_kernels.stages.launch import Launch, release_next, wait_for_previous
from metashuffle_kernels.stages.operands import Rows, row_pointers

_FP8_MAX = tl.constexpr(limits.FP8_MAX)
_BLOCK = 8192


class Recipe(NamedTuple):
    """Row i is x[tokens[i]] · scores[tokens[i], experts[i]], activated with that row of `up`.

    An index outside its tensor gives a row of zeros. None leaves a step out.
    """

    x: Rows  # [T, D]
    tokens: torch.Tensor | None  # [rows]
    experts: torch.Tensor | None  # [rows]
    scores: torch.Tensor | None  # [T, E], contiguous
    up: Rows | None  # [T, D]
    rule: Nonlinearity | None
    D: tl.constexpr
    E: tl.constexpr


class Peak(NamedTuple):
    """The bounds on a row's largest magnitude, which becomes FP8's largest value."""

    ceiling: torch.Tensor | None  # one value
    FLOOR: tl.constexpr


def make_rows(
    recipe: Recipe, counts: torch.Tensor | None, clear: bool, peak: Peak, out: Rows
) -> Launch:
    """Fill in `out` [rows, D], and its scales [rows, 1] if any.

    `counts` [parts] divides the rows into equal parts, and says how many of each are made. The
    others are zeros with `clear`, and otherwise not written.
    """
    rows, width = out.data.shape
    part_rows = rows if counts is None else rows // len(counts)
    block = min(ceil_pow2(width), _BLOCK)
    args = (recipe, len(recipe.x.data), counts, part_rows, peak, out, clear, block)
    return Launch(_make_rows_kernel, (rows,), args, out, max(block // 1024, 4))


@triton.jit(do_not_specialize=["tokens", "part_rows"])
def _make_rows_kernel(
    recipe: Recipe,
    tokens: tl.tensor,
    counts: tl.tensor,
    part_rows: tl.tensor,
    peak: Peak,
    out: Rows,
    CLEAR: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    wait_for_previous(CHAINED)
    release_next(CHAINED)
    row = tl.program_id(0)
    live = tl.full([], True, tl.int1)
    if counts is not None:
        live = row % part_rows < tl.load(counts + row // part_rows)
    if live | CLEAR:
        token, score, live = _locate(recipe, tokens, row, live)
        factor = 1.0
        if out.scale is not None:
            factor = _FP8_MAX / _find_peak(recipe, token, score, live, peak, BLOCK)
        for first in range(0, recipe.D, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            values = _values(recipe, token, score, live, columns) * factor
            # The cast to FP8 saturates, which cuts off what lies over the ceiling.
            tl.store(row_pointers(out, row) + columns, values, columns < recipe.D)
        if out.scale is not None:
            tl.store(out.scale + row, 1 / factor)


@triton.jit
def _locate(
    recipe: Recipe, tokens: tl.tensor, row: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row's token and score, and whether it is still live with those indices."""
    token, score = row, 1.0
    if recipe.tokens is not None:
        token = tl.load(recipe.tokens + row)
        live &= (token >= 0) & (token < tokens)
    if recipe.scores is not None:
        expert = tl.load(recipe.experts + row)
        live &= (expert >= 0) & (expert < recipe.E)
        pointer = recipe.scores + token.to(tl.int64) * recipe.E + expert
        score = tl.load(pointer, live, other=0.0).to(tl.float32)
    return token, score, live


@triton.jit
def _values(
    recipe: Recipe, token: tl.tensor, score: tl.tensor, live: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    mask = tl.where(live, columns < recipe.D, False)
    values = tl.load(row_pointers(recipe.x, token) + columns, mask, other=0.0).to(tl.float32)
    values *= score
    if recipe.rule is not None:  # Triton 3.6 cannot ask that of `up`, a tuple that holds a None
        up = tl.load(row_pointers(recipe.up, token) + columns, mask, other=0.0)
        values = activate(values, up.to(tl.float32), recipe.rule)
    return values


@triton.jit
def _find_peak(
    recipe: Recipe,
    token: tl.tensor,
    score: tl.tensor,
    live: tl.tensor,
    peak: Peak,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    magnitudes = tl.zeros([BLOCK], tl.float32)
    for first in range(0, recipe.D, BLOCK):
        values = _values(recipe, token, score, live, first + tl.arange(0, BLOCK))
        magnitudes = tl.maximum(magnitudes, tl.abs(values))
    largest = tl.max(magnitudes, axis=0)
    if peak.ceiling is not None:
        largest = tl.minimum(largest, tl.load(peak.ceiling).to(tl.float32))
    return tl.maximum(largest, peak.FLOOR)
