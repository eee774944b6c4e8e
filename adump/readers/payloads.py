"""What the readers of other tools' files share: reading bytes, and checking shapes."""

import contextlib
import math
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Box, Shape, box_shape, c_strides, memory_order
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, DamageError
from adump.model.limits import MAX_ELEMENTS, MAX_RANK, MAX_RECORD_BYTES
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.sources import StridedSource
from adump.model.tensor import Tensor
from adump.storage.files import InputFile

# Deflate's highest ratio. With it, a file's size bounds how much data it can claim to hold.
MAX_INFLATION = 1032
MOST_DAMAGE = 8  # damaged tensors that one operator's `damage` names
_GAP_BYTES = 256  # unneeded bytes that are read to avoid another system call
_RUN_BYTES = 1 << 30  # a longer read may come back short

_quiet = threading.Lock()

Read = Callable[[int, int], Array]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class FileBytes:
    """The bytes from `address` on. Each read opens the file: a tree has too many to keep open."""

    path: Path
    address: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.path.absolute())

    def __call__(self, start: int, stop: int) -> Array:
        with opened(self.path) as file:
            return file.read_array(self.address + start, stop - start)

    def gather(self, starts: Sequence[int], length: int) -> Array:
        """A row of `length` bytes from each of `starts`."""
        rows = np.empty((len(starts), length), np.uint8)
        try:
            with self.path.open("rb", buffering=0) as file:
                fd, base = file.fileno(), self.address
                done = 0
                for row, start in zip(rows, starts, strict=True):
                    done += os.preadv(fd, [row.data], base + start)
        except OSError as error:
            raise AdumpError(f"cannot read {self.path}: {error.strerror}") from error
        if done != rows.size:
            raise DamageError(f"{self.path} was cut short while it was being read")
        return rows


class _FileSource(StridedSource):
    """Reads all the separate runs of a tile in one opening of the file."""

    read: FileBytes

    def stored(self, box: Box) -> Array:
        dtype = dtypes.stored_dtype(self.dtype_name)
        shape, steps = box_shape(box), [stride * dtype.itemsize for stride in self.strides]
        outer, span, wanted = list(memory_order(steps)), dtype.itemsize, dtype.itemsize
        while outer:  # grow one read over the fastest axes while it wastes few bytes
            reach = span + (shape[outer[-1]] - 1) * steps[outer[-1]]
            if reach > 2 * wanted * shape[outer[-1]] + _GAP_BYTES:
                break
            span, wanted = reach, wanted * shape[outer.pop()]
        if not outer or not all(shape) or span > _RUN_BYTES:
            return StridedSource.stored(self, box)
        starts = np.array([sum(side.start * step for side, step in zip(box, steps, strict=True))])
        packed = span
        for axis in reversed(outer):
            starts = np.add.outer(np.arange(shape[axis]) * steps[axis], starts).ravel()
            steps[axis], packed = packed, packed * shape[axis]
        rows = self.read.gather(starts.tolist(), span)
        return np.ndarray(
            shape, dtype.newbyteorder(">") if self.big_endian else dtype, rows, 0, steps
        )


def strided(read: Read, dtype: str, strides: Shape, big_endian: bool = False) -> StridedSource:
    kind = _FileSource if isinstance(read, FileBytes) else StridedSource
    return kind(read, dtype, strides, big_endian)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[InputFile]:
    file = InputFile(path)
    try:
        yield file
    except OSError as error:
        raise AdumpError(f"cannot read {path}: {error.strerror}") from error
    finally:
        file.close()


@contextlib.contextmanager
def parsing(what: object, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a malformed file into one clear error."""
    try:
        yield
    except AdumpError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise DamageError(f"{what} is not {kind} ({cause}); copy or write it again") from error


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence a library's warnings. Warning filters are process-wide, so this takes a lock."""
    with _quiet, warnings.catch_warnings(action="ignore"):
        yield


def prefixed_header(file: InputFile, kind: str) -> bytes:
    """The header of a file that starts with the header's length, as a little-endian uint64."""
    length = int.from_bytes(file.read(0, 8), "little")
    if 8 + length > file.size:
        raise DamageError(
            f"{file.path} is cut short or is not {kind}: it has {file.size:,} bytes, and its "
            f"header alone would take {8 + length:,}; copy it again"
        )
    if length > MAX_RECORD_BYTES:
        raise AdumpError(
            f"{file.path} has a header of {length:,} bytes, past adump's limit of "
            f"{MAX_RECORD_BYTES >> 20} MiB"
        )
    return file.read(8, length)


def small_file(path: Path) -> bytes:
    """All of a file that only describes others, and so has no reason to be large."""
    with opened(path) as file:
        if file.size > MAX_RECORD_BYTES:
            raise AdumpError(f"{path} is past adump's limit of {MAX_RECORD_BYTES >> 20} MiB")
        return file.read(0, file.size)


def checked_shape(lengths: Sequence[Any], owner: object) -> Shape:
    if len(lengths) > MAX_RANK:
        raise AdumpError(f"{owner} has {len(lengths)} axes, past adump's limit of {MAX_RANK}")
    if not is_possible(lengths):
        raise DamageError(f"{owner} has the impossible shape {list(lengths)}")
    return tuple(lengths)


def is_possible(lengths: Sequence[Any]) -> bool:
    """Whether NumPy could describe an array of this shape, even an empty one."""
    counts = all(type(length) is int and length >= 0 for length in lengths)
    return counts and math.prod(filter(None, lengths)) <= MAX_ELEMENTS


def byte_count(dtype: str, shape: Shape) -> int:
    return math.prod(shape) * dtypes.ITEMSIZES[dtype]


def dense_tensor(
    read: Read, dtype: str, shape: Shape, strides: Shape | None = None, **fields: Any
) -> Tensor:
    """A tensor whose bytes follow one another without gaps, in C order if there are no strides."""
    source = strided(read, dtype, strides or c_strides(shape), fields.get("big_endian", False))
    return Tensor(dtype, shape, source, strides=strides, **fields)


def with_note(tensor: Tensor, note: str) -> Tensor:
    if note in tensor.note:
        return tensor
    return replace(tensor, note="; ".join(filter(None, (tensor.note, note))))


def with_tensors(op: Operator, tensors: Sequence[Tensor]) -> Operator:
    """`op` with these tensors as its inputs, outputs and workspaces, according to their types."""
    inputs, outputs, scratch = (tuple(t for t in tensors if t.type is role) for role in TensorType)
    return replace(op, inputs=inputs, outputs=outputs, workspaces=scratch)


def group_calls(rows: Iterable[tuple[Hashable, T, Tensor]]) -> list[tuple[T, list[Tensor]]]:
    """Group (key, operator, tensor) rows by call. A slot that a key repeats begins a new call."""
    calls: list[tuple[T, dict[tuple[int, int], Tensor]]] = []
    latest: dict[Hashable, dict[tuple[int, int], Tensor]] = {}
    for key, op, tensor in rows:
        slot = tensor.type, tensor.index
        if key not in latest or slot in latest[key]:
            latest[key] = {}
            calls.append((op, latest[key]))
        latest[key][slot] = tensor
    return [(op, [tensors[slot] for slot in sorted(tensors)]) for op, tensors in calls]
