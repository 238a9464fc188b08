"""At many rows for each expert on Hopper: the persistent, warp-specialised GEMM."""

from metashuffle_kernels.paths import inputs, lora, sorting
from metashuffle_kernels.paths.sorting import buffers as buffers
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.gemm.pipelined.kernel import pipelined_gemms
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import as_rows
from metashuffle_kernels.stages.rows.spread import spread
from metashuffle_kernels.tuning.choice import Sorted


def launches(problem: Problem, choice: Sorted, call: Call, b: sorting.Buffers) -> list[Launch]:
    x, preparing = inputs.input_rows(call, b.x)
    if b.spread is not None:
        x, preparing = as_rows(b.spread), [spread(x.data, b.plan, b.spread)]
    up, down = sorting.gemms(problem, call, b, x, gather=b.spread is None)
    return [
        *sorting.sort(problem, choice, call, b),
        *preparing,
        *lora.before(problem, call, b.lora),
        *pipelined_gemms(up, down, choice),
        *sorting.sum_routes(call, b),
        *lora.after(problem, call, b.lora, down.a),
    ]
