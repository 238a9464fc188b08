"""How a layer routes its tokens and what its experts compute."""

import math
from dataclasses import KW_ONLY, dataclass

from metashuffle_kernels.checks import check_choice, check_int, check_type
from metashuffle_kernels.limits import MAX_GROUPS, MAX_TOP_K

SCORINGS = ("softmax", "sigmoid")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")


@dataclass(frozen=True)
class Routing:
    """How router logits become routes.

    Experts are picked on the logits, since scores saturate; or on score + bias, if the layer has a
    correction bias. Ties go to the lower id. A NaN logit ranks last and scores as minus infinity.

    Attributes:
        top_k: K, the number of experts for each token.
        scoring: "softmax" or "sigmoid", over all experts.
        renormalize: divide a token's K scores by their sum.
        weight_on_input: the score scales the expert's input, as in Llama 4, and not its output.
        groups, top_groups: the experts form `groups` equal runs, and a token picks within its best
            `top_groups`. A group ranks by its best logit, or with a correction bias by the sum of
            its two best score + bias.
        scaling_factor: multiplies every routing weight, last of all.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = False
    weight_on_input: bool = False
    _: KW_ONLY
    groups: int = 1
    top_groups: int = 1
    scaling_factor: float = 1.0

    def __post_init__(self) -> None:
        check_int("top_k", self.top_k, 1, MAX_TOP_K)
        check_choice("scoring", self.scoring, SCORINGS)
        check_type("renormalize", self.renormalize, bool)
        check_type("weight_on_input", self.weight_on_input, bool)
        check_int("groups", self.groups, 1, MAX_GROUPS)
        check_int("top_groups", self.top_groups, 1, self.groups)
        _check_positive("scaling_factor", self.scaling_factor)
        if self.scaling_factor == math.inf:  # torch 2.11 cannot trace math.isinf
            raise ValueError("scaling_factor must be finite, got inf")


def check_routing(routing: Routing, experts: int, biased: bool) -> None:
    """Whether the rule can pick among this many experts."""
    size = experts // routing.groups
    if experts % routing.groups:
        raise ValueError(f"groups must divide the {experts} experts, got {routing.groups}")
    if biased and size == 1 and routing.top_groups < routing.groups:
        raise ValueError(f"with a correction_bias, groups must be at most {experts // 2}")
    check_int("top_k", routing.top_k, 1, size * routing.top_groups)


@dataclass(frozen=True)
class Activation:
    """The function between an expert's two projections.

    Attributes:
        name: "silu" is SwiGLU, `silu(gate) * up`. "gelu" and its approximation "gelu_tanh" are
            GeGLU. "relu2" is `relu(up) ** 2`, for weights without a gate.
        limit: if given, `silu(min(gate, limit)) * clamp(up, -limit, limit)`.
    """

    name: str = "silu"
    limit: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        if self.limit is None:
            return
        _check_positive("limit", self.limit)
        if not self.gated:
            raise ValueError(f"limit goes with a gated activation, and {self.name!r} has no gate")

    @property
    def gated(self) -> bool:
        return self.name != "relu2"


def _check_positive(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not value > 0:
        raise ValueError(f"{name} must be positive, got {value}")


SWIGLU = Activation()
