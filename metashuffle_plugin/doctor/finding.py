"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

from metashuffle_plugin.plain_text import printable


@dataclass(frozen=True)
class Finding:
    """What is "absent" is optional. A "problem" stops something that is installed from working."""

    name: str
    status: Literal["ok", "absent", "problem"]
    detail: str
    fix: str | None = None

    def __str__(self) -> str:
        line = f"{self.status:<8} {self.name:<25} {printable(self.detail)}"
        return line if self.fix is None else f"{line}\n{'':<34} fix: {printable(self.fix)}"
