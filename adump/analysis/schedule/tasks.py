"""A diff as small tasks. A task names files and operators; its worker reads them itself."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.diagnose.diagnosis import diagnose
from adump.analysis.pair.operators import Outline, Pair, pair
from adump.analysis.results import Against, OpResult, TensorResult, Verdict
from adump.analysis.verdict.differences import Evidence
from adump.analysis.verdict.gather import Judge
from adump.model import threads
from adump.model.dump import Dump
from adump.model.operator import Operator
from adump.readers import open_dump

R = TypeVar("R")

# In place of a partner: judge by the reference, or not at all, since the rank has its own data.
BY_REFERENCE, PER_RANK = "reference", "per rank"
_MOST_OPEN = 8


@dataclass(frozen=True)
class RankPart:
    """One rank's operators: where they are, and what to add to an index there."""

    path: Path
    options: Mapping[str, Any]
    rank: int | None
    indices: Sequence[int]
    offset: int = 0

    def holds(self, index: int) -> bool:
        return index - self.offset in self.indices


def rank_parts(dump: Dump) -> list[RankPart]:
    if (parts := dump.parts()) != [dump]:
        found, offset = [], 0
        for part in parts:
            rank, count = part.metadata["rank"], len(part.ops)
            found.append(RankPart(part.path.absolute(), part.options, rank, range(count), offset))
            offset += count
        return found
    ranks: dict[int | None, Sequence[int]] = {None: range(len(dump.ops))}
    if "pid" not in dump.metadata and len(dump.ops):  # not one process's own dump
        grouped: dict[int | None, list[int]] = {}
        for op in dump.ops:
            grouped.setdefault(op.rank, []).append(op.index)
        ranks = {**grouped}
    return [RankPart(dump.path.absolute(), dump.options, *item) for item in ranks.items()]


@dataclass(frozen=True)
class Job:
    judge: Judge
    actual: Sequence[RankPart]
    expected: Sequence[RankPart]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextlib.contextmanager
    def reopened(
        self, result: OpResult, cases: bool
    ) -> Iterator[tuple[Dump, Operator, list[TensorPair]]]:
        """An operator's dump, the operator, and if asked the cases that it was judged on."""
        ours, theirs = self.parts_of(result)
        worker = Worker(self.judge, self.key)
        try:
            judged = result if cases else replace(result, against=None)
            yield worker.open(ours), *worker.cases(ours, theirs, judged)
        finally:
            worker.close()

    def parts_of(self, result: OpResult) -> tuple[RankPart, RankPart | None]:
        assert result.index is not None
        ours = next(part for part in self.actual if part.holds(result.index))
        at = result.expected_index
        theirs = (part for part in self.expected if at is not None and part.holds(at))
        return ours, next(theirs, None)


class Worker:
    """What every task of one job needs. Each process opens a file once, and keeps it a while."""

    def __init__(self, judge: Judge, key: str, dumps: Sequence[Dump] = ()) -> None:
        self.judge = judge
        self._key = key
        self._lent = {dump.path.absolute(): dump for dump in dumps}
        self._opened: dict[Path, Dump] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_worker, (self.judge, self._key)

    def open(self, part: RankPart) -> Dump:
        with self._lock:
            dump = self._lent.get(part.path) or self._opened.pop(part.path, None)
            dump = dump or open_dump(part.path, **part.options)
            if part.path not in self._lent:
                self._opened[part.path] = dump
                if len(self._opened) > _MOST_OPEN:  # its file closes once no task is using it
                    del self._opened[next(iter(self._opened))]
            return dump

    def close(self) -> None:
        for dump in self._opened.values():
            dump.close()

    def cases(
        self, ours: RankPart, theirs: RankPart | None, result: OpResult
    ) -> tuple[Operator, list[TensorPair]]:
        assert result.index is not None
        op, partner = self.open(ours).ops[result.index - ours.offset], None
        if theirs and result.expected_index is not None:
            partner = self.open(theirs).ops[result.expected_index - theirs.offset]
        return op, self.judge.cases(op, partner, result.against) if result.against else []


_latest: list[Worker] = []


def _shared_worker(judge: Judge, key: str) -> Worker:
    if not _latest or _latest[0]._key != key:
        _latest[:] = [Worker(judge, key)]
    return _latest[0]


def outlines(worker: Worker, part: RankPart) -> list[Outline]:
    ops = worker.open(part).ops
    found = (Outline.of(ops[index]) for index in part.indices)
    return [op for op in found if not worker.judge.rules.ignores(op.name)]


def pair_task(worker: Worker, ours: RankPart | None, theirs: RankPart | None) -> list[Pair]:
    sides = [outlines(worker, part) if part else [] for part in (ours, theirs)]
    return pair(sides[0], sides[1], worker.judge.rules.pairs)


def judge_task(
    worker: Worker, ours: RankPart | None, theirs: RankPart | None, pairs: Sequence[Pair]
) -> list[Evidence]:
    actual, expected = (worker.open(part) if part else None for part in (ours, theirs))
    found = []
    for index, other, how in pairs:
        partner = expected.ops[other] if expected and other is not None else None
        if actual is None or index is None:
            assert partner is not None
            result = OpResult.of(partner, Verdict.UNMATCHED, "only in the expected dump")
            evidence = Evidence(replace(result, index=None, parent=None, exception=None))
        elif worker.judge.rules.ignores((op := actual.ops[index]).name):
            continue
        else:
            excuse = None
            if how == PER_RANK:
                excuse = OpResult.of(op, Verdict.UNCHECKED, "no other rank had the same data")
            elif partner is None and how != BY_REFERENCE:
                excuse = OpResult.of(op, Verdict.UNMATCHED, "only in the actual dump")
            evidence = worker.judge.judge(op, partner, actual.stopped, excuse)
        result = evidence.result
        if ours and result.index is not None:
            result.index += ours.offset
            result.parent = None if result.parent is None else result.parent + ours.offset
        if theirs and other is not None:
            result.expected_index, result.paired_by = other + theirs.offset, how
        home = ours or theirs
        assert home is not None
        result.rank = result.rank if home.rank is None else home.rank
        found.append(evidence)
    return found


def diagnose_task(
    worker: Worker, ours: RankPart, theirs: RankPart | None, result: OpResult
) -> tuple[TensorResult, ...]:
    op, cases = worker.cases(ours, theirs, result)
    found = []
    for case, tensor in zip(cases, result.results, strict=True):
        worst = tensor.comparison.worst
        if tensor.comparison.mismatched:
            subject = op if result.against is Against.REFERENCE else None
            tensor = replace(tensor, diagnosis=diagnose(subject, case, worst))
        found.append(tensor)
    return tuple(found)


def _in_worker(task: Callable[..., R], *arguments: Any) -> R:
    with threads.alone():
        return task(*arguments)


@dataclass(frozen=True)
class TaskRunner:
    """Runs tasks here, or on an executor."""

    worker: Worker
    executor: Executor | None

    def map(
        self,
        task: Callable[..., R],
        calls: Sequence[tuple[Any, ...]],
        done: Callable[[int], object] = lambda position: None,
    ) -> list[R]:
        """The results in order. `done` hears of each call's position as it ends."""
        if self.executor is None:
            found = []
            for position, call in enumerate(calls):
                found.append(task(self.worker, *call))
                done(position)
            return found
        futures = [self.executor.submit(_in_worker, task, self.worker, *call) for call in calls]
        positions = {future: position for position, future in enumerate(futures)}
        try:
            for future in as_completed(futures):
                future.result()
                done(positions[future])
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
