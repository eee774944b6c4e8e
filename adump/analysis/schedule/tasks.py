"""A diff as small tasks. A task names files and operators; its worker reads them itself."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from adump.analysis.compare.tensor_pairs import Case
from adump.analysis.diagnose.diagnosis import diagnose
from adump.analysis.pair.operators import Pair, Sketch, pair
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
class Share:
    """One rank's operators: where they are, and what to add to an index there."""

    path: Path
    options: Mapping[str, Any]
    rank: int | None
    indices: Sequence[int]
    offset: int = 0

    def holds(self, index: int) -> bool:
        return index - self.offset in self.indices


def shares(dump: Dump) -> list[Share]:
    if (parts := dump.parts()) != [dump]:
        found, offset = [], 0
        for part in parts:
            rank, count = part.metadata["rank"], len(part.ops)
            found.append(Share(part.path.absolute(), part.options, rank, range(count), offset))
            offset += count
        return found
    ranks: dict[int | None, Sequence[int]] = {None: range(len(dump.ops))}
    if "pid" not in dump.metadata and len(dump.ops):  # not one process's own dump
        grouped: dict[int | None, list[int]] = {}
        for op in dump.ops:
            grouped.setdefault(op.rank, []).append(op.index)
        ranks = {**grouped}
    return [Share(dump.path.absolute(), dump.options, *item) for item in ranks.items()]


@dataclass(frozen=True)
class Job:
    judge: Judge
    actual: Sequence[Share]
    expected: Sequence[Share]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @contextlib.contextmanager
    def reopened(
        self, result: OpResult, cases: bool
    ) -> Iterator[tuple[Dump, Operator, list[Case]]]:
        """An operator's dump, the operator, and if asked the cases that it was judged on."""
        ours, theirs = self.shares_of(result)
        context = Context(self.judge, self.key)
        try:
            judged = result if cases else replace(result, against=None)
            yield context.open(ours), *context.cases(ours, theirs, judged)
        finally:
            context.close()

    def shares_of(self, result: OpResult) -> tuple[Share, Share | None]:
        assert result.index is not None
        ours = next(share for share in self.actual if share.holds(result.index))
        at = result.expected_index
        theirs = (share for share in self.expected if at is not None and share.holds(at))
        return ours, next(theirs, None)


class Context:
    """What every task of one job needs. Each process opens a file once, and keeps it a while."""

    def __init__(self, judge: Judge, key: str, dumps: Sequence[Dump] = ()) -> None:
        self.judge = judge
        self._key = key
        self._lent = {dump.path.absolute(): dump for dump in dumps}
        self._opened: dict[Path, Dump] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_context, (self.judge, self._key)

    def open(self, share: Share) -> Dump:
        with self._lock:
            dump = self._lent.get(share.path) or self._opened.pop(share.path, None)
            dump = dump or open_dump(share.path, **share.options)
            if share.path not in self._lent:
                self._opened[share.path] = dump
                if len(self._opened) > _MOST_OPEN:  # its file closes once no task is using it
                    del self._opened[next(iter(self._opened))]
            return dump

    def close(self) -> None:
        for dump in self._opened.values():
            dump.close()

    def cases(
        self, ours: Share, theirs: Share | None, result: OpResult
    ) -> tuple[Operator, list[Case]]:
        assert result.index is not None
        op, partner = self.open(ours).ops[result.index - ours.offset], None
        if theirs and result.expected_index is not None:
            partner = self.open(theirs).ops[result.expected_index - theirs.offset]
        return op, self.judge.cases(op, partner, result.against) if result.against else []


_latest: list[Context] = []


def _shared_context(judge: Judge, key: str) -> Context:
    if not _latest or _latest[0]._key != key:
        _latest[:] = [Context(judge, key)]
    return _latest[0]


def sketches(context: Context, share: Share) -> list[Sketch]:
    ops = context.open(share).ops
    found = (Sketch.of(ops[index]) for index in share.indices)
    return [op for op in found if not context.judge.rules.ignores(op.name)]


def pair_task(context: Context, ours: Share | None, theirs: Share | None) -> list[Pair]:
    sides = [sketches(context, share) if share else [] for share in (ours, theirs)]
    return pair(sides[0], sides[1], context.judge.rules.pairs)


def judge_task(
    context: Context, ours: Share | None, theirs: Share | None, pairs: Sequence[Pair]
) -> list[Evidence]:
    actual, expected = (context.open(share) if share else None for share in (ours, theirs))
    found = []
    for index, other, how in pairs:
        partner = expected.ops[other] if expected and other is not None else None
        if actual is None or index is None:
            assert partner is not None
            result = OpResult.of(partner, Verdict.UNMATCHED, "only in the expected dump")
            evidence = Evidence(replace(result, index=None, parent=None, exception=None))
        elif context.judge.rules.ignores((op := actual.ops[index]).name):
            continue
        else:
            excuse = None
            if how == PER_RANK:
                excuse = OpResult.of(op, Verdict.UNCHECKED, "no other rank had the same data")
            elif partner is None and how != BY_REFERENCE:
                excuse = OpResult.of(op, Verdict.UNMATCHED, "only in the actual dump")
            evidence = context.judge.judge(op, partner, actual.stopped, excuse)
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
    context: Context, ours: Share, theirs: Share | None, result: OpResult
) -> tuple[TensorResult, ...]:
    op, cases = context.cases(ours, theirs, result)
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
class Runner:
    """Runs tasks here, or on an executor."""

    context: Context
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
                found.append(task(self.context, *call))
                done(position)
            return found
        futures = [self.executor.submit(_in_worker, task, self.context, *call) for call in calls]
        positions = {future: position for position, future in enumerate(futures)}
        try:
            for future in as_completed(futures):
                future.result()
                done(positions[future])
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
