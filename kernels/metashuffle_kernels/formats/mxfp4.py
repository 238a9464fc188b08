"""MXFP4: e2m1 codes, with a power of two for each 32."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.formats import e2m1
from metashuffle_kernels.formats.base import Projection, Unpacking
from metashuffle_kernels.formats.tiles import Place, Weights, sum_scale
from metashuffle_kernels.formats.weight_only import WeightOnly, nibble


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    return e2m1.value(nibble(stored, at)).to(DTYPE)


@triton.jit
def _factors(w: Weights, at: Place) -> tl.tensor:
    return e2m1.factors(sum_scale(w, at.expert, at.part, at.channels, at.inner))


class Mxfp4(WeightOnly):
    STORED, PACKING, decode = (torch.uint8,), 2, _decode
    SCALE_DTYPES, GROUPS = (torch.uint8,), (32,)

    def block(self, projection: Projection) -> tuple[int, int]:
        return 1, 32

    def unpacking(self) -> Unpacking:
        return Unpacking(_factors, e2m1.expand, group=32)

    def codes(self, projection: Projection, expert: int) -> torch.Tensor:
        return e2m1.values(projection.data[expert])


FORMAT = Mxfp4
