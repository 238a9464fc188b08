"""The stages that adapters add to any path: ahead of the up projection, and at the end."""

from typing import NamedTuple

from metashuffle_kernels.adapters import factors
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.paths import inputs
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Call, Problem
from metashuffle_kernels.stages.deltas import NO_DELTAS, Deltas, Selection
from metashuffle_kernels.stages.launch import Launch
from metashuffle_kernels.stages.lora.expand import Expand, expand
from metashuffle_kernels.stages.lora.factors import as_parts
from metashuffle_kernels.stages.lora.shrink import Shrink, shrink
from metashuffle_kernels.stages.lora.strips import Strips, new_strips, split
from metashuffle_kernels.stages.operands import Rows, as_rows, dense
from metashuffle_kernels.stages.route.plan import Plan
from metashuffle_kernels.stages.route.shuffle import Routes
from metashuffle_kernels.stages.rows.combine import combine
from metashuffle_kernels.tuning.choice import Adapting


class Buffers(NamedTuple):
    """The two projections use them in turn."""

    how: Adapting
    strips: Strips
    shrunk: Rows  # [T·K, parts·rank]
    deltas: Rows  # [T·K, the larger of parts·F and D]


def buffers(
    problem: Problem, how: Adapting | None, routes: Routes, plan: Plan | None, scratch: Scratch
) -> Buffers | None:
    if how is None:
        return None
    count, parts = routes.ids.numel(), 1 + problem.spec.activation.gated
    shrunk, deltas = (
        as_rows(scratch.take(count, columns, dtype=problem.spec.wide_dtype))
        for columns in (parts * how.rank, max(parts * problem.width, problem.hidden))
    )
    strips = new_strips(scratch.take, routes, plan, problem.adapter_slots, how.height)
    return Buffers(how, strips, shrunk, deltas)


def up_deltas(problem: Problem, call: Call, b: Buffers | None) -> Deltas:
    """What the up projection adds, once the launches of `before` have run."""
    if b is None:
        return NO_DELTAS
    return Deltas(b.deltas.data, _selection(problem, call), b.deltas.STRIDE)


def before(problem: Problem, call: Call, b: Buffers | None) -> list[Launch]:
    if b is None:
        return []
    x, _ = inputs.input_rows(call, None)
    return [*split(b.strips, _selection(problem, call)), *_deltas(problem, call, b, "w13", x)]


def after(
    problem: Problem, call: Call, b: Buffers | None, hidden: Rows, interleaved: bool = False
) -> list[Launch]:
    """Add the down projection's deltas to an output that is otherwise complete."""
    if b is None:
        return []
    return [
        *_deltas(problem, call, b, "w2", hidden, interleaved),
        combine(b.deltas, b.strips.routes.ids, dense(call.out), _selection(problem, call)),
    ]


def _deltas(
    problem: Problem, call: Call, b: Buffers, projection: str, x: Rows, interleaved: bool = False
) -> list[Launch]:
    assert call.parameters.adapters is not None
    a_parts, b_parts = map(as_parts, factors(call.parameters.adapters, projection))
    up, over = projection == "w13", (b.strips, _selection(problem, call))
    weighted = up == problem.spec.routing.weight_on_input
    shrinking = Shrink(x, a_parts, b.shrunk, *constants(b.how.rank, up, interleaved))
    expanding = Expand(b.shrunk, b_parts, b.deltas, *constants(b.how.rank, weighted))
    return [
        shrink(shrinking, *over, b.how.shrink_up if up else b.how.shrink_down),
        expand(expanding, *over, b.how.expand),
    ]


def _selection(problem: Problem, call: Call) -> Selection:
    ids, adapters = call.batch.adapter_ids, call.parameters.adapters
    assert ids is not None
    assert adapters is not None
    return Selection(dense(ids), adapters.enabled, *constants(problem.adapter_slots, problem.top_k))
