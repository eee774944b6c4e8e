"""Which elements of two arrays agree."""

import numpy as np

from adump.kernels.expected import Expected
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.tensor import Tensor


def agree(one: Array, other: Array, bound: Array | None = None) -> Array:
    """True where they are equal, both NaN, or within the bound."""
    if one.dtype.kind in "biu" and other.dtype.kind in "biu":
        return np.asarray(one == other)
    one, other = dtypes.widen(one), dtypes.widen(other)
    same = (one == other) | (np.isnan(one) & np.isnan(other))
    if bound is None:
        return np.asarray(same)
    error = np.abs(one - other)
    return np.asarray(same | ((error <= bound) & np.isfinite(error)))


def passes(actual: Tensor, expected: Expected) -> Array:
    bound = None if expected.bound is None else expected.bound.numpy()
    return agree(actual.numpy(), expected.values.numpy(), bound)
