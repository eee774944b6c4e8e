"""A bound from what a trusted implementation gets wrong in float32."""

import numpy as np

from adump.kernels.bounds import tolerances
from adump.kernels.expected import Expected, operator_precision
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.tensor import Tensor

# A kernel may be this many times worse than the trusted implementation.
_MARGIN = 3
# However unstable that is, it excuses no error above this share of the values.
_MOST_EXCUSED = 0.01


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


def expected_from(
    op: Operator,
    result: Tensor | None,
    exact: Array,
    trusted: Array | None,
    *,
    terms: int | None = None,
    floor: float = 0.0,
) -> Expected:
    """`exact` for `result`, within the default tolerance plus the `trusted` values' error.

    `terms` is the longest sum, where the shapes would overstate it. `floor` is always allowed.
    """
    rounded = trusted if trusted is not None and trusted.shape == exact.shape else exact
    if result is None or not dtypes.is_floating(result.dtype_name):
        # Quantising in float32 rightly lands a few elements on the other side of a step.
        if result is not None and result.has_data and result.shape == exact.shape:
            exact = np.where(result.numpy() == rounded, rounded, exact)
        return Expected(Tensor.of(exact))
    values, precision = Tensor.of(exact), operator_precision(op, result)
    assert precision is not None
    terms = terms or max(
        (max(t.size // max(exact.size, 1), *t.shape, 1) for t in op.inputs if t.size), default=1
    )
    rtol, share = tolerances.default_tolerance(precision, terms)
    typical = tolerances.typical_magnitude(values)
    floor += share * typical + dtypes.precision(result.dtype_name).tiny
    # float64 makes the same errors, only smaller; and there the reference errs as much again.
    scale = min(2 * precision.unit / dtypes.precision("float32").unit, 1)
    wide = dtypes.wide_dtype(values.dtype_name)

    def rounding(box: Box) -> Array:
        with np.errstate(all="ignore"):
            error = scale * np.abs(rounded[box or ...].astype(wide) - values.read(box))
            return np.asarray(np.where(np.isfinite(error), error, 0), np.float64)

    # The median, since a function with steps is far off at a few elements by bad luck.
    errors = tolerances.sample(Tensor("float64", exact.shape, rounding))
    usual = 10 * float(np.median(errors)) if errors.size else 0.0

    def bound(box: Box) -> Array:
        with np.errstate(all="ignore"):
            size = np.abs(values.read(box).astype(wide))
            size = np.where(np.isfinite(size), size, 0)
            excused = _MARGIN * (usual + rounding(box))
            if typical > _MARGIN * usual * 1e-3:  # below that, the exact values are mere noise
                excused = np.minimum(excused, _MOST_EXCUSED * (size + typical))
            return np.asarray(rtol * size + floor + excused, np.float64)

    return Expected(values, Tensor("float64", exact.shape, bound))
