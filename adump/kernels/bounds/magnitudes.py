"""The magnitude of the row and of the column that each element of an array lies in."""

import math
from functools import lru_cache

import numpy as np

from adump.kernels.bounds.tolerances import MASK_FROM, typical_magnitude
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

_SAMPLED = 48  # elements of each row and column
_SHORTEST = 4  # fewer say too little of a row's magnitude
_MEDIAN_TO_RMS = 1.48  # for normally distributed values
_MASK_RATIO = 1e3


class Magnitudes:
    """Medians of the nonzero values, which neither a few outliers nor a mask can set."""

    def __init__(self, values: Array) -> None:
        shape, first = values.shape, values.ndim
        while first and math.prod(shape[first:]) < _SHORTEST:
            first -= 1
        matrix = values.reshape(math.prod(shape[:first]), -1)
        self._any_known = max(matrix.shape) >= _SHORTEST
        rows = _medians(matrix, values).reshape((*shape[:first], *[1] * (len(shape) - first)))
        columns = _medians(matrix.T, values).reshape(shape[first:])
        self._rows, self._columns = np.broadcast_to(rows, shape), np.broadcast_to(columns, shape)

    def lesser(self, box: Box) -> Array:
        """Of the row's and the column's magnitude, so that a small one is judged by its own."""
        found = np.asarray(np.fmin(self._rows[box or ...], self._columns[box or ...]))
        return found if self._any_known else np.zeros_like(found)

    def greater(self, box: Box) -> Array:
        """NaN where neither is known."""
        return np.asarray(np.fmax(self._rows[box or ...], self._columns[box or ...]))


@lru_cache(256)
def _picked(length: int) -> Array:
    return np.linspace(0, length - 1, min(length, _SAMPLED)).astype(int)


def _medians(lines: Array, whole: Array) -> Array:
    """One for each line; NaN for a line that is too short, and 0 for one that is all zero."""
    count, length = lines.shape
    if length < _SHORTEST:
        return np.full(count, np.nan)
    sizes = np.abs(lines[:, _picked(length)]).astype(np.float64, copy=False)
    usable = (sizes > 0) & (sizes < np.inf)
    if (sizes[usable] >= MASK_FROM).any():
        usable &= sizes < max(MASK_FROM, _MASK_RATIO * typical_magnitude(Tensor.of(whole)))
    sizes[~usable] = np.inf
    sizes.sort(axis=1)
    counts = np.count_nonzero(usable, axis=1)
    middle = sizes[np.arange(count), np.maximum(counts - 1, 0) // 2]
    return np.where(counts > 0, middle * _MEDIAN_TO_RMS, 0)
