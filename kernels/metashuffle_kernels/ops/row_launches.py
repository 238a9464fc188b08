"""The launches of the building blocks that make rows and add them up."""

import torch

from metashuffle_kernels.options import Activation
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.activation import as_nonlinearity
from metashuffle_kernels.stages.make_rows import Peak, Recipe, make_rows
from metashuffle_kernels.stages.operands import Rows, as_rows, dense
from metashuffle_kernels.stages.scatter_add import scatter_add
from metashuffle_kernels.target import on_device, target_of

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
        *launch.constants(x.shape[1], 0 if scores is None else scores.shape[1]),
    )
    peak, chained = Peak(ceiling, *launch.constants(floor)), target_of(x.device).hopper
    target = as_rows(out, None if scale is None else scale[:, None])
    with on_device(x.device):
        launch.run([make_rows(recipe, _dense(counts), clear, peak, target, chained)])


def add(parts: torch.Tensor, counts: MaybeTensor, tokens: torch.Tensor, out: torch.Tensor) -> None:
    chained = target_of(out.device).hopper
    operands = (dense(parts), _dense(counts), dense(tokens), as_rows(out))
    with on_device(out.device):
        launch.run([scatter_add(*operands, chained)])


def _dense(tensor: MaybeTensor) -> MaybeTensor:
    return None if tensor is None else dense(tensor)


def _in_place(matrix: torch.Tensor) -> Rows:
    """Gate and up are usually the halves of one matrix, and need no copy."""
    return as_rows(matrix if matrix.stride(1) == 1 else dense(matrix))
