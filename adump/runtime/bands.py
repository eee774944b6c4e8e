"""A call's tensors in memory of their own, with a band of known bytes on each side."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, StrEnum
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adump.model import numpy_adapter, poison
from adump.model.dtypes import Array
from adump.model.memory import Footprint
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.runtime import memory

# A band is as long as its tensor, within these limits: a wrong row pitch reaches that far.
_SHORTEST, _LONGEST = 1 << 15, 1 << 20
_ALIGNMENT = 512
_STAMPS = 31  # they fit in the five lowest bits, which leaves a NaN a NaN


class Fill(Enum):
    """What the memory holds that a right kernel does not read."""

    POISON = 0  # spreads through arithmetic
    HIGH = 1  # wins a maximum, which may ignore NaN
    # Zeros in outputs and workspaces show a `+=`, and fractions in the bands show a rounding.
    PLAIN = 2
    LOW = 3  # wins a minimum


# Repeated, these are 1.3e36, 0.003 and -2.6e36 in float32, and 61,280, 0.9 and -65,376 in float16.
_BYTES = {Fill.HIGH: 0x7B, Fill.PLAIN: 0x3B, Fill.LOW: 0xFB}
_LOW_INTEGER_BYTE = 0x84


class Side(StrEnum):
    BEFORE = "before the start of"
    BETWEEN = "between the elements of"
    AFTER = "past the end of"
    INSIDE = "inside"  # an output or a workspace


class Area(NamedTuple):
    tensor: Tensor
    side: Side


class Stray(NamedTuple):
    """Bytes that a kernel wrote outside its tensors."""

    area: Area
    size: int
    distance: int  # of the nearest one from the tensor's edge; for gaps, from its start


class _Buffer:
    """Tensors that share memory, with their strides and offsets as in `arrays`."""

    def __init__(self, arrays: dict[Tensor, Array]) -> None:
        bounds = {tensor: byte_bounds(array) for tensor, array in arrays.items()}
        self._first = min(bounds, key=lambda tensor: bounds[tensor][0])
        self._last = max(bounds, key=lambda tensor: bounds[tensor][1])
        low, high = bounds[self._first][0], bounds[self._last][1]
        band = min(max(high - low, _SHORTEST), _LONGEST) // _ALIGNMENT * _ALIGNMENT
        # An offset into the buffer is kept, since a kernel may wrongly ignore it.
        offset = (low - _owner(arrays[self._first]).ctypes.data) % band
        self._start, self._stop = band + offset, band + offset + high - low
        size = self._stop + band
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        self._bytes = raw[-raw.ctypes.data % _ALIGNMENT :][:size]
        # Through a memoryview, so that the tensors' own buffer begins after the first band.
        inner = np.frombuffer(self._bytes[band:].data, np.uint8)
        self._outside = np.ones(size, bool)
        self.arrays: dict[Tensor, Array] = {}
        for tensor, array in arrays.items():
            at = offset + array.ctypes.data - low
            self.arrays[tensor] = np.ndarray(array.shape, array.dtype, inner, at, array.strides)
            Footprint(band + at, array.shape, array.strides, array.itemsize).cells(self._outside)[
                ...
            ] = False
        self._parts = {
            Area(self._first, Side.BEFORE): slice(0, self._start),
            Area(self._last, Side.AFTER): slice(self._stop, size),
        }
        if self._outside[self._start : self._stop].any():
            self._parts[Area(self._first, Side.BETWEEN)] = slice(self._start, self._stop)
        self._kept: dict[Area, Array] = {}

    @property
    def areas(self) -> list[Area]:
        return list(self._parts)

    def fill(self, choose: Callable[[Area], Fill], stamp: int) -> None:
        for area, part in self._parts.items():
            unit = _stamped(area.tensor, choose(area), stamp)
            unit = np.roll(unit, self._start - part.start)  # in step with the elements
            length = part.stop - part.start
            self._bytes[part] = np.tile(unit, -(-length // unit.size))[:length]
            self._kept[area] = self._bytes[part].copy()

    def strays(self) -> Iterator[Stray]:
        for area, part in self._parts.items():
            hit = np.flatnonzero((self._bytes[part] != self._kept[area]) & self._outside[part])
            if hit.size:
                size = area.tensor.dtype.itemsize
                distances = part.stop - 1 - hit if area.side is Side.BEFORE else hit
                elements = np.unique(distances // size)
                yield Stray(area, elements.size * size, int(elements[0]) * size)


class Bands:
    """The memory of one call. `arrays` are in the order of `tensors`."""

    def __init__(self, tensors: Sequence[Tensor], choose: Callable[[Area], Fill]) -> None:
        plain = dict(zip(tensors, memory.rebuild(tensors, poisoned=False)[0], strict=True))
        groups: dict[int, dict[Tensor, Array]] = defaultdict(dict)
        for tensor, array in plain.items():
            if array.size:
                groups[id(_owner(array))][tensor] = array
        self._buffers = [*map(_Buffer, groups.values())]
        self.areas: list[Area] = []
        self.poisoned: set[Tensor] = set()
        placed = dict(plain)
        for number, buffer in enumerate(self._buffers):
            buffer.fill(choose, 1 + number % _STAMPS)
            placed |= buffer.arrays
            self.areas += buffer.areas
            inputs = [tensor for tensor in buffer.arrays if tensor.type is TensorType.INPUT]
            for tensor, array in buffer.arrays.items():
                if tensor in inputs or any(np.may_share_memory(array, placed[t]) for t in inputs):
                    memory.store(array, plain[tensor])
                    continue
                self.areas.insert(0, area := Area(tensor, Side.INSIDE))
                zeros = choose(area) is Fill.PLAIN
                element = bytes(array.itemsize) if zeros else _pattern(tensor, choose(area))
                numpy_adapter.fill(array, element[: array.itemsize])
                if choose(area) is Fill.POISON:
                    self.poisoned.add(tensor)
        self.arrays = [placed[tensor] for tensor in tensors]

    def strays(self) -> list[Stray]:
        return [stray for buffer in self._buffers for stray in buffer.strays()]


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array


def _pattern(tensor: Tensor, fill: Fill) -> bytes:
    """The bytes of one element."""
    workspace = tensor.type is TensorType.WORKSPACE
    if fill is Fill.POISON:
        return poison.pattern(tensor.dtype_name, workspace=workspace)
    low_integer = fill is Fill.LOW and tensor.dtype.kind == "i" and not workspace
    return bytes([_LOW_INTEGER_BYTE if low_integer else _BYTES[fill]] * tensor.dtype.itemsize)


def _stamped(tensor: Tensor, fill: Fill, stamp: int) -> Array:
    """One element of a band, with its buffer's stamp in the lowest bits.

    If two buffers had equal bands, a copy from one band to the other would change nothing.
    """
    element = np.frombuffer(_pattern(tensor, fill), np.uint8).copy()
    if element.size > 1 or fill is not Fill.POISON:  # a byte has no NaN to spare
        element[0] ^= stamp
    return element
