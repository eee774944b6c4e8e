"""A tensor of a dump. Its description is in memory, and its values are loaded on demand."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from adump.model import adapters, digests, dtypes
from adump.model.blocks import Box, Shape, boxes, c_strides, dense_strides, memory_order, whole
from adump.model.dtypes import Array, DType
from adump.model.errors import AdumpError
from adump.model.records import AddressType, Batch, Layout, Place, Statistics, TensorType
from adump.model.sources import ArraySource, Source, StridedSource
from adump.model.statistics import measure

# In the `attrs` of an input whose memory was allocated, and not filled by any recorded operator.
UNINITIALISED = "uninitialised"
# In those of an input that was recorded only after its operator had overwritten it.
OVERWRITTEN = "overwritten"
# In those of a tensor whose statistics were printed with fixed decimals: the last decimal's value.
RESOLUTION = "resolution"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Tensor:
    dtype_name: str
    shape: Shape
    source: Source | None = None  # None where the dump has no data
    type: TensorType = TensorType.OUTPUT
    index: int = 0  # among the operator's tensors of this type
    name: str = ""
    digest: str = ""  # of the stored bytes; empty where the format has none
    strides: Shape | None = None  # in elements of the stored bytes; None for C order
    memory_strides: Shape | None = None  # in bytes, as the program had it, if not in C order
    big_endian: bool = False
    device: str = ""
    address_type: AddressType = AddressType.TRADITIONAL
    args_offset: int = 0
    axes: tuple[str, ...] = ()
    layout: Layout | None = None
    stored: "Tensor | None" = None  # this tensor in its device layout, if it was converted
    recorded_statistics: Statistics | None = None
    batch: Batch | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    poisoned: bool = False
    note: str = ""
    after: "Tensor | None" = None  # an input as the kernel left it, if it changed it
    place: Place | None = None
    variable: str = ""  # the parameter, buffer, gradient or optimizer state that it is, or views
    surroundings: "Tensor | None" = None  # the bytes from its lowest address on, with its gaps

    @classmethod
    def of(cls, value: Any, **fields: Any) -> "Tensor":
        """Wrap an array of any framework, a list or a scalar."""
        if isinstance(value, Tensor):
            return value
        array = adapters.to_numpy(value)
        name = dtypes.name_of(array.dtype)
        big_endian = array.dtype.byteorder == ">"
        strides = None if array.flags.c_contiguous else dense_strides(array.shape, array.strides)
        return cls(
            name, array.shape, ArraySource(array), strides=strides, big_endian=big_endian, **fields
        )

    @property
    def dtype(self) -> DType:
        dtype = dtypes.read_dtype(self.dtype_name)
        return dtype.newbyteorder(">") if self.big_endian else dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_data(self) -> bool:
        return self.source is not None

    @property
    def label(self) -> str:
        return f"{self.type.word} {self.index}"

    @property
    def title(self) -> str:
        """The label, after the variable's name if it has one."""
        return f"{self.variable} ({self.label})" if self.variable else self.label

    @property
    def signature(self) -> str:
        return f"{self.dtype_name} {list(self.shape)}"

    @property
    def order(self) -> Shape:
        """The axes as they are stored, slowest first."""
        return memory_order(self.strides) if self.strides else tuple(range(len(self.shape)))

    @property
    def packed_shape(self) -> Shape:
        """The shape with each broadcast axis at length 1."""
        strides = self.strides
        if not strides or 0 not in strides:
            return tuple(self.shape)
        return tuple(n if step else min(n, 1) for n, step in zip(self.shape, strides, strict=True))

    @property
    def nbytes(self) -> int:
        """The size of the stored bytes."""
        return math.prod(self.packed_shape) * dtypes.ITEMSIZES[self.dtype_name]

    def read(self, box: Box) -> Array:
        """The values in `box`. The caller must not modify them."""
        if self.source is None:
            why = self.note or "the dump keeps only its description"
            raise AdumpError(f"{self.title} has no data: {why}")
        return self.source(box)

    def numpy(self) -> Array:
        """The whole tensor, in logical layout."""
        return self.read(whole(self.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __getitem__(self, key: Any) -> Array:
        """Index by integers, slices and an ellipsis, reading only that part."""
        keys = list(key) if isinstance(key, tuple) else [key]
        at = next((at for at, item in enumerate(keys) if item is ...), len(keys))
        keys[at : at + 1] = [slice(None)] * (len(self.shape) - len(keys) + (at < len(keys)))
        if len(keys) != len(self.shape):
            raise IndexError(f"too many indices for the shape {list(self.shape)}")
        box, picks = [], list[int | slice]()
        for axis, (item, length) in enumerate(zip(keys, self.shape, strict=True)):
            if isinstance(item, slice):
                chosen = range(length)[item]
                low, high = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
                box.append(slice(low, high + 1))
                picks.append(slice(None, None, chosen.step))
            elif -length <= operator.index(item) < length:
                box.append(slice(item % length, item % length + 1))
                picks.append(0)
            else:
                raise IndexError(f"index {item} is outside axis {axis}, of length {length}")
        part: Array = self.read(tuple(box))[(*picks, ...)]
        return part

    def blocks(self) -> Iterator[Array]:
        """All values, a block at a time."""
        return map(self.read, boxes(self.shape, [self.order]))

    def stored_bytes(self) -> Iterator[memoryview]:
        """The bytes that `digest` covers, a block at a time."""
        if isinstance(self.source, ArraySource) and self.source.array.shape == self.packed_shape:
            packed = self.source.array.transpose(self.order)
            if packed.flags.c_contiguous:  # contiguous, so chunks can be sliced without a copy
                yield digests.bytes_of(packed)
                return
        read = self.source.stored if isinstance(self.source, StridedSource) else self.read
        for box in boxes(self.packed_shape, [self.order]):
            yield digests.bytes_of(read(box).transpose(self.order))

    def content_digest(self) -> str:
        """The digest, computed from the data if the format has none; empty without either."""
        if self.digest or not self.has_data:
            return self.digest
        stored = self.stored or self
        return digests.digest(stored.stored_bytes(), stored.nbytes)

    def same_content(self, other: "Tensor") -> bool:
        """Whether the digests prove the two equal, bit for bit."""
        return bool(self.digest) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        strides = self.strides or c_strides(self.shape)
        return self.digest, self.dtype_name, self.shape, strides, self.big_endian, self.layout

    def statistics(self) -> Statistics | None:
        """Measured from the data, or as recorded where there is none."""
        return measure(self.blocks()) if self.has_data else self.recorded_statistics

    def without_padding(self) -> "Tensor":
        """The tensor without the rows that pad an incomplete batch."""
        batch = self.batch
        if batch is None or not self.has_data or not 0 <= batch.axis < len(self.shape):
            return self
        shape = list(self.shape)
        shape[batch.axis] = min(shape[batch.axis], len(batch.messages))
        return self if tuple(shape) == self.shape else replace(self, shape=tuple(shape), digest="")

    def __repr__(self) -> str:
        return f"<Tensor {self.label}{f' {self.name!r}' if self.name else ''} {self.signature}>"
