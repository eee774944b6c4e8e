"""Where an infinity is the right answer: the exact result is too large for the output's type."""

from dataclasses import replace

import numpy as np

from adump.kernels.expected import Expected
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.statistics import dot
from adump.model.tensor import Tensor


def with_overflow(expected: Expected, actual: Tensor) -> Expected:
    """`expected`, with the kernel's own value wherever the exact one rounds to that.

    Any other infinity or NaN stays wrong, even if every known kernel makes it.
    """
    exact, bound = expected.values, expected.bound
    if bound is None or exact.shape != actual.shape or not actual.has_data:
        return expected
    stored = dtypes.precision(actual.dtype_name)

    def part(due: Array, got: Array, allowed: Array) -> Array:
        beyond = np.isfinite(due) & (np.abs(due) + allowed > stored.largest)
        overflowed = dtypes.round_to(np.copysign(np.inf, due), stored.name)
        right = (got == overflowed) | (np.isnan(got) & np.isnan(overflowed))
        if stored.bits <= 8:  # these may saturate instead
            right |= (got == np.copysign(stored.largest, due)) & (np.abs(due) > stored.largest)
        return np.where(beyond & right, got, due)

    def read(box: Box) -> Array:
        due = exact.read(box)
        with np.errstate(all="ignore"):
            parts = np.ravel(due).view(due.real.dtype)
            if _all_below(parts, stored.largest / 2):
                return due
            got, allowed = dtypes.widen(actual.read(box)), bound.read(box)
            if due.dtype.kind != "c":
                return part(due, got.real, allowed)
            found = np.empty_like(due)
            found.real, found.imag = (
                part(due.real, got.real, allowed),
                part(due.imag, got.imag, allowed),
            )
            return found

    return replace(expected, values=replace(exact, source=read))


def _all_below(values: Array, limit: float) -> bool:
    """In size. The norm takes one pass and mostly settles it."""
    return bool(np.sqrt(dot(values, values)) < limit or max(values.max(), -values.min()) < limit)
