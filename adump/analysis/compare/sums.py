"""The sums over a run of elements, with NumPy. `compiled.py` gives the same ones with Numba."""

from typing import Any, NamedTuple

import numpy as np

from adump.analysis.compare.tolerance import Tolerance
from adump.model.dtypes import Array
from adump.model.statistics import dot

# In float32, an error over its tolerance is off by under 10 roundings, which is 6e-7.
_SINGLE_DOUBT = 2e-6
# Sums of squares this far inside a type's range have lost nothing, by the type's size in bytes.
_SAFE_SQUARES = {4: 1e28, 8: 1e280}
_NEAR = 0.01  # of the squares: errors so small let the sums of `actual` follow from the others
_EQUAL = Tolerance()


class Sums(NamedTuple):
    mismatched: int
    worst: int  # the position of the largest error over what is allowed
    max_error: float
    total_error: float
    offset: complex  # the sum of the errors, with their signs
    actual_squares: float
    expected_squares: float
    error_squares: float
    products: float  # of actual and expected
    largest_expected: float  # under a tolerance only
    ulp: int | None = None  # if it was counted on the way

    def are_reliable(self, actual: Array, expected: Array, itemsize: int) -> bool:
        """Whether all was finite, and no square overflowed or vanished in floats of that size."""
        safe = _SAFE_SQUARES[itemsize]
        return (
            (1 / safe < self.error_squares < safe or self.error_squares == self.max_error == 0)
            and (1 / safe < self.expected_squares < safe or not expected.any())
            and (1 / safe < self.actual_squares < safe or not actual.any())
        )


def add_run(actual: Array, expected: Array, limit: Tolerance | Array) -> Sums | None:
    """For flat arrays of NumPy's own floating types. None unless the sums are reliable.

    float32 is tried first where it holds the data. It leaves the run to float64 if an element is
    so near its tolerance that rounding could decide.
    """
    single = (
        isinstance(limit, Tolerance)
        and limit.rtol < 1
        and (limit == _EQUAL or 1 / _SAFE_SQUARES[4] < limit.atol < _SAFE_SQUARES[4])
        and actual.real.itemsize == expected.real.itemsize == 4
    )
    for real in (np.float32, np.float64) if single else (np.float64,):
        work = np.result_type(actual, expected, real)
        if found := _add(actual.astype(work, copy=False), expected.astype(work, copy=False), limit):
            return found
    return None


def _add(actual: Array, expected: Array, limit: Tolerance | Array) -> Sums | None:
    difference, is_complex = actual - expected, actual.dtype.kind == "c"
    real: Any = difference.real.dtype
    a, e, d = (side.view(real) for side in (actual, expected, difference))
    dd, ee = dot(d, d), dot(e, e)
    if not dd + ee < _SAFE_SQUARES[real.itemsize]:
        return None
    if dd < _NEAR * ee:
        de = dot(d, e)
        aa, ae = ee + 2 * de + dd, ee + de
    else:
        aa, ae = dot(a, a), dot(a, e)
    offset = complex(np.einsum("i->", difference)) if dd else 0j
    error = np.abs(difference, out=None if is_complex else difference)
    widest, largest = int(error.argmax()), 0.0
    judged: tuple[int, int] | None
    if not isinstance(limit, Tolerance):
        judged = _judge(error, limit)
    else:
        allowed = np.abs(expected)
        largest = float(allowed.max())
        if limit == _EQUAL:
            judged = int(np.count_nonzero(actual != expected)), widest
        else:
            allowed *= limit.rtol
            allowed += limit.atol
            judged = _judge(error, allowed)
    if judged is None:
        return None
    found = Sums(
        *judged,
        max_error=abs(actual[widest].item() - expected[widest].item()),
        total_error=float(np.einsum("i->", error)) if dd else 0.0,
        offset=offset,
        actual_squares=aa,
        expected_squares=ee,
        error_squares=dd,
        products=ae,
        largest_expected=largest,
    )
    return found if found.are_reliable(a, e, real.itemsize) else None


def _judge(error: Array, allowed: Array) -> tuple[int, int] | None:
    """How many elements are wrong, and which is the worst. None if float32 cannot tell."""
    ratio = error / allowed
    worst = int(ratio.argmax())
    if np.isnan(ratio[worst]):  # no error where none is allowed, or no bound at all
        worst = int(np.fmax(ratio, 0, out=ratio).argmax())
    if ratio[worst] == np.inf:  # nothing was allowed, so the largest error is the worst
        worst = int((error * (ratio == np.inf)).argmax())
    if ratio[worst] < 1 - _SINGLE_DOUBT:
        return 0, worst
    if error.dtype == np.float64:
        return int(np.count_nonzero(error > allowed)), worst
    surely = int(np.count_nonzero(ratio > 1 + _SINGLE_DOUBT))
    return (surely, worst) if surely == np.count_nonzero(ratio >= 1 - _SINGLE_DOUBT) else None
