"""The scratch buffers of a call: their shapes, and their places in a workspace."""

from collections.abc import Callable
from math import prod

import torch

from metashuffle_kernels.limits import FP8, SCALED_RANGE
from metashuffle_kernels.problem import Batch, Problem
from metashuffle_kernels.stages.launch import cdiv
from metashuffle_kernels.stages.plan import COUNTERS, TILE_FIELDS, max_tiles
from metashuffle_kernels.tiling import Choice, Grouped, Shuffling

_ALIGNMENT = 128

Buffers = dict[str, torch.Tensor]
Shapes = dict[str, tuple[tuple[int, ...], torch.dtype]]


def for_layer(problem: Problem, choice: Choice, batch: Batch) -> Buffers:
    buffers = _allocate(_shapes(problem, choice, len(batch.x)), batch)
    if isinstance(choice, Grouped) and choice.spread and "results" in buffers:
        # The up GEMM is done with the spread input before the down GEMM writes a result.
        buffers["spread"] = buffers["results"]
    return buffers


def for_shuffle(top_k: int, how: Shuffling, batch: Batch) -> Buffers:
    """For routing and sorting alone. These are never in the workspace."""
    shapes = _route_shapes(len(batch.x), top_k) | _count_shapes(len(batch.x), how)
    return _allocate(shapes, batch._replace(workspace=None))


def workspace_bytes(problem: Problem, choice: Choice, tokens: int) -> int:
    return sum(_size(*buffer) for buffer in _shapes(problem, choice, tokens).values())


def _shapes(problem: Problem, choice: Choice, tokens: int) -> Shapes:
    top_k, hidden, width = problem.routing.top_k, problem.hidden, problem.width
    routes, grouped = tokens * top_k, isinstance(choice, Grouped)
    # Only the tensor cores need FP8 activations. Static scales also clip, so they always apply.
    fp8_h = problem.fp8 and (grouped or problem.static_intermediate)
    shapes = _route_shapes(tokens, top_k)
    shapes["h"] = (
        (routes, width),
        FP8 if fp8_h else problem.dtype if grouped else problem.wide_dtype,
    )
    if problem.fp8 and (grouped or problem.static_input):
        shapes["x"] = (tokens, hidden), FP8
        shapes["x_scale"] = (tokens, 1), torch.float32
    if isinstance(choice, Grouped):
        shapes |= _count_shapes(tokens, choice.shuffle)
        shapes["order"] = (routes,), torch.int32
        shapes["positions"] = (tokens, top_k), torch.int32
        shapes["sorted_weights"] = (routes,), torch.float32
        tiles = max_tiles(routes, problem.experts, choice.block_m)
        shapes["tiles"] = (tiles, TILE_FIELDS), torch.int32
        shapes["counters"] = (COUNTERS,), torch.int32
        if problem.weight_dtype in SCALED_RANGE:
            shapes["h_scale"] = (routes, cdiv(width, choice.up.block_n)), torch.float32
        if top_k > 1:
            shapes["results"] = (routes, hidden), problem.dtype
            if problem.dtype in SCALED_RANGE:
                groups = cdiv(hidden, choice.down.block_n)
                shapes["results_scale"] = (routes, groups), torch.float32
        elif choice.spread:
            shapes["spread"] = (routes, hidden), problem.dtype
    return shapes


def _route_shapes(tokens: int, top_k: int) -> Shapes:
    return {"ids": ((tokens, top_k), torch.int32), "weights": ((tokens, top_k), torch.float32)}


def _count_shapes(tokens: int, how: Shuffling) -> Shapes:
    return {"counts": ((cdiv(tokens, how.tokens) + 1, how.bins), torch.int32)}


def _allocate(shapes: Shapes, batch: Batch) -> Buffers:
    if batch.workspace is None:
        empty: Callable[..., torch.Tensor] = batch.out.new_empty
        return {name: empty(shape, dtype=dtype) for name, (shape, dtype) in shapes.items()}
    buffers, offset = {}, 0
    for name, (shape, dtype) in shapes.items():
        piece = batch.workspace[offset : offset + prod(shape) * dtype.itemsize]
        buffers[name] = piece.view(dtype).view(shape)
        offset += _size(shape, dtype)
    return buffers


def _size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return cdiv(prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
