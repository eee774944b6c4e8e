"""The dumps behind a diff's result, opened again so that a page can read them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

from adump.analysis.results import DiffResult
from adump.analysis.schedule.parts import RankPart
from adump.analysis.verdict.results import OpResult
from adump.model.dump import Dump
from adump.model.operator import Operator
from adump.report.values.beside import Call

_MOST_OPEN = 16  # a run may have more ranks than a process may have open files


class Runs:
    """A page names an operator by its *row*: its place in `result.ops`."""

    def __init__(self, result: DiffResult, stack: contextlib.ExitStack) -> None:
        assert result.job is not None
        self.result, self.job = result, result.job
        # These stay open, so that a page goes on working if a new capture replaces their files.
        handles = list(dict.fromkeys(p.source for p in (*self.job.actual, *self.job.expected)))
        self._dumps = {one: stack.enter_context(one.reopened()) for one in handles[:_MOST_OPEN]}
        # A dump that drops out of this cache closes its file once nothing reads it.
        self._reopened = functools.lru_cache(_MOST_OPEN)(lambda one: one.reopened().__enter__())
        numbered = list(enumerate(result.ops))
        self.rows = {op.index: row for row, op in numbered if op.index is not None}
        self.expected_rows = {
            op.expected_index: row for row, op in numbered[::-1] if op.expected_index is not None
        }
        self._result_partners = {found.index: found.expected_index for found in result.outputs}

    def dump(self, part: RankPart) -> Dump:
        found: Dump = self._dumps.get(part.source) or self._reopened(part.source)
        return found

    def row_of(self, op: OpResult) -> int:
        if op.index is not None:
            return self.rows[op.index]
        return self.expected_rows[op.expected_index or 0]

    def parts(self, op: OpResult) -> tuple[RankPart | None, RankPart | None]:
        """The rank of each run that an operator belongs to, even if it has no partner."""
        return (
            _part(self.job.actual, op.index, op.rank),
            _part(self.job.expected, self._partner_index(op), op.rank),
        )

    def call(self, row: int) -> Call:
        """An operator that only the expected run has is given as if it stood alone."""
        found = self.result.ops[row]
        ours, theirs = self.parts(found)
        other = self._partner_index(found)
        partner = self._read(theirs, other) if theirs and other is not None else None
        if found.index is None:
            assert partner is not None
            return Call(partner, None, found)
        assert ours is not None
        return Call(self._read(ours, found.index), partner, found)

    def _partner_index(self, op: OpResult) -> int | None:
        """Two operators that write the same final result count as partners too."""
        if op.expected_index is None and op.index is not None:
            return self._result_partners.get(op.index)
        return op.expected_index

    def _read(self, part: RankPart, index: int) -> Operator:
        return self.dump(part).ops[index - part.offset]


def _part(parts: Sequence[RankPart], index: int | None, rank: int | None) -> RankPart | None:
    if index is not None:
        return next(part for part in parts if part.holds(index))
    return next((part for part in parts if part.rank == rank), next(iter(parts), None))


@contextlib.contextmanager
def opened(result: DiffResult) -> Iterator[Runs]:
    with contextlib.ExitStack() as stack:
        yield Runs(result, stack)
