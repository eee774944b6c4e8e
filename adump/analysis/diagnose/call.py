"""The faulty call in memory, ready to be run again with a change."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from adump.analysis.diagnose.budget import MOST_ELEMENTS, Budget
from adump.analysis.diagnose.hypothesis import NoPrediction, View, numbers
from adump.kernels.expected import Reference, Unchecked, Violation
from adump.model import dtypes
from adump.model.blocks import Box, Shape, c_strides
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor

_SAME = 1e-6  # two float64 forms of one formula agree to this, even with a constant in float32
_MOST_OPERANDS = 8


class Memory:
    """An input's whole buffer, as the kernel's pointer saw it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self.strides: Shape = c_strides(tensor.shape)
        given = tensor.memory_strides
        if given and len(given) == len(tensor.shape) and min(given) >= 0:
            self.strides = tuple(step // tensor.dtype.itemsize for step in given)
        self.size = 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @cached_property
    def _contents(self) -> tuple[Array, Array | None]:
        """The elements in memory order, and which of them the dump has, unless it has all."""
        if max(self.size, self.tensor.size) > MOST_ELEMENTS:
            raise NoPrediction
        if self.strides == c_strides(self.shape):
            return self.tensor.numpy().reshape(-1), None
        flat, known = np.zeros(self.size, self.tensor.dtype), np.zeros(self.size, bool)
        around = self.tensor.surroundings
        if around and around.has_data:
            count = min(around.nbytes // flat.itemsize, self.size)
            flat[:count] = np.frombuffer(around.numpy().tobytes(), flat.dtype, count)
            known[:count] = True
        for buffer, values in ((flat, self.tensor.numpy()), (known, True)):
            steps = [step * buffer.itemsize for step in self.strides]
            np.lib.stride_tricks.as_strided(buffer, self.shape, steps)[...] = values
        return flat, known

    def load(self, offsets: Array) -> tuple[Array, Array]:
        """The values at some offsets, and which are known. The rest are given as 0."""
        flat, present = self._contents
        known = (offsets >= 0) & (offsets < self.size)
        if present is not None:
            known &= present.take(offsets, mode="clip")
        values = dtypes.widen(np.asarray(flat.take(offsets, mode="clip")))
        return np.where(known, values, np.zeros((), values.dtype)), known


@dataclass(frozen=True, eq=False)
class Operand:
    """The part `box` of one input. Floating values are in float64."""

    slot: int
    name: str
    memory: Memory
    box: Box
    values: Array

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def floating(self) -> bool:
        return self.values.dtype.kind in "fc"

    @property
    def is_index(self) -> bool:
        return self.values.dtype.kind in "iu"

    def long_axes(self) -> list[int]:
        """The axes of more than one element that the window holds whole."""
        return [at for at, n in enumerate(self.shape) if 1 < n == self.memory.shape[at]]


class Call(View):
    """A window of the output, with the parts of the inputs that it is computed from."""

    def __init__(
        self,
        view: View,
        op: Operator,
        operands: Sequence[Operand],
        reference: tuple[Reference, int],
        budget: Budget,
    ) -> None:
        super().__init__(view.box, view.block, view.unit)
        self.op, self.budget = op, budget
        self.reference, self.position = reference
        self.inputs = {operand.slot: operand for operand in operands}
        self.operands = list(operands[:_MOST_OPERANDS])  # those that the search changes
        self.floats = [operand for operand in self.operands if operand.floating]
        self.shape: Shape = self.actual.shape
        self.cache: dict[Any, Any] = {}  # what several explainers would each compute

    def run(
        self,
        inputs: Mapping[int, Array] | None = None,
        arguments: Mapping[str, Any] | None = None,
        position: int | None = None,
    ) -> Array:
        """What the reference gives with some inputs, by slot, or some arguments changed.

        `position` asks for another of the operator's results than the wrong one.
        """
        self.budget.check()
        position = self.position if position is None else position
        tensors = list(self.op.inputs)
        for slot, values in (inputs or {}).items():
            tensors[slot] = holding(tensors[slot], values)
        given = {**self.op.arguments, **(arguments or {})}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                op = replace(self.op, inputs=tuple(tensors), arguments=given)
                results = self.reference.compute(op)
                result = results[position] if position < len(results) else None
                if result is None or result.size > MOST_ELEMENTS:
                    raise NoPrediction
                return numbers(result.numpy())
        except (Unchecked, Violation, AdumpError) as error:
            raise NoPrediction from error

    def attempt(self, inputs: Mapping[int, Array]) -> Array | None:
        try:
            return self.run(inputs)
        except NoPrediction:
            return None

    def gives(self, values: Array | None) -> bool:
        """Whether `values` are the reference's own, so that their formula is the operator's."""
        if values is None or values.size != self.expected.size:
            return False
        ours, theirs = values.reshape(-1), self._own.reshape(-1)
        for part in (slice(-8, None), slice(None)):
            gap = np.abs(ours[part] - theirs[part])
            same = (gap <= _SAME * np.abs(theirs[part]) + self._floor) | (
                ours[part] == theirs[part]
            )
            if not (same | (np.isnan(ours[part]) & np.isnan(theirs[part]))).all():
                return False
        return True

    @cached_property
    def _own(self) -> Array:
        # Not `expected`, which takes over the kernel's own ties and overflows.
        return self.run()

    @cached_property
    def _floor(self) -> float:
        return 1e-3 * _SAME * float(np.abs(self._own[np.isfinite(self._own)]).max(initial=0))

    def without(self, operand: Operand) -> Array | None:
        """The result with this input at zero, if the rest of the result is linear in it."""
        if (key := ("without", operand.slot)) not in self.cache:
            self.cache[key] = None
            share = np.random.default_rng(0).uniform(-1, 2, operand.shape)
            parts = [np.zeros(operand.shape), share, 1 - share] if operand.floating else []
            found = [self.attempt({operand.slot: operand.values * part}) for part in parts]
            runs = [run for run in found if run is not None and run.shape == self.shape]
            if len(runs) == 3 and self.gives(runs[1] + runs[2] - runs[0]):
                self.cache[key] = None if self.gives(runs[0]) else runs[0]
        base: Array | None = self.cache[key]
        return base

    def groups(self) -> Iterator[tuple[Operand, ...]]:
        """Each input alone, then those of one shape, which a kernel often indexes together."""
        yield from ((operand,) for operand in self.operands)
        for shape in dict.fromkeys(operand.memory.shape for operand in self.operands):
            alike = tuple(operand for operand in self.operands if operand.memory.shape == shape)
            if 2 < len(alike) <= 4:
                yield from combinations(alike, 2)
            if len(alike) > 1:
                yield alike

    def constants(self) -> list[float]:
        """The numbers among the arguments, and the inputs that hold only one."""
        given = [value for value in self.op.arguments.values() if type(value) in (int, float)]
        given += [x.values.real.item() for x in self.operands if x.values.size == 1]
        return [float(value) for value in dict.fromkeys(given) if abs(value) < 1e300]

    def lengths(self) -> list[int]:
        """The lengths of all axes, one of which a kernel may take for another."""
        return list(dict.fromkeys(n for x in self.operands for n in x.memory.shape if n > 1))

    def tile_hints(self) -> list[int]:
        """Where the errors begin along each axis, which is often a tile's size."""
        first = (int(at.min()) for at in np.nonzero(self.bad) if at.size)
        return [side.start + at for side, at in zip(self.box, first, strict=False)]


def holding(tensor: Tensor, values: Array) -> Tensor:
    """`tensor` with other values."""
    return replace(
        tensor,
        dtype_name=dtypes.name_of(values.dtype),
        shape=values.shape,
        source=lambda box: values[box or ...],
        digest="",
        strides=None,
        memory_strides=None,
        big_endian=False,
        stored=None,
        layout=None,
    )


def names(operands: Sequence[Operand]) -> str:
    return " and ".join(operand.name for operand in operands)


def subject(operands: Sequence[Operand]) -> str:
    """ "x is", or "x and y are"."""
    return f"{names(operands)} {'is' if len(operands) == 1 else 'are'}"
