"""Launch choices that a test or a benchmark dictates, as in "path=pipelined,up.stages=3"."""

from typing import Any, TypeVar

from metashuffle_kernels.checks import check_choice
from metashuffle_kernels.tuning.choice import Slicing, Tiling

PATHS = ("few_tokens", "grouped", "pipelined", "packed")
_FIELDS = dict.fromkeys(Tiling._fields + Slicing._fields)
_KEYS = (
    "path",
    "block_m",
    "spread",
    "fp8",
    "relay",
    "scouted_mib",
    "held_mib",
    *(f"{g}.{name}" for g in ("up", "down") for name in _FIELDS),
)

Record = TypeVar("Record", Tiling, Slicing)


class Force:
    def __init__(self, text: str) -> None:
        self._left: dict[str, Any] = {}
        for key, _, value in (item.partition("=") for item in text.split(",") if item):
            check_choice("a forced choice", key, _KEYS)
            if key == "path":
                check_choice("the forced path", value, PATHS)
            elif not value.isdecimal():
                raise ValueError(f"the forced {key} must be a whole number, got {value!r}")
            self._left[key] = value if key == "path" else int(value)

    def take(self, key: str, chosen: Any) -> Any:
        return type(chosen)(self._left.pop(key, chosen))

    def apply(self, gemm: str, chosen: Record) -> Record:
        return type(chosen)(*(self.take(f"{gemm}.{k}", v) for k, v in chosen._asdict().items()))

    def check_used(self, path: str) -> None:
        if self._left:
            raise ValueError(f"path {path} has no {', '.join(self._left)}; force the path too")
