"""One layer's part of SGLang's pool of LoRA adapters, and the slot of each token."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.lora.layers import BaseLayerWithLoRA, FusedMoEWithLoRA
from sglang.srt.lora.utils import capturing_lora_graph
from sglang.srt.runtime_context import LoRABatchLayout

import metashuffle_kernels as ms
from metashuffle_plugin.sglang import translation

# The pool's names for the experts' buffers.
GATE_UP, DOWN = "gate_up_proj_moe", "down_proj_moe"
# A factor of all experts, or that of each expert by its number.
Factor = torch.Tensor | dict[int, torch.Tensor]


class Slots(FusedMoEWithLoRA):
    """What SGLang's manager and pool take for their wrapper of a MoE layer.

    It hangs below the layer, and is never called. So the model keeps its layer, and the weights
    keep the names under which updates reach them. The pool scales B, and pads ranks with zeros.
    """

    def __init__(self, layer: FusedMoE, backend: Any, *, shared_outer: bool) -> None:
        BaseLayerWithLoRA.__init__(self, layer, backend)  # Our base would build SGLang's runner.
        object.__setattr__(self, "base_layer", self._modules.pop("base_layer"))  # Not a child.
        layer.lora_slots = self
        backend.is_moe_lora = True
        self.experts_shared_outer_loras = shared_outer
        self.parts = 2 if layer.moe_runner_config.is_gated else 1
        w13 = translation.weights(layer).w13
        self._quant_info = SimpleNamespace(w13_weight=w13)  # The backend asks for its device.
        self._width = w13.shape[1] // self.parts  # With any padding.
        self._always = translation.batch_invariant()

    def shape(self, buffer: str, letter: str, rank: int) -> tuple[int, int, int]:
        """Of one slot's A or B."""
        experts, hidden = self.base_layer.num_local_experts, self.base_layer.hidden_size
        outer = 1 if self.experts_shared_outer_loras else experts
        return {
            (GATE_UP, "A"): (outer, self.parts * rank, hidden),
            (GATE_UP, "B"): (experts, self.parts * self._width, rank),
            (DOWN, "A"): (experts, rank, self._width),
            (DOWN, "B"): (outer, hidden, rank),
        }[buffer, letter]

    def set_lora_info(self, **buffers: torch.Tensor) -> None:
        """The pool hands these over once, ahead of graph capture."""
        super().set_lora_info(**buffers)
        *gate_a, up_a = self.gate_up_lora_a_weights.chunk(self.parts, dim=2)
        *gate_b, up_b = self.gate_up_lora_b_weights.chunk(self.parts, dim=2)
        down = self.down_lora_a_weights, self.down_lora_b_weights
        self.base_layer.metashuffle.adapt(
            ms.Adapters(up_a, up_b, *down, *gate_a, *gate_b), self.ids
        )

    def ids(self, rows: int) -> torch.Tensor | None:
        """The slot of each row, or None if the call may skip the adapters.

        A graph is captured without adapters, over a buffer that SGLang fills before each replay.
        """
        batch = self.lora_backend.get_batch_info(LoRABatchLayout.TP_GLOBAL)
        if batch is None or not (batch.has_active_lora or capturing_lora_graph() or self._always):
            return None
        ids: torch.Tensor = batch.moe_lora_info.token_lora_mapping
        if len(ids) > rows:
            raise RuntimeError(
                f"MetaShuffle cannot tell which of the batch's {len(ids)} tokens these {rows} rows "
                "are, so it cannot apply LoRA to them. Merge the adapter into the checkpoint."
            )
        if len(ids) < rows:  # SGLang pads some batches after it has mapped their tokens.
            return torch.nn.functional.pad(ids, (0, rows - len(ids)), value=-1)
        return ids

    def slice_moe_lora_a_weights(self, a: Factor, tp_rank: int, buffer: str) -> Factor:
        return _each(a, lambda t: self._shard(t.mT, 1).mT) if buffer == DOWN else a

    def slice_moe_lora_b_weights(self, b: Factor, tp_rank: int, buffer: str) -> Factor:
        return _each(b, lambda t: self._shard(t, self.parts)) if buffer == GATE_UP else b

    def reserve_lora_stage_slab(self, **sizes: Any) -> None:
        """Scratch for SGLang's own runners."""

    def _shard(self, factor: torch.Tensor, parts: int) -> torch.Tensor:
        """This rank's rows of each part of [..., parts x F, R], cut and padded as the weights'."""
        layer = self.base_layer
        if layer.moe_tp_size == 1 and factor.shape[-2] == parts * self._width:
            return factor
        rows = factor.unflatten(-2, (parts, -1))[..., translation.shard(layer), :]
        return torch.nn.functional.pad(rows, (0, 0, 0, self._width - rows.shape[-2])).flatten(
            -3, -2
        )


def _each(factor: Factor, change: Callable[[torch.Tensor], torch.Tensor]) -> Factor:
    if isinstance(factor, dict):
        return {expert: change(tensor) for expert, tensor in factor.items()}
    return change(factor)
