"""Tensors without memory, each at an address of its own from which its number can be read."""

from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch

from metashuffle_kernels.adapters import Adapters
from metashuffle_kernels.problem import Batch, Call, Parameters
from metashuffle_kernels.weights import TENSOR_FIELDS, ExpertWeights, tensors_of

_SPAN = 1 << 44  # bytes for each stand-in. The first span is left to any other tensor.
SCRATCH = 0  # the number of the workspace


class Place(NamedTuple):
    tensor: int  # its number, which is its index in `addresses`
    offset: int  # in bytes, from the 16-byte boundary at or before that tensor


def stand_in_call(call: Call) -> Call:
    """The same call on stand-ins, none of which overlap, with a workspace that is large enough."""
    numbers = count(SCRATCH + 1)
    out = _stand_in(call.out, numbers)
    batch = Batch(*(_stand_in(tensor, numbers) for tensor in call.batch))
    weights, _, *tables, adapters = call.parameters
    weights = _stand_in_weights(weights, numbers)
    expert_map, bias = (_stand_in(table, numbers) for table in tables)
    adapters = adapters and Adapters._make(_stand_in(tensor, numbers) for tensor in adapters)
    parameters = Parameters(weights, None, expert_map, bias, adapters)
    return Call(parameters, batch, out, _memory(SCRATCH, torch.uint8))


def addresses(call: Call, workspace: torch.Tensor) -> list[int]:
    """The 16-byte boundaries at or before the call's tensors, by their stand-ins' numbers."""
    weights, _, *tables, adapters = call.parameters
    tensors = (workspace, call.out, *call.batch, *tensors_of(weights), *tables, *(adapters or ()))
    return [tensor.data_ptr() & -16 for tensor in tensors if tensor is not None]


def place_of(view: torch.Tensor) -> Place:
    """Where a view of a stand-in starts."""
    span, offset = divmod(view.data_ptr(), _SPAN)
    if not view.is_meta or span == 0:
        raise RuntimeError("a launch reads a tensor that is no view of the call's, such as a copy")
    return Place(span - 1, offset)


@cache
def _memory(number: int, dtype: torch.dtype) -> torch.Tensor:
    first = (number + 1) * _SPAN
    return torch.empty(first + _SPAN, dtype=torch.uint8, device="meta")[first:].view(dtype)


def _stand_in(tensor: torch.Tensor | None, numbers: Iterator[int]) -> Any:
    if tensor is None:
        return None
    memory = _memory(next(numbers), tensor.dtype)
    first = memory.storage_offset() + tensor.data_ptr() % 16 // tensor.itemsize
    return memory.as_strided(tensor.shape, tensor.stride(), first)


def _stand_in_weights(weights: ExpertWeights, numbers: Iterator[int]) -> ExpertWeights:
    twin = object.__new__(ExpertWeights)  # it needs no checks
    tensors = {name: _stand_in(getattr(weights, name), numbers) for name in TENSOR_FIELDS}
    vars(twin).update(vars(weights) | tensors)
    return twin
