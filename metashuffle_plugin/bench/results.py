"""What a run records, and its JSON file."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from metashuffle_plugin.input_error import InputError

OURS = "metashuffle"
# Our layer in its batch-invariant mode.
INVARIANT = "batch-invariant"
# The layers that MetaShuffling replaces. They are shown, but are not candidates for the best peer.
BASELINES = ("padding", "slicing")


@dataclass
class Outcome:
    """One layer in one cell. Only an "ok" outcome has a time."""

    status: Literal["ok", "wrong", "failed", "skipped"]
    reason: str = ""
    us: float | None = None
    error: float | None = None
    peak_bytes: int | None = None


@dataclass
class Cell:
    """One problem at one size. `target_us` is the `published` figure, scaled to this card."""

    case: str
    tokens: int
    outcomes: dict[str, Outcome]
    flops: int = 0
    bytes: int = 0
    floor_us: float | None = None
    published: str = ""
    target_us: float | None = None

    def us(self, name: str) -> float | None:
        return self.outcomes[name].us if name in self.outcomes else None

    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        names = self.outcomes.keys() - {OURS, INVARIANT, *BASELINES}
        peers = [us for name in names if (us := self.us(name))]
        ours = self.us(OURS)
        return min(peers) / ours if peers and ours else None


@dataclass
class Results:
    suite: str
    command: str
    card: str
    versions: dict[str, str]
    rates: dict[str, float]
    method: str
    notes: list[str] = field(default_factory=list)
    cases: list[dict[str, Any]] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)
    finished: bool = False

    def timed_layers(self) -> list[str]:
        """The layers that were tried in at least one cell, in the order in which they ran."""
        outcomes = [item for cell in self.cells for item in cell.outcomes.items()]
        tried = {name for name, outcome in outcomes if outcome.status != "skipped"}
        return [name for name in dict(outcomes) if name in tried]

    def speedups(self) -> dict[int, list[float]]:
        """By token count, one for each case in which we and a peer both have a time."""
        found: dict[int, list[float]] = {}
        for cell in self.cells:
            if speedup := cell.speedup():
                found.setdefault(cell.tokens, []).append(speedup)
        return dict(sorted(found.items()))

    def mean_speedups(self) -> dict[int, float]:
        return {tokens: statistics.geometric_mean(v) for tokens, v in self.speedups().items()}

    def our_failures(self) -> list[Cell]:
        return [
            cell
            for cell in self.cells
            if not all(cell.us(name) for name in cell.outcomes.keys() & {OURS, INVARIANT})
        ]

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a run that is killed leaves valid JSON."""
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(asdict(self), indent=1, allow_nan=False) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            for cell in saved["cells"]:
                cell["outcomes"] = {name: Outcome(**o) for name, o in cell["outcomes"].items()}
            return cls(**saved | {"cells": [Cell(**cell) for cell in saved["cells"]]})
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} holds no results; pass a file that bench wrote") from None
