"""Where a tensor's values come from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Box, Shape, box_shape
from adump.model.digests import Bytes
from adump.model.dtypes import Array

# Reading this many unneeded bytes costs less than another system call from Python.
_SLACK_BYTES = 1 << 15


class Source(Protocol):
    def __call__(self, box: Box, /) -> Array:
        """The values in `box`. The caller does not write to them. Any thread may call."""


@dataclass(frozen=True, slots=True, eq=False)
class ArraySource:
    """Values that are in memory."""

    array: Array

    def __call__(self, box: Box, /) -> Array:
        return self.array[box or ...]


@dataclass(frozen=True, slots=True, eq=False)
class StridedSource:
    """Values in a run of bytes, of which `read(start, stop)` returns a fresh, writable part.

    `strides` are in elements and not negative.
    """

    read: Callable[[int, int], Bytes | Array]
    dtype_name: str
    strides: Shape
    big_endian: bool = False

    def __call__(self, box: Box, /) -> Array:
        return dtypes.decode(self.stored(box), self.dtype_name)

    def stored(self, box: Box) -> Array:
        """The values in `box` as stored. Only HiFloat8 values change when they are decoded."""
        dtype = dtypes.stored_dtype(self.dtype_name)
        dtype = dtype.newbyteorder(">") if self.big_endian else dtype
        shape = box_shape(box)
        if not all(shape):
            return np.empty(shape, dtype)
        steps = [stride * dtype.itemsize for stride in self.strides]
        reach = [(length - 1) * step for length, step in zip(shape, steps, strict=True)]
        span = sum(reach) + dtype.itemsize
        if span <= 2 * math.prod(shape) * dtype.itemsize + _SLACK_BYTES:
            start = sum(side.start * step for side, step in zip(box, steps, strict=True))
            array: Array = np.ndarray(shape, dtype, self.read(start, start + span), strides=steps)
            if any(length > 1 and not step for length, step in zip(shape, steps, strict=True)):
                array.flags.writeable = False
            return array
        axis = max((axis for axis, far in enumerate(reach) if far), key=steps.__getitem__)
        side = box[axis]
        array = np.empty(shape, dtype)
        for at in range(shape[axis]):
            row = slice(side.start + at, side.start + at + 1)
            target = (*[slice(None)] * axis, slice(at, at + 1))
            array[target] = self.stored((*box[:axis], row, *box[axis + 1 :]))
        return array
