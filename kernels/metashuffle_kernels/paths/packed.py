"""4-bit weights on Hopper, at more than about one row for each expert."""

from typing import NamedTuple

import torch

from metashuffle_kernels.limits import FP8
from metashuffle_kernels.paths import inputs, lora, sorting
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.gemm.packed.kernel import packed_gemm
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import Rows, as_rows, dense
from metashuffle_kernels.stages.rows.interleave import interleave
from metashuffle_kernels.stages.rows.units import find_units
from metashuffle_kernels.tuning.choice import Sorted


class Buffers(NamedTuple):
    sorted: sorting.Buffers
    x: Rows  # [T, D], interleaved
    # [T·K, F]. A product cannot change its scale on the way, so in a dtype that needs one, whole
    # rows are made first, and then scaled into `sorted.hidden`.
    wide: torch.Tensor | None
    units: tuple[torch.Tensor, torch.Tensor] | None  # [E, parts·F] and [E, D], in FP8


def buffers(problem: Problem, choice: Sorted, tokens: int, scratch: Scratch) -> Buffers:
    operand, routes = FP8 if choice.fp8 else problem.spec.dtype, tokens * problem.top_k
    hidden, wide, units = scratch.rows(routes, problem.width, operand), None, None
    if hidden.scale is not None:
        dtype = torch.bfloat16 if choice.fp8 else problem.spec.wide_dtype
        wide = scratch.take(routes, problem.width, dtype=dtype)
    if choice.fp8:
        x = scratch.rows(tokens, problem.hidden, FP8)
        channels = ((1 + problem.spec.activation.gated) * problem.width, problem.hidden)
        up, down = (scratch.take(problem.experts, n, dtype=torch.float32) for n in channels)
        units = up, down
    else:
        x = as_rows(scratch.take(tokens, problem.hidden, dtype=operand))
    return Buffers(sorting.buffers(problem, choice, tokens, scratch, hidden), x, wide, units)


def launches(problem: Problem, choice: Sorted, call: Call, b: Buffers) -> list[Launch]:
    up, down = sorting.gemms(problem, call, b.sorted, b.x, gather=True)
    codes, finding, scaling = inputs.codes(problem, call), [], []
    units: list[torch.Tensor | None] = [None, None]
    for n, scale in enumerate(each.scale.data for each in codes):
        if b.units is not None and scale is not None:
            units[n] = b.units[n]
            finding.append(find_units(scale, b.units[n]))
    if b.wide is not None:
        up, scaling = up._replace(out=as_rows(b.wide)), [interleave(b.wide, down.a, early=False)]
    return [
        *sorting.sort(problem, choice, call, b.sorted),
        interleave(dense(call.batch.x), b.x, early=True),
        *finding,
        *lora.before(problem, call, b.sorted.lora),
        packed_gemm(up, codes[0], units[0], choice.up, counter=1, interleave=not scaling),
        *scaling,
        packed_gemm(down, codes[1], units[1], choice.down, counter=2, interleave=False),
        *sorting.sum_routes(call, b.sorted),
        *lora.after(problem, call, b.sorted.lora, up.out, interleaved=not scaling),
    ]
