"""Finding the constant with which a formula gives what the kernel gave."""

import math
from collections.abc import Callable

import numpy as np

from adump.analysis.diagnose.fit import NARROW_UNIT
from adump.analysis.diagnose.hypothesis import NoPrediction, View
from adump.model.dtypes import Array

FITTED_BITS = 24.0  # a constant can be chosen to match any one element
_MOST_STEPS = 16
_PROGRESS = 0.9  # a step that leaves more of the squared error than this is going nowhere
_SOLVED = 0.1  # of the squared error that the right constant may leave
_NAMED = {"ln 2": math.log(2), "log2(e)": 1 / math.log(2), "sqrt(2)": 2**0.5, "1/sqrt(2)": 0.5**0.5}


def solve(view: View, predict: Callable[[float], Array], start: float) -> float | None:
    """By Gauss-Newton steps from `start`; then the fewest digits that fit as well."""
    usable = np.isfinite(view.residual)

    def gap(value: float) -> Array:
        predicted = predict(value)
        if predicted.shape != view.actual.shape:
            raise NoPrediction
        return np.asarray(((predicted - view.actual) / view.scale)[usable])

    try:
        value, now = start, gap(start)
        first = _squares(now)
        for _ in range(_MOST_STEPS):
            nudge = 1e-5 * abs(value) + 1e-10
            slope = (gap(value + nudge) - now) / nudge
            step = -float(np.vdot(slope, now).real) / (_squares(slope) or math.inf)
            if not math.isfinite(step) or _squares(now + step * slope) > 0.98 * _squares(now):
                break
            for share in (1, 0.5, 0.2):
                if _squares(trial := gap(value + share * step)) < _PROGRESS * _squares(now):
                    value, now = value + share * step, trial
                    break
            else:
                break
        if not _squares(now) < _SOLVED * first:
            return None
        # Rounding the constant may cost a few elements' worth of the error that is left.
        unseen = view.unit / (4 if view.unit < NARROW_UNIT else 16)
        limit = _squares(now) * (1.02 + 8 / now.size) + now.size * unseen**2
        for short in (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 8))):
            if short != start and _squares(gap(short)) <= limit:
                return short
    except NoPrediction:
        return None
    return value


def loop_end(view: View, predict: Callable[[int], Array], length: int) -> list[int]:
    """Where a loop may stop, by bisection: each step that is left out moves the result further
    along the error."""
    low, high, error = 1, length, np.nan_to_num(view.residual / view.scale**2)
    try:
        while high - low > 1:
            middle = (low + high) // 2
            predicted = np.asarray(predict(middle))
            if predicted.shape != error.shape:
                return []
            too_far = np.vdot(error, np.nan_to_num(predicted - view.actual)).real > 0
            low, high = (middle, high) if too_far else (low, middle)
    except NoPrediction:
        return []
    return [end for end in (high, low, high + 1, low - 1) if 1 < end < length]


def _squares(values: Array) -> float:
    return float(np.vdot(values, values).real)


def meaning(factor: float, sizes: list[int], precision: float) -> str:
    """What a factor may stand for, given the lengths in the call: " (1/sqrt(64))", or nothing."""
    lengths = [n for n in dict.fromkeys(sizes) if n > 2]
    known = dict(_NAMED)
    for n in lengths:
        known |= {f"1/{n}: an extra division by {n}": 1 / n, f"{n}: a sum, not divided by {n}": n}
        if n >= 8:
            known |= {f"1/sqrt({n})": n**-0.5, f"sqrt({n})": n**0.5}
    for n in lengths:
        padded = [-(-n // tile) * tile for tile in (8, 16, 32, 64, 128, 256, 512, 1024)]
        known |= {f"{n}/{m}: divided by the padded length {m}, not {n}": n / m for m in padded}
        known |= {f"{n}/{m}: divided by {m}, not {n}": n / m for m in (n - 1, n + 1, *lengths)}
        known[f"{n - 1}/{n}: divided by {n}, not {n - 1}"] = (n - 1) / n
    name = min(known, key=lambda name: abs(factor / known[name] - 1))
    close = abs(factor / known[name] - 1) <= min(precision, abs(factor - 1) / 50)
    return f" ({name})" if close and factor != 2 else ""
