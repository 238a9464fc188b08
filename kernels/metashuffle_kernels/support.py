"""Whether a layer can be served and if not why, answered before its weights exist."""

import torch

from metashuffle_kernels import formats, providers
from metashuffle_kernels.checks import check_choice, check_int
from metashuffle_kernels.limits import MAX_EXPERTS
from metashuffle_kernels.options import Activation, Routing
from metashuffle_kernels.problem import Problem, Spec


def refusal(
    *,
    experts: int,
    top_k: int,
    hidden: int,
    width: int,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    device: torch.device | str,
    format: str | None = None,
    activation: Activation | str = "silu",
    limit: float | None = None,
    block_shape: tuple[int, int] | None = None,
    static_scales: bool = False,
    biased: bool = False,
    batch_invariant: bool = False,
) -> str | None:
    """Why no provider can serve this layer, or None if one can.

    `experts` counts all ranks. `limit` goes with an activation that is given by its name.
    """
    try:
        check_int("the number of experts", experts, 1, MAX_EXPERTS)
        check_int("top_k", top_k, 1, experts)
        kind = formats.find(format, weight_dtype)
        if weight_dtype == dtype and dtype not in kind.STORED:
            weight_dtype = kind.STORED[0]  # the host quantises them once they are loaded
        check_choice("the weights' dtype", weight_dtype, kind.STORED)
        if not isinstance(activation, Activation):
            activation = Activation(activation, limit)
        elif limit is not None:
            raise ValueError("limit goes with an activation's name; put it in the Activation")
        problem = Problem(
            Spec(Routing(top_k), dtype, activation, batch_invariant=batch_invariant),
            kind(weight_dtype, block_shape or (0, 0)),
            *(torch.device(device), experts, experts, hidden, width),
            static_input=static_scales,
            static_intermediate=static_scales,
            biased=biased,
        )
        providers.candidates(problem)
    except (TypeError, ValueError) as error:
        return str(error)
    return None
