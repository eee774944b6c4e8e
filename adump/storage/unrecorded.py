"""A dump's list of what its run did that was not recorded. It is kept in the dump's metadata."""

from collections.abc import Mapping, Sequence
from typing import Any

KEY = "unrecorded"
# The whole list is written again with each new entry, so it has to stay small.
MOST_ENTRIES = 32
LONGEST_ENTRY = 300
MORE = "and more besides"


def extended(entries: Sequence[str], what: str) -> list[str]:
    """`entries` with `what` at the end, unless it is there already or the list is full."""
    what = what[:LONGEST_ENTRY]
    if what in entries or len(entries) > MOST_ENTRIES:
        return list(entries)
    return [*entries, what if len(entries) < MOST_ENTRIES else MORE]


def read(metadata: Mapping[str, Any]) -> list[str]:
    """The entries of a dump. A malformed list still counts as something unrecorded."""
    found = metadata.get(KEY, ())
    if not isinstance(found, list | tuple) or not all(isinstance(what, str) for what in found):
        return ["its list of what was not recorded cannot be read"]
    return [what[:LONGEST_ENTRY] for what in found]
