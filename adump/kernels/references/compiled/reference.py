"""The reference of a compiled graph, and of each kernel that was generated for it."""

from collections.abc import Iterator, Sequence

from adump.kernels.expected import Alternative, Expected, Reference, Unchecked
from adump.kernels.references.aten.reference import need_torch
from adump.model.operator import Operator
from adump.model.tensor import Tensor


class CompiledReference(Reference):
    reads_every_input = False  # a kernel is judged from its graph's earlier values

    def expect(self, op: Operator) -> Sequence[Expected | None]:
        need_torch()
        from adump.kernels.references.compiled.judging import expectations

        return expectations(op)

    def compute(self, op: Operator) -> Sequence[Tensor | None]:
        raise Unchecked("a generated kernel cannot be run on other inputs")

    def evaluate(self, op: Operator, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if not op.traits.with_children:
            return self.compute(op)
        need_torch()
        from adump.kernels.references.compiled.judging import evaluated

        return evaluated(op, inputs)

    def alternatives(self, op: Operator, result: int, at: tuple[int, ...]) -> Iterator[Alternative]:
        from adump.kernels.references.compiled.judging import alternatives

        return alternatives(op, result)


def reference_for(op: Operator) -> Reference:
    return CompiledReference()
