"""Running one call of a kernel under guard, and judging it by its reference."""

from dataclasses import dataclass, replace
from pathlib import Path

from adump.analysis.compare.tolerance import Override
from adump.analysis.diffing import diff
from adump.analysis.pair.pairs import Pair
from adump.analysis.rules_file import RulesFile
from adump.analysis.schedule.parts import rank_parts
from adump.analysis.schedule.tasks import BY_REFERENCE, gather_task
from adump.analysis.verdict.deciding import decide
from adump.analysis.verdict.gather import FactFinder
from adump.analysis.verdict.results import OpResult, Verdict
from adump.kernels.expected import Reference, Unchecked, Violation, targets
from adump.kernels.registry import References
from adump.model.dump import Dump
from adump.model.errors import AdumpError, Caveat
from adump.model.operator import Operator
from adump.runtime import guards
from adump.runtime.guards import Guarded, Trouble
from adump.runtime.isolation import Sandbox

PASSED, UNCHECKED = "passed", "unchecked"
UNDEFINED = "undefined"  # it differs only where its reference has no one right answer
NO_FAILURES = (PASSED, UNCHECKED, UNDEFINED, Trouble.REFUSED)
_BY_VALUES = (None, Trouble.RACE)
DIAGNOSED = (Trouble.WRONG, Trouble.UNWRITTEN)  # any diff finds these, and says where


@dataclass(frozen=True)
class Judged:
    """`outcome` is PASSED, UNCHECKED, UNDEFINED or a `Trouble`, and `text` says more."""

    outcome: str
    text: str
    run: Guarded
    verdict: OpResult | None = None
    notes: tuple[str, ...] = ()  # what limits a pass

    @property
    def failed(self) -> bool:
        return self.outcome not in NO_FAILURES

    @property
    def for_dump(self) -> Operator:
        """Wrong values show in any diff. What only the guards saw is recorded as an exception."""
        if self.outcome in DIAGNOSED:
            return self.run.op
        return self.run.marked


def _caveats(verdict: OpResult) -> list[str]:
    of_results = (note for result in verdict.results for note in result.comparison.notes)
    return [note for note in (*verdict.notes, *of_results) if isinstance(note, Caveat)]


def as_dump(op: Operator) -> Dump:
    return Dump(Path(op.name), "adump", [replace(op, index=0, parent=None, rank=None)])


@dataclass(frozen=True)
class Judge:
    reference: Reference | None
    rtol: float | None = None
    atol: float | None = None

    def _given(self, op: Operator) -> dict[str, Reference]:
        return {op.type: self.reference} if self.reference else {}

    def verdict(self, op: Operator) -> OpResult:
        """Without a diagnosis, which takes far longer."""
        finder = FactFinder(
            References(self._given(op)), RulesFile(), Override(self.rtol, self.atol)
        )
        (part,) = rank_parts(as_dump(op))
        (facts,) = gather_task(finder, part, None, [Pair(0, None, BY_REFERENCE)], [None])
        return decide(facts)

    def diagnosed(self, op: Operator) -> OpResult:
        return diff(as_dump(op), references=self._given(op), rtol=self.rtol, atol=self.atol).ops[0]

    def run(self, sandbox: Sandbox, op: Operator, repeats: int) -> Judged:
        found = sandbox.run(op, repeats)
        if found.op.changed_inputs and found.op.outputs and not found.trouble:
            found = guards.with_inputs_checked(found, self._may_change(op, found.op))
        return self.judged(found)

    def judged(self, found: Guarded) -> Judged:
        if found.trouble not in _BY_VALUES:
            return Judged(str(found.trouble), found.text, found)
        verdicts = []
        for each in (found.op, *found.others):
            verdicts.append(verdict := self.verdict(each))
            if verdict.is_culprit:
                found = replace(found, op=each)
                wrong = (result.comparison.reason for result in verdict.results)
                text = verdict.reason or next(filter(None, wrong), "")
                if found.trouble is None:
                    return Judged(Trouble.WRONG, text, found, verdict)
                return Judged(found.trouble, found.text, found, verdict)
        unjudged = next((one for one in verdicts if one.verdict is not Verdict.MATCH), None)
        # Results that vary and are all right come from sums in another order, or from ties.
        if found.trouble and unjudged:
            return Judged(found.trouble, found.text, found)
        if unjudged:
            return Judged(UNCHECKED, unjudged.reason, found, unjudged)
        text = guards.VARIES if found.others else ""
        notes = dict.fromkeys(filter(None, (text, *_caveats(verdicts[0]))))
        return Judged(PASSED, text, found, verdicts[0], tuple(notes))

    def _may_change(self, before: Operator, after: Operator) -> set[int]:
        """The inputs that the reference gives new values for, or that the recorded call changed."""
        slots = {tensor.index for tensor in before.changed_inputs}
        if self.reference is None:
            return slots
        try:
            judged = targets(after, self.reference.expect(after))
        except (AdumpError, Unchecked, Violation):
            return {tensor.index for tensor in after.changed_inputs}  # the verdict will say why
        return {tensor.index for tensor in after.changed_inputs if tensor in judged}
