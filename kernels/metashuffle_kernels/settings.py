"""The environment variables that the package reads. A bad value raises ValueError."""

import os

from metashuffle_kernels.checks import check_choice

PROVIDERS = ("triton", "triton-portable", "fbgemm", "torch")


def forced_provider() -> str | None:
    """METASHUFFLE_PROVIDER: the provider of every layer that does not name one."""
    return _read("METASHUFFLE_PROVIDER", PROVIDERS)


def fallback_to_engine() -> bool:
    """METASHUFFLE_FALLBACK=engine: leave a layer that we cannot serve to the engine."""
    return _read("METASHUFFLE_FALLBACK", ("engine",)) is not None


def _read(name: str, choices: tuple[str, ...]) -> str | None:
    value = os.environ.get(name, "").strip().lower()
    if not value:
        return None
    check_choice(name, value, choices)
    return value
