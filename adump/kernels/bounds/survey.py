"""Judging a result's errors together. Errors that each pass can be impossible as a whole."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from adump.kernels.bounds.allowance import Limits
from adump.model.blocks import Box
from adump.model.dtypes import Array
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


def scale_finding(error: float) -> str:
    way = "large" if error > 0 else "small"
    return f"on average {100 * abs(error):.2g}% too {way}, which no rounding is"


def _spread(limits: Limits) -> Array:
    return np.asarray(limits.rounding / 2 + limits.noise + _LEAST_SPREAD)


def survey(
    actual: Tensor,
    expected: Tensor,
    limits: Callable[[Box], Limits],
    bias: float,
    boxes: Iterable[Box],
) -> Survey:
    count, worst, all_finite = 0, 0.0, True
    level = squares = along = signal = 0.0
    for box in boxes:
        due, allowed = expected.read(box), limits(box)
        error = np.asarray(actual.read(box).astype(due.dtype) - due)
        if not (finite := np.isfinite(error)).all():
            all_finite = False
            error, due = np.where(finite, error, 0), np.where(finite, due, 0)
        count += int(np.count_nonzero(finite & ((due != 0) | (error != 0))))
        size, spread = np.abs(error), _spread(allowed)
        beyond = size - allowed.rounding - allowed.shared
        if beyond.max(initial=0) > 0:
            worst = max(worst, float(np.nanmax(beyond / allowed.noise)))
            level += float(
                np.nansum(np.clip((beyond + allowed.rounding / 2) / allowed.noise, 0, 1))
            )
        # Near underflow, equal values round alike, and would look like a scale.
        error = np.where(size > allowed.underflow, error, 0)
        error, due = (np.asarray(side / spread).ravel() for side in (error, due))
        squares += np.vdot(error, error).real
        along += np.vdot(due, error).real
        signal += np.vdot(due, due).real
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
