"""The tables of a dump: their columns, and reading them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from adump.model.digests import bytes_of
from adump.model.dtypes import Array, DType
from adump.model.errors import DamageError
from adump.storage.files import InputFile
from adump.storage.header import USER_BLOCK_BYTES, TablePlace
from adump.storage.records import (
    Call,
    Progress,
    Return,
    Variables,
)

Columns = Mapping[str, str]  # "S" is UTF-8 text, as wide as the table's longest

_NUMBERS = ("step", "parent", "start_ns", "end_ns", "begin", "end", "report")
OPERATORS: Columns = {"type": "S", "name": "S", "status": "S10", **dict.fromkeys(_NUMBERS, "<i8")}
TENSORS: Columns = {
    "op": "<i8",
    "role": "S9",
    "slot": "<u4",
    "after": "u1",
    "name": "S",
    "dtype": "S",
    "shape": "S",
    "strides": "S",
    "digest": "S32",
    "segment": "<i4",
    "offset": "<u4",
    "buffer": "<i8",
}
MARKERS: Columns = dict.fromkeys(("kind", "id", "op", "address"), "<i8")
MARKER_KINDS = (Call, Return, Progress, Variables)  # by their number in `kind`
EXTENTS: Columns = {"address": "<u8", "size": "<u8"}
Batches = tuple[int, dict[str, int], Iterator[Array]]  # the count of rows, texts' widths, the rows
OWN_DATASET, NO_DATA = -1, -2  # values of `segment`

_OPTIONAL = ("buffer",)  # a table has such a column only if its `widths` name it
_LONGEST_TEXT = 128  # bytes; the log has the full text
_BATCH_ROWS = 1 << 15
_BATCH_ROWS = 1 << 13


def cell(text: str) -> bytes:
    """Text as a table holds it."""
    return text.encode("utf-8", "backslashreplace")[:_LONGEST_TEXT]


def table_dtype(columns: Columns, widths: Mapping[str, int]) -> DType:
    present = ((k, v) for k, v in columns.items() if k in widths or k not in _OPTIONAL)
    return np.dtype([(k, f"S{widths.get(k, 1)}" if v == "S" else v) for k, v in present])


def join(columns: Columns, table: Batches) -> Array:
    _, widths, batches = table
    return np.concatenate([np.empty(0, table_dtype(columns, widths)), *batches])


class Table:
    """A table whose rows are read when they are asked for, since there may be millions."""

    def __init__(self, count: int, rows: Callable[[int, int], Array]) -> None:
        self._count = count
        self._rows = rows
        self._columns: dict[str, Array] = {}

    @classmethod
    def of(cls, rows: Array) -> "Table":
        return cls(len(rows), lambda start, stop: rows[start:stop])

    @classmethod
    def on_disk(cls, file: InputFile, columns: Columns, place: TablePlace) -> "Table":
        """A table of a closed dump. All of it is checked now."""
        dtype = table_dtype(columns, place.widths)

        def rows(start: int, stop: int) -> Array:
            at, size = place.address + start * dtype.itemsize, (stop - start) * dtype.itemsize
            return file.read_array(at, size).view(dtype)

        table, checksum = cls(place.rows, rows), xxh3_64()
        for _, batch in table.batches():
            checksum.update(bytes_of(batch))
        if checksum.hexdigest() != place.checksum:
            raise DamageError("it fails its checksum")
        return table

    def __len__(self) -> int:
        return self._count

    def row(self, index: int) -> tuple[Any, ...]:
        found: tuple[Any, ...] = self._rows(index, index + 1).item()
        return found

    def batches(self) -> Iterator[tuple[int, Array]]:
        """Some rows at a time, each after the number of its first."""
        for start in range(0, self._count, _BATCH_ROWS):
            yield start, self._rows(start, min(start + _BATCH_ROWS, self._count))

    def column(self, name: str) -> Array:
        if name not in self._columns:
            parts = [rows[name].copy() for _, rows in self.batches()]
            self._columns[name] = np.concatenate([self._rows(0, 0)[name], *parts])
        return self._columns[name]


def read(file: InputFile, columns: Columns, place: TablePlace) -> Array:
    """A table of a closed dump."""
    dtype = table_dtype(columns, place.widths)
    data = file.read_array(place.address, place.rows * dtype.itemsize)
    if xxh3_64_hexdigest(data.data) != place.checksum:
        raise DamageError("it fails its checksum")
    return data.view(dtype)


def structure_checksum(file: InputFile, extents: Iterable[tuple[int, int]], size: int) -> str:
    """The checksum of the bytes between the extents, which are HDF5's own."""
    checksum, at = xxh3_64(), USER_BLOCK_BYTES
    for address, length in sorted([*extents, (size, 0)]):
        for start in range(at, min(address, size), 1 << 20):
            checksum.update(file.read(start, min(address - start, 1 << 20)))
        at = max(at, address + length)
    return checksum.hexdigest()
