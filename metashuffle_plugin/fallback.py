"""The error of a refusal, for programs that catch it."""

from metashuffle_plugin.hosts.fallback import UnsupportedError

__all__ = ["UnsupportedError"]
