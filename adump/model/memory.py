"""Which bytes of a buffer a tensor covers."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array
from adump.model.tensor import Tensor


class Footprint(NamedTuple):
    """The bytes of a tensor's elements, counted from the start of its buffer."""

    offset: int
    shape: Shape
    strides: Shape
    itemsize: int

    @classmethod
    def at(cls, offset: int, shape: Shape, strides: Shape | None, itemsize: int) -> "Footprint":
        """`strides` is None for C order."""
        if strides is None:
            strides = tuple([step * itemsize for step in c_strides(shape)])
        return cls(offset, shape, strides, itemsize)

    @classmethod
    def of(cls, tensor: Tensor) -> "Footprint | None":
        """None if it has no elements, or if its recorded place makes no sense."""
        stored, strides = tensor.stored or tensor, tensor.memory_strides
        if not stored.size or (strides is not None and len(strides) != len(stored.shape)):
            return None
        found = cls.at(0, stored.shape, strides, dtypes.ITEMSIZES[stored.dtype_name])
        found = found._replace(offset=tensor.place.offset if tensor.place else -found.span[0])
        start, stop = found.span
        return found if start >= 0 and max(stop, *map(abs, found.strides), 0) < 2**62 else None

    @property
    def span(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        start, stop = self.offset, self.offset + self.itemsize
        for length, step in zip(self.shape, self.strides, strict=True):
            if step < 0:
                start += (length - 1) * step
            else:
                stop += (length - 1) * step
        return start, stop

    @property
    def dense(self) -> bool:
        """Whether it covers its span without gaps."""
        reach = self.itemsize
        for step, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1:
                if step > reach:
                    return False
                reach += (length - 1) * step
        return True

    @property
    def unit(self) -> int:
        """The largest number of bytes of which it covers only whole multiples."""
        return math.gcd(self.offset, self.itemsize, *self.strides)

    def cells(self, marks: Array, unit: int = 1, origin: int = 0) -> Array:
        """A view of `marks`, which has a cell for every `unit` bytes from `origin` on.

        It has the tensor's axes, and one more for the cells of an element.
        """
        size = marks.itemsize
        shape = [n if step else 1 for n, step in zip(self.shape, self.strides, strict=True)]
        return np.ndarray(
            (*shape, self.itemsize // unit),
            marks.dtype,
            marks,
            (self.offset - origin) // unit * size,
            (*(step // unit * size for step in self.strides), size),
        )


class NamedBytes(NamedTuple):
    """A range of a buffer that holds a variable. A flat buffer may hold many."""

    start: int
    stop: int
    name: str


def name_of(named: Iterable[tuple[int, int, str]], start: int, stop: int) -> str:
    """The name of the variable that these bytes lie in."""
    for first, end, name in named:
        if first <= start and stop <= end:
            return name
    return ""
