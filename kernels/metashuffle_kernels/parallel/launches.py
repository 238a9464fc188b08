"""The steps around the experts, on kernels. `pytorch` has their twins, and says what they do.

None is chained, since its neighbours in the stream are collectives and torch's own kernels.
"""

from typing import Any

import torch

from metashuffle_kernels import tuning
from metashuffle_kernels.limits import FP8, PIECE_TOKENS
from metashuffle_kernels.options import Routing
from metashuffle_kernels.paths.scratch import Scratch
from metashuffle_kernels.problem import Batch
from metashuffle_kernels.stages import launch
from metashuffle_kernels.stages.operands import dense, with_static_scale
from metashuffle_kernels.stages.route.shuffle import select
from metashuffle_kernels.stages.route.top_k import as_router
from metashuffle_kernels.stages.rows import add_up as adding
from metashuffle_kernels.stages.rows import quantize as quantizing


def route(
    batch: Batch, routing: Routing, experts: int, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    routes = Scratch(batch.x.device).routes(len(batch.x), routing.top_k)
    if len(batch.x):
        bias = None if bias is None else dense(bias)
        router = as_router(routing, experts, range(experts), batch, bias)
        # The blocks of a large batch serve a small one too, so one compiled kernel is enough.
        how = tuning.choose_shuffling(PIECE_TOKENS, experts, experts, routing.top_k)
        launch.run([select(router, batch, routes, None, how)])
    return routes.ids, routes.weights


def quantize(x: torch.Tensor, static: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    rows = with_static_scale(Scratch(x.device).rows(len(x), x.shape[1], FP8), static)
    if len(x):
        launch.run([quantizing.quantize(dense(x), rows)])
    assert rows.scale is not None
    return rows.data, rows.scale.view(-1, 1).expand(len(x), 1)


def add_up(*arguments: Any) -> None:
    if len(arguments[-1]):  # the output
        launch.run([adding.add_up(*arguments)])
