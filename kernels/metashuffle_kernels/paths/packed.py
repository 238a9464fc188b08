"""4-bit weights on Hopper, at any number of rows: they are decoded in registers."""

from metashuffle_kernels.paths import sorting
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.gemm.packed import packed_gemm
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import dense
from metashuffle_kernels.stages.rows.interleave import interleave
from metashuffle_kernels.tuning.choice import Sorted


def buffers(problem: Problem, choice: Sorted, tokens: int, scratch: Scratch) -> sorting.Buffers:
    x = scratch.rows(tokens, problem.hidden, problem.spec.dtype)
    return sorting.buffers(problem, choice, tokens, scratch)._replace(x=x)


def launches(problem: Problem, choice: Sorted, call: Call, b: sorting.Buffers) -> list[Launch]:
    unpacking = problem.format.unpacking()
    assert b.x is not None
    assert unpacking is not None
    up, down = sorting.gemms(problem, call, b, b.x, gather=True)
    return [
        *sorting.sort(problem, choice, call, b),
        interleave(dense(call.batch.x), b.x.data),
        packed_gemm(up, choice.up, unpacking, interleave_output=True),
        packed_gemm(down, choice.down, unpacking, interleave_output=False),
        *sorting.sum_routes(call, b),
    ]
