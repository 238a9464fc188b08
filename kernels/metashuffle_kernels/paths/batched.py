"""The batched layout: rows that arrive by expert, on the GEMMs of the path that is chosen.

No grid grows with M, which is far above the counts. Only a choice that uses Gluon imports it.
"""

from typing import NamedTuple

import torch

from metashuffle_kernels.paths import inputs
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Batch, Call, Problem
from metashuffle_kernels.stages.gemm.epilogue import UNWEIGHTED, epilogues
from metashuffle_kernels.stages.gemm.grouped import Gemm, access
from metashuffle_kernels.stages.gemm.tiled import looping_gemm
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import Rows, as_rows, dense, with_static_scale
from metashuffle_kernels.stages.route.counts import Counted, plan_counts
from metashuffle_kernels.stages.route.plan import new_plan
from metashuffle_kernels.stages.rows.convert import convert
from metashuffle_kernels.tuning.choice import Sorted


class Buffers(NamedTuple):
    counted: Counted
    x: Rows | None  # [E·M, D], by position; None if the up GEMM can gather the caller's rows
    wide: torch.Tensor | None  # [E·M, F], as on the packed path
    hidden: Rows  # [E·M, F], by position


def forward(problem: Problem, choice: Sorted, call: Call) -> list[Launch]:
    batch = call.batch
    b = _buffers(problem, choice, batch, Scratch(call.out.device, call.workspace))
    assert batch.counts is not None
    (plan, total, scale), converting = b.counted, []
    x = as_rows(dense(batch.x.flatten(0, 1)), scale, batch.x_group)
    if b.x is not None:
        converted = with_static_scale(b.x, call.parameters.weights.input_scale)
        x, converting = (
            converted,
            [convert(x, plan.order, total, converted, choice.path == "packed")],
        )
    return [
        plan_counts(batch.counts, batch.x_scale, b.counted),
        *converting,
        *_multiply(problem, choice, call, b, *_gemms(problem, call, b, x)),
    ]


def _buffers(problem: Problem, choice: Sorted, batch: Batch, scratch: Scratch) -> Buffers:
    rows, operand = problem.experts * batch.x.shape[1], problem.operand_dtype
    plan = new_plan(scratch.take, rows, problem.experts, choice.block_m)
    packed, scale, x, wide = choice.path == "packed", None, None, None
    if batch.x_scale is not None:
        scale = scratch.take(rows, batch.x_scale.shape[2], dtype=torch.float32)
    if problem.quantizes and batch.x_scale is None:
        x = scratch.rows(rows, problem.hidden, operand)
    elif packed or batch.x.dtype != operand:
        x = as_rows(scratch.take(rows, problem.hidden, dtype=operand))
    hidden = scratch.rows(rows, problem.width, operand, 0 if packed else choice.up.block_n)
    if packed and hidden.scale is not None:
        wide = scratch.take(rows, problem.width, dtype=problem.spec.wide_dtype)
    counted = Counted(plan._replace(order=scratch.take(rows)), scratch.take(1), scale)
    return Buffers(counted, x, wide, hidden)


def _gemms(problem: Problem, call: Call, b: Buffers, x: Rows) -> tuple[Gemm, Gemm]:
    (w13, w2), plan, precise = inputs.matrices(problem, call), b.counted.plan, problem.spec.precise
    hidden = with_static_scale(b.hidden, call.parameters.weights.intermediate_scale)
    activating = UNWEIGHTED._replace(activation=epilogues(problem.spec)[0].activation)
    out = as_rows(dense(call.out.flatten(0, 1)))
    return (
        Gemm(x, w13, hidden, plan, activating, access(int(b.x is None), precise=precise)),
        Gemm(hidden, w2, out, plan, UNWEIGHTED, access(scatter=True, precise=precise)),
    )


def _multiply(
    problem: Problem, choice: Sorted, call: Call, b: Buffers, up: Gemm, down: Gemm
) -> list[Launch]:
    if choice.path == "grouped":
        return [looping_gemm(up, choice.up), looping_gemm(down, choice.down)]
    if choice.path == "pipelined":
        from metashuffle_kernels.stages.gemm.pipelined.kernel import pipelined_gemms

        return pipelined_gemms(up, down, choice)
    from metashuffle_kernels.stages.gemm.packed.kernel import packed_gemm

    codes, scaling = inputs.codes(problem, call), []
    if b.wide is not None:
        up = up._replace(out=as_rows(b.wide))
        scaling = [convert(up.out, None, b.counted.total, down.a, interleave=True)]
    return [
        packed_gemm(up, codes[0], None, choice.up, counter=1, interleave=not scaling),
        *scaling,
        packed_gemm(down, codes[1], None, choice.down, counter=2, interleave=False),
    ]
