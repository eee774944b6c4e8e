"""Results that show a narrower type than the operator claims."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import rounding
from adump.analysis.diagnose.hypothesis import (
    ROUNDING_SPARE,
    Hypothesis,
    NoPrediction,
    View,
    typical,
)
from adump.analysis.diagnose.mismatch import Mismatch
from adump.analysis.diagnose.rounding import KIND, PREFIX
from adump.model import dtypes
from adump.model.dtypes import Array

_MOST_UNITS = 16  # of the narrow type, that one element of a computation in it may be off
_FEWEST_NOISY = 16
# The relative L2 error, in the type's roundoffs: one rounding gives 0.4, and a dozen give 1.4.
_LEAST_NOISE, _MOST_NOISE = 0.1, 1.6
_MOST_ORDER = 0.5  # the correlation of neighbouring errors' signs, by value or by place


def _converted(convert: rounding.Convert, view: View) -> Array:
    return convert(view.expected)


def _within(name: str, exactly: bool, view: View) -> Array:
    """The actual values, where they are as near as the type `name` would leave them."""
    precision = dtypes.precision(name)
    size = np.abs(view.expected) + typical(view.expected)
    near = np.abs(view.residual) <= _MOST_UNITS * precision.unit * size + precision.tiny
    if exactly:
        near &= dtypes.round_to(view.actual, name) == view.actual
    return np.where(near, view.actual, view.expected)


def _has_digits(mismatch: Mismatch) -> bool:
    """Whether enough wrong values show how they were rounded. Zero is in every type."""
    return bool(np.count_nonzero(mismatch.wrong.actual) >= max(mismatch.wrong.actual.size / 2, 3))


def rounded(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """The right values, rounded or cut to a type."""
    own = mismatch.check.actual.dtype_name
    if not (_has_digits(mismatch) and dtypes.is_floating(own)):
        return
    for words, convert in rounding.conversions(mismatch.unit, outputs=True):
        text = f"{PREFIX}the values are {words}"
        yield Hypothesis(KIND, text, partial(_converted, convert), spare=ROUNDING_SPARE)
    if dtypes.precision(own).bits < 32:
        text = f"the cast to {dtypes.part_name(own)} truncates, and does not round to nearest"
        cut = partial(rounding.truncated, own)
        yield Hypothesis("truncated", text, partial(_converted, cut), spare=ROUNDING_SPARE)
        yield Hypothesis("truncated", text, partial(_cut_or_kept, own))


def _cut_or_kept(name: str, view: View) -> Array:
    """Where the reference itself rounds, truncation lowers half of its values by a step."""
    lower = rounding.truncated(name, view.expected * (1 - dtypes.precision(name).unit / 4))
    lowered = (view.actual == lower) & (lower != view.expected)
    if lowered.sum() < _FEWEST_NOISY or not 0.4 < lowered.mean() < 0.6:
        raise NoPrediction
    return np.where(lowered, lower, view.expected)


def noise(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """Weaker evidence: values that a narrower type holds, or errors as large and as random as
    that type makes."""
    view, names = mismatch.view, rounding.narrower(mismatch.unit)
    for name in names if _has_digits(mismatch) else ():
        due = mismatch.wrong.expected[:4096]
        if (dtypes.round_to(due, name) != due).any():
            text = f"{PREFIX}the values are rounded to {name}"
            yield Hypothesis(KIND, text, partial(_within, name, True))
    if mismatch.location.count < _FEWEST_NOISY or not _is_noise(view):
        return
    finite = np.isfinite(view.expected)
    size = np.linalg.norm(view.residual[finite]) / np.linalg.norm(view.expected[finite])
    for name in reversed([name for name in names if name in ("bfloat16", "float16", "float32")]):
        if _LEAST_NOISE < size / dtypes.precision(name).unit <= _MOST_NOISE:
            shown = rounding.ALIKE if name == "float16" else name
            text = f"{PREFIX}the errors are noise of the size that {shown} makes"
            yield Hypothesis(KIND, text, partial(_within, name, False), spare=ROUNDING_SPARE)


def _is_noise(view: View) -> bool:
    live = np.isfinite(view.expected) & (view.expected != 0)
    due, error = view.expected[live], view.residual[live]
    if not np.isfinite(error).all() or np.count_nonzero(error) < 0.9 * error.size:
        return False
    if view.bad[live].mean() < 0.2:
        return False
    # An error that follows the value or the row, as a wrong formula's does, is no rounding.
    signs, relative = np.sign(error.real), np.sign((error / due).real)
    orders = signs[np.argsort(due.real)], signs, relative
    return all(abs((order[1:] * order[:-1]).mean()) <= _MOST_ORDER for order in orders)
