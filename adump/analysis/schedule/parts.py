"""A dump as the parts that tasks work on: one for each rank and child process."""

import contextlib
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from adump.model.dump import Dump
from adump.model.summary import Summary
from adump.readers import open_dump

_MOST_OPEN = 8


class DumpHandle:
    """An open dump. Sent to another process, it opens the same files there when first used."""

    def __init__(self, dump: Dump) -> None:
        self._dump: Dump | None = dump
        self._identity = uuid.uuid4()
        self.path, self.options = dump.path.absolute(), dump.options

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dump": None}

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DumpHandle) and self._identity == other._identity

    @property
    def dump(self) -> Dump:
        return self._dump or _opened(self)

    def reopened(self) -> contextlib.AbstractContextManager[Dump]:
        """Open the dump again, for use after the diff has closed it."""
        if self.options:
            return open_dump(self.path, **self.options)
        return contextlib.nullcontext(self.dump)


@lru_cache(_MOST_OPEN)  # a dump that drops out closes its file once no task is using it
def _opened(handle: DumpHandle) -> Dump:
    return open_dump(handle.path, **handle.options)


@dataclass(frozen=True)
class RankPart:
    """One rank's operators. `offset` turns an index in its dump into one in the whole run."""

    source: DumpHandle
    rank: int | None
    indices: Sequence[int]
    offset: int = 0
    process: int = 0  # 0 for the rank's main process, and from 1 for its others

    def holds(self, index: int) -> bool:
        return index - self.offset in self.indices

    def summaries(self) -> Iterator[Summary]:
        dump = self.source.dump
        if len(self.indices) == len(dump.ops):
            return dump.summaries()
        return (Summary.of(dump.ops[index]) for index in self.indices)


def rank_parts(dump: Dump) -> list[RankPart]:
    if (parts := dump.parts()) != [dump]:
        found, offset, seen = [], 0, Counter[int]()
        for part in parts:
            rank, indices = part.metadata["rank"], range(len(part.ops))
            if indices or not seen[rank]:  # a launcher has nothing to compare
                found.append(RankPart(DumpHandle(part), rank, indices, offset, seen[rank]))
                seen[rank] += 1
            offset += len(part.ops)
        return found
    handle = DumpHandle(dump)
    if "pid" in dump.metadata or not dump.ops:  # one process wrote it
        return [RankPart(handle, None, range(len(dump.ops)))]
    ranks: dict[int | None, list[int]] = {}
    for op in dump.summaries():
        ranks.setdefault(op.rank, []).append(op.index)
    return [RankPart(handle, rank, indices) for rank, indices in ranks.items()]
