"""Judging a result's errors together. Errors that each pass can be impossible as a whole."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from adump.kernels.bounds.allowance import Limits
from adump.model import threads
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.statistics import dot
from adump.model.tensor import Tensor

# An element may have this many times the allowed RMS: the fewer if most errors are far below it,
# and up to the more if the kernel is noisy throughout.
_LEAST_PEAK, _PEAK_PER_LEVEL, _MOST_PEAK = 2.0, 10.0, 7.0
_STANDARD_ERRORS = 4
_LEAST_SPREAD = 1e-300
# Values that are not this far above the noise are rounding residue, and have no scale to get wrong.
_CLEAR_SIGNAL = 4


@dataclass(frozen=True)
class Survey:
    """Figures over the finite elements, with each error in units of its allowed RMS."""

    count: int  # less those that are zero on both sides
    all_finite: bool
    scale_error: float  # the fitted actual / expected - 1
    rms: float  # of the errors, less what an allowed scale explains
    scatter: float  # their RMS, less all that the fitted scale explains
    signal: float  # the L2 norm of the expected values
    peak: float  # how many times its noise an element may err
    worst: float  # how many times its noise the worst element errs
    bias: float  # the scale error that is allowed

    @property
    def too_noisy(self) -> bool:
        return self.count > 0 and self.rms > 1 + 2 / math.sqrt(self.count)

    @property
    def too_biased(self) -> bool:
        if self.signal <= _CLEAR_SIGNAL * math.sqrt(self.count):
            return False
        # A few elements say little of the scatter, which may then be as large as is allowed.
        chance = _STANDARD_ERRORS * max(self.scatter, 1 / self.count) / self.signal
        return abs(self.scale_error) > self.bias + chance

    @property
    def passed(self) -> bool:
        return self.worst <= self.peak and not (self.too_noisy or self.too_biased)

    @property
    def admits_zeros(self) -> bool:
        return 0 < self.signal <= math.sqrt(self.count)

    def finding(self) -> str:
        """What is wrong, if the elements would pass one by one."""
        if self.worst > self.peak or self.passed:
            return ""
        if self.too_biased:
            return scale_finding(self.scale_error)
        return f"the errors' RMS is {self.rms:.2g} times what rounding can make"

    def bound(self, limits: Limits, size: Array) -> Array:
        """Each element's. After a finding it is lower, so that the offending elements show."""
        if not self.finding():
            return limits.rounding + limits.shared + self.peak * limits.noise
        if self.too_biased:
            return np.asarray(
                np.maximum(self.bias * size, _LEAST_PEAK * self.scatter * _spread(limits))
            )
        return _spread(limits)


def scale_finding(error: float, why: str = "which no rounding is") -> str:
    way = "large" if error > 0 else "small"
    percent = float(f"{100 * abs(error):.2g}")
    return f"on average {percent:g}% too {way}, {why}"


def _spread(limits: Limits) -> Array:
    return np.asarray(limits.rounding / 2 + limits.noise + _LEAST_SPREAD)


@dataclass(frozen=True, slots=True)
class _Part:
    """The sums over one box."""

    count: int
    all_finite: bool
    worst: float
    level: float  # how much of their noise the elements use
    squares: float  # of the errors
    along: float  # the products of the errors and the expected values
    signal: float  # the squares of the expected values


@np.errstate(all="ignore")
def _part(actual: Tensor, expected: Tensor, limits: Callable[[Box], Limits], box: Box) -> _Part:
    due, allowed = np.atleast_1d(expected.read(box)), limits(box)
    error = np.atleast_1d(actual.read(box)).astype(due.dtype, order="C")
    error -= due
    size, all_finite = np.abs(error), True
    if not np.isfinite(size.max()):
        finite = np.isfinite(error)
        error, due = np.where(finite, error, 0), np.where(finite, due, 0)
        size, all_finite = np.abs(error), bool(finite.all())
    counted = due != 0
    if not counted.all():
        counted |= size != 0
    # Near underflow, equal values round alike, and would look like a scale.
    error *= size > allowed.underflow
    beyond = np.subtract(size, allowed.rounding, out=size)
    beyond -= allowed.shared
    worst = level = 0.0
    if beyond.max() > 0:
        worst = float(np.fmax.reduce(beyond / allowed.noise, axis=None))
        beyond += allowed.rounding / 2
        beyond /= allowed.noise
        level = float(np.fmax(beyond.clip(0, 1, out=beyond), 0, out=beyond).sum())
    spread = _spread(allowed)
    error /= spread
    error, due = (side.ravel().view(side.real.dtype) for side in (error, due / spread))
    sums = dot(error, error), dot(due, error), dot(due, due)
    return _Part(int(np.count_nonzero(counted)), all_finite, worst, level, *sums)


def survey(
    actual: Tensor,
    expected: Tensor,
    limits: Callable[[Box], Limits],
    bias: float,
    boxes: Iterable[Box],
) -> Survey:
    parts = list(threads.in_parallel(partial(_part, actual, expected, limits), boxes))
    count, all_finite = sum(p.count for p in parts), all(p.all_finite for p in parts)
    worst = max([0.0, *(p.worst for p in parts)])
    level, squares = sum(p.level for p in parts), sum(p.squares for p in parts)
    along, signal = sum(p.along for p in parts), sum(p.signal for p in parts)
    scale = along / signal if signal else 0.0

    def rms(factor: float) -> float:
        return math.sqrt(
            max(squares - 2 * factor * along + factor * factor * signal, 0) / max(count, 1)
        )

    peak = min(_LEAST_PEAK + _PEAK_PER_LEVEL * level / max(count, 1), _MOST_PEAK)
    allowed_scale = min(max(scale, -bias), bias)
    return Survey(
        count,
        all_finite,
        scale,
        rms(allowed_scale),
        rms(scale),
        math.sqrt(signal),
        peak,
        worst,
        bias,
    )
