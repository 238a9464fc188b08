"""Wrap a host's function, in every process of those who have installed us, selected or not."""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from metashuffle_plugin.hosts.engines import NAME, Engine

logger = logging.getLogger(__name__)


def guard(engine: Engine, module_name: str, path: str, hook: Callable[..., Any]) -> None:
    """Send the calls of `path` in a module to `hook(original, ...)`, once the host has imported it.

    Never raises. A failure is explained to those who asked for us, and to no one else.
    """

    @wrapt.when_imported(module_name)
    def install(module: ModuleType) -> None:
        *parents, attribute = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            original = getattr(owner, attribute)
            guarded = functools.wraps(original)(lambda *args, **kw: hook(original, *args, **kw))
            setattr(owner, attribute, guarded)
        except Exception as error:
            asked = any(argument.lower().split("=")[-1] == NAME for argument in sys.argv[1:])
            level = logging.ERROR if asked else logging.DEBUG
            message = "MetaShuffle cannot attach to %s (%s): %s."
            logger.log(level, message, engine.name, error, engine.install_fix)
