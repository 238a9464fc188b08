"""Weights in the layer's own dtype."""

import torch

from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.formats.tiles import as_stored
from metashuffle_kernels.limits import FLOAT_DTYPES


class Plain(Format):
    STORED, NATIVE, decode = FLOAT_DTYPES, True, as_stored

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        check_choice("the weights' dtype", self.stored, (dtype,))
        return dtype

    def dequantize(self, projection: Projection, expert: int, dtype: torch.dtype) -> torch.Tensor:
        return projection.data[expert].to(dtype)


FORMAT = Plain
