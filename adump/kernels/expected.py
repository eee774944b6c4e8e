"""What a reference is, and what it says of an operator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from adump.model import dtypes
from adump.model.dtypes import Array, Precision
from adump.model.operator import Operator
from adump.model.records import CallSite, Status
from adump.model.tensor import Tensor

IS_RANDOM = "it is random"  # why no reference can judge an operator


class Unchecked(Exception):
    """A reference does not apply to this operator; the message says why."""


class Violation(Exception):
    """The operator's inputs break its own rules, so no output can be right."""


class Provenance(str):
    """A note that says where in the user's program a generated kernel came from."""

    module = ""
    site: CallSite | None = None

    @classmethod
    def of(cls, text: str, module: str, site: CallSite | None) -> "Provenance":
        note = cls(text)
        note.module, note.site = module, site
        return note


@dataclass(frozen=True, slots=True)
class Expected:
    """One result as it should be. Either tensor may compute its values when they are read.

    `bound` is the error allowed at each element. Without one, the default tolerance of the
    operator's precision applies. `input` is the slot of the input that should end up like this.
    """

    values: Tensor
    bound: Tensor | None = None
    input: int | None = None
    finding: str = ""  # how the errors are too large as a whole, though each may pass
    notes: tuple[str, ...] = ()

    def outside(self, actual: Tensor, values: Array | None = None) -> Array:
        """Which elements are further from the expected values, or from `values`, than the bound."""
        if self.values.shape != actual.shape:
            return np.ones(actual.shape, bool)
        given = dtypes.widen(actual.numpy())
        due = dtypes.widen(self.values.numpy()) if values is None else values
        same = (given == due) | ((given != given) & (due != due))
        if self.bound:
            with np.errstate(invalid="ignore"):
                same = same | (np.abs(given - due) <= self.bound.numpy())
        return np.asarray(~same)

    def admits(self, actual: Tensor) -> bool:
        return not (self.finding or self.outside(actual).any())


@dataclass(frozen=True, slots=True)
class Alternative:
    """What a known mistake would have produced, and the words for it."""

    kind: str
    text: str
    expected: Expected


class Reference(ABC):
    """It must be picklable, since a diff may run in other processes."""

    reads_every_input = True  # if not, it is also asked about operators that lack some data

    @abstractmethod
    def expect(self, op: Operator) -> Sequence[Expected | None]:
        """One entry for each result, as `targets` assigns them; None to leave one unjudged."""

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        """Only the exact values of `expect`'s entries, which is quicker."""
        return [entry.values if entry else None for entry in self.expect(op)]

    def evaluate(self, op: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """As `compute`, on other `inputs`, and with no rounding to a floating type."""
        return self.compute(replace(op, inputs=tuple(inputs)))

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        """Mistakes worth testing, for a result whose worst element is `at`."""
        return iter(())


def targets(op: Operator, expected: Sequence[Expected | None]) -> list[Tensor | None]:
    """The tensor that each entry is about, as the kernel left it; None if there is none.

    Entries go to the outputs in order, and any more to the inputs that the kernel changed.
    """
    left = [tensor.after or tensor for tensor in op.inputs]
    found: list[Tensor | None] = [
        None if not e or e.input is None else left[e.input] for e in expected
    ]
    free = [at for at, tensor in enumerate(found) if tensor is None]
    for at, output in zip(free, op.outputs, strict=False):
        found[at] = output
    spare = free[len(op.outputs) :]
    changed = [tensor for tensor in op.changed_inputs if tensor not in found]
    for at in spare:
        if len(changed) == len(spare):
            found[at] = changed[spare.index(at)]
        elif (entry := expected[at]) and (changed or not op.outputs) and op.status is Status.OK:
            # The kernel left some as they were, rightly or not: only shapes can tell which.
            fitting = [t for t in left if t.shape == entry.values.shape and t not in found]
            if len(fitting) > 1:
                raise Unchecked(
                    "several inputs have the shape of the reference's result; let the reference "
                    "write to its argument, as the kernel does"
                )
            found[at] = next(iter(fitting), None)
    return found


def operator_precision(op: Operator, result: Tensor | None = None) -> Precision | None:
    """The precision that the operator declared, or that of its narrowest floating tensor.

    Inputs of 8 bits or fewer do not count, since kernels widen them exactly before any arithmetic;
    nor do other results of that size.
    """
    return _narrowest(op, (*op.inputs, *op.results), result)


def _narrowest(op: Operator, tensors: Sequence[Tensor], result: Tensor | None) -> Precision | None:
    names = {tensor.dtype_name for tensor in tensors}
    found = [dtypes.precision(name) for name in names if dtypes.is_floating(name)]
    found = [precision for precision in found if precision.bits > 8]
    if result is not None and dtypes.is_floating(result.dtype_name):
        found.append(dtypes.precision(result.dtype_name))
    if op.precision:
        found.append(dtypes.precision(op.precision))
    return max(found, key=lambda precision: precision.unit, default=None)


def working_precision(op: Operator, result: Tensor) -> Precision:
    """What a kernel may compute a floating result in: as `operator_precision`, but by its inputs.

    So a narrow output buys one final rounding, and no more.
    """
    if found := _narrowest(op, (*op.inputs, *op.changed_inputs), None):
        return found
    return dtypes.precision(result.dtype_name if result.dtype.itemsize > 1 else "float32")
