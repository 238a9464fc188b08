"""Which routes have a LoRA adapter, and what it adds to a projection. `lora` computes that."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.compile_time import constants


class Selection(NamedTuple):
    """Which adapter each token has."""

    ids: torch.Tensor | None  # [T] int32
    enabled: torch.Tensor | None  # [SLOTS] int32
    SLOTS: tl.constexpr
    TOP_K: tl.constexpr


class Deltas(NamedTuple):
    data: Any  # [T·K, parts·channels], by route; written only for routes with an adapter
    selection: Selection
    STRIDE: tl.constexpr


# In place of None, to which Triton 3.6 cannot compare a record that holds a None.
NO_SELECTION = Selection(None, None, *constants(0, 0))
NO_DELTAS = Deltas(None, NO_SELECTION, tl.constexpr(0))


@triton.jit
def slot_of(selection: Selection, route: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The adapter of each `live` route, or -1."""
    slot = tl.load(selection.ids + route // selection.TOP_K, live, other=-1)
    adapted = (slot >= 0) & (slot < selection.SLOTS)
    if selection.enabled is not None:
        adapted = tl.load(selection.enabled + slot, adapted, other=0) != 0
    return tl.where(adapted, slot, -1)


@triton.jit
def delta_row(deltas: Deltas, route: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The row that each `live` route has among the deltas, or -1."""
    return tl.where(slot_of(deltas.selection, route, live) >= 0, route, -1)


@triton.jit
def load_deltas(deltas: Deltas, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In float32, and zero for row -1."""
    pointers = deltas.data + rows.to(tl.int64) * deltas.STRIDE + columns
    return tl.load(pointers, (rows >= 0) & mask, other=0.0).to(tl.float32)
