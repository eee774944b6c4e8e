"""The recorded writes to a program's buffers, and which of them a read sees."""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.memory import Footprint

# The cells, of 4 bytes each, in all the maps of buffers that were written in pieces.
_MOST_CELLS = 1 << 25
_UNWRITTEN = -1
_version = attrgetter("version")


class Write(NamedTuple):
    version: int
    footprint: Footprint
    use: Use
    content: object


class Seen(NamedTuple):
    writes: list[Write]  # the newest first
    whole: bool  # they wrote every byte that was read


def covers(outer: Footprint, inner: Footprint) -> bool:
    """Whether `outer` is sure to hold every byte of `inner`."""
    if outer == inner:
        return True
    (start, stop), (first, end) = outer.span, inner.span
    return start <= first and end <= stop and outer.dense


@dataclass(slots=True)
class _Buffer:
    writes: list[Write] = field(default_factory=list)  # by version
    versions: list[int] = field(default_factory=list)  # those recorded, each once
    unit: int = 0  # every write covers whole multiples of so many bytes
    size: int = 0


@dataclass(slots=True)
class _Map:
    """For each `unit` bytes of a buffer, which of its first `applied` writes came last."""

    cells: Array
    unit: int
    applied: int


class History:
    """Takes writes and answers reads in any order, and fastest in the order of the run."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = defaultdict(_Buffer)
        self._maps: dict[int, _Map] = {}  # the least recently used first

    def add(self, number: int, write: Write) -> None:
        buffer = self._buffers[number]
        at = bisect.bisect_right(buffer.writes, write.version, key=_version)
        if not at or buffer.writes[at - 1].version != write.version:
            bisect.insort(buffer.versions, write.version)
        buffer.writes.insert(at, write)
        buffer.unit = math.gcd(buffer.unit, write.footprint.unit)
        buffer.size = max(buffer.size, write.footprint.span[1])
        if number in self._maps and self._maps[number].applied > at:
            del self._maps[number]

    def has_gap(self, number: int, after: int, version: int) -> bool:
        """Whether a write that came after one version, and up to another, was not recorded."""
        versions = self._buffers[number].versions if number in self._buffers else []
        recorded = bisect.bisect_right(versions, version) - bisect.bisect_right(versions, after)
        return recorded < version - after

    def seen(self, number: int, version: int, read: Footprint) -> Seen:
        """The writes whose bytes a read of this version finds, since none overwrote them."""
        buffer = self._buffers.get(number)
        count = bisect.bisect_right(buffer.writes, version, key=_version) if buffer else 0
        if not buffer or not count:
            return Seen([], False)
        if covers(buffer.writes[count - 1].footprint, read):
            return Seen([buffer.writes[count - 1]], True)
        owners = self._map(number, count, read)
        if owners is None:
            return _seen_by_span(buffer.writes[:count], read)
        last = np.unique(read.cells(owners.cells, owners.unit)).tolist()[::-1]
        return Seen([buffer.writes[at] for at in last if at != _UNWRITTEN], last[-1] != _UNWRITTEN)

    def _map(self, number: int, count: int, read: Footprint) -> _Map | None:
        """A buffer's map after `count` writes, or None if that would be too large."""
        buffer, found = self._buffers[number], self._maps.pop(number, None)
        unit = math.gcd(buffer.unit, read.unit, found.unit if found else 0)
        needed = -(-max(buffer.size, read.span[1]) // unit)
        if needed > _MOST_CELLS:
            return None
        if not found or found.unit != unit or found.applied > count or len(found.cells) < needed:
            # Room to spare, or a buffer that fills from its start would be mapped at every write.
            size = min(2 * needed, _MOST_CELLS) if found else needed
            while size + sum(len(other.cells) for other in self._maps.values()) > _MOST_CELLS:
                del self._maps[next(iter(self._maps))]
            found = _Map(np.full(size, _UNWRITTEN, np.int32), unit, 0)
        everything = Footprint(0, (buffer.size,), (1,), 1)
        first = max(count - 1, found.applied)
        while first > found.applied and not covers(buffer.writes[first].footprint, everything):
            first -= 1
        for at in range(first, count):
            buffer.writes[at].footprint.cells(found.cells, unit)[...] = at
        found.applied = count
        self._maps[number] = found
        return found


def _seen_by_span(writes: list[Write], read: Footprint) -> Seen:
    """As `History.seen`, but it may name a write that only lies between the read's elements."""
    found, (start, stop) = [], read.span
    for write in reversed(writes):
        first, end = write.footprint.span
        if first < stop and start < end:
            found.append(write)
            if covers(write.footprint, read):
                return Seen(found, True)
    return Seen(found, False)
