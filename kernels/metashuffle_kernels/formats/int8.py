"""Weight-only INT8: signed codes, times a scale for each group or channel."""

import torch

from metashuffle_kernels.formats.tiles import converted
from metashuffle_kernels.formats.weight_only import WeightOnly
from metashuffle_kernels.limits import FLOAT_DTYPES


class Int8(WeightOnly):
    STORED, decode = (torch.int8,), converted
    SCALE_DTYPES, GROUPS = FLOAT_DTYPES, (0, 32, 64, 128)


FORMAT = Int8
