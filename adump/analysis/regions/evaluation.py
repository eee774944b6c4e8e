"""Running a program's operators again in float64, with casts between floating types left out.

Only references run, so a dump still runs no code. For example:

    program = Program(dump.ops)
    found = Evaluation(program)
    found.run(call.ops, keep=[use])  # a module's call, from its recorded inputs
    found.values[use]  # what it should have given, beside `program.values[use].numpy()`

    onward = Evaluation(program)
    onward.replace(use, array)
    onward.run(range(use.op + 1, len(dump.ops)))
"""

from collections.abc import Collection, Iterable, MutableMapping
from dataclasses import replace

import numpy as np

from adump.analysis.regions.assembly import assemble
from adump.analysis.regions.program import Program
from adump.kernels.expected import Unchecked, Violation
from adump.kernels.registry import References
from adump.model import dtypes
from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.sources import ArraySource
from adump.model.tensor import Tensor


class Evaluation:
    """An operator reads what `values` holds, and the recorded data for all else.

    One that cannot be evaluated is entered in `unevaluated` with the reason, and its recorded
    results stand. A caller must report those.
    """

    def __init__(
        self,
        program: Program,
        references: References | None = None,
        values: MutableMapping[Use, Array] | None = None,
    ) -> None:
        self.program = program
        self.values: MutableMapping[Use, Array] = {} if values is None else values
        self.unevaluated: dict[int, str] = {}
        self._references = references or References()

    def run(self, ops: Iterable[int], keep: Collection[Use] | None = None) -> None:
        """Evaluate these operators in order.

        A value is dropped after its last reader among them, unless it is in `keep`. Without `keep`,
        those stay that a later operator reads, or that none does.
        """
        program = self.program
        chosen = [index for index in ops if index in program.written]
        last_reader = {use: index for index in chosen for use in program.read_by(index)}
        for index in chosen:
            self.step(index)
            for use in (*program.read_by(index), *program.written[index]):
                if last_reader.get(use, index) != index:
                    continue
                readers = program.readers.get(use)
                if use not in keep if keep is not None else readers and readers[-1][0] == index:
                    self.values.pop(use, None)

    def step(self, index: int) -> None:
        """Evaluate one operator, and keep its results in `values`."""
        op, written = self.program.ops[index], self.program.written.get(index, [])
        if not written:
            return
        try:
            made = self._results(op)
            self.unevaluated.pop(index, None)
        except DamageError:
            raise
        except (Unchecked, Violation, AdumpError) as error:
            made, self.unevaluated[index] = {}, str(error)
        for use in written:
            if use in made:
                self.values[use] = made[use]
            else:
                self.values.pop(use, None)

    def replace(self, use: Use, array: Array) -> None:
        """Let later operators read `array` in place of a value."""
        self.values[use] = dtypes.widen(np.asarray(array).reshape(self.program.values[use].shape))

    def value(self, use: Use) -> Array:
        """A value as evaluated, or else as recorded. The caller must not modify it."""
        found = self.values.get(use)
        return dtypes.widen(self.program.values[use].numpy()) if found is None else found

    def read(self, index: int, slot: int) -> Array:
        """An operator's input, as `step` would give it. The caller must not modify it."""
        found = self.given(index, slot)
        return dtypes.widen(
            self.program.ops[index].inputs[slot].numpy() if found is None else found
        )

    def given(self, index: int, slot: int) -> Array | None:
        """What stands for an input, or None if its recorded data does.

        A subclass may override this, to change source data such as a weight.
        """
        found = self.program.sources[index][slot]
        if not any(use in self.values for use in found.writers):
            return None
        pieces = [(self.program.values[use], self.value(use)) for use in reversed(found.writers)]
        return assemble(self.program.ops[index].inputs[slot], pieces, found.whole)

    def _results(self, op: Operator) -> dict[Use, Array]:
        reference = self._references.find(op)
        if reference is None:
            raise Unchecked("no reference")
        if op.type.startswith("aten.") and not self.program.has_places:
            raise Unchecked("the dump does not say where tensors lay in memory")
        if op.damage or (reference.reads_every_input and _lacks_data(op)):
            raise Unchecked("the dump lacks the values of its inputs")
        inputs = [_standing_for(t, self.given(op.index, slot)) for slot, t in enumerate(op.inputs)]
        if numbers := self.program.numbers.get(op.index):
            evaluated = {name: float(self.value(use).item()) for name, use in numbers.items()}
            op = replace(op, arguments={**op.arguments, **evaluated})
        made = {}
        for tensor, found in zip(op.results, reference.evaluate(op, inputs), strict=False):
            if found is not None and tensor.size:
                made[Use(op.index, tensor.type, tensor.index)] = _fitted(tensor, found.numpy())
        if not made:
            raise Unchecked("its reference gives none of its results")
        return made


def _lacks_data(op: Operator) -> bool:
    return any(tensor.size and not tensor.has_data for tensor in op.inputs)


def _standing_for(tensor: Tensor, array: Array | None) -> Tensor:
    if array is None:
        return tensor
    return replace(
        tensor,
        dtype_name=dtypes.name_of(array.dtype),
        source=ArraySource(array),
        digest="",
        strides=None,
        big_endian=False,
        stored=None,
        layout=None,
    )


def _fitted(recorded: Tensor, array: Array) -> Array:
    """A result in float64, or in its recorded type if that is not a floating one."""
    if array.shape != recorded.shape:  # as `nonzero`'s may, where float64 decides otherwise
        raise Unchecked(f"in float64 its {recorded.label} has another shape")
    if dtypes.is_floating(recorded.dtype_name):
        return array.astype(dtypes.wide_dtype(recorded.dtype_name), copy=False)
    return array.astype(recorded.dtype.newbyteorder("="), copy=False)
