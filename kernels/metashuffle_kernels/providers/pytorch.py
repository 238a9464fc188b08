"""The layer in plain PyTorch, for CPUs. It reads the counts back, so graphs cannot capture it."""

import torch

from metashuffle_kernels import reference
from metashuffle_kernels.formats.base import Projection
from metashuffle_kernels.options import Routing
from metashuffle_kernels.problem import Batch, Call
from metashuffle_kernels.providers.base import Provider


class TorchProvider(Provider):
    name = "torch"
    summary = "plain PyTorch"

    def _build(self, example: Call) -> None:
        """There is nothing to compile."""

    def _run(self, call: Call) -> None:
        if call.batch.counts is not None:
            return self._run_counted(call, call.batch.counts)
        # torch's products sum in an order that depends on their size.
        step = 1 if self.problem.spec.batch_invariant else max(len(call.out), 1)
        with torch.autocast(call.out.device.type, enabled=False):
            for piece in call.pieces(step):
                self._run_rows(piece)

    def _run_counted(self, call: Call, counts: torch.Tensor) -> None:
        """The batched layout's counted rows, as tokens of one route each."""
        x, x_scale = call.batch.x, call.batch.x_scale
        at = (torch.arange(x.shape[1], device=x.device) < counts[:, None]).nonzero(as_tuple=True)
        ids, scales = at[0][:, None], None if x_scale is None else x_scale[at]
        batch = Batch(x[at], None, ids, torch.ones_like(ids, dtype=torch.float32), scales)
        self._run(counted := Call(call.parameters, batch, call.out.new_empty(batch.x.shape)))
        call.out[at] = counted.out

    def _run_rows(self, call: Call) -> None:
        problem, spec, batch = self.problem, self.problem.spec, call.batch
        dtype = spec.wide_dtype if problem.format.stored == spec.dtype else torch.float32

        def multiply(rows: torch.Tensor, projection: Projection, expert: int) -> torch.Tensor:
            """With the operands rounded as they are for the tensor cores."""
            if problem.quantizes and (batch.x_scale is None or projection.name == "w2"):
                rows = reference.dequantize(*reference.quantize(rows, projection.input_scale))
            return (rows.to(dtype) @ problem.format.dequantize(projection, expert, dtype).T).float()

        x, weights = batch.x, call.parameters.weights
        if batch.x_scale is not None:
            x = reference.dequantize(x, batch.x_scale, batch.x_group)
        rules, adapters = (spec.routing.weight_on_input, spec.activation), call.parameters.adapters
        given = (x, *self._routes(call), weights)
        call.out.copy_(reference.experts(*given, *rules, multiply, adapters, batch.adapter_ids))

    def _routes(self, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
        """Local ids [T, K] with -1 for a dropped route, and their float32 weights."""
        problem, parameters = self.problem, call.parameters
        rule = (problem.spec.routing, problem.global_experts, parameters.correction_bias)
        ids, scores = route(call.batch, *rule)
        if parameters.expert_map is not None:
            ids = parameters.expert_map[ids].where(ids >= 0, -1)
        return ids.where(ids < problem.experts, -1), scores


def route(
    batch: Batch, routing: Routing, experts: int, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Global int32 ids with -1 for a dropped route, and float32 weights, each [T, K]."""
    if batch.logits is not None:
        ids, weights = reference.route(batch.logits, routing, bias)
    else:
        assert batch.ids is not None
        assert batch.weights is not None
        ids, weights = batch.ids, batch.weights.float() * routing.scaling_factor
    keep = (ids >= 0) & (ids < experts)
    if batch.padding_mask is not None:
        keep &= ~batch.padding_mask[:, None]
    return ids.where(keep, -1).int(), weights
