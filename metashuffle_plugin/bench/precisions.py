"""The ways in which a case's weights can be stored, by the names that `--precision` takes."""

from typing import NamedTuple

ACT_ORDER = "int4_act_order"
# Ends the name of 4-bit weights whose activations may be rounded to FP8.
A8 = "-a8"


class Precision(NamedTuple):
    """The last four fields describe 4-bit weights only."""

    format: str  # In `metashuffle_kernels.formats`.
    bits: int
    multiple: int = 1  # D and F must be multiples of it.
    group: int = 0  # The weights under one scale; 0 for a whole row.
    scale_bits: int = 0
    zero_points: bool = False
    a8: bool = False

    @property
    def in_fp8(self) -> bool:
        """Whether the products are taken in FP8."""
        return self.format == "fp8" or self.a8

    def groups(self, inner: int) -> int:
        return inner // (self.group or inner)

    def matrix_bytes(self, rows: int, inner: int) -> int:
        """As a checkpoint packs it, with two zero points to a byte."""
        group_bits = self.scale_bits + self.zero_points * self.bits
        index_bytes = 4 * inner if self.format == ACT_ORDER else 0
        return rows * (inner * self.bits + self.groups(inner) * group_bits) // 8 + index_bytes


def int4_name(group: int, zero_points: bool, act_order: bool) -> str:
    parts = ("int4", f"g{group}" if group else "row", "zp" * zero_points, "act" * act_order)
    return "-".join(filter(None, parts))


PRECISIONS = {
    "bf16": Precision("plain", 16),
    "fp8-tensor": Precision("fp8", 8),
    "fp8-row": Precision("fp8", 8),
    "fp8-block": Precision("fp8", 8, multiple=32),
    "mxfp4": Precision("mxfp4", 4, multiple=32, group=32, scale_bits=8),
    "nvfp4": Precision("nvfp4", 4, multiple=16, group=16, scale_bits=8),
    **{
        int4_name(group, zero_points, format == ACT_ORDER): Precision(
            format, 4, multiple=group or 8, group=group, scale_bits=16, zero_points=zero_points
        )
        for format, groups in (("int4", (32, 64, 128, 0)), (ACT_ORDER, (32, 64, 128)))
        for group in groups
        for zero_points in (False, True)
    },
}
PRECISIONS |= {
    name + A8: precision._replace(a8=True, multiple=max(32, precision.multiple))
    for name, precision in PRECISIONS.items()
    if precision.bits == 4 and precision.format != ACT_ORDER
}
