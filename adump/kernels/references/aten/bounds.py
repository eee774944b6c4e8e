"""How far a correct kernel may be from an ATen operator's float64 result, element by element.

Kernels for 16-bit types compute in float32 and round a few times, so each bound has a part in the
operator's own unit roundoff and a part in that of its accumulator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from adump.kernels.bounds.tolerances import dot_error, typical_magnitude
from adump.model import dtypes
from adump.model.blocks import Box, boxes
from adump.model.dtypes import Array, Precision
from adump.model.tensor import Tensor

# A kernel may be this many times worse than PyTorch's CPU kernel in the same precision.
_MARGIN = 4
# Device libraries state up to 4 ulp, or 8 units, for their float32 functions.
_FUNCTION_UNITS, _NARROW_UNITS = 16, 3
# Fewer elements than this say too little about how large a row's errors get.
_ROW_ELEMENTS = 32
_MASK_FROM, _MASK_RATIO = 9e3, 1e3
_SINGLE = dtypes.precision("float32")


@dataclass(frozen=True, slots=True, eq=False)
class ExactResult:
    """One result in float64, and what a trusted kernel made of it.

    `trusted` is from float32 where the operator is float64, and `noise` then scales its error down.
    """

    exact: Array
    stored: Precision
    computed: Precision
    trusted: Array | None = None
    noise: float = 1.0

    @property
    def narrow(self) -> bool:
        return self.computed.bits < 32

    @property
    def accumulator(self) -> float:
        return min(self.computed.unit, _SINGLE.unit)

    @property
    def underflow(self) -> float:
        """Devices flush float32's subnormal numbers to zero."""
        return max(self.stored.tiny, self.computed.tiny, 2.0**-126 * (self.computed.bits <= 32))

    def size(self, box: Box) -> Array:
        return _finite(np.abs(self.exact[box or ...]))

    def error(self, box: Box) -> Array:
        """The trusted kernel's error, beyond rounding its result."""
        if self.trusted is None:
            return np.zeros(())
        exact = self.exact[box or ...]
        error = np.abs(self.trusted[box or ...].astype(exact.dtype) - exact) * self.noise
        return _finite(np.maximum(error - self.stored.unit * np.abs(exact), 0))


def _finite(sizes: Array) -> Array:
    sizes = np.asarray(sizes, np.float64)
    return sizes if np.isfinite(sizes).all() else np.where(np.isfinite(sizes), sizes, 0)


def _lazy(result: ExactResult, bound: Callable[[Box], Array]) -> Tensor:
    def read(box: Box) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(bound(box) + result.underflow, np.float64)

    return Tensor("float64", result.exact.shape, read)


def pointwise(result: ExactResult, operand: Array | None) -> Tensor:
    """A few roundings of the result, and of `operand` if the operator subtracts it inside."""
    relative = result.computed.unit * (_NARROW_UNITS if result.narrow else _FUNCTION_UNITS)

    def bound(box: Box) -> Array:
        total = relative * result.size(box) + _MARGIN * result.error(box)
        if operand is not None:
            sizes = np.abs(dtypes.widen(operand[box or ...]))
            total = total + result.computed.unit * (2 if result.narrow else 8) * _finite(sizes)
        return np.asarray(total)

    return _lazy(result, bound)


def summed(
    result: ExactResult,
    magnitudes: Array,
    terms: int | Array,
    bias: Array | None,
    *,
    declared: bool,
) -> Tensor:
    """The bound of a dot product, from the same sum over absolute values.

    `terms` counts the sum's terms. As an array, it counts each element's, and each of them may be
    rounded into the output on its own, as atomic additions are. `declared` says that the factors
    are rounded to a lower precision first.
    """
    unit, complex_ = result.computed.unit, result.exact.dtype.kind == "c"
    rows = _row_noise(result, 0) if result.trusted is not None else None
    share = 0.0
    if isinstance(terms, int):
        share = dot_error(terms + 2, result.accumulator, complex_)
        if declared:  # each factor may be truncated
            share += 4 * unit
        elif result.narrow:  # partial sums may be rounded
            share += 4 * unit / math.sqrt(terms)
    largest = float(np.finfo(magnitudes.dtype).max)

    def bound(box: Box) -> Array:
        scale = np.abs(np.nan_to_num(magnitudes[box or ...], posinf=largest, neginf=largest))
        if isinstance(terms, int):
            total = np.multiply(scale, share, dtype=np.float64)
        else:
            count = terms[box or ...].astype(np.float64) + 1
            total = unit * np.minimum(count, 8 * np.sqrt(count)) * scale
        total += 2 * result.stored.unit * result.size(box)
        if bias is not None:  # the sum may be rounded before its bias is added
            total += 2 * unit * _finite(np.abs(dtypes.widen(bias[box or ...])))
        return np.asarray(total if rows is None else total + rows[box or ...])

    return _lazy(result, bound)


def general(result: ExactResult, terms: int) -> Tensor:
    """A multiple of the trusted kernel's worst error in the same row, and a floor of a few units.

    Rows are judged apart, so that a large one does not hide a fault in a small one.
    """
    units = 4 if result.narrow else max(8, math.sqrt(terms) / 2)
    relative = units * result.computed.unit
    rows = _row_noise(result, relative)

    def bound(box: Box) -> Array:
        noise = np.maximum(rows[box or ...], _MARGIN * result.error(box))
        return np.asarray(relative * result.size(box) + noise)

    return _lazy(result, bound)


def _row_noise(result: ExactResult, relative: float) -> Array:
    """For each element: the error allowed anywhere in its row, where `relative` of the row's root
    mean square is the least."""
    shape = result.exact.shape
    first = len(shape)
    while first and math.prod(shape[first:]) < _ROW_ELEMENTS:
        first -= 1
    axes = tuple(range(first, len(shape)))
    worst = np.zeros((*shape[:first], *[1] * len(axes)))
    norms = np.zeros_like(worst)
    typical = cache(lambda: typical_magnitude(Tensor.of(result.exact)))
    for box in boxes(shape):
        size, error = result.size(box), result.error(box)
        if size.max() >= _MASK_FROM:  # a mask's -1e30 must not set the scale of what is beside it
            plain = size < max(_MASK_FROM, _MASK_RATIO * typical())
            error, size = np.where(plain, error, 0), np.where(plain, size, 0)
        rows = (*box[:first], *[slice(None)] * len(axes))
        error = np.broadcast_to(error, size.shape)
        worst[rows] = np.maximum(worst[rows], error.max(axes, keepdims=True))
        peak = size.max(axes, keepdims=True) + np.finfo(np.float64).tiny  # squares may underflow
        squares = np.square(size / peak).sum(axes, keepdims=True)
        norms[rows] = np.hypot(norms[rows], peak * np.sqrt(squares))
    spread = _finite(norms) / math.sqrt(math.prod(shape[first:]))
    # A whole row can share one rounding, such as its mean's, which the trusted kernel got right by
    # luck. The other rows tell how large that may be.
    usual = float(np.median(worst)) if worst.size else 0.0
    return np.broadcast_to(_MARGIN * (worst + usual) + relative * spread, shape)
