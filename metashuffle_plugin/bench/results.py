"""What a run records, and its JSON file."""

import json
import statistics
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from metashuffle_plugin.bench.precisions import A8
from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.json_file import read_json

OURS = "metashuffle"
# Our layer in its batch-invariant mode.
INVARIANT = "batch-invariant"
# The layers that MetaShuffling replaces. They are shown, but are not candidates for the best peer.
BASELINES = ("padding", "slicing")
# The other ways to shuffle indices, in Meta's suite.
SHUFFLERS = ("pytorch", "fbgemm")

# The bounds are far from any measurement, and keep every ratio of two numbers finite.
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Amount = Annotated[float, Meta(ge=0, le=1e40)]
_Time = Annotated[float, Meta(ge=1e-6, le=1e40)]
Rate = Literal["read_tbps", "bf16_tflops", "fp8_tflops"]


class _Record(Struct, forbid_unknown_fields=True):
    """A part of the file. `Results.load` holds each field to its annotation."""


class SavedCase(_Record, omit_defaults=True):
    """A case that ran, and the provider that served it."""

    name: str
    precision: str
    experts: _Count
    top_k: _Count
    hidden: _Count
    width: _Count
    activation: str
    ep: _Count = 1
    provider: str | None = None


class Outcome(_Record):
    """One layer in one cell. Only an "ok" outcome has a time."""

    status: Literal["ok", "wrong", "failed", "skipped"]
    reason: str = ""
    us: _Time | None = None
    error: _Amount | None = None
    peak_bytes: _Count | None = None


class Cell(_Record):
    """One problem at one size. `target_us` is the `published` figure, scaled to this card."""

    case: str
    tokens: _Count
    outcomes: dict[str, Outcome]
    flops: _Count = 0
    bytes: _Count = 0
    floor_us: _Amount | None = None
    published: str = ""
    target_us: _Time | None = None

    def us(self, name: str) -> float | None:
        return self.outcomes[name].us if name in self.outcomes else None

    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        names = self.outcomes.keys() - {OURS, INVARIANT, *BASELINES}
        peers = [us for name in names if (us := self.us(name))]
        ours = self.us(OURS)
        return min(peers) / ours if peers and ours else None


class Results(_Record):
    suite: Literal["layer", "meta"]
    command: str
    card: str
    versions: dict[str, str]
    rates: dict[Rate, _Amount]
    method: str
    notes: list[str] = field(default_factory=list)
    cases: list[SavedCase] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    finished: bool = False

    def timed_layers(self) -> list[str]:
        """The layers that were tried in at least one cell, in the order in which they ran."""
        outcomes = [item for cell in self.cells for item in cell.outcomes.items()]
        tried = {name for name, outcome in outcomes if outcome.status != "skipped"}
        return [name for name in dict(outcomes) if name in tried]

    def speedups(self, a8: bool = False) -> dict[int, list[float]]:
        """By token count, one for each case in which we and a peer both have a time.

        The cases with FP8 activations on 4-bit weights are counted apart, under `a8`.
        """
        found: dict[int, list[float]] = {}
        for cell in self.cells:
            if cell.case.endswith(A8) == a8 and (speedup := cell.speedup()):
                found.setdefault(cell.tokens, []).append(speedup)
        return dict(sorted(found.items()))

    def mean_speedups(self, a8: bool = False) -> dict[int, float]:
        return {tokens: statistics.geometric_mean(v) for tokens, v in self.speedups(a8).items()}

    def our_failures(self) -> list[Cell]:
        return [
            cell
            for cell in self.cells
            if not all(cell.us(name) for name in cell.outcomes.keys() & {OURS, INVARIANT})
        ]

    def to_json(self) -> bytes:
        return (json.dumps(msgspec.to_builtins(self), indent=1, allow_nan=False) + "\n").encode()

    @classmethod
    def load(cls, path: Path) -> "Results":
        saved = read_json(path)
        try:
            results = msgspec.convert(saved, cls)
            results._check_cells()
        except (msgspec.ValidationError, ValueError) as error:
            fix = "pass a file as bench wrote it"
            raise InputError(f"{path} holds no valid results ({error}); {fix}") from None
        return results

    def _check_cells(self) -> None:
        """What the annotations cannot say: how the cells and outcomes agree with each other."""
        if not self.cells:
            raise ValueError("it has no cells")
        layers = {name for cell in self.cells for name in cell.outcomes}
        seen = set()
        for cell in self.cells:
            place = f"{cell.case} at T={cell.tokens}"
            expected = layers if self.suite == "layer" else () if cell.target_us else SHUFFLERS
            if missing := {OURS, *expected} - cell.outcomes.keys():
                raise ValueError(f"{place} lacks {', '.join(sorted(missing))}")
            if any((o.status == "ok") == (o.us is None) for o in cell.outcomes.values()):
                raise ValueError(f"in {place}, a time and its status disagree")
            if place in seen:
                raise ValueError(f"{place} is there twice")
            seen.add(place)
