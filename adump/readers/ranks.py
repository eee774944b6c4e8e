"""A folder with a dump for each rank, and for each child process, as one run."""

import bisect
import functools
import itertools
import resource
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from adump.model.dump import Dump, Operators, Use
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.selection import Numbers
from adump.model.summary import Summary
from adump.storage import family, unrecorded

_MOST_RANKS = 1 << 20
_MOST_LISTED = 8
_SHARE_OF_FILES = 8  # a run leaves the rest of the open files to a second run and to the program
_PIDS = 1 << 22  # where process ids wrap around, at the latest
_OWN_KEYS = "rank", "pid", family.PARENT, family.CHILDREN


class Run(Dump):
    """The ranks' operators, one rank after another, each with its `rank` set.

    A rank's main process comes first, and then the others in the order in which they started.
    """

    def __init__(self, folder: Path, ranks: dict[int, list[Dump]], problems: list[str]) -> None:
        self._parts = [part for rank in sorted(ranks) for part in sorted(ranks[rank], key=_order)]
        self._ranks = [part.metadata["rank"] for part in self._parts]
        self._starts = [0, *itertools.accumulate(len(part.ops) for part in self._parts)]
        reasons: dict[str, list[int]] = {}
        for rank, part in zip(self._ranks, self._parts, strict=True):
            which = f"{part.path.name}: " if len(ranks[rank]) > 1 else ""
            problems += (f"rank {rank}: {which}{problem}" for problem in part.problems)
            if part.incomplete:
                reasons.setdefault(which + part.incomplete, []).append(rank)
        incomplete = [f"rank {_listed(ranks)}: {reason}" for reason, ranks in reasons.items()]
        if missing := _missing(ranks):
            incomplete.insert(0, f"rank {_listed(missing)} is missing")
        incomplete += _missing_processes(self._parts)
        shared = {k: v for k, v in self._parts[0].metadata.items() if k not in _OWN_KEYS}
        missed = (what for part in self._parts for what in unrecorded.read(part.metadata))
        if entries := functools.reduce(unrecorded.extended, missed, list[str]()):
            shared[unrecorded.KEY] = entries
        processes = f"{len(self._parts)} processes in " if len(self._parts) > len(ranks) else ""
        super().__init__(
            path=folder,
            format=f"{processes}{len(ranks)} ranks of {self._parts[0].format}",
            ops=Operators(self._starts[-1], self._load),
            metadata={**shared, "ranks": sorted(ranks), "missing_ranks": missing},
            problems=problems,
            incomplete="; ".join(incomplete),
        )

    def _load(self, index: int) -> Operator:
        at = bisect.bisect_right(self._starts, index) - 1
        start = self._starts[at]
        op = self._parts[at].ops[index - start]
        parent = None if op.parent is None else start + op.parent
        return replace(op, index=index, parent=parent, rank=self._ranks[at])

    def summaries(self) -> Iterator[Summary]:
        for part, start, rank in zip(self._parts, self._starts, self._ranks, strict=False):
            for op in part.summaries():
                op.index, op.rank = start + op.index, rank
                op.parent = None if op.parent is None else start + op.parent
                yield op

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


def may_stay_open(count: int) -> bool:
    """Whether this process may hold so many files open for one run."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit == resource.RLIM_INFINITY or count * _SHARE_OF_FILES <= limit


def open_ranks(
    folder: Path, files: Sequence[Path], open_file: Callable[[Path], Dump], earlier: list[str]
) -> Dump:
    """Open one adump file per process. Unreadable ones are added to the `earlier` problems."""
    ranks: dict[int, list[Dump]] = {}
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
        elif other := next((p for p in ranks.get(rank, ()) if not _related(p, part)), None):
            raise AdumpError(
                f"{other.path} and {path} are both rank {rank}, and no two processes of one "
                "capture; name one file, or keep one run in the folder"
            )
        else:
            ranks.setdefault(rank, []).append(part)
    if not ranks:
        raise AdumpError(problems[0])
    return Run(folder, ranks, earlier + problems)


def _related(one: Dump, other: Dump) -> bool:
    distinct = family.key_of(one.metadata) != family.key_of(other.metadata)
    return distinct and family.run_of(one.metadata) == family.run_of(other.metadata)


def _order(part: Dump) -> tuple[bool, bool, int]:
    (pid, _), (first, _) = (of(part.metadata) or (0, 0) for of in (family.key_of, family.run_of))
    return not family.says(part.metadata, "own_rank"), not part.ops, (pid - first) % _PIDS


def _missing_processes(parts: Sequence[Dump]) -> Iterator[str]:
    """A parent lists its children, and each names its parent. A launcher need leave no dump."""
    present = {family.key_of(part.metadata) for part in parts}
    about = [part.metadata for part in parts]
    children = {key for facts in about for key in family.children_of(facts)}
    parents = {family.run_of(facts) for facts in about if family.says(facts, "has_dump")}
    parents -= {family.run_of(facts) for facts in about if family.says(facts, "own_rank")}
    for word, keys in (("parent", parents), ("child", children)):
        if pids := sorted(key[0] for key in keys - present if key):
            yield f"the dump of {word} process {_listed(pids)} is missing"


def _missing(ranks: dict[int, list[Dump]]) -> list[int]:
    sizes = [part.metadata.get("world_size") for parts in ranks.values() for part in parts]
    size = max(max(ranks) + 1, *(size if type(size) is int else 0 for size in sizes))
    capture = ranks[min(ranks)][0].metadata.get("capture")
    chosen = capture.get("ranks") if isinstance(capture, dict) else None
    wanted = Numbers("ranks", chosen if isinstance(chosen, str) else range(size))
    return [rank for rank in range(min(size, _MOST_RANKS)) if rank in wanted and rank not in ranks]


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_LISTED} more" if len(ranks) > _MOST_LISTED else ""
    return ", ".join(map(str, ranks[:_MOST_LISTED])) + more
