"""How checkpoints pack their experts, and the way from each packing to ours and back.

Every tensor has the experts first. N counts a matrix's channels, K its inner weights and G its
groups. Ours are codes in uint8 [E, N, K/2] or int8 [E, N, K], and scales and zero points [E, N, G].
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

Conversion = Callable[[torch.Tensor], torch.Tensor]

_PIECE_BYTES = 32 << 20  # A conversion's temporaries are a few times this, or one expert.


class Layout(NamedTuple):
    """Two conversions that undo each other. `convert` runs one without a second copy."""

    to_ours: Conversion
    to_checkpoint: Conversion


def convert(tensor: torch.Tensor, conversion: Conversion) -> torch.Tensor:
    """The converted tensor, contiguous. If it has as many bytes, it overwrites `tensor`."""
    tensor = tensor.detach()
    first = conversion(tensor[:1])
    shape = (len(tensor), *first.shape[1:])
    if first.nbytes == tensor[0].nbytes and tensor.is_contiguous():
        result = tensor.view(-1).view(first.dtype).view(shape)
    else:
        result = first.new_empty(shape)
    experts = max(1, _PIECE_BYTES // tensor[0].nbytes)
    for source, target in zip(tensor.split(experts), result.split(experts), strict=True):
        converted = conversion(source)
        if converted.data_ptr() != target.data_ptr() or not converted.is_contiguous():
            target.copy_(converted.clone())  # It may be a view of what it replaces.
    return result


def _chain(*steps: Layout) -> Layout:
    def to_ours(tensor: torch.Tensor) -> torch.Tensor:
        for step in steps:
            tensor = step.to_ours(tensor)
        return tensor

    def to_checkpoint(tensor: torch.Tensor) -> torch.Tensor:
        for step in reversed(steps):
            tensor = step.to_checkpoint(tensor)
        return tensor

    return Layout(to_ours, to_checkpoint)


def _undone(step: Layout) -> Layout:
    return Layout(step.to_checkpoint, step.to_ours)


def _retyped(checkpoint: torch.dtype, ours: torch.dtype) -> Layout:
    def view(dtype: torch.dtype) -> Conversion:
        return lambda t: t.reshape(-1).contiguous().view(dtype).view(*t.shape[:-1], -1)

    return Layout(view(ours), view(checkpoint))


def _flip_top_bit(codes: torch.Tensor) -> torch.Tensor:
    return codes ^ 128


_BYTES = _retyped(torch.int32, torch.uint8)
_NIBBLES = Layout(
    lambda t: torch.stack((t & 15, t >> 4), dim=-1).flatten(-2),
    lambda t: t[..., 0::2] | t[..., 1::2] << 4,
)
_SIGNED = _chain(Layout(_flip_top_bit, _flip_top_bit), _retyped(torch.uint8, torch.int8))
# Of eight channels, an AWQ word holds the even ones and then the odd ones.
_AWQ_ORDER = Layout(
    lambda t: t.unflatten(-1, (-1, 2, 4)).mT.flatten(-3),
    lambda t: t.unflatten(-1, (-1, 4, 2)).mT.flatten(-3),
)
_LESS_ONE = Layout(lambda t: (t + 1) & 15, lambda t: (t + 15) & 15)

# The scales of AWQ and GPTQ, [E, G, N].
TRANSPOSED = Layout(lambda t: t.mT, lambda t: t.mT)
# gpt-oss's w13, and its scales and biases: along N, gate and up take turns.
INTERLEAVED = Layout(
    lambda t: t.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2),
    lambda t: t.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
)

# compressed-tensors, in int32: codes [E, N, K/8] or [E, N, K/4], and zero points [E, N/8, G].
PACKED_INT4 = _BYTES
PACKED_INT8 = _chain(_BYTES, _SIGNED)
PACKED_ZEROS = _chain(TRANSPOSED, _BYTES, _NIBBLES, TRANSPOSED)

# GPTQ, in int32: codes [E, K/8, N] or [E, K/4, N], and zero points [E, G, N/8].
GPTQ_INT4 = _chain(TRANSPOSED, PACKED_INT4)
GPTQ_INT8 = _chain(TRANSPOSED, PACKED_INT8)
GPTQ_V2_ZEROS = _chain(_BYTES, _NIBBLES, TRANSPOSED)
GPTQ_ZEROS = _chain(GPTQ_V2_ZEROS, _LESS_ONE)  # The first version stores each one less.

# AWQ, in int32: codes [E, K, N/8], and zero points [E, G, N/8].
AWQ_ZEROS = _chain(_BYTES, _NIBBLES, _AWQ_ORDER, TRANSPOSED)
AWQ_INT4 = _chain(AWQ_ZEROS, _undone(_NIBBLES))
