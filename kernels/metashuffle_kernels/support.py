"""Whether a layer can be served and if not why, answered before its weights exist."""

import torch

from metashuffle_kernels import providers
from metashuffle_kernels.checks import check_int
from metashuffle_kernels.limits import MAX_EXPERTS
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.problem import Problem
from metashuffle_kernels.weights import check_block_shape


def refusal(
    *,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    device: torch.device | str,
    activation: str = "silu",
    limit: float | None = None,
    block_shape: tuple[int, int] | None = None,
    static_scales: bool = False,
    biased: bool = False,
    batch_invariant: bool = False,
) -> str | None:
    """Why no provider can serve this layer, or None if one can. `experts` counts all ranks."""
    try:
        check_int("the number of experts", experts, 1, MAX_EXPERTS)
        check_int("top_k", top_k, 1, experts)
        if block_shape is not None:
            check_block_shape(block_shape)
        problem = Problem(
            experts=experts,
            global_experts=experts,
            hidden=hidden,
            width=width,
            dtype=dtype,
            weight_dtype=weight_dtype,
            device=torch.device(device),
            routing=Routing(top_k),
            activation=Activation(activation, limit),
            scale_block=block_shape or (0, 0),
            static_input=static_scales,
            static_intermediate=static_scales,
            biased=biased,
            batch_invariant=batch_invariant,
        )
        providers.candidates(problem, None)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
