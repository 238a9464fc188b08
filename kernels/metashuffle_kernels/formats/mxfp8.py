"""MXFP8: e4m3 codes, with a power of two for each 32. Activations are not quantised."""

import torch

from metashuffle_kernels.formats.tiles import converted
from metashuffle_kernels.formats.weight_only import WeightOnly
from metashuffle_kernels.limits import FP8


class Mxfp8(WeightOnly):
    STORED, decode = (FP8,), converted
    SCALE_DTYPES, GROUPS = (torch.uint8,), (32,)


FORMAT = Mxfp8
