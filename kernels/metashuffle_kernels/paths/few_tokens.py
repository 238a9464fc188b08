"""At about one row for each expert: no sort, and a matrix-vector product for each route."""

from typing import NamedTuple

from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.paths import inputs, lora
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.deltas import NO_DELTAS
from metashuffle_kernels.stages.gemm.epilogue import epilogues
from metashuffle_kernels.stages.gemm.gemv import Gemv
from metashuffle_kernels.stages.gemm.gemv_launch import gemv
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import Rows, as_rows, dense, with_static_scale
from metashuffle_kernels.stages.route.scout import scout
from metashuffle_kernels.stages.route.shuffle import Routes, select
from metashuffle_kernels.tuning.choice import Direct


class Buffers(NamedTuple):
    routes: Routes
    x: Rows | None  # [T, D], quantised
    hidden: Rows  # [T·K, F]
    lora: lora.Buffers | None


def buffers(problem: Problem, choice: Direct, tokens: int, scratch: Scratch) -> Buffers:
    """Only the tensor cores need quantised rows. Static scales also clip, so they always apply."""
    operand = problem.operand_dtype
    hidden_dtype = operand if problem.static_intermediate else problem.spec.wide_dtype
    return Buffers(
        routes := scratch.routes(tokens, problem.top_k),
        scratch.rows(tokens, problem.hidden, operand) if problem.static_input else None,
        scratch.rows(tokens * problem.top_k, problem.width, hidden_dtype),
        lora.buffers(problem, choice.lora, routes, None, scratch),
    )


def launches(problem: Problem, choice: Direct, call: Call, b: Buffers) -> list[Launch]:
    (w13, w2), (up, down) = inputs.matrices(problem, call), epilogues(problem.spec)
    x, quantizing = inputs.input_rows(call, b.x)
    hidden = with_static_scale(b.hidden, call.parameters.weights.intermediate_scale)
    top_k, by_route, by_token = constants(problem.top_k, False, True)
    out, deltas = as_rows(dense(call.out)), lora.up_deltas(problem, call, b.lora)
    up_codes, down_codes = inputs.codes(problem, call) if choice.up.packed else (None, None)
    routing = (inputs.router(problem, call), call.batch, b.routes)
    return [
        scout(*routing, w13, choice.scouted_mib)
        if choice.scouted_mib
        else select(*routing, None, choice.select),
        *quantizing,
        *lora.before(problem, call, b.lora),
        gemv(Gemv(x, w13, hidden, b.routes, up, deltas, top_k, by_route), choice.up, up_codes),
        gemv(
            Gemv(hidden, w2, out, b.routes, down, NO_DELTAS, top_k, by_token),
            choice.down,
            down_codes,
        ),
        *lora.after(problem, call, b.lora, hidden),
    ]
