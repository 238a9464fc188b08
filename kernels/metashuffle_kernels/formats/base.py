"""What a weight format is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch


class Projection(NamedTuple):
    """One of the two matrices of all experts. A *channel* is the weights of one output column."""

    name: str  # "w13" or "w2"
    data: torch.Tensor  # [E, parts·channels, inner / PACKING]
    scale: torch.Tensor | None
    bias: torch.Tensor | None  # [E, parts·channels]
    input_scale: torch.Tensor | None  # one value, if the input is quantised with a static scale
    parts: int  # 2 for gate and up, in that order
    zero: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    g_idx: torch.Tensor | None = None  # [E, inner], the group of each column


@dataclass(frozen=True)
class Format(ABC):
    """How weights are stored. An instance describes one layer's, and holds no tensor.

    A weight is what `decode` gives, times its entry of `sum_scale`.
    """

    STORED: ClassVar[tuple[torch.dtype, ...]]  # the dtypes that w13 and w2 may have
    TAKES: ClassVar[tuple[str, ...]] = ()  # the optional arguments of ExpertWeights, biases apart
    PACKING: ClassVar[int] = 1  # the weights in one stored element
    NATIVE: ClassVar[bool] = False  # the tensor cores can read the weights as they are stored
    # Jitted: (w: tiles.Weights, stored, at: tiles.Place, DTYPE) to the weights in DTYPE.
    decode: ClassVar[Any]
    # Jitted, for Hopper's 4-bit kernels: (quads, zeros or None, DTYPE) to values; see `codes`.
    expand: ClassVar[Any] = None

    stored: torch.dtype
    # The channels and inner values under one entry of `sum_scale`, where 0 stands for all.
    scale_block: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, up: Projection, down: Projection, block_shape: tuple[int, int] | None) -> "Format":
        """Check what is particular to the format, and describe these weights."""
        return cls(up.data.dtype)

    @property
    def bytes_per_weight(self) -> float:
        return self.stored.itemsize / self.PACKING

    def operand_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What the tensor cores multiply, in a layer whose input and output have `dtype`."""
        return dtype

    def scales_fit(self, dtype: torch.dtype) -> bool:
        """Whether this 16-bit dtype holds every scale of a group that `expand` goes with."""
        return True

    def block(self, projection: Projection) -> tuple[int, int]:
        """`scale_block`, where the two projections may differ. That one is then the finer."""
        return self.scale_block

    def sum_scale(self, projection: Projection) -> torch.Tensor | None:
        """Scales that the kernels apply to sums: [E, parts·channel blocks, inner blocks].

        They are floats, or exponents in uint8 (e8m0).
        """
        return None

    def table(self, projection: Projection) -> torch.Tensor | None:
        """What `tiles.table_entry` reads for the decoder: [E, parts·channels, groups]."""
        return None

    def lookup(self, projection: Projection) -> tuple[Any, ...] | None:
        """Whatever else the decoder reads, as a record of the format's own."""
        return None

    @abstractmethod
    def dequantize(self, projection: Projection, expert: int, dtype: torch.dtype) -> torch.Tensor:
        """One expert's matrix, [parts·channels, inner], exact but for rounding to `dtype`."""
