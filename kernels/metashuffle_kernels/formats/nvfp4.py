"""NVFP4: e2m1 codes, with an FP8 scale for each 16 and a float32 one for each matrix or part."""

import torch
import triton
import triton.language as tl

from metashuffle_kernels.checks import check_tensor
from metashuffle_kernels.formats import e2m1
from metashuffle_kernels.formats.base import Format, Projection
from metashuffle_kernels.formats.tiles import Place, Weights, table_entry
from metashuffle_kernels.formats.weight_only import SCALES, WeightOnly, from_e4m3, nibble
from metashuffle_kernels.limits import FP8


@triton.jit
def _decode(w: Weights, stored: tl.tensor, at: Place, DTYPE: tl.constexpr) -> tl.tensor:
    """A code times its scale has six bits and lies within 2^±12, so every DTYPE holds it."""
    return (e2m1.value(nibble(stored, at)) * from_e4m3(table_entry(w, at))).to(DTYPE)


class Nvfp4(WeightOnly):
    STORED, PACKING, decode, expand = (torch.uint8,), 2, _decode, e2m1.expand
    TAKES = (*SCALES, "w13_global_scale", "w2_global_scale")
    SCALE_DTYPES, GROUPS = (FP8,), (16,)

    @classmethod
    def of(cls, up: Projection, down: Projection, block_shape: tuple[int, int] | None) -> Format:
        for each in (up, down):
            cls.group(each)
            scale, experts = each.global_scale, len(each.data)
            shape = (experts, each.parts) if getattr(scale, "ndim", 1) > 1 else (experts,)
            name = f"{each.name}_global_scale"
            check_tensor(name, scale, shape, (torch.float32,), each.data.device)
        return cls(torch.uint8)

    def block(self, projection: Projection) -> tuple[int, int]:
        return 0, 0

    def sum_scale(self, projection: Projection) -> torch.Tensor | None:
        return projection.global_scale

    def table(self, projection: Projection) -> torch.Tensor:
        assert projection.scale is not None
        return projection.scale.view(torch.uint8)

    def codes(self, projection: Projection, expert: int) -> torch.Tensor:
        return e2m1.values(projection.data[expert])

    def dequantize(self, projection: Projection, expert: int, dtype: torch.dtype) -> torch.Tensor:
        assert projection.global_scale is not None
        parts = (
            super()
            .dequantize(projection, expert, torch.float32)
            .unflatten(0, (projection.parts, -1))
        )
        return (parts * projection.global_scale[expert].reshape(-1, 1, 1)).flatten(0, 1).to(dtype)


FORMAT = Nvfp4
