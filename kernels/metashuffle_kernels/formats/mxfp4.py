"""MXFP4: e2m1 codes, with a power of two for each 32."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.formats import e2m1
from metashuffle_kernels.formats.base import Projection
from metashuffle_kernels.formats.tiles import Place, Weights
from metashuffle_kernels.formats.weight_only import WeightOnly, nibble


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    return e2m1.value(nibble(stored, at)).to(DTYPE)


class Mxfp4(WeightOnly):
    STORED, PACKING, decode, expand = (torch.uint8,), 2, _decode, e2m1.expand
    SCALE_DTYPES, GROUPS = (torch.uint8,), (32,)

    def block(self, projection: Projection) -> tuple[int, int]:
        return 1, 32

    def scales_fit(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16

    def codes(self, projection: Projection, expert: int) -> torch.Tensor:
        return e2m1.values(projection.data[expert])


FORMAT = Mxfp4
