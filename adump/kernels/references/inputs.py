"""A recorded input as a reference gets it. Each function returns an array that may be written."""

from collections.abc import Callable

import numpy as np

from adump.kernels.bounds.sensitivity import Nudge
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

Convert = Callable[[Tensor], Array]


def widened(tensor: Tensor) -> Array:
    floating = dtypes.is_floating(tensor.dtype_name)
    dtype = dtypes.wide_dtype(tensor.dtype_name) if floating else tensor.dtype.newbyteorder("=")
    with np.errstate(invalid="ignore"):
        return tensor.numpy().astype(dtype)


def single(tensor: Tensor) -> Array:
    if not dtypes.is_floating(tensor.dtype_name):
        return widened(tensor)
    with np.errstate(all="ignore"):
        return tensor.numpy().astype("c8" if dtypes.is_complex(tensor.dtype_name) else "f4")


def nudged(nudge: Nudge) -> Convert:
    return lambda t: nudge(widened(t)) if dtypes.is_floating(t.dtype_name) else widened(t)
