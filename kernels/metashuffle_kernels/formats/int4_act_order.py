"""INT4 in GPTQ's act-order: an index names each column's group, so a group need not be a run."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from metashuffle_kernels.checks import check_dense_rows, check_tensor
from metashuffle_kernels.compile_time import constants
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.formats.int4 import Int4
from metashuffle_kernels.formats.tiles import Place, Weights, stored_row
from metashuffle_kernels.formats.weight_only import nibble, nibbles


class _Table(NamedTuple):
    """[E, rows, entries]."""

    data: torch.Tensor
    EXPERT_STRIDE: tl.constexpr
    ROW_STRIDE: tl.constexpr
    ENTRIES: tl.constexpr


class _Lookup(NamedTuple):
    g_idx: _Table  # of one row
    scale: _Table
    zero: _Table | None


def _as_table(tensor: torch.Tensor) -> _Table:
    return _Table(tensor, *constants(*tensor.stride()[:2], tensor.shape[2]))


@triton.jit
def _entry(table: _Table, expert: tl.tensor, row: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Whatever `entry` is, this reads within the row."""
    entry = tl.minimum(tl.maximum(entry, 0), table.ENTRIES - 1)
    first = table.data + expert.to(tl.int64) * table.EXPERT_STRIDE
    return tl.load(first + (row * table.ROW_STRIDE + entry))


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    row = stored_row(w, at.part, tl.minimum(at.channels, w.CHANNELS - 1))
    group = _entry(w.lookup.g_idx, at.expert, 0, at.inner)
    scale = _entry(w.lookup.scale, at.expert, row, group).to(tl.float32)
    zero = 8 if w.lookup.zero is None else _entry(w.lookup.zero, at.expert, row, group).to(tl.int32)
    return ((nibble(stored, at) - zero).to(tl.float32) * scale).to(DTYPE)


class Int4ActOrder(Format):
    STORED, PACKING, decode = (torch.uint8,), 2, _decode
    TAKES = (*Int4.TAKES, "w13_g_idx", "w2_g_idx")

    @classmethod
    def of(cls, up: Projection, down: Projection, block_shape: tuple[int, int] | None) -> Format:
        for each in (up, down):
            experts, rows, packed = each.data.shape
            _check(each, "g_idx", (experts, packed * cls.PACKING), torch.int32)
            _check(each, "scale", (experts, rows, "groups"), *Int4.SCALE_DTYPES)
            assert each.scale is not None
            if each.scale.shape[2] == 0:
                raise ValueError(f"{each.name}_scale has no groups; give each rank all of them")
            if each.zero is not None:
                _check(each, "zero", each.scale.shape, torch.uint8)
        return cls(torch.uint8)

    def lookup(self, projection: Projection) -> _Lookup:
        g_idx, scale, zero = projection.g_idx, projection.scale, projection.zero
        assert g_idx is not None
        assert scale is not None
        zeros = None if zero is None else _as_table(zero)
        return _Lookup(_as_table(g_idx[:, None]), _as_table(scale), zeros)

    def dequantize(self, projection: Projection, expert: int, dtype: torch.dtype) -> torch.Tensor:
        assert projection.g_idx is not None
        assert projection.scale is not None
        group, codes = projection.g_idx[expert], nibbles(projection.data[expert])
        zero = 8 if projection.zero is None else projection.zero[expert][:, group]
        return ((codes - zero) * projection.scale[expert].float()[:, group]).to(dtype)


def _check(
    projection: Projection, field: str, shape: tuple[int | str, ...], *dtypes: torch.dtype
) -> None:
    name, tensor = f"{projection.name}_{field}", getattr(projection, field)
    check_tensor(name, tensor, shape, dtypes, projection.data.device)
    check_dense_rows(name, tensor)


FORMAT = Int4ActOrder
