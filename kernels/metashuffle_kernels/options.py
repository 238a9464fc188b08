"""How a layer routes its tokens and what its experts compute."""

import math
from dataclasses import KW_ONLY, dataclass

from metashuffle_kernels.checks import check_choice, check_int, check_type
from metashuffle_kernels.limits import MAX_GROUPS, MAX_TOP_K

SCORINGS = ("softmax", "sigmoid", "sqrtsoftplus")
# The options that each activation takes.
_OPTIONS = {
    "silu": ("limit", "alpha", "beta"),
    "gelu": ("limit",),
    "gelu_tanh": ("limit",),
    "relu2": (),
    "swiglustep": ("limit",),
    "situ": ("gate_cap", "up_cap"),
}
_REQUIRED = {"swiglustep": "limit", "situ": "gate_cap"}
ACTIVATIONS = tuple(_OPTIONS)


@dataclass(frozen=True)
class Routing:
    """How router logits become routes.

    Experts are picked on the logits, since scores saturate; or on score + bias, if the layer has a
    correction bias. Ties go to the lower id. A NaN logit ranks last and scores as minus infinity.

    Attributes:
        top_k: K, the number of experts for each token.
        scoring: "softmax" over all experts, "sigmoid", or "sqrtsoftplus", `sqrt(softplus(logit))`.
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
        _check_finite("scaling_factor", self.scaling_factor)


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
            GeGLU. "relu2" is `relu(up) ** 2`, for weights without a gate. "swiglustep" is Step's
            `min(silu(gate), limit) * clamp(up, -limit, limit)`. "situ" is Kimi-K3's
            `cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap)`.
        limit: if given, SwiGLU and GeGLU act on `min(gate, limit)` and `clamp(up, -limit, limit)`.
        alpha, beta: "silu" is `gate * sigmoid(alpha * gate) * (up + beta)`, after the limit.
        gate_cap, up_cap: `cap(x, c)` is `c * tanh(x / c)`. Without `up_cap`, up stays as it is.
    """

    name: str = "silu"
    limit: float | None = None
    _: KW_ONLY
    alpha: float = 1.0
    beta: float = 0.0
    gate_cap: float | None = None
    up_cap: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        if self.limit is not None:
            _check_positive("limit", self.limit)
            if not self.gated:
                raise ValueError(f"limit goes with a gate, and {self.name!r} has no gate")
        _check_finite("beta", self.beta)
        caps = [name for name in ("gate_cap", "up_cap") if getattr(self, name) is not None]
        for name in ("alpha", *caps):
            _check_positive(name, getattr(self, name))
            _check_finite(name, getattr(self, name))

        unset = {"limit": None, "alpha": 1, "beta": 0, "gate_cap": None, "up_cap": None}
        for name, default in unset.items():
            given = getattr(self, name) != default
            if given and name not in _OPTIONS[self.name]:
                takes = ", ".join(_OPTIONS[self.name]) or "no options"
                raise ValueError(f"{name} does not go with {self.name!r}, which takes {takes}")
            if not given and name == _REQUIRED.get(self.name):
                raise ValueError(f"the activation {self.name!r} needs a {name}")

    @property
    def gated(self) -> bool:
        return self.name != "relu2"


def _check_number(name: str, value: float) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, got {value!r}")


def _check_positive(name: str, value: float) -> None:
    _check_number(name, value)
    if not value > 0:
        raise ValueError(f"{name} must be positive, got {value}")


def _check_finite(name: str, value: float) -> None:
    _check_number(name, value)
    if not -math.inf < value < math.inf:  # torch 2.11 cannot trace math.isfinite
        raise ValueError(f"{name} must be finite, got {value}")


SWIGLU = Activation()
