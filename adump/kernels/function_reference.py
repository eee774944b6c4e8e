"""A user's plain function as a reference."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adump.kernels import bounds
from adump.kernels.binding import call_with, result_arrays
from adump.kernels.expected import Alternative, Expected, Unchecked, operator_precision
from adump.kernels.loading import load_function
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import Opaque, leaves

# A kernel may be this many times worse than the same function run in float32.
_MARGIN = 3


@dataclass(frozen=True)
class FunctionReference:
    """Runs the function in float64 for the values, and in float32 to see what rounding does."""

    function: Callable[..., Any] | str  # or "module:function", which any process can load

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        if any(isinstance(leaf, Opaque) for leaf in leaves(op.arguments)):
            try:
                exact = self._run(op, widened)
            except AdumpError as error:
                raise Unchecked(f"an argument was not stored, and {error}") from error
        else:
            exact = self._run(op, widened)
        precision = operator_precision(op)
        trusted: Sequence[Array] = ()
        if precision and precision.bits <= 32:
            with contextlib.suppress(AdumpError):  # if it needs float64, the floor has to do
                trusted = self._run(op, single)
        return [
            expected_from(op, position, values, trusted[position : position + 1])
            for position, values in enumerate(exact)
        ]

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        return iter(())

    def _run(self, op: Operator, convert: Callable[[Tensor], Array]) -> list[Array]:
        function = load_function(self.function) if isinstance(self.function, str) else self.function
        inputs = [convert(tensor) for tensor in op.inputs]
        name = getattr(function, "__name__", "function")
        try:
            with np.errstate(all="ignore"):
                result = call_with(function, op, inputs)
            if result is None:  # it works in place, as the kernel may
                arrays = [inputs[tensor.index] for tensor in op.changed_inputs]
            else:
                arrays = result_arrays(result)
            for array in arrays:
                dtypes.name_of(array.dtype)
        except DamageError:
            raise
        except AdumpError as error:
            raise AdumpError(f"the reference {name} does not fit {op.type}: {error}") from error
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise AdumpError(
                f"the reference {name} raised {type(error).__name__}: {error} "
                f"({frame.filename}:{frame.lineno})"
            ) from error
        if not arrays:
            raise AdumpError(f"the reference {name} returned no array for {op.type}")
        return arrays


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
    position: int,
    exact: Array,
    trusted: Sequence[Array],
    *,
    terms: int | None = None,
    floor: float = 0.0,
) -> Expected:
    """`exact`, bounded by the default tolerance plus the error of the `trusted` result, if any.

    `terms` is the longest sum, where the shapes would overstate it. `floor` is always allowed.
    """
    values = Tensor.of(exact)
    result = op.results[position] if position < len(op.results) else None
    if result is None or not dtypes.is_floating(result.dtype_name):
        return Expected(values)
    precision = operator_precision(op, result)
    assert precision is not None
    terms = terms or max(
        (max(t.size // max(exact.size, 1), *t.shape, 1) for t in op.inputs if t.size), default=1
    )
    rtol, share = bounds.default_tolerance(precision, terms)
    floor += share * bounds.typical_magnitude(values) + dtypes.precision(result.dtype_name).tiny
    rounded = trusted[0] if trusted and trusted[0].shape == exact.shape else exact

    def rounding(box: Box) -> Array:
        with np.errstate(all="ignore"):
            wide = dtypes.wide_dtype(values.dtype_name)
            error = np.abs(rounded[box or ...].astype(wide) - values.read(box))
            return np.asarray(np.where(np.isfinite(error), error, 0), np.float64)

    if exact.size:
        # The median, since a function with steps is far off at a few elements by bad luck.
        usual = np.median(bounds.sample(Tensor("float64", exact.shape, rounding)))
        floor += 10 * _MARGIN * float(usual)

    def bound(box: Box) -> Array:
        with np.errstate(all="ignore"):
            size = np.abs(values.read(box).astype(dtypes.wide_dtype(values.dtype_name)))
            size = np.where(np.isfinite(size), size, 0)
            return np.asarray(rtol * size + floor + _MARGIN * rounding(box), np.float64)

    return Expected(values, Tensor("float64", exact.shape, bound))
