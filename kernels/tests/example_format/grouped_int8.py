"""A whole weight format, as the tests' example: INT8 with a float32 scale for each 32 weights."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.checks import check_tensor
from metashuffle_kernels.formats.base import Format
from metashuffle_kernels.formats.tiles import Place, Weights

GROUP = 32


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    return stored.to(tl.float32).to(DTYPE)


class GroupedInt8(Format):
    STORED, TAKES, decode = (torch.int8,), ("w13_scale", "w2_scale"), _decode

    @classmethod
    def of(cls, up, down, block_shape):
        for each in (up, down):
            shape = (*each.data.shape[:2], each.data.shape[2] // GROUP)
            check_tensor(f"{each.name}_scale", each.scale, shape, (torch.float32,))
        return cls(torch.int8, scale_block=(1, GROUP))

    def sum_scale(self, projection):
        return projection.scale

    def dequantize(self, projection, expert, dtype):
        scale = projection.scale[expert].repeat_interleave(GROUP, dim=1)
        return (projection.data[expert] * scale).to(dtype)


FORMAT = GroupedInt8
