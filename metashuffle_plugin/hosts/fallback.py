"""What every adapter does with something that MetaShuffle cannot serve."""

import logging
from typing import NoReturn

from metashuffle_kernels import settings

logger = logging.getLogger(__name__)


class UnsupportedError(ValueError):
    """MetaShuffle was selected for something that it cannot serve."""


def refuse(subject: str, reason: str) -> NoReturn:
    """Stop start-up over something that cannot be left to the engine."""
    raise UnsupportedError(
        f"MetaShuffle cannot serve {subject}: {reason}. Select another MoE backend."
    )


def refuse_or_fall_back(subject: str, reason: str, *, engine: str) -> None:
    """Stop start-up, or return if the user asked to leave such cases to the engine.

    Args:
        subject: what cannot be served, such as a layer's name.
        reason: the cause, and its own fix if there is one.
        engine: the host's name, as users know it.
    """
    reason = reason.rstrip(".")
    if not settings.fallback_to_engine():
        raise UnsupportedError(
            f"MetaShuffle cannot serve {subject}: {reason}. To leave it to {engine}, "
            "set METASHUFFLE_FALLBACK=engine or select another MoE backend."
        )
    logger.warning(
        "MetaShuffle leaves %s to %s (METASHUFFLE_FALLBACK=engine): %s.", subject, engine, reason
    )
