"""Testing hypotheses stage by stage, and choosing among those that hold."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from adump.analysis.diagnose import budget as limits
from adump.analysis.diagnose.budget import Budget, OutOfTime
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.explainers import STAGES, Explainer
from adump.analysis.diagnose.fit import Fit, is_promising, measure, prediction
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction, View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.analysis.diagnose.windows import Windows
from adump.model import threads
from adump.model.errors import DamageError

# Thousands of changes to a call are tried, so one must be this unlikely to fit by chance.
_LEAST_EVIDENCE_BITS = 16.0
_FEWEST_LOCAL = 16  # wrong elements, for a change that is made in only a part of the output
_LEAST_LOCAL_DENSITY = 0.6  # of that part; in 16 bits, many of its errors stay within the bound
_SHARP_BITS = 10.0  # of evidence in each wrong element, beyond which no rival need be tested
_MOST_TOLD = 3
_SETTLING_SHARE = 0.75  # of the wrong elements, that a cause must cover to end the search
_BLANKING = ("overflow", "masked row", "wrong epsilon", "wrong start")
# On uniform inputs almost any change fits by chance. Only the evident causes are named, and the
# commonest slips of a loop if they have no number that was fitted to the data.
_EVIDENT = ("never written", "overflow", "masked row", "convention")
_COMMONEST = ("dropped term", "lower precision")
_UNIFORM = "the inputs are so uniform that many causes look alike; run it on random data"


@dataclass(frozen=True)
class Finding:
    """A hypothesis that holds."""

    explainer: Explainer
    hypothesis: Hypothesis[Any]
    fit: Fit

    @property
    def is_local(self) -> bool:
        return self.explainer.changes_call and self.fit.is_local(self.hypothesis.spare)

    @property
    def doubt(self) -> float:
        """A cause that predicts every element goes before one that leaves some out."""
        return self.fit.is_local(self.hypothesis.spare) + 1 - self.fit.claimed / self.fit.wrong

    def repeats(self, other: "Finding") -> bool:
        """Whether it would only say the same in other words."""
        ours, theirs = self.hypothesis, other.hypothesis
        if self.explainer is other.explainer:
            return ours.subject in ("", theirs.subject) or theirs.subject in ours.subject.split(
                " and "
            )
        return ours.kind == theirs.kind

    @property
    def text(self) -> str:
        if self.is_local:
            return f"{self.hypothesis.text} (only in the part that is wrong)"
        return self.hypothesis.text


class Search:
    """The search for the cause of one wrong tensor."""

    def __init__(self, mismatch: Mismatch) -> None:
        self.mismatch, self.budget = mismatch, Budget()
        self.failure = ""
        op, reference = mismatch.op, mismatch.pair.reference
        self.windows = Windows(mismatch, op, reference, self.budget) if op and reference else None

    def again(self, earlier: Iterable[tuple[Explainer, str]]) -> list[Finding]:
        """Test only what explained an earlier fault: each explainer, and the text that it gave."""
        found: list[Finding] = []
        with contextlib.suppress(OutOfTime):
            for explainer, text in earlier:
                found += self._test(explainer, only=text)
        return self._confirmed([one for one in found if one.fit.is_close(self.mismatch.unit)])

    def run(self, *, with_calls: bool) -> list[Finding]:
        """The causes that fit best. It ends with the first stage that leaves only rounding."""
        found: list[Finding] = []
        for stage in STAGES:
            if stage.last_resort and found:
                continue
            for explainer in stage.explainers:
                if explainer.changes_call and (not with_calls or self.budget.note):
                    continue
                try:
                    for finding in self._test(explainer):
                        found.append(finding)
                except OutOfTime:
                    self.budget.note = f"the search stopped at its limit of {limits.SECONDS:g} s"
                except DamageError:
                    raise
                except Exception as error:  # the verdict must not be lost for an explanation
                    if os.environ.get("ADUMP_DEBUG"):
                        raise
                    self.failure = f"part of the search failed with an internal error, {error!r}"
            if any(map(self._settles, found)) and not self._may_be_chance(found):
                if best := self._confirmed(found):
                    return best
                found.clear()
        best = self._confirmed(found)
        if self._may_be_chance(best):
            self.budget.note = _UNIFORM
        return best

    def _may_be_chance(self, found: list[Finding]) -> bool:
        evident = any(finding.hypothesis.kind in _EVIDENT for finding in found)
        return self.mismatch.has_uniform_inputs and not evident

    def _settles(self, finding: Finding) -> bool:
        fit = finding.fit
        covers = fit.claimed >= _SETTLING_SHARE * fit.wrong
        return covers and fit.is_close(self.mismatch.unit) and not finding.is_local

    def _is_final(self, finding: Finding) -> bool:
        """Where the errors are only a few roundings, a near miss looks close too."""
        sharp = finding.fit.evidence >= _SHARP_BITS * finding.fit.claimed
        return sharp and self._settles(finding) and not finding.doubt

    @cached_property
    def _call(self) -> Call | None:
        call = self.windows.first() if self.windows else None
        if self.windows and not call:
            most = limits.MOST_ELEMENTS
            self.budget.note = f"the call was not searched: it cannot be cut to {most:,} elements"
        return call

    def _test(self, explainer: Explainer, only: str = "") -> Iterator[Finding]:
        view = self._call if explainer.changes_call else self.mismatch.view
        if view is None:
            return
        settled = set()
        with contextlib.suppress(NoPrediction, np.linalg.LinAlgError):
            for hypothesis in explainer.propose(view if explainer.changes_call else self.mismatch):
                key = hypothesis.subject
                if key in settled or (only and hypothesis.text != only):
                    continue
                if explainer.changes_call:
                    self.budget.check()
                predicted = prediction(hypothesis, view)
                if not predicted or not (hypothesis.bound or is_promising(view, *predicted)):
                    continue
                fit = measure(hypothesis, view, *predicted, self.mismatch.location)
                if self._holds(finding := Finding(explainer, hypothesis, fit)):
                    yield finding
                    if only or (explainer.first_only and self._settles(finding)):
                        return
                    # A small window may not tell two sizes of tile apart, but the whole will.
                    if self._is_final(finding) and self._is_whole(view):
                        settled.add(key)

    def _is_whole(self, view: View) -> bool:
        return view.actual.size == self.mismatch.check.actual.size

    @cached_property
    def _is_blank(self) -> bool:
        """Whether all elements are NaN, or all zero, which almost any slip can bring about."""
        actual = self.mismatch.view.actual
        return not (np.isfinite(actual).any() and actual.any())

    def _holds(self, finding: Finding) -> bool:
        fit, hypothesis = finding.fit, finding.hypothesis
        if not fit.holds(hypothesis.spare, self.mismatch.unit):
            return False
        if hypothesis.everywhere and fit.is_local(hypothesis.spare):
            return False
        if self._may_be_chance([finding]):
            common = finding.explainer.changes_call and hypothesis.kind in _COMMONEST
            if hypothesis.freedom or not common:
                return False
        if not finding.explainer.changes_call:
            return True
        if self._is_blank and hypothesis.kind not in _BLANKING:
            return False
        if finding.is_local:
            # Any input read as zero would explain a block of zeros.
            varied = np.unique(self.mismatch.wrong.actual).size > 1
            dense = self.mismatch.location.density >= _LEAST_LOCAL_DENSITY
            if fit.wrong < _FEWEST_LOCAL or not (dense and varied):
                return False
        return fit.evidence >= _LEAST_EVIDENCE_BITS + hypothesis.freedom

    def _confirmed(self, found: list[Finding]) -> list[Finding]:
        """The best that also holds on the whole tensor, and those that fit as well."""
        unit, kept = self.mismatch.unit, list[Finding]()
        self.budget.restart()
        left = list(found)
        while left and not kept:
            best = min(left, key=lambda f: (not f.fit.is_close(unit), f.doubt, f.fit.misfit))
            tied = [f for f in left if f.doubt == best.doubt and f.fit.ties_with(best.fit, unit)]
            left = [finding for finding in left if not any(finding is other for other in tied)]
            for finding in tied:
                new = len(kept) < _MOST_TOLD and not any(map(finding.repeats, kept))
                if new and (whole := self._whole(finding)):
                    kept.append(whole)
        least = min((finding.doubt for finding in kept), default=0)
        return [finding for finding in kept if finding.doubt == least]

    def _whole(self, finding: Finding) -> Finding | None:
        """The finding with its fit on the whole tensor, if it holds there."""
        hypothesis, location = finding.hypothesis, self.mismatch.location

        @np.errstate(all="ignore")
        def measured(view: View) -> tuple[int, Fit | None]:
            predicted = prediction(hypothesis, view)
            return view.actual.size, predicted and measure(hypothesis, view, *predicted, location)

        parts: Iterable[tuple[int, Fit | None]]
        if finding.explainer.changes_call:
            assert self.windows is not None
            assert self._call is not None
            if self._is_whole(self._call):
                return finding
            parts = map(measured, self.windows.all())
        elif self.mismatch.in_view:
            return finding
        else:
            view_of = self.mismatch.view_of
            parts = threads.in_parallel(lambda box: measured(view_of(box)), location.boxes)
        fit, seen = Fit(), 0
        try:
            for size, part in parts:
                if part is None:
                    return None
                fit, seen = fit + part, seen + size
                if fit.missed + fit.spoilt_inside > hypothesis.spare * location.count:
                    return None
        except OutOfTime:
            if not fit.wrong:
                self.budget.note = "a cause that fits a window could not be confirmed in time"
                return None
            share = seen / self.mismatch.check.actual.size
            self.budget.note = f"time ran out when {share:.0%} of the output had confirmed this"
        whole = Finding(finding.explainer, hypothesis, fit)
        return whole if self._holds(whole) else None
