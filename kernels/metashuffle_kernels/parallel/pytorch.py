"""The steps around the experts, in plain PyTorch. `launches` has their twins, on kernels."""

import torch

from metashuffle_kernels.options import Routing
from metashuffle_kernels.providers.pytorch import quantize as quantize
from metashuffle_kernels.providers.pytorch import select_experts


def route(
    routing: Routing, experts: int, router: dict[str, torch.Tensor], padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Global int32 ids with -1 for a dropped route, and float32 weights, each [T, K].

    `router` has either "logits" and perhaps their correction "bias", or "ids" and "weights".
    """
    if "logits" in router:
        ids, weights = select_experts(router["logits"], routing, router.get("bias"))
    else:
        ids, weights = router["ids"], router["weights"]
    keep = (ids >= 0) & (ids < experts)
    if padding is not None:
        keep &= ~padding[:, None]
    return ids.where(keep, -1).int(), weights.float() * routing.scaling_factor


def add_up(
    parts: torch.Tensor,
    positions: torch.Tensor | None,
    ranks: int,
    shared: torch.Tensor | None,
    tokens: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """See `stages.add_up`."""
    total = parts.new_zeros((tokens, parts.shape[1]), dtype=torch.float32)
    for rank in range(ranks):
        if positions is None:
            total += parts[len(parts) // ranks * rank :][:tokens]
        else:
            sent = positions[rank] >= 0
            total[sent] += parts[positions[rank, sent]]
    return (total if shared is None else total + shared).to(dtype)
