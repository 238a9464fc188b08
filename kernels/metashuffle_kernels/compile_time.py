"""Fields of a kernel's tuple arguments that are known when it compiles."""

import hashlib
from functools import cache, lru_cache
from typing import Any

import triton.language as tl


@lru_cache(maxsize=None, typed=True)
def constants(*values: object) -> tuple[tl.constexpr, ...]:
    return tuple(map(tl.constexpr, values))


class _Link(int):
    function: Any


@cache
def linked(function: Any) -> tl.constexpr:
    """A jitted function as a field, which a kernel calls as `FIELD.value.function(...)`.

    Triton 3.6 writes constants to JSON for its compile hooks, which vLLM uses. So the field is a
    number: a hash of the source, since it goes into the key of Triton's cache.
    """
    source = getattr(function, "cache_key", "")  # an interpreted function has none, nor a cache
    link = _Link.from_bytes(hashlib.sha256(source.encode()).digest()[:7])
    link.function = function
    return tl.constexpr(link)
