"""The launches of the building blocks that make rows and add them up."""

import torch

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.ops.launches import run
from metashuffle_kernels.options import Activation
from metashuffle_kernels.stages.activation import as_nonlinearity
from metashuffle_kernels.stages.operands import Rows, as_rows, dense
from metashuffle_kernels.stages.rows.make_rows import Peak, Recipe, make_rows
from metashuffle_kernels.stages.rows.scatter_add import scatter_add

MaybeTensor = torch.Tensor | None


def make(
    x: torch.Tensor,
    up: MaybeTensor,
    routes: tuple[MaybeTensor, MaybeTensor, MaybeTensor],
    counts: MaybeTensor,
    clear: bool,
    peaks: tuple[float, MaybeTensor],
    out: torch.Tensor,
    scale: MaybeTensor,
) -> None:
    """`routes` are the tokens, experts and scores, and `peaks` the floor and the ceiling."""
    (floor, ceiling), (tokens, experts, scores) = peaks, map(_dense, routes)
    recipe = Recipe(
        _in_place(x),
        tokens,
        experts,
        scores,
        None if up is None else _in_place(up),
        None if up is None else as_nonlinearity(Activation("silu")),
        *constants(x.shape[1], 0 if scores is None else scores.shape[1]),
    )
    peak = Peak(ceiling, *constants(floor))
    target = as_rows(out, None if scale is None else scale[:, None])
    run(x.device, make_rows(recipe, _dense(counts), clear, peak, target))


def add(parts: torch.Tensor, counts: MaybeTensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    run(out.device, scatter_add(dense(parts), _dense(counts), dense(tokens), as_rows(out)))


def _dense(tensor: MaybeTensor) -> MaybeTensor:
    return None if tensor is None else dense(tensor)


def _in_place(matrix: torch.Tensor) -> Rows:
    """Gate and up are usually the two parts of one matrix, and need no copy."""
    return as_rows(matrix if matrix.stride(1) == 1 else dense(matrix))
