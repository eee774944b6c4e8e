"""Statistics and histograms of a tensor, from its blocks."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.records import Statistics

_SAFE_SQUARES = 1e280  # a sum of squares this far inside float64's range has lost nothing
# OpenBLAS gives a dot product of over 10,000 to its threads, which then spin for far longer.
_DOT_ELEMENTS = 1 << 13


def dot(first: Array, second: Array) -> float:
    """The dot product of two flat, real arrays, on this thread alone."""
    if first.size <= _DOT_ELEMENTS:
        return float(np.dot(first, second))
    whole = first.size - first.size % _DOT_ELEMENTS
    rows = np.vecdot(*(side[:whole].reshape(-1, _DOT_ELEMENTS) for side in (first, second)))
    rest = dot(first[whole:], second[whole:]) if whole < first.size else 0.0
    return float(sum(rows.tolist(), rest))


def real_values(block: Array) -> Array:
    """A block as flat float64 values; complex ones by modulus."""
    with np.errstate(all="ignore"):
        wide = block.astype(dtypes.wide_dtype(dtypes.name_of(block.dtype))).ravel("K")
        if wide.dtype.kind == "c":  # abs() would call (inf, nan) infinite
            wide = np.where(np.isnan(wide), np.nan, np.abs(wide))
        return wide.astype(np.float64, copy=False)


def finite_or_zero(sizes: Array) -> Array:
    """Magnitudes, with 0 for NaN and infinity. They are copied only if they hold any."""
    return sizes if np.isfinite(sizes.max(initial=0)) else np.where(np.isfinite(sizes), sizes, 0)


def l2_norm(values: Array) -> float:
    """The norm of flat, finite, real values, also where their squares overflow or underflow."""
    with np.errstate(all="ignore"):
        total = float(np.einsum("i,i", values, values))
        if 1 / _SAFE_SQUARES < total < _SAFE_SQUARES:
            return math.sqrt(total)
        scale = np.abs(values).max(initial=0)
        return float(scale * np.sqrt(np.square(values / scale).sum())) if scale else 0.0


def count_nonfinite(blocks: Iterable[Array]) -> tuple[int, int]:
    """How many elements are NaN, and how many others are infinite."""
    nan = nonfinite = 0
    with np.errstate(invalid="ignore"):
        for block in blocks:
            if bad := block.size - int(np.count_nonzero(np.isfinite(block))):
                nonfinite += bad
                nan += int(np.count_nonzero(np.isnan(block)))
    return nan, nonfinite - nan


def measure(blocks: Iterable[Array]) -> Statistics:
    nan = posinf = neginf = zeros = 0
    extremes: list[int | float] = []
    means, counts, norm = [], [], 0.0
    for block in blocks:
        values = real_values(block)
        finite = np.isfinite(values)
        if not finite.all():
            nan += int(np.count_nonzero(np.isnan(values)))
            posinf += int(np.count_nonzero(values == np.inf))
            neginf += int(np.count_nonzero(values == -np.inf))
            values = values[finite]
        if not values.size:
            continue
        exact = block if block.dtype.kind in "iu" else values
        extremes += exact.min().item(), exact.max().item()
        zeros += int(np.count_nonzero(values == 0))
        with np.errstate(all="ignore"):
            mean = float(values.mean())
            means.append(mean if math.isfinite(mean) else float((values / values.size).sum()))
        counts.append(values.size)
        norm = math.hypot(norm, l2_norm(values))
    counted = Statistics(nan=nan, posinf=posinf, neginf=neginf, zeros=zeros)
    if not counts:
        return counted
    total = sum(counts)
    mean = sum(mean * (count / total) for mean, count in zip(means, counts, strict=True))
    return replace(counted, min=min(extremes), max=max(extremes), mean=mean, norm=norm)


def histogram(blocks: Iterable[Array], low: float, high: float, bins: int) -> list[int]:
    """Count the finite values in equal bins from `low` to `high`, which enclose them."""
    counts = np.zeros(bins, np.int64)
    width = high / 2 - low / 2  # halves, so that the widest range does not overflow
    for block in blocks:
        values = real_values(block)
        position = (values[np.isfinite(values)] / 2 - low / 2) / (width or 1) * bins
        counts += np.bincount(position.astype(np.intp).clip(0, bins - 1), minlength=bins)
    return [int(count) for count in counts]
