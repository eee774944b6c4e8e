"""Simple weightings of a sum's terms that account for an error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from adump.analysis.diagnose.fit import NARROW_UNIT
from adump.analysis.diagnose.solving import FITTED_BITS
from adump.model.dtypes import Array

_SPARE_EQUATIONS = 8
_MOST_SOLVED = 768  # terms whose weights are solved for one by one
_MOST_ENDS = 1024  # places where a range may begin or end; the tail may begin anywhere
_MOST_TILES = 64
_MOST_RANGES = 4
_MOST_LEVELS = 4
_MOST_WEIGHT = 4096  # more than any tile has lanes; such a weight only makes up for a tiny term
_PERIODS = (2, 3, 4, 8, 16, 32, 64, 128, 256, 6, 12, 24, 48, 96, 192)
_LEFT = 0.05  # the share of the squared error that a right weighting may leave
_LEFT_ROUGHLY = 0.5
_WHOLE = 0.01  # a weight this near to a whole number is that number
_EVEN = 0.05  # weights this near to each other are one factor on the whole, and no slip of the loop


@dataclass(frozen=True)
class Weighting:
    terms: Array
    rest: float  # the weight of what is added to the sum
    freedom: float  # in bits


def weightings(
    columns: Array, rest: Array, error: Array, unit: float, *, rough: bool = False
) -> Iterator[Weighting]:
    """`columns` is [terms, elements], and `rest` and `error` are [elements].

    If the columns are only `rough`, the weights are taken to be whole numbers.
    """
    if np.iscomplexobj(columns):
        columns, rest, error = (
            np.concatenate([a.real, a.imag], -1) for a in (columns, rest, error)
        )
    fractional, seen = [], set()
    left = _LEFT_ROUGHLY if rough else _LEFT
    precisions = (0,) if rough else (0, 2, 3, 5, 7) if unit < NARROW_UNIT else (0, 2, 3)
    for sets, bits in _partitions(columns, rest, error):
        basis = np.vstack([sets @ columns, rest])
        change = np.linalg.lstsq(basis.T, error)[0]
        if np.sum((error - change @ basis) ** 2) > left * np.sum(error**2):
            continue
        for digits in precisions:
            weights = np.r_[1 + change[:-1] @ sets, 1 + change[-1]]
            whole = np.abs(weights - np.rint(weights)) < min(_WHOLE, 10.0 ** (2 - digits))
            weights = np.where(whole, np.rint(weights), np.round(weights, digits)) + 0.0
            levels = np.unique(weights)
            uneven = np.ptp(weights[:-1]) > _EVEN and np.unique(weights[:-1]).size <= _MOST_LEVELS
            if uneven and np.abs(levels).max() <= _MOST_WEIGHT and weights.tobytes() not in seen:
                seen.add(weights.tobytes())
                fitted = int(np.count_nonzero(levels != np.rint(levels)))
                found = Weighting(weights[:-1], float(weights[-1]), bits + FITTED_BITS * fitted)
                if fitted:
                    fractional.append(found)
                else:
                    yield found
    yield from fractional


def _partitions(columns: Array, rest: Array, error: Array) -> Iterator[tuple[Array, float]]:
    """Sets of terms that may share a weight, as rows of 0 and 1, and the bits that chose them."""
    count, size = columns.shape
    at = np.arange(count)
    for tile in (1 << bits for bits in range(count.bit_length())):
        start = (count - 1) // tile * tile
        if start:
            yield np.array([at >= start], float), 0.0
            yield np.array([at >= start, at < start], float), 0.0
    yield from _ranges(columns, rest, error, np.eye(count) if count <= _MOST_ENDS else None)
    for period in (n for n in _PERIODS if n < count):
        classes = (at % period == np.arange(period)[:, None]).astype(float)
        yield from _ranges(classes @ columns, rest, error, classes)
        if size >= period + _SPARE_EQUATIONS:
            yield from _solved(classes @ columns, rest, error, classes)
    for tile in (n for n in _PERIODS if n < count <= n * min(size - _SPARE_EQUATIONS, _MOST_TILES)):
        blocks = (at // tile == np.arange(-(-count // tile))[:, None]).astype(float)
        yield from _solved(blocks @ columns, rest, error, blocks)
        if len(blocks) <= _MOST_LEVELS:
            yield blocks, 0.0
    if count <= min(_MOST_SOLVED, size - _SPARE_EQUATIONS):
        yield from _solved(columns, rest, error, np.eye(count))


def _ranges(
    columns: Array, rest: Array, error: Array, members: Array | None
) -> Iterator[tuple[Array, float]]:
    """Greedily add the range whose sum correlates best with the error that is left."""
    count = len(columns)
    step = -(-count // _MOST_ENDS)
    step = 1 << (step - 1).bit_length()
    ends = np.unique(np.r_[np.arange(0, count, step), np.arange(max(count - 128, 0), count + 1)])
    prefixes = np.vstack([np.zeros_like(error), np.cumsum(columns, axis=0)])[ends]
    gram = prefixes @ prefixes.T
    norms = np.diag(gram)[:, None] + np.diag(gram) - 2 * gram
    norms = np.where(norms > 1e-12 * norms.max(), norms, np.inf)
    at, left, sets = np.arange(count), error, []
    for number in range(1, _MOST_RANGES + 1):
        along = prefixes @ left
        best = np.argmax((along[:, None] - along) ** 2 / norms)
        start, stop = sorted(ends[list(np.unravel_index(best, norms.shape))])
        sets.append(((at >= start) & (at < stop)).astype(float))
        chosen = np.array(sets)
        yield chosen if members is None else chosen @ members, 2 * number * math.log2(count)
        basis = np.vstack([chosen @ columns, rest])
        before, left = left, error - np.linalg.lstsq(basis.T, error)[0] @ basis
        if left @ left > 0.9 * before @ before or left @ left < 1e-8 * error @ error:
            return


def _solved(
    columns: Array, rest: Array, error: Array, members: Array
) -> Iterator[tuple[Array, float]]:
    """Least squares for every weight, which are then sorted into a few levels."""
    basis = np.vstack([columns, rest])
    gram = basis @ basis.T
    ridge = 1e-10 * np.trace(gram) / len(gram) + 1e-300
    change = np.linalg.solve(gram + ridge * np.eye(len(gram)), basis @ error)[:-1]
    ordered = np.sort(change)
    breaks = ordered[1:][np.diff(ordered) > 0.1 * (ordered[-1] - ordered[0])]
    for labels in (np.rint(change), np.searchsorted(breaks, change, side="right")):
        levels = np.unique(labels)
        if 1 < levels.size <= _MOST_LEVELS:
            yield (labels == levels[:, None]).astype(float) @ members, 2.0 * len(change)
