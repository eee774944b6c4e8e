"""Where a reference has no one right answer for zeros, or for extreme integers.

A right kernel may differ from it there: at 0 / 0, between tied elements, at a kink of a gradient,
and where integers overflow. Everywhere else such a case is judged like any other.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from adump.checking import cuts
from adump.checking.cases import EDGE_VALUES, EXTREME
from adump.checking.judging import PASSED, UNCHECKED, UNDEFINED, Judge, Judged
from adump.kernels.expected import Expected, Reference, Unchecked, Violation, targets
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.runtime import rerun
from adump.runtime.guards import Trouble

_NO_RESULT = (Trouble.REFUSED, Trouble.ERROR, Trouble.CRASH, Trouble.HANG)
_NEARLY_ZERO = 1e-9  # small, yet it still tells the exponentials of two zeros apart
_SAME = 1e-5  # results this near to each other have neither jumped nor overflowed


def excused(found: Judged, judge: Judge, values: str, backward: bool) -> Judged:
    """`found`, or UNDEFINED if it fails to pass only for want of one right answer."""
    if values not in EDGE_VALUES or judge.reference is None:
        return found
    lenient = _Lenient(judge.reference, values, backward)
    if found.outcome in _NO_RESULT:
        undefined = lenient.lacks_an_answer(found.run.op)
    elif found.outcome in (Trouble.WRONG, Trouble.RACE):
        undefined = replace(judge, reference=lenient).judged(found.run).outcome == PASSED
    else:
        undefined = found.outcome == UNCHECKED
    return replace(found, outcome=UNDEFINED) if undefined else found


@dataclass(frozen=True)
class _Lenient(Reference):
    """Expects whatever the kernel gave, wherever `strict` has no one right answer."""

    strict: Reference
    values: str
    backward: bool

    def lacks_an_answer(self, op: Operator) -> bool:
        results = cuts.computed(op, self.strict)
        return results is None or any(
            self._unanswered(op, at, result.numpy()).any()
            for at, result in enumerate(results)
            if result
        )

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        entries = list(self.strict.expect(op))
        # Any finite result may be right at a tie or a kink, and one choice may move all others.
        has_choice = self.values != EXTREME and (self.backward or self._has_tie(op))
        for at, (entry, result) in enumerate(zip(entries, targets(op, entries), strict=True)):
            if entry and result and result.shape == entry.values.shape:
                exact, given = entry.values.numpy(), result.numpy()
                free = self._unanswered(op, at, exact) | (has_choice & _is_finite(given))
                if free.any():
                    values = Tensor.of(np.where(free, given.astype(exact.dtype), exact))
                    bound = entry.bound and Tensor.of(np.where(free, 0, entry.bound.numpy()))
                    entries[at] = replace(entry, values=values, bound=bound, finding="")
        return entries

    def _unanswered(self, op: Operator, at: int, exact: Array) -> Array:
        """Where a result is not finite, or overflows inside the reference or the kernel's types."""
        found = ~_is_finite(exact)
        if self.values != EXTREME:
            return found
        roomier = self._on(op, _roomier)[at : at + 1]
        if roomier and roomier[0].shape == exact.shape:
            found = found | ~np.isclose(dtypes.widen(exact), roomier[0], _SAME, 0)
        ranges = [np.iinfo(t.dtype) for t in (*op.inputs, *op.outputs) if t.dtype.kind in "iu"]
        if ranges and at < len(op.results) and op.results[at].dtype.kind in "iu":
            low, high = min(each.min for each in ranges), max(each.max for each in ranges)
            found = found | (exact < low) | (exact > high)
        return np.asarray(found)

    def _has_tie(self, op: Operator) -> bool:
        """Whether the results depend on which of the zeros is taken to be the larger."""
        rising, falling = (self._on(op, partial(_untied, ends)) for ends in ((1, 2), (2, 1)))
        return any(
            one.shape != other.shape or not np.allclose(one, other, _SAME, _SAME, equal_nan=True)
            for one, other in zip(rising, falling, strict=False)
        )

    def _on(self, op: Operator, change: Callable[[Tensor], Array]) -> list[Array]:
        """The results for changed inputs; none if the reference does not take those."""
        inputs = [rerun.holding(tensor, change(tensor)) for tensor in op.inputs]
        with contextlib.suppress(AdumpError, Unchecked, Violation):
            results = self.strict.evaluate(op, inputs)
            return [dtypes.widen(result.numpy()) if result else np.zeros(0) for result in results]
        return []


def _is_finite(values: Array) -> Array:
    return np.asarray(np.isfinite(dtypes.widen(values)))


def _roomier(tensor: Tensor) -> Array:
    if tensor.dtype.kind not in "iu":
        return tensor.numpy()
    return tensor.numpy().astype(np.int64 if tensor.dtype.itemsize < 8 else np.float64)


def _untied(ends: tuple[int, int], tensor: Tensor) -> Array:
    if not dtypes.is_floating(tensor.dtype_name):
        return tensor.numpy()
    values = tensor.numpy().astype(dtypes.wide_dtype(tensor.dtype_name))
    distinct = _NEARLY_ZERO * np.linspace(*ends, tensor.size).reshape(tensor.shape)
    return np.where(values == 0, distinct, values)
