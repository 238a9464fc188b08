"""Tables by the size of a call, which must stay bounded however many sizes a server sees."""

from collections.abc import Hashable
from typing import TypeVar

Entry = TypeVar("Entry")

MOST_ENTRIES = 1024


def remember(table: dict[Hashable, Entry], key: Hashable, entry: Entry) -> None:
    """A full table starts over, which is safe among threads and costs a lookup nothing."""
    if len(table) >= MOST_ENTRIES:
        table.clear()
    table[key] = entry
