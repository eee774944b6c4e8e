"""Two tensors and the rule between them: the one definition of a wrong element."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.analysis.compare.tolerance import Tolerance
from adump.analysis.compare.ulp import one_step
from adump.model import dtypes
from adump.model.blocks import COMPARED_ELEMENTS, Box, boxes
from adump.model.dtypes import Array
from adump.model.tensor import Tensor


class CheckedBlock(NamedTuple):
    """Elements side by side. Where NaN or infinity do not agree, the error is infinite."""

    actual: Array
    expected: Array
    error: Array
    allowed: Array
    bad: Array

    def ratio(self) -> Array:
        """The error over what is allowed, as float64."""
        with np.errstate(all="ignore"):
            ratio = np.asarray(self.error.astype(np.float64) / self.allowed, np.float64)
        return np.where(np.isnan(ratio), np.where(self.bad, np.inf, 0), ratio)


@dataclass(frozen=True, slots=True)
class ElementCheck:
    """`bound`, an allowed error for each element, takes the place of `tolerance` where given."""

    actual: Tensor
    expected: Tensor
    tolerance: Tolerance
    bound: Tensor | None = None

    @property
    def exact(self) -> bool:
        """Whether both sides are integers or booleans."""
        return not any(dtypes.is_floating(t.dtype_name) for t in (self.actual, self.expected))

    def boxes(self, elements: int = COMPARED_ELEMENTS) -> Iterator[Box]:
        orders = [self.actual.order, self.expected.order]
        return boxes(self.actual.shape, orders, elements)

    def block(self, box: Box) -> CheckedBlock:
        """The elements of `box`; a scalar's come with one axis."""
        bound = None if self.bound is None else np.atleast_1d(self.bound.read(box))
        return self.judge(*np.atleast_1d(self.actual.read(box), self.expected.read(box)), bound)

    def judge(self, actual: Array, expected: Array, bound: Array | None = None) -> CheckedBlock:
        if self.exact:
            return _judge_integers(actual, expected)
        with np.errstate(all="ignore"):
            wide = dtypes.wide_dtype(self.actual.dtype_name, self.expected.dtype_name)
            if {actual.dtype.name, expected.dtype.name} & {"int64", "uint64"}:
                wide = np.result_type(wide, np.longdouble)  # float64 would round them
            actual, expected = actual.astype(wide, copy=False), expected.astype(wide, copy=False)
            error = np.abs(actual - expected)
            finite = bool(np.isfinite(error.max(initial=0)))
            if bound is None and self.tolerance.steps and wide.kind == "f":
                allowed = one_step(actual, _finite_parts(expected), self.tolerance.steps)
            elif bound is None:
                size = np.abs(expected if finite else _finite_parts(expected))
                size = np.minimum(size, np.finfo(size.dtype).max)  # a modulus can overflow
                allowed = self.tolerance.rtol * size + self.tolerance.atol
            else:
                allowed = bound
            if not finite:
                error = np.abs(_finite_parts(actual) - _finite_parts(expected))
                error[_kinds(actual) != _kinds(expected)] = np.inf
                if bound is not None:
                    # No bound holds where an input is not finite, and complex products then
                    # differ even in which part is NaN.
                    both = ~(np.isfinite(bound) | np.isfinite(actual) | np.isfinite(expected))
                    error[both] = 0
            bad = error > allowed
            if not finite:
                bad |= np.isinf(error)
        return CheckedBlock(actual, expected, error, allowed, bad)


def _finite_parts(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values, nan=0, posinf=0, neginf=0))


def _kinds(values: Array) -> Array:
    """A code for NaN, +inf, -inf or finite, part by part."""
    if values.dtype.kind == "c":
        return np.asarray(4 * _kinds(values.real) + _kinds(values.imag))
    kinds: Array = np.isnan(values) + 2 * (values == np.inf) + 3 * (values == -np.inf)
    return kinds


def _judge_integers(actual: Array, expected: Array) -> CheckedBlock:
    names = [dtypes.name_of(side.dtype) for side in (actual, expected)]
    signed = any(name.startswith("int") for name in names)
    if signed and "uint64" in names:  # no machine integer holds both
        actual, expected = (
            side.astype(np.uint64 if name == "uint64" else np.int64).astype(object)
            for side, name in zip((actual, expected), names, strict=True)
        )
        error = np.abs(actual - expected)
    else:
        actual, expected = (side.astype("i8" if signed else "u8") for side in (actual, expected))
        # The difference wraps around, to exactly the right unsigned value.
        error = np.maximum(actual, expected).view("u8") - np.minimum(actual, expected).view("u8")
    return CheckedBlock(actual, expected, error, np.zeros(error.shape), error != 0)
