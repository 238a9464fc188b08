"""What we know of the fields of a host's configs, so that none of them is ignored by accident."""

import logging
from typing import Any

import torch

logger = logging.getLogger(__name__)

_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()


class Fields:
    """Every field of one of a host's classes. Names are separated by white space.

    Args:
        handled: the adapter honours them, or refuses what it cannot.
        idle: they do not bear on what we must compute.
        required: the only value that we implement, for each of the rest.
    """

    def __init__(self, *, handled: str = "", idle: str = "", **required: object) -> None:
        self._free = {*handled.split(), *idle.split()}
        self._required = required

    def cover(self, config: object) -> bool:
        """Whether we know every field of a config, or of its class. Warns if we do not."""
        unknown = sorted(names(config) - self._free - self._required.keys())
        for name in unknown:
            logger.warning(
                "MetaShuffle does not know %s.%s, and so leaves the routing to the engine.",
                (config if isinstance(config, type) else type(config)).__name__,
                name,
            )
        return not unknown

    def refusal(self, config: object) -> str | None:
        """Why `config` asks for more than we compute. An unknown field may keep its default."""
        for name in sorted(names(config) - self._free):
            harmless = self._required.get(name, getattr(type(config), name, None))
            if not _same(getattr(config, name), harmless):
                return f"{type(config).__name__}.{name} is set, and that is not supported"
        return None


def names(config: object) -> set[str]:
    """The fields of a dataclass or a struct, and an instance's own attributes."""
    own = {} if isinstance(config, type) else getattr(config, "__dict__", {})
    declared = (getattr(config, kind, ()) for kind in ("__dataclass_fields__", "__struct_fields__"))
    registered = (own.get(kind, ()) for kind in ("_parameters", "_buffers", "_modules"))
    return set().union(own.keys() - _OF_EVERY_MODULE, *declared, *registered)


def has_values(config: object, **values: object) -> bool:
    return all(_same(getattr(config, name), value) for name, value in values.items())


def _same(a: Any, b: Any) -> bool:
    return a is b or (not any(isinstance(value, torch.Tensor) for value in (a, b)) and a == b)
