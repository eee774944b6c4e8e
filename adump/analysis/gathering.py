"""Judging a diff's pairs in tasks, and putting their results among those of the equal pairs."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from adump.analysis.pair.columns import NONE
from adump.analysis.pair.pairs import WARM_UP, Pair
from adump.analysis.regions.comparing import Findings
from adump.analysis.schedule import tasks
from adump.analysis.schedule.equal import EqualPairs, unrepeatable, upstream_of
from adump.analysis.schedule.parts import RankPart
from adump.analysis.schedule.tasks import TaskRunner
from adump.analysis.verdict.deciding import decide_all
from adump.analysis.verdict.facts import Facts, Standing
from adump.analysis.verdict.results import ManyResults, OpResult

Progress = Callable[[int, int], object]

_TASK_OPS = 1000
_TASK_BYTES = 128 << 20
_PROGRESS_STEPS = 100
_MOST_COPIES = 20_000  # results of equal pairs that are made at once; each takes 450 bytes


@dataclass
class Work:
    """The pairs of one rank with one other."""

    ours: RankPart | None
    theirs: RankPart | None
    pairs: Sequence[Pair]
    equal: EqualPairs | None = None  # which of them need not be judged
    logic: Findings | None = None  # if the two were compared as programs
    facts: list[Facts] = field(default_factory=list)

    @property
    def home(self) -> RankPart:
        """The actual rank, or the expected one if only that exists."""
        part = self.ours or self.theirs
        assert part is not None
        return part

    @property
    def to_judge(self) -> Sequence[Pair]:
        return self.equal.to_judge if self.equal else self.pairs


def judge(
    runner: TaskRunner, works: Sequence[Work], progress: Progress | None
) -> Sequence[OpResult]:
    """Fill in each work's `facts`, and return the results of all operators, rank by rank."""
    total = sum(len(work.pairs) for work in works)
    _gather(runner, [(work, work.to_judge) for work in works], progress, total)
    _gather_withdrawn(runner, works)
    ranks = _by_rank(works)
    results = iter(decide_all([_in_order(rank) for rank in ranks]))
    parts = [
        _RankResults(rank[0], [next(results) for work in rank for _ in work.facts])
        for rank in ranks
    ]
    starts = [0, *itertools.accumulate(len(part.rows) for part in parts)]

    def between(start: int, stop: int) -> Iterator[OpResult]:
        for at in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
            yield from parts[at].between(max(start - starts[at], 0), stop - starts[at])

    judged = [op for part in parts for op in part.judged]
    samples = [sample for work in works if work.equal for sample in work.equal.counted()]
    found = ManyResults(starts[-1], between, judged, samples)
    return found if len(found) - len(judged) > _MOST_COPIES else list(found)


def _gather(
    runner: TaskRunner,
    wanted: Sequence[tuple[Work, Sequence[Pair]]],
    progress: Progress | None = None,
    total: int = 0,
) -> None:
    calls, owners = [], []
    for work, pairs in wanted:
        standings: list[Standing | None] = work.logic.standings if work.logic else []
        standings = standings or [None] * len(pairs)
        stored = work.home.source.path.stat().st_size if runner.executor else 0
        count = max(len(pairs) / _TASK_OPS, stored / _TASK_BYTES, 1)
        if progress and runner.executor is None:
            count = max(count, _PROGRESS_STEPS / len(wanted))
        size = max(math.ceil(len(pairs) / count), 1)
        ours, theirs = (part and replace(part, indices=()) for part in (work.ours, work.theirs))
        for at in range(0, len(pairs), size):
            calls.append((ours, theirs, pairs[at : at + size], standings[at : at + size]))
            owners.append(work)
    done = total - sum(len(pairs) for _, pairs in wanted)
    if progress and done:  # the equal pairs, in steps like the others
        for count in reversed(range(done, 0, -math.ceil(total / _PROGRESS_STEPS))):
            progress(count, total)

    def advance(position: int) -> None:
        nonlocal done
        done += len(calls[position][-1])
        if progress:
            progress(done, total)

    for work, facts in zip(owners, runner.map(tasks.gather_task, calls, advance), strict=True):
        work.facts += facts


def _gather_withdrawn(runner: TaskRunner, works: Sequence[Work]) -> None:
    """Add the facts of the equal pairs that other verdicts, or a note, may depend on."""
    ranks = [(work, work.equal, work.ours) for work in works if work.equal and work.ours]
    if not any(equal.samples for _, equal, _ in ranks):
        return
    wanted, odd = [], unrepeatable([equal for _, equal, _ in ranks])
    for (work, equal, part), indices in zip(ranks, odd, strict=True):
        if equal.samples:
            wanted.append((work, equal.withdraw([*indices, *upstream_of(part, work.facts)])))
    _gather(runner, wanted)
    for work, withdrawn in wanted:
        if withdrawn:
            places: dict[object, int] = {pair[:2]: at for at, pair in enumerate(work.to_judge)}
            work.facts.sort(key=lambda facts: places[_indices(work, facts)])


def _indices(work: Work, facts: Facts) -> tuple[int | None, ...]:
    """Those of its `Pair`."""
    sides = (facts.subject.index, work.ours), (facts.subject.expected_index, work.theirs)
    return tuple(at - part.offset if part and at is not None else None for at, part in sides)


def _by_rank(works: Sequence[Work]) -> list[list[Work]]:
    """Against several ranks, one rank's operators come in several works."""
    ranks: dict[tuple[int | None, int], list[Work]] = {}
    for work in works:
        ranks.setdefault((work.home.rank, work.home.process), []).append(work)
    return list(ranks.values())


def _in_order(rank: Sequence[Work]) -> list[Facts]:
    if len(rank) == 1:
        return rank[0].facts
    return sorted((f for work in rank for f in work.facts), key=lambda f: f.subject.position)


class _RankResults:
    """The results of a rank's pairs: those that were `judged`, among the equal ones."""

    def __init__(self, work: Work, judged: Sequence[OpResult]) -> None:
        self.judged, self._equal = judged, work.equal
        self._offsets = [part.offset for part in (work.ours, work.theirs) if part]
        self.rows = np.arange(len(judged))  # of the pairs that have a result
        self._is_equal = np.zeros(len(judged), bool)
        if equal := work.equal:
            self.rows = np.flatnonzero((equal.pairs.actual != NONE) | (equal.pairs.how != WARM_UP))
            self._is_equal = equal.sample[self.rows] != NONE
        self._judged_at = np.flatnonzero(~self._is_equal)

    def between(self, start: int, stop: int) -> Iterator[OpResult]:
        first, last = np.searchsorted(self._judged_at, [start, stop]).tolist()
        judged, is_equal = iter(self.judged[first:last]), self._is_equal[start:stop]
        if not (self._equal and is_equal.any()):
            return judged
        sources = judged, self._equal.copies(self.rows[start:stop][is_equal], *self._offsets)
        return map(next, map(sources.__getitem__, is_equal.tolist()))
