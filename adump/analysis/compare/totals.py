"""One streaming, threaded pass over two tensors, which gives the verdict and all its figures.

Ordinary numbers are added up by `sums.py`, or by its compiled twin. A run that they decline, for
a NaN, an infinity or a number of extreme size, goes through `ElementCheck.judge`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from adump.analysis.compare import fast, sums
from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.tolerance import Tolerance, loosest
from adump.analysis.compare.ulp import max_ulp, one_step
from adump.model import dtypes, threads
from adump.model.blocks import COMPARED_ELEMENTS, Box, box_shape, enclosing
from adump.model.dtypes import Array, DType
from adump.model.statistics import count_nonfinite, l2_norm

Number = int | float | complex

# Each box costs some Python, so a large tensor's are large: as far as the last cache holds them,
# and as leaves several for each thread.
_MOST_BOX_ELEMENTS, _MOST_BOX_BYTES, _FEWEST_BOXES = 1 << 20, 8 << 20, 8
# NumPy works on a part of a box at a time, so that its temporaries stay in cache.
_RUN_BYTES, _JUDGED_RUN = 1 << 20, 1 << 15
_LARGEST_WHOLE = 2.0**52  # float64 holds every integer below this, and every difference of two
_BOUND_TYPE = np.dtype(np.float64)
_LONG_INTEGERS = {"int64", "uint64"}


@dataclass(frozen=True, slots=True)
class Element:
    """One element of a comparison. `ratio` is its error over what was allowed."""

    index: tuple[int, ...]
    actual: Number
    expected: Number
    error: int | float
    ratio: float
    # For a comparison's worst element: a box that holds all the wrong ones.
    among: Box | None = field(default=None, compare=False, repr=False)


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
    plan, found, among = _Plan.of(check), Totals(), None
    for box, part in threads.in_parallel(partial(_box, plan), check.boxes(plan.box_elements)):
        found += part
        if part.mismatched:
            among = enclosing(among or box, box)
    if found.worst and among:
        found.worst = replace(found.worst, among=among)
    return found


@dataclass(frozen=True, slots=True)
class _Plan:
    """How the boxes of one check are added up."""

    check: ElementCheck
    box_elements: int
    types: tuple[DType, DType] | None  # of NumPy's own, which hold the sides; None if none do
    compiled: fast.AddRun | None
    ulp_type: str  # empty where none are counted

    @classmethod
    def of(cls, check: ElementCheck) -> "_Plan":
        size, types = check.actual.size, _working_types(check)
        itemsize = max(dtype.itemsize for dtype in types or (check.actual.dtype,))
        share = 1 << (size // _FEWEST_BOXES).bit_length() >> 1
        most = min(_MOST_BOX_ELEMENTS, _MOST_BOX_BYTES // itemsize)
        elements = max(min(share, most), COMPARED_ELEMENTS)
        kind = check.actual.dtype_name, check.expected.dtype_name, check.bound is None
        compiled = fast.compiled_pass(kind, size * itemsize) if types else None
        precision = loosest(check.actual, check.expected) if check.bound is None else None
        return cls(check, elements, types, compiled, precision.name if precision else "")


def _working_types(check: ElementCheck) -> tuple[DType, DType] | None:
    names = check.actual.dtype_name, check.expected.dtype_name
    wide = dtypes.wide_dtype(*names)
    if wide.char in "gG":
        return None
    if _LONG_INTEGERS & {*names} and (check.bound is not None or check.tolerance != Tolerance()):
        return None  # such errors are taken in long double
    narrow = np.dtype(np.complex64 if wide.kind == "c" else np.float32)
    first, second = (narrow if dtypes.fits_float32(name) else wide for name in names)
    return first, second


def _box(plan: _Plan, box: Box) -> tuple[Box, Totals]:
    check, order = plan.check, plan.check.actual.order
    sides = (check.actual, check.expected, check.bound)
    flat = [side.read(box).transpose(order).reshape(-1) for side in sides if side is not None]
    with np.errstate(all="ignore"):
        found = _summed(plan, plan.compiled, 0, *flat) if plan.compiled else None
        found = found or reduce(Totals.__add__, _with_numpy(plan, flat))
    if worst := found.worst:
        index = [0] * len(box)
        shape, offset = box_shape(box), worst.index[0]
        for axis in reversed(order):
            offset, inside = divmod(offset, shape[axis])
            index[axis] = box[axis].start + inside
        found.worst = Element(tuple(index), worst.actual, worst.expected, worst.error, worst.ratio)
    return box, found


def _with_numpy(plan: _Plan, flat: list[Array]) -> Iterator[Totals]:
    size = flat[0].size
    step = _RUN_BYTES // max(dtype.itemsize for dtype in plan.types) if plan.types else size
    for start in range(0, size, step):
        run = [side[start : start + step] for side in flat]
        if found := _summed(plan, sums.add_run, start, *run):
            yield found
            continue
        for at in range(0, run[0].size, _JUDGED_RUN):
            yield _judged(plan, start + at, *(side[at : at + _JUDGED_RUN] for side in run))


def _summed(
    plan: _Plan,
    add_run: fast.AddRun,
    start: int,
    actual: Array,
    expected: Array,
    bound: Array | None = None,
) -> Totals | None:
    """The totals of the run that begins at `start`, or None if `add_run` declines it."""
    if plan.types is None:
        return None
    check, tolerance = plan.check, plan.check.tolerance
    if check.exact:  # integers must be equal, whatever is allowed
        tolerance, bound = Tolerance(), None
    names = {check.actual.dtype_name, check.expected.dtype_name}
    stepwise = bound is None and tolerance.steps and plan.types[0].kind == "f"
    as_it_is = add_run is plan.compiled and plan.types[0].kind == "f" and not stepwise
    a, e = (
        dtypes.converted(side, side.dtype if as_it_is and _is_bfloat16(side) else dtype)
        for side, dtype in zip((actual, expected), plan.types, strict=True)
    )
    if stepwise:
        bound = one_step(a, e, tolerance.steps)
    found = add_run(a, e, tolerance if bound is None else dtypes.converted(bound, _BOUND_TYPE))
    if found is None:
        return None
    actual_norm, expected_norm = math.sqrt(found.actual_squares), math.sqrt(found.expected_squares)
    if _LONG_INTEGERS & names and max(actual_norm, expected_norm) >= _LARGEST_WHOLE:
        return None
    max_error = int(found.max_error) if check.exact else found.max_error
    if check.exact or not (plan.ulp_type and max_error):
        ulp = int(max_error) if check.exact else 0
    elif found.ulp is not None and _counts_steps_of(plan.ulp_type, a, e):
        ulp = found.ulp
    else:
        first, second = (_for_ulp(*side, plan.ulp_type) for side in ((actual, a), (expected, e)))
        ulp = max_ulp(first, second, plan.ulp_type)
    got, due = (_number(check, side[found.worst]) for side in (a, e))
    error = abs(got - due)
    allowed = tolerance.rtol * abs(due) + tolerance.atol if bound is None else bound[found.worst]
    ratio = float(np.fmax(np.float64(error) / float(allowed), 0))
    return Totals(
        pairs=a.size,
        mismatched=found.mismatched,
        max_error=max_error,
        total_error=found.total_error,
        actual_norm=actual_norm,
        expected_norm=expected_norm,
        error_norm=math.sqrt(found.error_squares),
        cosine=found.products / norms if (norms := actual_norm * expected_norm) else 0.0,
        largest_expected=float(np.abs(e).max()) if stepwise else found.largest_expected,
        ulp=ulp,
        worst=Element((start + found.worst,), got, due, error, ratio),
        offset=found.offset,
    )


def _for_ulp(given: Array, widened: Array, name: str) -> Array:
    """The form of a side in which steps of the type `name` are the quickest to count."""
    if dtypes.name_of(given.dtype) == name:
        return given
    return widened if given.dtype.kind == "c" else widened.real


def _counts_steps_of(name: str, actual: Array, expected: Array) -> bool:
    """Whether the compiled pass counts ULP in this type, and rounds to it in one step."""
    narrow, wide = sorted((actual.real.dtype, expected.real.dtype), key=lambda t: t.itemsize)
    return dtypes.name_of(narrow) == name and wide.itemsize <= 2 * narrow.itemsize


def _is_bfloat16(values: Array) -> bool:
    return values.dtype.isnative and dtypes.name_of(values.dtype) == "bfloat16"


def _number(check: ElementCheck, value: np.floating) -> Number:
    return int(value) if check.exact else as_number(value)


def _judged(
    plan: _Plan, start: int, actual: Array, expected: Array, bound: Array | None = None
) -> Totals:
    """The totals of any run at all."""
    check = plan.check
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
            (start + at,),
            as_number(a[at]),
            as_number(e[at]),
            as_number(error[at]).real,
            float(ratio[at]),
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
        if plan.ulp_type:
            found.ulp = max_ulp(a, e, plan.ulp_type)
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
