"""One streaming, threaded pass over a trial."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.tolerance import loosest
from adump.analysis.compare.ulp import max_ulp
from adump.model import threads
from adump.model.blocks import Box, box_shape
from adump.model.dtypes import Array
from adump.model.statistics import count_nonfinite, l2_norm

Number = int | float | complex

_EXACT_RUN = 1 << 15  # so that the temporaries stay in cache
_QUICK_TYPES = ("float32", "float64", "float16", "bfloat16")


@dataclass(frozen=True, slots=True)
class Element:
    """One element of a comparison. `ratio` is its error over what was allowed."""

    index: tuple[int, ...]
    actual: Number
    expected: Number
    error: int | float
    ratio: float


@dataclass(slots=True)
class Totals:
    """Norms and sums are over the pairs of finite elements."""

    pairs: int = 0
    mismatched: int = 0
    max_error: int | float = 0
    total_error: float = 0.0
    actual_norm: float = 0.0
    expected_norm: float = 0.0
    error_norm: float = 0.0
    cosine: float = 0.0
    largest_expected: float = 0.0
    ulp: int = 0
    nonfinite: tuple[int, ...] = (0, 0, 0, 0)  # NaN and infinite, in actual and then in expected
    worst: Element | None = None
    offset: complex = 0  # the sum of the errors, with their signs

    def __add__(self, other: "Totals") -> "Totals":
        actual = math.hypot(self.actual_norm, other.actual_norm)
        expected = math.hypot(self.expected_norm, other.expected_norm)
        cosine = sum(
            part.cosine * (part.actual_norm / actual) * (part.expected_norm / expected)
            for part in (self, other)
            if part.cosine
        )
        worst = filter(None, (self.worst, other.worst))
        return Totals(
            self.pairs + other.pairs,
            self.mismatched + other.mismatched,
            max(self.max_error, other.max_error),
            self.total_error + other.total_error,
            actual,
            expected,
            math.hypot(self.error_norm, other.error_norm),
            cosine,
            max(self.largest_expected, other.largest_expected),
            max(self.ulp, other.ulp),
            tuple(map(sum, zip(self.nonfinite, other.nonfinite, strict=True))),
            max(worst, key=lambda element: (element.ratio, element.error), default=None),
            self.offset + other.offset,
        )


def add_up(check: ElementCheck) -> Totals:
    return reduce(
        Totals.__add__, threads.in_parallel(partial(_box, check), check.boxes()), Totals()
    )


def _is_plain(check: ElementCheck) -> bool:
    """Whether both sides are of one ordinary real type, under a tolerance."""
    actual, expected = check.actual, check.expected
    plain = actual.dtype_name == expected.dtype_name and actual.dtype_name in _QUICK_TYPES
    return plain and check.bound is None and not (actual.big_endian or expected.big_endian)


def _box(check: ElementCheck, box: Box) -> Totals:
    order = check.actual.order
    sides = (check.actual, check.expected, check.bound)
    flat = [side.read(box).transpose(order).reshape(-1) for side in sides if side is not None]

    def place(offset: int) -> tuple[int, ...]:
        inside = np.unravel_index(offset, [box_shape(box)[axis] for axis in order]) if box else ()
        return tuple(side.start + int(inside[order.index(axis)]) for axis, side in enumerate(box))

    with np.errstate(all="ignore"):
        if _is_plain(check) and (found := _quick(check, *flat)):
            parts = [(0, found)]
        else:
            parts = [
                (at, _exact(check, *(side[at : at + _EXACT_RUN] for side in flat)))
                for at in range(0, flat[0].size, _EXACT_RUN)
            ]
    for start, part in parts:
        if w := part.worst:
            part.worst = Element(place(start + w.index[0]), w.actual, w.expected, w.error, w.ratio)
    return reduce(Totals.__add__, (part for _, part in parts))


def _quick(check: ElementCheck, actual: Array, expected: Array) -> Totals | None:
    """The tally of a run that clearly passes, in float32 where the data is no wider.

    Anything near the tolerance, not finite, or of extreme size is left to `_exact`.
    """
    work: Any = np.float64 if actual.itemsize == 8 else np.float32
    a: Array = actual.astype(work, copy=False)
    e: Array = expected.astype(work, copy=False)
    error = a - e
    dd, de, ee = float(np.dot(error, error)), float(np.dot(error, e)), float(np.dot(e, e))
    if not ee and not a.any() and not e.any():
        return Totals(pairs=a.size, worst=Element((0,), 0.0, 0.0, 0.0, 0.0))
    if not (1e-16 < ee < 1e36 and dd < ee / 100) or (dd < 1e-30 and error.any()):
        return None
    offset = float(np.einsum("i->", error))
    np.abs(error, out=error)
    scratch = np.abs(e)
    largest = float(scratch.max())
    rtol, atol = check.tolerance.rtol, check.tolerance.atol
    if not (rtol < 1 and 1e-30 < atol < 1e30):
        return None
    scratch *= work(rtol)
    scratch += work(atol)
    worst = int(np.divide(error, scratch, out=scratch).argmax())
    if not scratch[worst] < 0.9999:
        return None
    widest = int(error.argmax())
    aa = ee + 2 * de + dd
    a_worst, e_worst = float(a[worst]), float(e[worst])
    gap = abs(a_worst - e_worst)
    return Totals(
        pairs=a.size,
        max_error=abs(float(a[widest]) - float(e[widest])),
        total_error=float(np.einsum("i->", error)),
        actual_norm=math.sqrt(aa),
        expected_norm=math.sqrt(ee),
        error_norm=math.sqrt(dd),
        cosine=(ee + de) / math.sqrt(aa * ee),
        largest_expected=largest,
        ulp=_quick_ulp(actual, expected, check.actual.dtype_name, scratch),
        worst=Element((worst,), a_worst, e_worst, gap, gap / (rtol * abs(e_worst) + atol)),
        offset=offset,
    )


def _quick_ulp(actual: Array, expected: Array, name: str, scratch: Array) -> int:
    """Floats of one sign are as many steps apart as their bits are."""
    kind = f"i{actual.itemsize}"
    a, e, steps = actual.view(kind), expected.view(kind), scratch.view(kind)[: actual.size]
    any_crossing = np.bitwise_xor(a, e, out=steps).min() < 0
    crossing = np.flatnonzero(steps < 0) if any_crossing else np.empty(0, int)
    np.subtract(a, e, out=steps)
    steps[crossing] = 0
    across = max_ulp(actual[crossing], expected[crossing], name) if len(crossing) else 0
    return max(int(steps.max()), -int(steps.min()), across)


def _exact(
    check: ElementCheck, actual: Array, expected: Array, bound: Array | None = None
) -> Totals:
    judged = check.judge(actual, expected, bound)
    a, e, error = judged.actual, judged.expected, judged.error
    ratio = judged.ratio()
    at = int(ratio.argmax())
    if ratio[at] == np.inf:  # nothing was allowed, so the largest error is the worst
        tied = np.flatnonzero(ratio == np.inf)
        at = int(tied[error[tied].argmax()])
    found = Totals(
        mismatched=int(np.count_nonzero(judged.bad)),
        max_error=as_number(error.max()).real,
        worst=Element(
            (at,), as_number(a[at]), as_number(e[at]), as_number(error[at]).real, float(ratio[at])
        ),
    )
    if check.exact:
        found.ulp = int(found.max_error)
        a, e, error = (side.astype(np.float64) for side in (a, e, error))
    elif not np.isfinite(a.sum() + e.sum()):
        found.nonfinite = (*count_nonfinite([a]), *count_nonfinite([e]))
        finite = np.isfinite(a) & np.isfinite(e)
        a, e, error = a[finite], e[finite], error[finite]
    if bound is None:
        found.largest_expected = float(np.abs(e).max(initial=0))
        if _is_plain(check) and a.size == actual.size:
            found.ulp = _quick_ulp(actual, expected, check.actual.dtype_name, ratio)
        elif precision := loosest(check.actual, check.expected):
            found.ulp = max_ulp(a, e, precision.name)
    found.pairs, found.total_error = a.size, float(error.sum())
    found.offset = complex(a.sum() - e.sum())
    found.error_norm = l2_norm(error) if math.isfinite(found.total_error) else math.inf
    a, e = (np.ascontiguousarray(side).view(side.real.dtype) for side in (a, e))
    found.actual_norm, found.expected_norm = l2_norm(a), l2_norm(e)
    if 1e-280 < (scale := found.actual_norm * found.expected_norm) < 1e280:
        found.cosine = float(np.einsum("i,i", a, e)) / scale
    elif found.actual_norm and found.expected_norm:
        found.cosine = float(np.einsum("i,i", a / found.actual_norm, e / found.expected_norm))
    return found


def as_number(value: object) -> Number:
    if isinstance(value, int | np.integer):
        return int(value)
    return complex(value) if isinstance(value, np.complexfloating) else float(value)  # type: ignore[arg-type]
