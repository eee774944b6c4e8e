"""A folder of per-rank dumps as one run."""

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from adump.model.dump import Dump, Operators, Use
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.selection import Numbers

_MOST_RANKS = 1 << 20
_MOST_LISTED = 8


class Run(Dump):
    """The ranks' operators, one rank after another, each with its `rank` set."""

    def __init__(self, folder: Path, ranks: dict[int, Dump], problems: list[str]) -> None:
        self._ranks = sorted(ranks)
        self._parts = [ranks[rank] for rank in self._ranks]
        self._starts = [0, *itertools.accumulate(len(part.ops) for part in self._parts)]
        by_rank = list(zip(self._ranks, self._parts, strict=True))
        reasons: dict[str, list[int]] = {}
        for rank, part in by_rank:
            problems += (f"rank {rank}: {problem}" for problem in part.problems)
            if part.incomplete:
                reasons.setdefault(part.incomplete, []).append(rank)
        incomplete = [f"rank {_listed(ranks)}: {reason}" for reason, ranks in reasons.items()]
        if missing := _missing(ranks):
            incomplete.insert(0, f"rank {_listed(missing)} is missing")
        shared = {k: v for k, v in self._parts[0].metadata.items() if k not in ("rank", "pid")}
        super().__init__(
            path=folder,
            format=f"{len(ranks)} ranks of {self._parts[0].format}",
            ops=Operators(self._starts[-1], self._load),
            metadata={**shared, "ranks": self._ranks, "missing_ranks": missing},
            problems=problems,
            incomplete="; ".join(incomplete),
        )

    def _load(self, index: int) -> Operator:
        at = bisect.bisect_right(self._starts, index) - 1
        start = self._starts[at]
        op = self._parts[at].ops[index - start]
        parent = None if op.parent is None else start + op.parent
        return replace(op, index=index, parent=parent, rank=self._ranks[at])

    def parts(self) -> Sequence[Dump]:
        return self._parts

    def named(self, name: str) -> list[int]:
        parts = zip(self._starts, self._parts, strict=False)
        return [start + index for start, part in parts for index in part.named(name)]

    def uses(self, digests: Collection[str], near: int) -> list[Use]:
        at = bisect.bisect_right(self._starts, near) - 1
        start = self._starts[at]
        found = self._parts[at].uses(digests, near - start)
        return [use._replace(op=start + use.op) for use in found]

    def close(self) -> None:
        for part in self._parts:
            part.close()


def open_ranks(
    folder: Path, files: Sequence[Path], open_file: Callable[[Path], Dump], earlier: list[str]
) -> Dump:
    """Open one adump file per rank. Unreadable ones are added to the `earlier` problems."""
    ranks: dict[int, Dump] = {}
    problems = []
    for path in files:
        try:
            part = open_file(path)
        except AdumpError as error:
            problems.append(str(error))
            continue
        rank = part.metadata.get("rank")
        if type(rank) is not int or not 0 <= rank < _MOST_RANKS:
            problems.append(f"{path} does not say which rank it is")
        elif rank in ranks:
            raise AdumpError(
                f"{ranks[rank].path} and {path} are both rank {rank}; name one file, or keep one "
                "dump per rank in the folder"
            )
        else:
            ranks[rank] = part
    if not ranks:
        raise AdumpError(problems[0])
    return Run(folder, ranks, earlier + problems)


def _missing(ranks: dict[int, Dump]) -> list[int]:
    sizes = [part.metadata.get("world_size") for part in ranks.values()]
    size = max(max(ranks) + 1, *(size if type(size) is int else 0 for size in sizes))
    capture = ranks[min(ranks)].metadata.get("capture")
    chosen = capture.get("ranks") if isinstance(capture, dict) else None
    wanted = Numbers("ranks", chosen if isinstance(chosen, str) else range(size))
    return [rank for rank in range(min(size, _MOST_RANKS)) if rank in wanted and rank not in ranks]


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_LISTED} more" if len(ranks) > _MOST_LISTED else ""
    return ", ".join(map(str, ranks[:_MOST_LISTED])) + more
