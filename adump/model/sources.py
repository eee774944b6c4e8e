"""Where a tensor's values come from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Box, Shape, box_shape
from adump.model.digests import Bytes
from adump.model.dtypes import Array, DType

# Reading this many unneeded bytes costs less than another system call from Python.
_SLACK_BYTES = 1 << 15
_GROUP_BYTES = 1 << 20  # rows with no more than the slack between them are read so many at once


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
            return self._at_once(box, dtype)
        axis = max((axis for axis, far in enumerate(reach) if far), key=steps.__getitem__)
        side = box[axis]
        array = np.empty(shape, dtype)
        are_near = steps[axis] <= _SLACK_BYTES
        count = _GROUP_BYTES // steps[axis] if are_near else 1
        for at in range(0, shape[axis], count):
            rows = slice(side.start + at, min(side.start + at + count, side.stop))
            part = (*box[:axis], rows, *box[axis + 1 :])
            target = (*[slice(None)] * axis, slice(at, at + count))
            array[target] = self._at_once(part, dtype) if are_near else self.stored(part)
        return array

    def _at_once(self, box: Box, dtype: DType) -> Array:
        """A view of one read, from the box's first byte to its last."""
        shape, steps = box_shape(box), [stride * dtype.itemsize for stride in self.strides]
        start = sum(side.start * step for side, step in zip(box, steps, strict=True))
        last = sum((side.stop - 1) * step for side, step in zip(box, steps, strict=True))
        data = self.read(start, last + dtype.itemsize)
        array: Array = np.ndarray(shape, dtype, data, strides=steps)
        if any(length > 1 and not step for length, step in zip(shape, steps, strict=True)):
            array.flags.writeable = False
        return array
