"""What a diff returns. One result feeds the terminal, JSON, CSV and HTML."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adump.analysis.compare.comparison import Basis, Comparison
from adump.model import notebook
from adump.model.blocks import Shape
from adump.model.operator import Operator
from adump.model.records import CallSite, ExceptionInfo, Task

if TYPE_CHECKING:
    import pandas as pd

    from adump.analysis.schedule.tasks import Job

_COLLECTIVES = ("hcom", "distributed.", "allreduce", "all_reduce", "allgather", "all_gather")


class Verdict(StrEnum):
    MATCH = "match"
    FAULT = "fault"
    INHERITED = "inherited"
    FAILED = "failed"
    UNMATCHED = "unmatched"
    UNCHECKED = "unchecked"


class Against(StrEnum):
    """What an operator's results were held against."""

    REFERENCE = "reference"
    DUMP = "dump"
    POISON = "poison"


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """Where the errors lie, and the explanation that accounts for them; `kind` is empty if none."""

    where: str
    kind: str = ""
    text: str = ""
    messages: str = ""  # which messages the wrong batch rows came from


@dataclass(frozen=True, slots=True)
class TensorResult:
    label: str
    dtype: str
    shape: Shape
    comparison: Comparison
    diagnosis: Diagnosis | None = None


@dataclass(slots=True)
class OpResult:
    index: int | None  # in the actual dump; None for an operator that only the expected one has
    type: str
    name: str
    verdict: Verdict
    reason: str = ""
    results: tuple[TensorResult, ...] = ()
    against: Against | None = None
    expected_index: int | None = None
    paired_by: str = ""
    origin: int | None = None  # the operator whose difference this one inherited
    step: int = 0
    rank: int | None = None
    position: int = 0  # within its rank
    parent: int | None = None
    module: str = ""
    task: Task | None = None
    call_site: CallSite | None = None
    exception: ExceptionInfo | None = None
    computes: bool = True  # False for a view and the like, which there is nothing to check in
    unseen_inputs: bool = False  # it also reads what the dump lacks, as a collective does
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, op: Operator, verdict: Verdict, reason: str = "") -> "OpResult":
        return cls(
            op.index,
            op.type,
            op.name,
            verdict,
            reason,
            step=op.step,
            rank=op.rank,
            position=op.index,
            parent=op.parent,
            module=op.module,
            task=op.task,
            call_site=op.call_site,
            exception=op.exception,
            computes=op.context.get("computes") is not False,
            unseen_inputs=any(
                op.context.get(flag) is True for flag in ("collective", "unseen_inputs")
            )
            or op.type.lower().startswith(_COLLECTIVES),
        )

    @property
    def is_culprit(self) -> bool:
        return self.verdict in (Verdict.FAULT, Verdict.FAILED)

    @property
    def ratio(self) -> float | None:
        """The largest error over what was allowed, among its results."""
        ratios = (result.comparison.ratio for result in self.results)
        return max((ratio for ratio in ratios if ratio is not None), default=None)

    @property
    def diagnosis(self) -> Diagnosis | None:
        """That of its first wrong result."""
        return next((result.diagnosis for result in self.results if result.diagnosis), None)

    @property
    def on_statistics(self) -> bool:
        return any(result.comparison.basis is Basis.STATISTICS for result in self.results)

    def row(self) -> dict[str, Any]:
        """The operator as one row of a table."""
        comparisons = [result.comparison for result in self.results]
        worst = max(comparisons, key=lambda c: (not c.passed, c.ratio or 0), default=None)
        figures = ("mismatched", "size", "max_abs_error", "relative_l2_error", "cosine_similarity")
        own = ("index", "type", "name", "step", "rank", "module", "expected_index", "paired_by")
        diagnosis = self.diagnosis or Diagnosis("")
        return {
            **{name: getattr(self, name) for name in own[:3]},
            "verdict": str(self.verdict),
            **{name: getattr(self, name) for name in own[3:]},
            "error_over_tolerance": self.ratio,
            **{name: getattr(worst, name, None) for name in (*figures, "max_ulp")},
            "reason": self.reason or (worst.reason if worst is not None else ""),
            "where": diagnosis.where,
            "explanation": diagnosis.text,
            **(worst.costly if worst is not None else {}),
        }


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
    job: "Job | None" = field(
        default=None, compare=False
    )  # for pictures, which read the data again

    @property
    def counts(self) -> dict[Verdict, int]:
        found = Counter(op.verdict for op in self.ops)
        return {verdict: found[verdict] for verdict in Verdict}

    @property
    def faults(self) -> list[OpResult]:
        """The `fault` and `failed` operators, earliest first, and each after those inside it."""
        found = [op for op in self.ops if op.is_culprit]
        if (
            len({op.rank for op in found}) > 1
        ):  # clocks differ between hosts; program order does not
            found.sort(key=lambda op: (op.step, op.position))
        ordered, enclosing = list[OpResult](), list[OpResult]()
        parents = {op.index: op.parent for op in self.ops if op.parent is not None} if found else {}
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
        unproved = any(
            (op.verdict is Verdict.UNCHECKED and op.computes) or op.on_statistics for op in self.ops
        )
        return int(bool(counts[Verdict.UNMATCHED] or self.problems or (self.strict and unproved)))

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
        return notebook.table(lines, frame, len(self.ops))

    def __repr__(self) -> str:
        counts = ", ".join(
            f"{count:,} {verdict}" for verdict, count in self.counts.items() if count
        )
        return f"<DiffResult {'passed' if self.passed else 'not passed'}: {counts or 'empty'}>"
