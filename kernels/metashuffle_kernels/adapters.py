"""LoRA adapters on the routed experts, and their checks."""

from typing import NamedTuple

import torch

from metashuffle_kernels.checks import check_dense_rows, check_int, check_tensor, check_type
from metashuffle_kernels.limits import MAX_LORA_RANK

Factors = tuple[torch.Tensor, ...]  # one for each part of a projection, the gate first


class Adapters(NamedTuple):
    """S slots of rank R, read in place on every call. A slot adds B @ A to each projection.

    Factors have the layer's dtype, and any strides but for 1 in the last dimension. One that all
    experts share has 1 for E. Pad a lower rank with zeros, and fold any scaling into B.

    Attributes:
        up_a, gate_a: [S, E, R, D]. Weights without a gate take no `gate_a` or `gate_b`.
        up_b, gate_b: [S, E, F, R].
        down_a, down_b: [S, E, R, F] and [S, E, D, R].
        enabled: [S] int32. The tokens of a slot with 0 get no adapter.
    """

    up_a: torch.Tensor
    up_b: torch.Tensor
    down_a: torch.Tensor
    down_b: torch.Tensor
    gate_a: torch.Tensor | None = None
    gate_b: torch.Tensor | None = None
    enabled: torch.Tensor | None = None


def factors(adapters: Adapters, projection: str) -> tuple[Factors, Factors]:
    """The A and the B of "w13" or "w2"."""
    if projection == "w2":
        return (adapters.down_a,), (adapters.down_b,)
    if adapters.gate_a is None or adapters.gate_b is None:
        return (adapters.up_a,), (adapters.up_b,)
    return (adapters.gate_a, adapters.up_a), (adapters.gate_b, adapters.up_b)


def check_adapters(
    adapters: Adapters,
    sizes: tuple[int, int, int],
    gated: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """`sizes` are the weights' E, D and F."""
    check_type("adapters", adapters, Adapters)
    check_tensor("adapters.up_a", adapters.up_a, ("S", "E", "R", "D"), None)
    (slots, _, rank, _), (experts, hidden, width) = adapters.up_a.shape, sizes
    check_int("the adapters' rank", rank, 1, MAX_LORA_RANK)
    if slots == 0:
        raise ValueError("adapters must have a slot; pass adapters=None for none")
    if (adapters.gate_a is not None, adapters.gate_b is not None) != (gated, gated):
        wanted = "both gate_a and gate_b" if gated else "neither gate_a nor gate_b"
        raise ValueError(f"weights with gated={gated} need adapters with {wanted}")
    shapes = {"up_a": (rank, hidden), "up_b": (width, rank)}
    shapes |= {"gate_a": (rank, hidden), "gate_b": (width, rank)} if gated else {}
    for name, shape in (shapes | {"down_a": (rank, width), "down_b": (hidden, rank)}).items():
        factor, name = getattr(adapters, name), f"adapters.{name}"
        check_tensor(name, factor, (slots, "E", *shape), (dtype,), device)
        if factor.shape[1] not in (experts, 1):
            raise ValueError(
                f"{name} must have this rank's {experts} experts, or 1 for all; "
                f"got shape {list(factor.shape)}"
            )
        check_dense_rows(name, factor)
    if adapters.enabled is not None:
        check_tensor("adapters.enabled", adapters.enabled, (slots,), (torch.int32,), device)
        check_dense_rows("adapters.enabled", adapters.enabled)
