"""At a few rows for each expert, and at any number off Hopper: a block for each tile."""

from metashuffle_kernels.paths import inputs, lora, sorting
from metashuffle_kernels.paths.sorting import buffers as buffers
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.gemm.tiled import tiled_gemm
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.tuning.choice import Sorted


def launches(problem: Problem, choice: Sorted, call: Call, b: sorting.Buffers) -> list[Launch]:
    x, quantizing = inputs.input_rows(call, b.x)
    up, down = sorting.gemms(problem, call, b, x, gather=True)
    return [
        *sorting.sort(problem, choice, call, b),
        *quantizing,
        *lora.before(problem, call, b.lora),
        tiled_gemm(up, choice.up),
        tiled_gemm(down, choice.down),
        *sorting.sum_routes(call, b),
        *lora.after(problem, call, b.lora, down.a),
    ]
