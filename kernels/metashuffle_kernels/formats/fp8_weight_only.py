"""Weight-only FP8: e4m3 codes, times a scale for each group or channel."""

from metashuffle_kernels.formats.tiles import converted
from metashuffle_kernels.formats.weight_only import WeightOnly
from metashuffle_kernels.limits import FLOAT_DTYPES, FP8


class Fp8WeightOnly(WeightOnly):
    STORED, decode = (FP8,), converted
    SCALE_DTYPES, GROUPS = FLOAT_DTYPES, (0, 32, 64, 128)


FORMAT = Fp8WeightOnly
