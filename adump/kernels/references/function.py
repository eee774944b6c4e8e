"""A user's plain function as a reference."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from adump.kernels.bounds.trusted import expected_from, single, widened
from adump.kernels.expected import (
    Expected,
    Reference,
    Unchecked,
    operator_precision,
    targets,
)
from adump.kernels.user_code.binding import buffer_parameters, call_with, outputs_of
from adump.kernels.user_code.loading import load_function
from adump.model import digests, dtypes
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.model.values import Opaque, leaves

Convert = Callable[[Tensor], Array]


@dataclass(frozen=True)
class FunctionReference(Reference):
    """Runs the function in float64 for the values, and in float32 to see what rounding does."""

    function: Callable[..., Any] | str  # or "module:function", which any process can load

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        try:
            exact = self._run(op, widened)
        except DamageError:
            raise
        except AdumpError as error:
            if any(isinstance(leaf, Opaque) for leaf in leaves(op.arguments)):
                raise Unchecked(f"an argument was not stored, and {error}") from error
            raise
        trusted: dict[tuple[bool, int], Array] = {}
        if operator_precision(op):
            with contextlib.suppress(AdumpError):  # if it needs float64, the floor has to do
                trusted = self._run(op, single)
        bare = [Expected(Tensor.of(a), input=at if own else None) for (own, at), a in exact.items()]
        return [
            replace(expected_from(op, target, values, trusted.get(key)), input=entry.input)
            for (key, values), entry, target in zip(
                exact.items(), bare, targets(op, bare), strict=True
            )
        ]

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        return [*map(Tensor.of, self._run(op, widened).values())]

    def _run(self, op: Operator, convert: Convert) -> dict[tuple[bool, int], Array]:
        """What it returned, by (False, position), and its inputs afterwards, by (True, slot)."""
        function = load_function(self.function) if isinstance(self.function, str) else self.function
        name = getattr(function, "__name__", "function")
        inputs = [_roomy(op, convert(tensor)) for tensor in op.inputs]
        before = [_digest(array) for array in inputs]
        places = buffer_parameters(function, op, eager=False)
        buffers = {
            n: convert(Tensor.of(np.zeros(t.shape, t.dtype)))
            for n, t in places.items()
            if t.has_data
        }
        try:
            with np.errstate(all="ignore"):
                result = call_with(function, op, inputs, buffers)
            returned = outputs_of(op, result, ((places[name], buffers[name]) for name in buffers))
            for array in returned:
                dtypes.name_of(array.dtype)
        except AdumpError as error:
            raise AdumpError(f"the reference {name} does not fit {op.type}: {error}") from error
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise AdumpError(
                f"the reference {name} raised {type(error).__name__}: {error} "
                f"({frame.filename}:{frame.lineno})"
            ) from error
        written = {slot for slot, array in enumerate(inputs) if _digest(array) != before[slot]}
        # A reference that returns its results may use its inputs as scratch space.
        if returned and not op.changed_inputs:
            written.clear()
        if written or not returned:
            written.update(tensor.index for tensor in op.changed_inputs)
        kept = len(op.outputs)
        returned[kept:] = [a for a in returned[kept:] if not any(a is inputs[at] for at in written)]
        if not (returned or written or op.outputs):
            written = set(range(len(inputs)))  # neither changed anything, and that is the check
        if not (returned or written):
            raise AdumpError(f"the reference {name} returned no array for {op.type}")
        found = {(False, position): array for position, array in enumerate(returned)}
        return found | {(True, slot): inputs[slot] for slot in sorted(written)}


def _digest(array: Array) -> str:
    return digests.digest([digests.bytes_of(array)], array.nbytes)


def _roomy(op: Operator, array: Array) -> Array:
    """Integers in 64 bits where the kernel's outputs are wider, as those of int8 products are."""
    integers = [t.dtype.itemsize for t in op.outputs if "int" in t.dtype_name]
    narrow = "int" in array.dtype.name and array.dtype.itemsize < max(integers, default=0)
    return array.astype(np.int64) if narrow else array
