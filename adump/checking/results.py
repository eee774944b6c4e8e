"""What `adump.check` returns."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adump.analysis.compare.results import Diagnosis
from adump.analysis.verdict.results import OpResult
from adump.checking import scripts
from adump.checking.cases import Case
from adump.checking.judging import NO_FAILURES, PASSED, UNCHECKED, as_dump
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.report import diff_view, text
from adump.runtime.guards import VARIES, Trouble
from adump.storage.copy import write_copy
from adump.storage.outputs import new_file

if TYPE_CHECKING:
    import pandas as pd

_NO_RESULTS = "in which neither it nor its reference returned or changed anything"


@dataclass(frozen=True)
class Trial:
    case: Case
    stage: str  # "sweep", or the later "shrink" and "rule"
    outcome: str
    detail: str = ""
    backward: bool = False  # whether the outcome is that of the gradients
    ratio: float | None = None  # the largest error over what was allowed
    notes: tuple[str, ...] = ()  # what limits a pass
    has_results: bool = True  # a kernel that works in place may rightly change nothing

    @property
    def failed(self) -> bool:
        return self.outcome not in NO_FAILURES


@dataclass(frozen=True)
class Failure:
    """All the trials that failed in one way."""

    kind: str
    backward: bool
    case: Case  # the smallest
    op: Operator = field(repr=False)  # its call
    rule: str
    tested: str  # how far the rule was tested
    diagnosis: Diagnosis
    shown: Case  # the case that was diagnosed
    verdict: OpResult | None = field(repr=False)  # on that case
    count: int
    saved: Path | None = None

    @property
    def smallest(self) -> dict[str, int]:
        return dict(self.case.sizes)


@dataclass(frozen=True, repr=False)
class CheckResult:
    """It is true if it passed. `smallest`, `rule` and `diagnosis` are the first failure's."""

    name: str
    trials: Sequence[Trial]
    failures: Sequence[Failure]
    strict: bool
    rerun: scripts.Rerun = field(compare=False)
    refusal_rule: str = ""

    @property
    def _swept(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == "sweep"]

    @property
    def refused(self) -> list[Trial]:
        """The trials of the sweep whose inputs the kernel refused by raising."""
        return [trial for trial in self._swept if trial.outcome == Trouble.REFUSED]

    @property
    def unchecked(self) -> list[Trial]:
        """Those that the kernel took, and the reference could not judge."""
        return [trial for trial in self._swept if trial.outcome == UNCHECKED]

    @property
    def _passes(self) -> list[Trial]:
        return [trial for trial in self._swept if trial.outcome == PASSED]

    @property
    def constant_notes(self) -> set[str]:
        """Those that limit every pass of some dtype, and so are about the kernel itself."""
        shared: dict[str, set[str]] = {}
        for trial in self._passes:
            shared.setdefault(trial.case.dtype, set(trial.notes)).intersection_update(trial.notes)
        return set().union(*shared.values()) - {VARIES}

    @property
    def _unjudged_dtypes(self) -> list[str]:
        judged = {trial.case.dtype for trial in self._passes if trial.has_results}
        return sorted({trial.case.dtype for trial in self._swept} - judged)

    @property
    def passed(self) -> bool:
        gaps = self._unjudged_dtypes or (self.strict and (self.refused or self.unchecked))
        return not (self.failures or gaps)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def smallest(self) -> dict[str, int] | None:
        return self.failures[0].smallest if self.failures else None

    @property
    def rule(self) -> str:
        return self.failures[0].rule if self.failures else ""

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.failures[0].diagnosis if self.failures else None

    def to_frame(self) -> "pd.DataFrame":
        """A row for each trial."""
        import pandas as pd

        return pd.DataFrame([_row(trial) for trial in self.trials])

    def write_dump(
        self, path: str | os.PathLike[str], *, failure: int = 0, overwrite: bool = False
    ) -> None:
        """Write a failure's smallest case as a dump."""
        write_copy(as_dump(self._failure(failure).op), Path(path), overwrite=overwrite)

    def write_test(
        self, path: str | os.PathLike[str], *, failure: int = 0, overwrite: bool = False
    ) -> None:
        """Write a pytest file with a failure's smallest case, which fails until it is mended."""
        chosen = self._failure(failure)
        source = self.rerun.test(chosen.case, f"It {chosen.rule}.", Path(path).absolute().parent)
        with new_file(Path(path), overwrite) as scratch:
            scratch.write_text(source, encoding="utf-8")

    def _failure(self, number: int) -> Failure:
        if not 0 <= number < len(self.failures):
            have = text.plural(len(self.failures), "failure")
            raise AdumpError(f"the check of {self.name} has {have}, so there is none at {number}")
        return self.failures[number]

    def lines(self) -> Iterator[str]:
        for failure in self.failures:
            yield from _failure_lines(self.name, failure, len(self._swept))
        counts = Counter(str(trial.outcome) for trial in self._swept)
        if self._passes and not any(trial.has_results for trial in self._passes):
            counts[_NO_RESULTS] = counts.pop(PASSED)
        summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
        if self.failures:
            yield summary
        elif self._unjudged_dtypes:
            yield f"NOT JUDGED  {self.name} in {', '.join(self._unjudged_dtypes)}: {summary}"
        else:
            yield f"{'PASS' if self.passed else 'UNPROVED'}  {self.name}: {summary}"
        for label, trials in (("refused", self.refused), ("unchecked", self.unchecked)):
            if trials:
                yield from text.field(label, f"{trials[0].case}: {trials[0].detail}")
            if trials and label == "refused" and self.refusal_rule:
                yield from text.field("rule", self.refusal_rule)
        for note, count in Counter(n for trial in self._passes for n in trial.notes).most_common():
            yield from text.field("note", f"in {text.plural(count, 'trial')}: {note}")

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def _failure_lines(name: str, failure: Failure, swept: int) -> Iterator[str]:
    part = ", backward" if failure.backward else ""
    yield f"FAULT  {name}{part}: {failure.kind} in {failure.count:,} of {swept:,} trials"
    yield from text.field("rule", failure.rule + (f" ({failure.tested})" if failure.tested else ""))
    yield from text.field("smallest", failure.case)
    if failure.verdict:
        yield from text.field("example", failure.shown)
        for label, value in diff_view.op_fields(failure.verdict):
            yield from text.field(label, value)
    else:
        yield from text.field("cause", failure.diagnosis.text)
    if failure.saved:
        yield from text.field("inputs", text.command("show", failure.saved, 0), wrap=False)
    yield ""


def _row(trial: Trial) -> Mapping[str, Any]:
    case = trial.case
    own = {
        "dtype": case.dtype,
        "values": case.values,
        **{f"layout of {name}": layout for name, layout in case.layouts.items()},
        "seed": case.seed,
        "stage": trial.stage,
        "outcome": str(trial.outcome),
        "backward": trial.backward,
        "error_over_tolerance": trial.ratio,
        "detail": trial.detail,
    }
    return {f"size {axis}" if axis in own else axis: n for axis, n in case.sizes.items()} | own
