"""What an adapter serves. It needs no engine, so that `metashuffle check` can ask it too."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Scheme(NamedTuple):
    """How experts are quantised, if at all. The kernels judge how many values share a scale."""

    weights: str | None = None  # A type and its bits: "float8", which is e4m3, "float4", "int4", …
    activations: str | None = None  # Named alike.
    scales: str = "float"  # Of 16 or 32 bits. Or "e8m0" as in MX, or "e4m3" as in NVFP4.
    symmetric: bool = True
    act_order: bool = False  # Whether a group's weights are scattered over their row, as in GPTQ.


PLAIN, FP8 = Scheme(), Scheme("float8", "float8")


class Format(NamedTuple):
    name: str  # In `metashuffle_kernels.formats`.
    schemes: tuple[Scheme, ...]
    quantizations: tuple[str | None, ...]  # The values of `--quantization` that lead to it.
    weights: Callable[..., Any]  # Makes `ms.ExpertWeights` of a loaded layer.
    loader: Any  # How the engine's loader is met. Each adapter's table says what it is.


class Table(NamedTuple):
    formats: dict[str, Format]  # By the name that users know.
    activations: dict[str, str]  # The engine's names, and those of the kernels.

    def find(self, scheme: Scheme) -> Format | None:
        return next((entry for entry in self.formats.values() if scheme in entry.schemes), None)

    def activation_refusal(self, name: str) -> str | None:
        if name in self.activations:
            return None
        return f"its activation is {name}, and those supported are {', '.join(self.activations)}"
