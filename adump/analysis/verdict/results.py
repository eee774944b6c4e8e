"""What a diff finds of one operator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from adump.analysis.compare.comparison import Basis
from adump.analysis.compare.results import Diagnosis, TensorResult
from adump.analysis.verdict.causes import Cause
from adump.model.dump import LazySequence
from adump.model.records import CallSite, DeviceInfo, ExceptionInfo, Task


class Verdict(StrEnum):
    MATCH = "match"
    FAULT = "fault"
    INHERITED = "inherited"
    FAILED = "failed"
    UNMATCHED = "unmatched"
    UNCHECKED = "unchecked"


class Against(StrEnum):
    """What an operator's results were compared with."""

    REFERENCE = "reference"
    DUMP = "dump"
    POISON = "poison"
    OPTIMISED = "optimised"  # its value in an optimised run, with what its own nodes give
    REGION = "region"  # the other run's, with both evaluated in float64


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
    rule: str = ""  # the name of the rule that gave the verdict
    cause: Cause | None = None  # what `reason` and `origin` are made from
    variables: Mapping[str, str] = field(default_factory=dict)  # by the tensors' labels
    device_infos: tuple[DeviceInfo, ...] = ()  # only of an operator that failed

    @property
    def is_culprit(self) -> bool:
        return self.verdict in (Verdict.FAULT, Verdict.FAILED)

    @property
    def is_source(self) -> bool:
        """Whether it inherited a difference that began at no other operator."""
        return self.verdict is Verdict.INHERITED and not (self.cause and self.cause.origin)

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


class ManyResults(LazySequence[OpResult]):
    """The results of a long run. Those of its equal pairs are made when they are asked for."""

    def __init__(
        self,
        count: int,
        between: Callable[[int, int], Iterator[OpResult]],
        judged: Sequence[OpResult],
        samples: Sequence[tuple[OpResult, int]],
    ) -> None:
        """Each of the `samples` is a match, and comes with how many equal pairs it stands for."""
        super().__init__(count, lambda at: next(between(at, at + 1)), "result")
        self._between, self.judged, self.samples = between, judged, samples

    def __iter__(self) -> Iterator[OpResult]:
        return self._between(0, len(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def judged(ops: Sequence[OpResult]) -> Sequence[OpResult]:
    """All that did not match and all that enclose those, among others."""
    return ops.judged if isinstance(ops, ManyResults) else ops


def with_verdict(ops: Sequence[OpResult], *verdicts: Verdict) -> list[OpResult]:
    searched = ops if Verdict.MATCH in verdicts else judged(ops)
    return [op for op in searched if op.verdict in verdicts]


def counted(ops: Sequence[OpResult]) -> list[tuple[OpResult, int]]:
    """For sums over figures and notes: each result, with how many it stands for."""
    return [
        *((op, 1) for op in judged(ops)),
        *(ops.samples if isinstance(ops, ManyResults) else ()),
    ]
