"""What a diff returns. One result feeds the terminal, JSON, CSV and HTML."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adump.analysis.coverage import FirstNonfinite, NonfiniteResult, unchecked_types
from adump.analysis.regions.outputs import Divergence, Output, TokenDifference
from adump.analysis.schedule.tasks import Job
from adump.analysis.verdict.results import OpResult, Verdict, counted, judged, with_verdict
from adump.model import notebook

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class DiffResult:
    """The verdicts of a diff. It is true if it passed."""

    actual: Path
    expected: Path | None
    ops: Sequence[OpResult]
    strict: bool = False
    ignored: int = 0
    problems: Sequence[str] = ()  # damage, missing ranks, an incomplete dump
    errors: Sequence[str] = ()  # why part of the job could not be done
    notes: Sequence[str] = ()
    job: Job | None = field(default=None, compare=False)  # for pictures, which read the data again
    left_out: Sequence[str] = ()  # files in a dump's folder that were not read
    first_nonfinite: Sequence[FirstNonfinite] = ()  # the first infinity or NaN, and the first NaN
    unrecorded: Sequence[str] = ()  # what a run did that its capture could not record
    outputs: Sequence[Output] = ()  # the run's final results, against the expected run's
    first_token: TokenDifference | None = None  # where two generations part
    first_divergence: Divergence | None = None  # where two trainings part
    lone_results: Sequence[str] = ()  # final results that only one of two runs computes
    actual_options: Mapping[str, Any] = field(default_factory=dict)  # what each was opened with
    expected_options: Mapping[str, Any] = field(default_factory=dict)
    nonfinite_results: Sequence[NonfiniteResult] = ()  # final results and losses with NaN or inf
    filters: Sequence[str] = ()  # how a capture kept only part of its run

    @property
    def counts(self) -> dict[Verdict, int]:
        others = with_verdict(self.ops, *(set(Verdict) - {Verdict.MATCH}))
        found = Counter(op.verdict for op in others)
        found[Verdict.MATCH] = len(self.ops) - len(others)
        return {verdict: found[verdict] for verdict in Verdict}

    @property
    def faults(self) -> list[OpResult]:
        """The `fault` and `failed` operators, earliest first, and each after those inside it."""
        found = with_verdict(self.ops, Verdict.FAULT, Verdict.FAILED)
        if len({op.rank for op in found}) > 1:  # hosts' clocks differ, but program order does not
            found.sort(key=lambda op: (op.step, op.position))
        ordered, enclosing = list[OpResult](), list[OpResult]()
        parents = {op.index: op.parent for op in judged(self.ops)} if found else {}
        for op in found:
            ancestors, parent = set(), op.parent
            while parent is not None:
                ancestors.add(parent)
                parent = parents.get(parent)
            while enclosing and enclosing[-1].index not in ancestors:
                ordered.append(enclosing.pop())
            enclosing.append(op)
        return ordered + enclosing[::-1]

    @property
    def first_fault(self) -> OpResult | None:
        return next(iter(self.faults), None)

    @property
    def exit_code(self) -> int:
        """0 if all is well, 1 for a difference or damage, 2 if the job could not be done."""
        counts = self.counts
        if counts[Verdict.FAULT] or counts[Verdict.FAILED] or counts[Verdict.INHERITED]:
            return 1
        if self.errors or not counts[Verdict.MATCH]:
            return 2
        unproved = self.strict and self._is_unproved()
        return int(bool(counts[Verdict.UNMATCHED] or self.problems or unproved))

    def _is_unproved(self) -> bool:
        on_statistics = any(op.on_statistics for op, _ in counted(self.ops))
        return bool(unchecked_types(self.ops) or on_statistics or self.left_out or self.unrecorded)

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.passed

    def to_frame(self) -> "pd.DataFrame":
        """A row per operator."""
        import pandas as pd

        columns = None if self.ops else list(OpResult(0, "", "", Verdict.MATCH).row())
        frame = pd.DataFrame([op.row() for op in self.ops], columns=columns)
        return frame.astype(dict.fromkeys(("index", "expected_index", "rank"), "Int64"))

    def _repr_html_(self) -> str:
        shown = [*self.faults, *(op for op in self.ops if not op.is_culprit)]
        shown.sort(key=lambda op: op.verdict in (Verdict.MATCH, Verdict.UNCHECKED))
        columns = ["index", "type", "name", "verdict", "reason", "where", "explanation"]
        frame = replace(self, ops=shown[: notebook.ROWS]).to_frame()[columns]
        lines = [repr(self)[1:-1], *self.problems[:5], *self.errors[:5], *self.notes]
        lines += [f"not recorded: {what}" for what in self.unrecorded[:5]]
        return notebook.table(lines, frame, len(self.ops))

    def __repr__(self) -> str:
        counts = ", ".join(
            f"{count:,} {verdict}" for verdict, count in self.counts.items() if count
        )
        return f"<DiffResult {'passed' if self.passed else 'not passed'}: {counts or 'empty'}>"
