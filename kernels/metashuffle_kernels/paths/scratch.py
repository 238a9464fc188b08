"""The scratch memory of a call: pieces of its workspace, or else tensors of their own."""

from math import prod

import torch

from metashuffle_kernels.limits import SCALED_RANGE
from metashuffle_kernels.sizes import cdiv
from metashuffle_kernels.stages.operands import Rows, as_rows
from metashuffle_kernels.stages.route.shuffle import Routes
from metashuffle_kernels.tuning.choice import Shuffling

_ALIGNMENT = 128


class Scratch:
    def __init__(self, device: torch.device, workspace: torch.Tensor | None = None) -> None:
        self._device, self.taken = device, 0
        self._workspace = None if workspace is None else workspace.view(-1).view(torch.uint8)

    def take(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        first, size = self.taken, prod(shape) * dtype.itemsize
        self.taken += cdiv(size, _ALIGNMENT) * _ALIGNMENT
        if self._workspace is None:
            return torch.empty(shape, dtype=dtype, device=self._device)
        return self._workspace[first : first + size].view(dtype).view(shape)

    def rows(self, count: int, columns: int, dtype: torch.dtype, group: int = 0) -> Rows:
        """In a narrow dtype they have a scale for each `group` columns, or for all."""
        data = self.take(count, columns, dtype=dtype)
        if dtype not in SCALED_RANGE:
            return as_rows(data)
        scale = self.take(count, cdiv(columns, group or columns), dtype=torch.float32)
        return as_rows(data, scale, group)

    def routes(self, tokens: int, top_k: int) -> Routes:
        return Routes(self.take(tokens, top_k), self.take(tokens, top_k, dtype=torch.float32))

    def counts(self, tokens: int, how: Shuffling) -> torch.Tensor:
        return self.take(cdiv(tokens, how.tokens) + 1, how.bins)
