"""Wrap a host's function, in every process of those who have installed us, selected or not."""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from metashuffle_plugin.hosts.engines import NAME

logger = logging.getLogger(__name__)


def guard(
    module_name: str, path: str, wrap: Callable[[Any], Any], *, engine: str, fix: str
) -> None:
    """Replace `path` in a module by `wrap(original)`, as soon as the host has imported that module.

    Never raises. A failure is explained to those who asked for us, and to no one else.
    """

    @wrapt.when_imported(module_name)
    def install(module: ModuleType) -> None:
        *parents, attribute = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            original = getattr(owner, attribute)
            setattr(owner, attribute, functools.wraps(original)(wrap(original)))
        except Exception as error:
            asked = any(argument.lower().split("=")[-1] == NAME for argument in sys.argv[1:])
            level = logging.ERROR if asked else logging.DEBUG
            logger.log(level, "MetaShuffle cannot attach to %s (%s): %s.", engine, error, fix)
