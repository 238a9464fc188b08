"""A call's tensors as the stages take them, on every path."""

from metashuffle_kernels.formats.codes import Codes, as_codes
from metashuffle_kernels.formats.tiles import Weights, as_weights
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.operands import Rows, as_rows, dense, with_static_scale
from metashuffle_kernels.stages.route.top_k import Router, as_router
from metashuffle_kernels.stages.rows.quantize import quantize
from metashuffle_kernels.weights import projections


def router(problem: Problem, call: Call) -> Router:
    parameters, rule = call.parameters, (problem.spec.routing, problem.global_experts)
    tables = (parameters.correction_bias, parameters.expert_map)
    return as_router(*rule, range(problem.experts), call.batch, *tables)


def matrices(problem: Problem, call: Call) -> tuple[Weights, Weights]:
    up, down = projections(call.parameters.weights)
    return as_weights(problem.format, up), as_weights(problem.format, down)


def codes(problem: Problem, call: Call) -> tuple[Codes, Codes]:
    up, down = projections(call.parameters.weights)
    return as_codes(problem.format, up), as_codes(problem.format, down)


def input_rows(call: Call, quantized: Rows | None) -> tuple[Rows, list[Launch]]:
    """The up projection's input, and the launch that makes it, if it has to be `quantized`."""
    batch, x = call.batch, dense(call.batch.x)
    if batch.x_scale is not None:
        return as_rows(x, dense(batch.x_scale), batch.x_group), []
    if quantized is None:
        return as_rows(x), []
    rows = with_static_scale(quantized, call.parameters.weights.input_scale)
    return rows, [quantize(x, rows)]
