"""How a layer routes its tokens and what its experts compute."""

from dataclasses import dataclass

from metashuffle_kernels.checks import check_choice, check_int, check_type
from metashuffle_kernels.limits import MAX_TOP_K

SCORINGS = ("softmax", "sigmoid")
ACTIVATIONS = ("silu",)


@dataclass(frozen=True)
class Routing:
    """How router logits become routes.

    Experts are picked on the logits, since scores saturate. Ties go to the lower id. A NaN logit
    ranks last and scores as minus infinity.

    Attributes:
        top_k: K, the number of experts for each token.
        scoring: "softmax" or "sigmoid", over all experts.
        renormalize: divide a token's K scores by their sum.
        weight_on_input: the score scales the expert's input, as in Llama 4, and not its output.
    """

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = False
    weight_on_input: bool = False

    def __post_init__(self) -> None:
        check_int("top_k", self.top_k, 1, MAX_TOP_K)
        check_choice("scoring", self.scoring, SCORINGS)
        check_type("renormalize", self.renormalize, bool)
        check_type("weight_on_input", self.weight_on_input, bool)


@dataclass(frozen=True)
class Activation:
    """What joins an expert's gate and up projections.

    Attributes:
        name: "silu" is SwiGLU, `silu(gate) * up`.
        limit: if given, `silu(min(gate, limit)) * clamp(up, -limit, limit)`.
    """

    name: str = "silu"
    limit: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        if self.limit is None:
            return
        if isinstance(self.limit, bool) or not isinstance(self.limit, (int, float)):
            raise TypeError(f"limit must be a number or None, got {self.limit!r}")
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, or None for no limit; got {self.limit}")


SWIGLU = Activation()
