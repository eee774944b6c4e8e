"""The distance between floats in units in the last place."""

from functools import cache

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array, DType


def max_ulp(actual: Array, expected: Array, name: str) -> int:
    """The most steps of type `name` between a pair of finite values, part by part if complex."""
    if not actual.size:
        return 0
    if actual.dtype.kind == expected.dtype.kind == "c":
        actual, expected = (np.ascontiguousarray(s).view(s.real.dtype) for s in (actual, expected))
    elif "c" in (actual.dtype.kind, expected.dtype.kind):
        real, other = (expected, actual) if actual.dtype.kind == "c" else (actual, expected)
        farthest = np.abs(other.imag).max(keepdims=True)  # from the real side's 0
        imaginary = max_ulp(farthest, np.zeros_like(farthest), name)
        return max(imaginary, max_ulp(real, np.ascontiguousarray(other.real), name))
    size = dtypes.ITEMSIZES[name]
    if size > 8:  # no integer is as wide, so count steps of the smaller value
        step = np.spacing(np.minimum(np.abs(actual), np.abs(expected)))
        return int(min((np.abs(actual - expected) / step).max(), np.longdouble(2) ** 128))
    if size == 1:
        return int(np.abs(_small_ordinals(actual, name) - _small_ordinals(expected, name)).max())
    first, second = _bits(actual, name), _bits(expected, name)
    work: Array = first ^ second
    across_zero = 0
    if work.min() < 0:  # floats of opposite signs are as far apart as both are from zero
        first, second = (bits & np.iinfo(bits.dtype).max for bits in (first, second))
        work >>= 8 * size - 1  # all ones where the signs differ
        work &= first + second
        across_zero = int(work.view(f"u{size}").max())
    np.subtract(first, second, out=work)  # floats of one sign are as far apart as their bits
    return max(across_zero, int(work.max()), -int(work.min()))


def one_step(actual: Array, expected: Array, name: str) -> Array:
    """For a type of 8 bits or fewer: how far it is from `expected`, in the direction of `actual`,
    to the value after the nearest."""
    every, nearest = _all_values(name), _small_ordinals(expected, name)
    beside = every.take(nearest + (2 * (actual > expected).view(np.int8) - 1), mode="clip")
    return np.asarray(np.abs(beside - np.clip(expected, every[0], every[-1])))


def _bits(values: Array, name: str) -> Array:
    """The values rounded to the type `name`, as signed integers."""
    if name == "bfloat16" and values.itemsize > 4:  # the direct cast is far slower
        values = _as_float32(values)
    return values.astype(dtypes.stored_dtype(name), copy=False).view(f"i{dtypes.ITEMSIZES[name]}")


def _as_float32(values: Array) -> Array:
    """The values as float32s that round to bfloat16, or a narrower type, just as they would."""
    single = values.astype(np.float32, copy=False)
    if values.itemsize > 4:  # one that was rounded onto a tie of such a type is moved back off it
        bits = single.view(np.int32)
        ties = np.nonzero((bits & 0x7FFF == 0) & (single != values))
        bits[ties] += np.where(np.abs(values[ties]) > np.abs(single[ties]), 1, -1)
    return single


def _small_ordinals(values: Array, name: str) -> Array:
    """For a type of 8 bits or fewer: the place of each value's nearest among `_all_values`."""
    if values.itemsize == 1:
        return _places_of_codes(values.dtype, name).take(values.view(np.uint8))
    bits = _as_float32(values).view(np.uint32)
    return _nearest_places(name).take((bits | ((bits & 0xFFFF) + 0xFFFF)) >> 16)


@cache
def _places_of_codes(dtype: DType, name: str) -> Array:
    return _small_ordinals(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32), name)


@cache
def _nearest_places(name: str) -> Array:
    """By a float32's upper 16 bits, of which the last also says whether any lower one is set."""
    every = _all_values(name)
    values = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    return np.searchsorted(every[1:] / 2 + every[:-1] / 2, values).astype(np.int16)


@cache
def _all_values(name: str) -> Array:
    codes = np.arange(2 ** dtypes.precision(name).bits, dtype=np.uint8)
    values = dtypes.decode(codes.view(dtypes.stored_dtype(name)), name).astype(np.float64)
    return np.unique(values[np.isfinite(values)])
