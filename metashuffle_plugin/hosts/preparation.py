"""How the adapters keep a prepared layer, warm it up, and feed it."""

from collections.abc import Callable
from typing import Any

import torch

import metashuffle_kernels as ms
from metashuffle_kernels.limits import FP8, MAX_TOKENS


class LayerCache:
    """A layer that is built anew whenever the engine has swapped one of its tensors."""

    def __init__(self, build: Callable[[], ms.MoELayer]) -> None:
        self.layer: ms.MoELayer | None = None
        self._build = build
        self._tensors: tuple[torch.Tensor | None, ...] = ()

    def get(self, *tensors: torch.Tensor | None) -> ms.MoELayer:
        pairs = zip(tensors, self._tensors, strict=True)
        if self.layer is None or any(new is not old for new, old in pairs):
            self.layer, self._tensors = self._build(), tensors
        return self.layer


def pieces(**rows: torch.Tensor) -> list[dict[str, Any]]:
    """The arguments of a call, each [T, ...], as calls that stay within the layer's limit."""
    if len(rows["x"]) <= MAX_TOKENS:
        return [rows]
    starts = range(0, len(rows["x"]), MAX_TOKENS)
    return [{name: t[start : start + MAX_TOKENS] for name, t in rows.items()} for start in starts]


def warm_up_for_fp8_rows(
    layer: ms.MoELayer, router_row: torch.Tensor, hidden: int, group: int, adapted: bool = False
) -> None:
    """Run one row that is quantised already, since the engine's own warm-up may send none.

    Args:
        router_row: its logits, [1, E], or its ids, [1, K].
        hidden, group: its columns, and those that share a scale.
        adapted: the layer has LoRA adapters, so the row also runs with an id for them.
    """
    x = router_row.new_zeros((1, hidden), dtype=FP8)
    x_scale = router_row.new_ones((1, hidden // group), dtype=torch.float32)
    for ids in (None, router_row.new_zeros(1, dtype=torch.int32))[: 1 + adapted]:
        if router_row.is_floating_point():
            layer(x, router_row, x_scale=x_scale, adapter_ids=ids)
        else:
            layer.experts(x, router_row, router_row.float(), x_scale=x_scale, adapter_ids=ids)
