"""`adump shrink`: the smallest part of a recorded call that still shows its fault."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adump.analysis.verdict.results import OpResult
from adump.checking import cuts
from adump.checking.cuts import Group, Windows
from adump.checking.judging import DIAGNOSED, Judge, Judged
from adump.checking.sweep import EDGES
from adump.kernels.expected import Reference
from adump.model import dtypes
from adump.model.blocks import whole
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import Status
from adump.runtime import guards, isolation, rerun
from adump.runtime.guards import Trouble
from adump.runtime.isolation import Sandbox

# A diagnosis needs some elements to go on, so these least lengths are tried in turn.
_LEAST_LENGTHS = (1, 4, 8, 32)
_STEPS = (1.0, 0.25)  # values are simplified to multiples of these
_SAME_VALUES = 1e-9  # relative; a reference's sums may run in another order on a part


@dataclass(frozen=True)
class Shrunk:
    op: Operator  # as a dump should hold it
    kind: str  # of the fault: a `Trouble`
    text: str
    verdict: OpResult | None  # with a diagnosis, if the values are wrong
    calls: int = 0  # of the kernel
    notes: Sequence[str] = ()


def _cause(verdict: OpResult | None) -> str:
    return (
        verdict.diagnosis.kind if verdict and verdict.diagnosis and verdict.diagnosis.text else ""
    )


def _worst(op: Operator, verdict: OpResult | None) -> dict[cuts.Axis, int]:
    """The worst element's position along each axis of the first wrong result."""
    for tensor, result in zip(op.results, verdict.results if verdict else (), strict=False):
        if not result.comparison.passed and (worst := result.comparison.worst):
            return {(tensor.type, tensor.index, a): at for a, at in enumerate(worst.index)}
    return {}


def _around(at: int, length: int, group: Group) -> slice:
    start = max(min(at - length // 2, group.length - length), 0)
    return slice(start, min(start + length, group.length))


def with_kernel(
    op: Operator, kernel: Callable[..., Any], judge: Judge, timeout: float = isolation.TIMEOUT
) -> Shrunk:
    """Cut the axes and simplify the values for as long as `kernel` fails in the same way."""
    with Sandbox(kernel, timeout, isolate=isolation.can_fork(kernel, op)) as sandbox:
        return replace(_Shrinker(op, sandbox, judge).shrunk(), calls=sandbox.calls)


class _Shrinker:
    def __init__(self, op: Operator, sandbox: Sandbox, judge: Judge) -> None:
        self._op, self._sandbox, self._judge = op, sandbox, judge
        self._known: dict[Any, Judged | None] = {}
        for self._repeats in (1, guards.REPEATS):  # most faults show in one call
            self._first = judge.run(sandbox, op, self._repeats)
            if self._first.failed:
                return
        if self._first.outcome == Trouble.REFUSED:  # but these inputs are the ones that matter
            self._repeats = 1
            return
        why = f" ({self._first.text})" if self._first.text else ""
        raise AdumpError(
            f"this kernel shows no fault on op {op.index}{why}, so there is nothing to shrink. "
            "Check --kernel and --reference, or leave out --kernel to cut the recorded outputs"
        )

    def shrunk(self) -> Shrunk:
        cause = _cause(self._diagnosed(self._first))
        best, verdict, same = self._explained(self._smallest(cuts.tied_groups(self._op)), cause)
        # Axes of equal length may be unrelated. Cutting them apart may also break a rule of the
        # kernel that its reference lacks, so it counts only if the very same cause remains.
        if cause and self._judge.reference:
            split = cuts.split_groups(self._op, self._judge.reference)
            if len(split) > len({group.length for group in split}):
                other, its_verdict, kept = self._explained(self._smallest(split), cause)
                if kept and (not same or _bytes(other) < _bytes(best)):
                    best, verdict, same = other, its_verdict, True
        best, verdict = self._simplified(best, verdict)
        notes = [] if same else ["this case is too small to show the cause that the whole call did"]
        return Shrunk(best.for_dump, str(best.outcome), best.text, verdict, notes=notes)

    def _diagnosed(self, found: Judged) -> OpResult | None:
        return self._judge.diagnosed(found.run.op) if found.outcome in DIAGNOSED else None

    def _run(self, op: Operator) -> Judged | None:
        """What came of the call, if it fails in the same way."""
        found = self._judge.run(self._sandbox, op, self._repeats)
        raised = (
            each.run.op.exception and each.run.op.exception.type for each in (found, self._first)
        )
        return found if found.outcome == self._first.outcome and len(set(raised)) == 1 else None

    def _fails(self, windows: Windows) -> Judged | None:
        key = frozenset((g, w.start, w.stop) for g, w in windows.items() if _length(w) < g.length)
        if not key:
            return self._first
        if key not in self._known:
            small: Operator | None = cuts.cut(self._op, windows)
            if small and self._judge.reference:
                small = cuts.fitted(small, self._judge.reference)
            self._known[key] = self._run(small) if small else None
        return self._known[key]

    def _smallest(self, groups: Sequence[Group]) -> dict[Group, slice]:
        """Axes that do not matter go first, since that makes every later call cheap."""
        windows = {group: slice(0, group.length) for group in groups}
        worst = _worst(self._first.run.op, self._first.verdict)
        for group in groups:
            places = [0, *(at for axis, at in worst.items() if axis in group.axes)]
            trials = ({**windows, group: slice(at, at + 1)} for at in places)
            windows = next(filter(self._fails, trials), windows)
        while True:
            before = dict(windows)
            for group in groups:
                windows[group] = self._shortest(windows, group, from_end=False)
                windows[group] = self._shortest(windows, group, from_end=True)
            if windows == before:
                return windows

    def _shortest(self, windows: Windows, group: Group, from_end: bool) -> slice:
        """The shortest beginning or end of the group's window that still fails."""
        now = windows[group]

        def part(length: int) -> slice:
            start = now.stop - length if from_end else now.start
            return slice(start, start + length)

        def fails(length: int) -> bool:
            return bool(self._fails({**windows, group: part(length)}))

        low, high = 0, _length(now)
        # A fault of size shows at the beginning too, so the end needs no look at every edge.
        for length in (n for n in EDGES if n < high and not (from_end and n & (n - 1))):
            if fails(length):
                high = length
                break
            low = length
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fails(middle) else (middle, high)
        return part(high)

    def _explained(self, least: Windows, cause: str) -> tuple[Judged, OpResult | None, bool]:
        """The smallest case that has `cause`, or else the smallest of all; and whether it has."""
        tried: list[tuple[Judged, OpResult | None]] = []
        windows = dict(least)
        for length in _LEAST_LENGTHS:
            for group, window in windows.items():
                grown = {**windows, group: _around(window.start, length, group)}
                if _length(window) < length and self._fails(grown):
                    windows[group] = grown[group]
            found = self._fails(windows)
            assert found
            if not (tried and tried[-1][0] is found):
                tried.append((found, verdict := self._diagnosed(found)))
                if not cause or _cause(verdict) == cause:
                    return found, verdict, True
        return *tried[0], False

    def _simplified(self, best: Judged, verdict: OpResult | None) -> tuple[Judged, OpResult | None]:
        for slot in range(len(best.run.op.inputs)):
            for found in filter(None, map(self._run, _rounded(best.run.op, slot))):
                if _cause(its := self._diagnosed(found)) == _cause(verdict):
                    best, verdict = found, its
                    break
        return best, verdict


def _length(window: slice) -> int:
    return int(window.stop - window.start)


def _bytes(found: Judged) -> int:
    return sum(tensor.nbytes for tensor in found.run.op.tensors)


def _rounded(op: Operator, slot: int) -> Iterator[Operator]:
    tensor = op.inputs[slot]
    shared = (
        tensor.place
        and [t for t in op.inputs if t.place and t.place.buffer == tensor.place.buffer][1:]
    )
    if dtypes.is_floating(tensor.dtype_name) and not shared:
        for step in _STEPS:
            with np.errstate(all="ignore"):
                values = (np.round(dtypes.widen(tensor.numpy()) / step) * step).astype(tensor.dtype)
            simpler = rerun.holding(tensor, np.asarray(values))
            if rerun.same_values(simpler, tensor):
                return
            yield replace(op, inputs=(*op.inputs[:slot], simpler, *op.inputs[slot + 1 :]))


def without_kernel(op: Operator, judge: Judge) -> Shrunk:
    """Cut the recorded tensors around the worst element, along the axes that allow it: those on
    which the reference gives the same values for a part as it does for the whole."""
    first = judge.diagnosed(op)
    if op.status is not Status.OK or not first.is_culprit or judge.reference is None:
        why = first.reason or "it matches its reference"
        raise AdumpError(
            f"op {op.index} has no wrong outputs to cut out: {why}. Give its kernel with "
            f"--kernel {op.type}=file.py:function, or a reference with --reference"
        )
    worst, reference = _worst(op, first), judge.reference
    groups = cuts.split_groups(op, reference)
    places = {group: at for group in groups for axis, at in worst.items() if axis in group.axes}
    exact = cuts.computed(op, reference) or ()
    tried: list[Shrunk] = []
    for length in _LEAST_LENGTHS:
        windows: dict[Group, slice] = {}
        for group, at in places.items():
            # The reference may depend on positions, as a causal mask does, and take only a prefix.
            for window in (
                _around(at, length, group),
                slice(0, min(max(at + 1, length), group.length)),
            ):
                if _is_separable(op, {**windows, group: window}, reference, exact):
                    windows[group] = window
                    break
        small = cuts.cut(op, windows)
        if (verdict := judge.diagnosed(small)).is_culprit:
            whole_call = (
                [] if windows else ["no axis of this operator can be cut without its kernel"]
            )
            tried.append(Shrunk(small, Trouble.WRONG, verdict.reason, verdict, notes=whole_call))
            if _cause(verdict) == _cause(first) or not _cause(first):
                return tried[-1]
    if not tried:
        note = "no part of this call shows the fault by itself"
        return Shrunk(cuts.cut(op, {}), Trouble.WRONG, first.reason, first, notes=[note])
    assert first.diagnosis
    return replace(tried[-1], notes=[f"the whole call looked like this: {first.diagnosis.text}"])


def _is_separable(
    op: Operator, windows: Windows, reference: Reference, exact: Sequence[Any]
) -> bool:
    small = cuts.cut(op, windows)
    parts = cuts.computed(small, reference) or ()
    if len(parts) != len(exact) or not parts:
        return False
    for recorded, kept, part, full in zip(op.results, small.results, parts, exact, strict=False):
        if part is None or full is None or (part.shape, full.shape) != (kept.shape, recorded.shape):
            return False
        ours, theirs = part.read(whole(part.shape)), full.read(cuts.box_of(recorded, windows))
        ours, theirs = dtypes.widen(ours), dtypes.widen(theirs)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if not np.allclose(ours, theirs, _SAME_VALUES, _SAME_VALUES * scale, equal_nan=True):
            return False
    return True
