"""What a run's module calls say about who is to blame."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from adump.analysis.regions.boundaries import enclosing
from adump.analysis.regions.ends import returned
from adump.analysis.regions.program import Program
from adump.model.dump import Use
from adump.model.structure import ModuleCall


class Place(NamedTuple):
    """One of the tensors that a module returns."""

    path: str
    position: int
    among: int


class Calls:
    def __init__(self, program: Program, calls: Sequence[ModuleCall]) -> None:
        self._program = program
        self._forward = [call for call in calls if not call.backward]

    def model_at(self, index: int) -> str:
        """The outermost module around an operator. Its children's paths do not begin with it."""
        return next((c.path for c in self._forward if c.parent is None and index in c.ops), "")

    def count_given(self, path: str, index: int) -> int:
        """How many tensors a module was given, in its call around an operator."""
        around = (call for call in self._forward if call.path == path and index in call.ops)
        return next((len(call.inputs) for call in around), 0)

    def member_around(self, path: str) -> str:
        """The innermost module that the model holds, and so one that its user can look up."""
        return next((outer for outer in enclosing(path) if outer not in self._helpers), path)

    @cached_property
    def _helpers(self) -> set[str]:
        """Modules that are no members. Capture names one after its caller and its class.

        A member may have such a name too, as BERT's `LayerNorm` does, but then has parameters.
        """
        paths, ops = {call.index: call.path for call in self._forward}, self._program.ops
        named = {
            call.path
            for call in self._forward
            if call.parent in paths
            and call.path == f"{paths[call.parent]}.{call.type.rpartition('.')[2]}"
        }
        with_state = {op.module for op in ops.values() if any(t.variable for t in op.inputs)}
        return named - {outer for path in with_state for outer in enclosing(path)}

    def places_of(self, read: Use) -> list[Place]:
        """Where modules returned what a read holds, from the innermost one outwards."""
        found = self._returned.get(self._program.behind(read), ())
        return [place for stop, place in found if stop <= read.op]

    @cached_property
    def _returned(self) -> dict[tuple[Use, ...], list[tuple[int, Place]]]:
        found = defaultdict(list)
        for call in sorted(self._forward, key=lambda call: (call.ops.stop, -call.index)):
            for tensor, end in returned(self._program, call):
                place = Place(call.path, call.outputs.index(tensor), len(call.outputs))
                found[end.sources.writers].append((call.ops.stop, place))
        return found
