"""The steps around the experts, on kernels. `pytorch` has their twins, and says what they do.

None is chained, since its neighbours in the stream are collectives and torch's own kernels.
"""

import torch

from metashuffle_kernels import choices
from metashuffle_kernels.limits import FP8, MAX_TOKENS
from metashuffle_kernels.options import Routing
from metashuffle_kernels.stages import add_up as adding
from metashuffle_kernels.stages import launch, shuffle
from metashuffle_kernels.stages import quantize as quantizing
from metashuffle_kernels.stages.operands import as_rows, as_static_rows, dense
from metashuffle_kernels.stages.routing import as_router


def route(
    routing: Routing, experts: int, router: dict[str, torch.Tensor], padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    given = next(iter(router.values()))
    ids = given.new_empty((len(given), routing.top_k), dtype=torch.int32)
    routes = shuffle.Routes(ids, torch.empty_like(ids, dtype=torch.float32))
    if len(ids):
        tensors = {name: dense(tensor) for name, tensor in router.items()}
        rule = as_router(routing, experts, range(experts), **tensors)
        # The blocks of a large batch serve a small one too, so one compiled kernel is enough.
        how = choices.choose_shuffling(MAX_TOKENS, experts, experts, routing.top_k)
        padding = None if padding is None else padding.contiguous()
        launch.run([shuffle.select(rule, len(ids), padding, routes, None, how, False)])
    return routes.ids, routes.weights


def quantize(x: torch.Tensor, static: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    values = x.new_empty(x.shape, dtype=FP8)
    if static is None:
        scale = x.new_empty((len(x), 1), dtype=torch.float32)
        rows = as_rows(values, scale)
    else:
        scale, rows = static.view(1, 1).expand(len(x), 1), as_static_rows(values, static)
    if len(x):
        launch.run([quantizing.quantize(dense(x), rows, False)])
    return values, scale


def add_up(
    parts: torch.Tensor,
    positions: torch.Tensor | None,
    ranks: int,
    shared: torch.Tensor | None,
    tokens: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    out = parts.new_empty((tokens, parts.shape[1]), dtype=dtype)
    if tokens:
        launch.run([adding.add_up(parts, positions, ranks, shared, out, False)])
    return out
