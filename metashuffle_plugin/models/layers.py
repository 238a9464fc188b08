"""Match the patterns of a quantisation config against the names of each layer's experts."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any

from metashuffle_plugin.input_error import InputError
from metashuffle_plugin.models.values import as_size

_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_MAX_LAYERS = 1024


class Layer:
    """A layer's experts, under each name that a checkpoint may give them."""

    def __init__(self, index: int, block: str) -> None:
        ends = ("experts", "experts.0.down_proj", "experts.0.w2", "experts.down_proj")
        paths = [".".join(filter(None, (f"layers.{index}", block, end))) for end in ends]
        self._names = [root + path for root in _ROOTS for path in paths]
        # A plain pattern is a run of whole parts, so "gate" and "shared_experts" are other modules.
        self._runs = {
            ".".join(parts[start:stop])
            for parts in (name.split(".") for name in self._names)
            for start, stop in combinations(range(len(parts) + 1), 2)
        }

    def is_among(self, patterns: Iterable[str]) -> bool:
        """Patterns are names, wildcards, or regular expressions behind "re:"."""
        return any(map(self._matches, patterns))

    def _matches(self, pattern: str) -> bool:
        if pattern.startswith("re:"):
            try:
                return any(re.match(pattern[3:], name) for name in self._names)
            except (re.error, OverflowError, RecursionError) as error:
                cause = f"{pattern!r} is no regular expression ({error})"
                raise InputError(f"{cause}; correct the file") from None
        if "*" in pattern:
            return any(fnmatchcase(name, pattern) for name in self._names)
        return pattern.strip(".") in self._runs


def with_experts(config: dict[str, Any], block: str) -> list[Layer]:
    """A dense layer that the config does not mark in one of these ways counts as one of them."""
    count = min(as_size(config.get("num_hidden_layers") or 1, "num_hidden_layers"), _MAX_LAYERS)
    first = config.get("first_k_dense_replace")
    dense = set(range(min(first, count - 1))) if isinstance(first, int) else set()
    for key in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(kinds := config.get(key), list):
            dense |= {index for index, kind in enumerate(kinds) if kind in (0, "dense")}
    return [Layer(index, block) for index in sorted(set(range(count)) - dense) or [0]]
