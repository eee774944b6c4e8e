"""A recorded input as a reference gets it. Each function returns an array that may be written."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import SINGLE
from adump.kernels.bounds.sensitivity import Nudge
from adump.kernels.expected import operator_precision
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.sources import ArraySource
from adump.model.tensor import Tensor
from adump.model.values import leaves, map_leaves

Convert = Callable[[Tensor], Array]

_MOST_HELD = 1 << 22  # elements


def in_memory(tensor: Tensor) -> Tensor:
    """A small tensor that is read only once, though a reference runs several times."""
    if not tensor.has_data or tensor.size > _MOST_HELD:
        return tensor
    return replace(tensor, source=ArraySource(tensor.numpy()))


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


def may_be_positions(tensor: Tensor) -> bool:
    """Whether it holds integers that a kernel may multiply as floats, as rotary embeddings do."""
    return tensor.dtype_name in ("int32", "int64")


def nudged_with_integers(op: Operator, nudge: Nudge) -> Convert:
    """Positions are nudged too, as floats: by a rounding of float32, even in a 16-bit kernel."""
    computed = operator_precision(replace(op, outputs=())) or SINGLE
    share = min(SINGLE.unit / computed.unit, 1)

    def convert(tensor: Tensor) -> Array:
        if not may_be_positions(tensor):
            return nudged(nudge)(tensor)
        whole = widened(tensor)
        change = nudge(whole.astype(np.float64)) - whole
        return np.asarray(whole + share * change) if change.any() else whole

    return convert


def with_float32_scalars(op: Operator) -> Operator | None:
    """The call with its float arguments rounded to float32, if it works in that and any changes."""

    def rounded(leaf: Any) -> Any:
        return float(np.float32(leaf)) if type(leaf) is float and 1e-30 < abs(leaf) < 1e30 else leaf

    floats = (leaf for leaf in leaves(op.arguments) if type(leaf) is float and math.isfinite(leaf))
    if operator_precision(op) != SINGLE or all(rounded(leaf) == leaf for leaf in floats):
        return None
    return replace(op, arguments=map_leaves(rounded, op.arguments))


def roomy(op: Operator, array: Array) -> Array:
    """Integers in 64 bits where the kernel's outputs are wider, as those of int8 products are."""
    integers = [t.dtype.itemsize for t in op.outputs if "int" in t.dtype_name]
    narrow = array.dtype.itemsize < max(integers, default=0) and "int" in array.dtype.name
    return array.astype(np.int64) if narrow else array
