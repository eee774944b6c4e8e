"""Cutting a large call down to a window of its output and the inputs that this window needs."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from adump.analysis.diagnose import budget as limits
from adump.analysis.diagnose.budget import Budget
from adump.analysis.diagnose.call import Call, Memory, Operand, holding
from adump.analysis.diagnose.hypothesis import NoPrediction
from adump.analysis.diagnose.mismatch import Mismatch
from adump.kernels.expected import Reference
from adump.model import dtypes
from adump.model.blocks import Box, Shape, box_shape, whole
from adump.model.operator import Operator

# For an axis of the output: the axis of each input, by slot, that runs alongside it.
Links = Mapping[int, Mapping[int, int]]

_MOST_TRIED_LINKS = 32
_SHORTEST_SIDE = 2  # one index alone would not show a wrong stride


class Windows:
    """An axis can be cut if the reference, given the cut inputs, gives that part of its result."""

    def __init__(
        self, mismatch: Mismatch, op: Operator, reference: Reference, budget: Budget
    ) -> None:
        self.mismatch, self.op, self.reference, self.budget = mismatch, op, reference, budget
        self.shape = mismatch.location.shape
        self.memories = {
            slot: Memory(tensor)
            for slot, tensor in enumerate(op.inputs)
            if tensor.has_data and tensor.size and tensor.dtype_name != dtypes.BYTES
        }
        self.links: Links = {}
        self.names = {slot: input_name(op, slot) for slot in self.memories}

    def first(self) -> Call | None:
        """The call to search on, which holds the first wrong element; None if none is in budget."""
        padded = self.mismatch.pair.actual and self.mismatch.pair.actual.shape != self.shape
        if padded or self._elements(self.shape, {}) > limits.WHOLE_ELEMENTS:
            for axis in range(len(self.shape)):
                self._link(axis)
        sides = self._sides(limits.WINDOW_ELEMENTS)
        if self._elements(sides, self.links) > limits.MOST_ELEMENTS:
            return None
        call = self._call(self._around(sides), self.links)
        for operand in call.floats:
            if "bias" not in operand.name and _is_bias(call, operand):
                self.names[operand.slot] = f"the bias ({operand.name})"
                call = self._call(call.box, self.links)
        return call

    def all(self) -> Iterator[Call]:
        """Calls that cover the output."""
        sides = self._sides(limits.CONFIRMED_ELEMENTS)
        starts = (range(0, n, side) for n, side in zip(self.shape, sides, strict=True))
        for corner in itertools.product(*starts):
            ends = zip(corner, sides, self.shape, strict=True)
            yield self._call(tuple(slice(at, min(at + s, n)) for at, s, n in ends), self.links)

    def _link(self, axis: int) -> None:
        length = self.shape[axis]
        if length <= _SHORTEST_SIDE:
            return
        taken = {pair for link in self.links.values() for pair in link.items()}
        choices = [
            [
                *sorted({(slot, at) for at, n in enumerate(memory.shape) if n == length} - taken),
                None,
            ]
            for slot, memory in self.memories.items()
        ]
        sides = [
            _SHORTEST_SIDE if at in (*self.links, axis) else n for at, n in enumerate(self.shape)
        ]
        # Away from the start, where a scan or a causal mask would agree with its own first part.
        box = self._around(sides, [n // 2 + 1 for n in self.shape])
        for choice in itertools.islice(itertools.product(*choices), _MOST_TRIED_LINKS):
            links = {**self.links, axis: dict(filter(None, choice))}
            if links[axis] and self._elements(sides, links) <= limits.MOST_ELEMENTS:
                call = self._call(box, links)
                found = call.attempt({})
                if found is not None and found.shape == call.shape:
                    apart = np.abs(found - call.expected) > call.allowed + call.unit * np.abs(found)
                    if not apart.any():
                        self.links = links
                        return

    def _sides(self, elements: int) -> Shape:
        """Halve the longest side that can be cut, until the call is this small."""
        sides = list(self.shape)
        while self._elements(sides, self.links) > elements:
            axis = max(self.links, key=sides.__getitem__, default=None)
            if axis is None or sides[axis] <= _SHORTEST_SIDE:
                break
            sides[axis] = 1 << (sides[axis] - 1).bit_length() - 1
        return tuple(sides)

    def _around(self, sides: Sequence[int], index: Sequence[int] = ()) -> Box:
        places = zip(index or self.mismatch.location.first_index, sides, self.shape, strict=True)
        starts = [min(at // side * side, n - side) for at, side, n in places]
        return tuple(slice(at, at + side) for at, side in zip(starts, sides, strict=True))

    def _input_box(self, slot: int, box: Box, links: Links) -> Box:
        cut = {link[slot]: box[axis] for axis, link in links.items() if slot in link}
        return tuple(cut.get(at, side) for at, side in enumerate(whole(self.memories[slot].shape)))

    def _elements(self, sides: Sequence[int], links: Links) -> int:
        boxes = (self._input_box(slot, whole(tuple(sides)), links) for slot in self.memories)
        return math.prod(sides) + sum(math.prod(box_shape(box)) for box in boxes)

    def _call(self, box: Box, links: Links) -> Call:
        inputs, operands = list(self.op.inputs), []
        for slot, memory in self.memories.items():
            part = self._input_box(slot, box, links)
            values = dtypes.widen(np.asarray(memory.tensor.read(part)))
            values = values.astype(values.dtype.newbyteorder("="), order="C", copy=False)
            operands.append(Operand(slot, self.names[slot], memory, part, values))
            inputs[slot] = holding(memory.tensor, values)
        outputs = tuple(
            holding(tensor, np.asarray(tensor.read(box)))
            if links and tensor.has_data and tensor.shape == self.shape
            else tensor
            for tensor in self.op.outputs
        )
        op = replace(self.op, inputs=tuple(inputs), outputs=outputs)
        reference = self.reference, self.mismatch.pair.position
        return Call(self.mismatch.view_of(box), op, operands, reference, self.budget)


def input_name(op: Operator, slot: int) -> str:
    """What an explanation calls an input."""
    name = op.inputs[slot].name
    # A graph names its tensors by their layer, which would part the faults of one cause.
    plain = name.isidentifier() and (name in op.arguments or name.isalpha())
    unique = sum(tensor.name == name for tensor in op.inputs) == 1
    return name if plain and unique else f"input {slot}"


def _is_bias(call: Call, operand: Operand) -> bool:
    """Whether a small input is only added to the result."""
    if len(call.operands) < 3 or operand.values.size >= call.actual.size:
        return False
    try:
        moved = call.run({operand.slot: operand.values + 1}) - call.run()
    except (NoPrediction, ValueError):
        return False
    return bool(moved.flat[0] and np.allclose(moved, moved.flat[0]))
