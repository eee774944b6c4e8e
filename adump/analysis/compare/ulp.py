"""The distance between floats in units in the last place."""

from functools import cache

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array


def max_ulp(actual: Array, expected: Array, name: str) -> int:
    """The most steps of type `name` between a pair of finite values, part by part if complex."""
    if actual.dtype.kind == "c":
        return max(
            max_ulp(actual.real, expected.real, name), max_ulp(actual.imag, expected.imag, name)
        )
    if not actual.size:
        return 0
    if dtypes.ITEMSIZES[name] > 8:  # no integer is as wide, so count steps of the smaller value
        step = np.spacing(np.minimum(np.abs(actual), np.abs(expected)))
        return int(min((np.abs(actual - expected) / step).max(), np.longdouble(2) ** 128))
    first, second = _ordinals(actual, name), _ordinals(expected, name)
    return int((np.maximum(first, second).view("u8") - np.minimum(first, second).view("u8")).max())


def one_step(actual: Array, expected: Array, name: str) -> Array:
    """For a type of 8 bits or fewer: how far it is from `expected`, in the direction of `actual`,
    to the value after the nearest."""
    every, nearest = _all_values(name), _ordinals(expected, name)
    beside = every[np.clip(nearest + np.where(actual > expected, 1, -1), 0, every.size - 1)]
    return np.asarray(np.abs(beside - np.clip(expected, every[0], every[-1])))


def _ordinals(values: Array, name: str) -> Array:
    """Each value's place among those of its type, with both zeros at one place."""
    size = dtypes.ITEMSIZES[name]
    if size == 1:
        every = _all_values(name)
        return np.searchsorted(every[1:] / 2 + every[:-1] / 2, values).astype(np.int64)
    bits = values.astype(dtypes.stored_dtype(name)).view(f"i{size}").astype(np.int64)
    return np.where(bits < 0, -(bits & (2 ** (8 * size - 1) - 1)), bits)


@cache
def _all_values(name: str) -> Array:
    codes = np.arange(2 ** dtypes.precision(name).bits, dtype=np.uint8)
    values = dtypes.decode(codes.view(dtypes.stored_dtype(name)), name).astype(np.float64)
    return np.unique(values[np.isfinite(values)])
