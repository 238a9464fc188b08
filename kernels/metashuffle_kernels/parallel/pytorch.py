"""The steps around the experts, in plain PyTorch. `launches` has their twins, on kernels."""

import torch

from metashuffle_kernels.providers.pytorch import route as route
from metashuffle_kernels.reference import quantize as quantize


def add_up(
    parts: torch.Tensor,
    positions: torch.Tensor | None,
    ranks: int,
    shared: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """See `stages.rows.add_up`."""
    total = torch.zeros_like(out, dtype=torch.float32)
    for rank in range(ranks):
        if positions is None:
            total += parts[len(parts) // ranks * rank :][: len(out)]
        else:
            sent = positions[rank] >= 0
            total[sent] += parts[positions[rank, sent]]
    out.copy_(total if shared is None else total + shared)
