"""Running the cases of a check, and narrowing down each way in which they fail."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adump.analysis.compare.results import Diagnosis
from adump.analysis.verdict.results import OpResult
from adump.checking import gradients, narrowing, undefined
from adump.checking.cases import WITH_ZEROS, Case
from adump.checking.judging import DIAGNOSED, PASSED, Judge, Judged
from adump.checking.making import Maker
from adump.checking.results import Failure, Trial
from adump.checking.sweep import Space
from adump.runtime.guards import Trouble
from adump.runtime.isolation import Sandbox


class Search:
    """Runs each case once, and remembers what came of it."""

    def __init__(
        self,
        maker: Maker,
        space: Space,
        runs: Sequence[tuple[Sandbox, Judge]],  # forward, and perhaps backward
        repeats: int,
        random: np.random.Generator,
    ) -> None:
        self._maker, self._space, self._runs = maker, space, runs
        self._repeats, self._random = repeats, random
        self.trials: dict[tuple[Any, ...], Trial] = {}
        self._failed: dict[tuple[Any, ...], Judged] = {}  # only while shrinking, to save memory

    def _run(self, case: Case) -> tuple[Judged, bool]:
        """What came of a case, and whether that was in the backward pass."""
        (sandbox, judge), *backward = self._runs
        found = judge.run(sandbox, self._maker.make(case), self._repeats)
        if found.outcome != PASSED or not backward:
            return undefined.excused(found, judge, case.values, backward=False), False
        sandbox, judge = backward[0]
        notes = found.notes
        found = judge.run(sandbox, gradients.backward_call(found.run.op, case), self._repeats)
        if found.outcome == Trouble.REFUSED:  # the forward pass took these inputs
            found = replace(found, outcome=Trouble.ERROR)
        found = undefined.excused(found, judge, case.values, backward=True)
        return replace(found, notes=tuple(dict.fromkeys((*notes, *found.notes)))), True

    def trial(self, case: Case, stage: str) -> Trial:
        if case.key not in self.trials:
            found, backward = self._run(case)
            ratio = found.verdict.ratio if found.verdict else None
            trial = Trial(case, stage, found.outcome, found.text, backward, ratio)
            trial = replace(trial, notes=found.notes, has_results=bool(found.run.op.results))
            self.trials[case.key] = trial
            if trial.failed and stage != "rule":
                self._keep(trial, found)
        return self.trials[case.key]

    def _keep(self, trial: Trial, found: Judged) -> None:
        """Hold on to a failing call, since a race may not fail again. Of the sweep's, the least."""
        kind = trial.outcome, trial.backward
        if trial.stage == "sweep":
            rivals = [self.trials[key] for key in self._failed]
            for rival in (r for r in rivals if (r.outcome, r.backward) == kind):
                if _weight(rival.case) <= _weight(trial.case):
                    return
                del self._failed[rival.case.key]
        self._failed[trial.case.key] = found

    def failures(self) -> list[Failure]:
        starts = [self.trials[key] for key in self._failed]
        counts = Counter((trial.outcome, trial.backward) for trial in self.trials.values())
        starts.sort(key=lambda trial: -counts[trial.outcome, trial.backward])
        return [self._narrowed(trial, counts[trial.outcome, trial.backward]) for trial in starts]

    def _narrowed(self, start: Trial, count: int) -> Failure:
        def fails(case: Case, stage: str) -> bool | None:
            trial = self.trial(case, stage)
            if (trial.outcome, trial.backward) == (start.outcome, start.backward):
                return True
            return False if trial.outcome == PASSED else None

        def fails_and_is_kept(case: Case) -> bool:
            if fails(case, "shrink") and case.key not in self._failed:
                found, backward = self._run(case)
                if (found.outcome, backward) == (start.outcome, start.backward):
                    self._failed[case.key] = found
            return bool(fails(case, "shrink")) and case.key in self._failed

        least = narrowing.smallest(start.case, self._space, fails_and_is_kept)
        shown = narrowing.roomy(least, self._space, fails_and_is_kept)

        def tells(case: Case) -> bool | None:
            """Zeros hide most faults by luck, so such a pass says nothing about their rule."""
            found = fails(case, "rule")
            hidden = case.values in WITH_ZEROS and least.values not in WITH_ZEROS
            return None if hidden and not found else found

        seen = [least, shown, *(trial.case for trial in self.trials.values())]
        rule, tested = narrowing.rule(seen, self._space, tells, self._random)
        example, verdict = self._failed[shown.key], None
        diagnosis = Diagnosis("", str(start.outcome), self._failed[least.key].text)
        if start.outcome in DIAGNOSED:
            verdict = self._runs[start.backward][1].diagnosed(example.run.op)
            if least.values in WITH_ZEROS and self._space.values[0] not in WITH_ZEROS:
                verdict = _blaming_zeros(verdict)
            diagnosis = verdict.diagnosis or replace(diagnosis, text=example.text)
        return Failure(
            kind=str(start.outcome),
            backward=start.backward,
            case=least,
            op=self._failed[least.key].for_dump,
            rule=rule,
            tested=tested,
            diagnosis=diagnosis,
            shown=shown,
            verdict=verdict,
            count=count,
        )


def _blaming_zeros(verdict: OpResult) -> OpResult:
    """Many mistakes give the same result for zeros, so none of them can be singled out."""
    text = "exact zeros are mishandled: the same case passes with other values"
    results = (
        replace(each, diagnosis=each.diagnosis and Diagnosis(each.diagnosis.where, "zeros", text))
        for each in verdict.results
    )
    return replace(verdict, results=tuple(results))


def _weight(case: Case) -> int:
    return int(np.prod(list(case.sizes.values())))
