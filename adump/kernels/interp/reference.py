"""The complex128 reference for interpolation by coefficients, and its error bound.

It shares no routine with the kernel: it is a product of real matrices, in float64.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from adump.kernels.bounds.allowance import Arithmetic
from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.rounded import with_known_bound
from adump.kernels.bounds.tolerances import dot_error
from adump.kernels.expected import (
    Alternative,
    Expected,
    Reference,
    Unchecked,
    Violation,
    working_precision,
)
from adump.kernels.interp import shapes
from adump.model import dtypes
from adump.model.blocks import Box, whole
from adump.model.dtypes import Array, Precision
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor

# Rearranged arithmetic, such as three multiplications or the slope form, exceeds the textbook
# bound. In a 16-bit type a margin of 8 would let errors of several percent through.
_MARGIN, _NARROW_MARGIN = 8.0, 1.0


def interp_reference(x: Any, coefficient: Any) -> Array:
    """The exact result, to complex128's precision."""
    return _Product(Tensor.of(x), Tensor.of(coefficient)).values().numpy()


def interp_error_bound(x: Any, coefficient: Any, precision: str = "") -> Array:
    """The error that a correct kernel may make at each element, computing in `precision`
    (by default x's own)."""
    product = _Product(Tensor.of(x), Tensor.of(coefficient))
    stored = dtypes.precision(product.x.dtype_name)
    return product.bound(dtypes.precision(precision) if precision else stored, stored).numpy()


class _Product:
    """The reference's values and bound, computed for whichever box is read."""

    def __init__(self, x: Tensor, coefficient: Tensor) -> None:
        self.shape = shapes.product_shape(x.shape, coefficient.shape)
        self.x, self.coefficient = x, coefficient
        self._latest = threading.local()

    def factors(self, box: Box) -> tuple[Array, Array]:
        """The caller must not modify them: a box's values and its bound share one read."""
        if (latest := getattr(self._latest, "read", None)) and latest[0] == box:
            return latest[1], latest[2]
        batches, symbols, subcarriers = box
        terms = slice(0, self.x.shape[1])
        with np.errstate(invalid="ignore"):
            found = (
                self.coefficient.read((batches, symbols, terms)).astype(np.complex128),
                self.x.read((batches, terms, subcarriers)).astype(np.complex128),
            )
        self._latest.read = box, *found
        return found

    def values(self, change: Callable[[Array, Array], Any] = lambda c, x: (c, x)) -> Tensor:
        def read(box: Box) -> Array:
            coefficient, x = change(*self.factors(box))
            weights = np.concatenate([coefficient.real, coefficient.imag], axis=2)
            with np.errstate(all="ignore"):
                return np.asarray(np.matmul(weights, _real_terms(x)).view(np.complex128))

        return Tensor("complex128", self.shape, read, axes=shapes.OUTPUT_AXES)

    def bound(self, computed: Precision, stored: Precision) -> Tensor:
        terms = self.x.shape[1]
        margin = _MARGIN if computed.bits >= 32 else _NARROW_MARGIN
        relative = margin * dot_error(terms, computed.unit, complex_=True) + stored.unit
        underflow = 2 * (terms + 1) * max(computed.tiny, stored.tiny)

        def read(box: Box) -> Array:
            coefficient, x = self.factors(box)
            with np.errstate(all="ignore"):
                weight = relative * np.abs(coefficient).sum(axis=2)
                bound: Array = weight[:, :, None] * np.abs(x).max(axis=1, initial=0)[:, None, :]
            return np.add(bound, underflow, out=bound)

        return Tensor("float64", self.shape, read)


def _real_terms(x: Array) -> Array:
    """The parts of x and then of 1j * x, since c * x is c.real * x + c.imag * (1j * x)."""
    count = x.shape[1]
    terms = np.empty((len(x), 2 * count, x.shape[2]), np.complex128)
    terms[:, :count] = x
    np.multiply(x, 1j, out=terms[:, count:])
    return terms.view(np.float64)


class InterpReference(Reference):
    def expect(self, op: Operator) -> Sequence[Expected | None]:
        product = self._product(op)
        expected = Expected(product.values(), self._bound(op, product))
        if expected.bound is None:
            return [expected]
        result = op.results[0]
        if result.dtype.itemsize < min(product.x.dtype.itemsize, 8) and not op.precision:
            raise Violation(f"its {result.label} is {result.dtype_name}, narrower than x")
        how = Arithmetic(
            Kind.PRODUCT,
            working_precision(op, result),
            dtypes.precision(result.dtype_name),
            product.x.shape[1],
        )
        return [with_known_bound(expected, result, how)]

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        product = self._product(op)
        return [Tensor.of(np.matmul(*product.factors(whole(product.shape))))]

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        product = self._product(op)
        bound = self._bound(op, product)

        def mistake(kind: str, text: str, change: Callable[[Array, Array], Any]) -> Alternative:
            return Alternative(kind, text, Expected(product.values(change), bound))

        yield mistake("conjugated", "the coefficient is conjugated", lambda c, x: (c.conj(), x))
        yield mistake("conjugated", "x is conjugated", lambda c, x: (c, x.conj()))
        yield from self._other_batches(op, product, at)

    def _other_batches(
        self, op: Operator, product: _Product, at: tuple[int, ...]
    ) -> Iterator[Alternative]:
        """Whose coefficients fit the worst row best, and the usual ways to end up with them."""
        batch, symbol, subcarrier = at
        near = slice(max(subcarrier - 32, 0), subcarrier + 32)
        coefficient = product.coefficient.numpy()
        with np.errstate(all="ignore"):
            rows = dtypes.widen(coefficient[:, symbol]) @ dtypes.widen(product.x[batch, :, near])
            misfit = np.abs(rows - dtypes.widen(op.results[0][batch, symbol, near])).sum(axis=1)
        other = int(np.argmin(np.nan_to_num(misfit, nan=np.inf)))
        count = len(coefficient)
        own, offset = np.arange(count), other - batch
        if not offset:
            return
        choices = {f"the coefficients of batch {other} were used": np.full(count, other)}
        shift = min(offset % count, offset % count - count, key=abs)
        way = f"{abs(shift)} {'later' if shift > 0 else 'earlier'}"
        choices[f"the coefficients of the batch {way} were used"] = (own + shift) % count
        for size in range(2, count):
            if batch % size == other and not size & (size - 1):
                choices[f"the coefficients of the first {size} batches were reused"] = own % size
        for text, sources in choices.items():
            wrong = _Product(product.x, Tensor.of(coefficient[sources]))
            expected = Expected(wrong.values(), self._bound(op, wrong))
            yield Alternative("another batch's coefficients", text, expected)

    @staticmethod
    def _product(op: Operator) -> _Product:
        if len(op.inputs) < 2:
            raise Unchecked(f"it has {len(op.inputs)} inputs, and not x and coefficient")
        x, coefficient = op.inputs[:2]
        if coefficient.name == "x" or x.name.startswith("coef"):
            x, coefficient = coefficient, x
        if dtypes.BYTES in (x.dtype_name, coefficient.dtype_name):
            raise Unchecked("its inputs have no dtype")
        try:
            return _Product(x, coefficient)
        except AdumpError as error:
            raise Violation(str(error)) from error

    @staticmethod
    def _bound(op: Operator, product: _Product) -> Tensor | None:
        result = op.results[0] if op.results else None
        if result is None or not dtypes.is_floating(result.dtype_name):
            return None
        return product.bound(working_precision(op, result), dtypes.precision(result.dtype_name))


def reference_for(op: Operator) -> Reference | None:
    return InterpReference()
