"""Errors and ranges of float64 arrays. Masks count in neither, or they would swamp both."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array, Precision
from adump.model.statistics import l2_norm, real_values

# A mask adds the lowest number of the run's type, which would be another in another type.
_WIDE_MASK, _HALF_MASK, _NEAR = -1e30, -65504.0, 0.01

_CLAMPED = 0.9 * 65504.0  # T5, for one, clamps to 1,000 below float16's largest number


def is_mask(array: Array) -> Array:
    real = array.real
    return np.asarray((real <= _WIDE_MASK) | (abs(real - _HALF_MASK) <= _NEAR * -_HALF_MASK))


def is_plain(array: Array) -> Array:
    """Which elements are finite, and no mask."""
    return np.asarray(np.isfinite(array) & ~is_mask(array))


def too_large(array: Array, dtype_name: str) -> Array:
    """Which plain elements are beyond a type's range."""
    beyond = np.asarray(abs(array) > dtypes.precision(dtype_name).largest)
    return beyond & is_plain(array) if beyond.any() else beyond


def rounded(array: Array, dtype_name: str) -> Array:
    return np.where(is_mask(array), array, dtypes.round_to(array, dtype_name))


def reaches_half_limit(array: Array) -> bool:
    return bool(_CLAMPED <= max(array.max(), -array.min()) <= -_HALF_MASK)


def is_clamped(result: Array, given: Array) -> bool:
    """Whether `result` is `given`, but for elements that were cut down to fit float16."""
    cut = result != given
    result, given = result[cut], given[cut]
    return bool(cut.any() and (abs(result) >= _CLAMPED).all() and (given / result > 1).all())


class Error(NamedTuple):
    """The L2 norms of a difference, and of what it is a difference from."""

    noise: float = 0.0
    signal: float = 0.0

    @classmethod
    def of(cls, actual: Array, exact: Array) -> "Error":
        """Over the plain elements of `exact`. It is infinite if `actual` is not finite there."""
        plain = is_plain(exact)
        actual, exact = actual[plain], exact[plain]
        finite = np.isfinite(actual).all()
        noise = l2_norm(real_values(actual - exact)) if finite else math.inf
        return cls(noise, l2_norm(real_values(exact)))

    def pooled(self, other: "Error") -> "Error":
        return Error(math.hypot(self.noise, other.noise), math.hypot(self.signal, other.signal))

    @property
    def relative(self) -> float:
        """Anything in the place of all zeros counts as wholly wrong."""
        if self.signal or self.noise == math.inf:
            return self.noise / (self.signal or 1)
        return float(self.noise > 0)

    @property
    def sqnr(self) -> float:
        """The ratio of signal to noise, in decibels."""
        return -20 * math.log10(self.relative) if self.relative else math.inf


@dataclass(slots=True)
class Range:
    """How the values of one module fit a narrow type."""

    largest: float = 0.0
    nonzero: int = 0
    vanishing: int = 0  # of those, how many round to zero
    subnormal: int = 0  # or keep only some of their bits

    def add(self, array: Array, narrow: Precision) -> None:
        sizes = abs(array[is_plain(array) & (array != 0)])
        vanishing = int(np.count_nonzero(sizes <= narrow.tiny / 2))
        self.largest = max(self.largest, float(sizes.max(initial=0)))
        self.nonzero += sizes.size
        self.vanishing += vanishing
        smallest_normal = narrow.tiny / (2 * narrow.unit)
        self.subnormal += int(np.count_nonzero(sizes < smallest_normal)) - vanishing
