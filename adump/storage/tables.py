"""The operator and tensor tables. Closing a dump builds them, as does reading an unclosed one."""

import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array, DType
from adump.model.errors import DamageError
from adump.model.records import Status, TensorType
from adump.storage.files import InputFile
from adump.storage.header import USER_BLOCK_BYTES, TablePlace
from adump.storage.records import (
    Begin,
    Call,
    End,
    Marker,
    Metadata,
    Progress,
    Record,
    Report,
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
OWN_DATASET, NO_DATA = -1, -2  # values of `segment`

_OPTIONAL = ("buffer",)  # a table has such a column only if its `widths` name it
_LONGEST_TEXT = 128  # bytes; the log has the full text
_BATCH_ROWS = 1 << 15
_SMALLEST_FRAME_BYTES = 32  # bounds how many operators can precede an address
_STATUSES = list(Status)
_UNFINISHED, _FAILED = _STATUSES.index(Status.UNFINISHED), _STATUSES.index(Status.FAILED)
_pack_row = struct.Struct("<qI?q32s").pack
_ROW_DTYPE = np.dtype(
    [("op", "<i8"), ("form", "<u4"), ("after", "u1"), ("address", "<i8"), ("digest", "S32")]
)
_ROW_BYTES = _ROW_DTYPE.itemsize
_WIDTH = len(_NUMBERS) + 1  # and the status
_pack_numbers = struct.Struct(f"={_WIDTH}q").pack
_END_NS, _END, _REPORT, _STATUS = 3, 5, 6, 7


def cell(text: str) -> bytes:
    """Text as a table holds it."""
    return text.encode("utf-8", "backslashreplace")[:_LONGEST_TEXT]


def table_dtype(columns: Columns, widths: Mapping[str, int]) -> DType:
    present = ((k, v) for k, v in columns.items() if k in widths or k not in _OPTIONAL)
    return np.dtype([(k, f"S{widths.get(k, 1)}" if v == "S" else v) for k, v in present])


class Tables:
    """Rows are held packed, and widened a batch at a time, since there may be millions."""

    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {}
        self._names: list[bytes] = []
        self._types: list[bytes] = []
        self._numbers = array("q")
        self._rows = bytearray()
        self._buffers = array("q")  # pairs of a row's number and its buffer
        self._markers = array("q")
        self._forms: dict[tuple[Any, ...], int] = {}
        self._cells: dict[str, bytes] = {}
        self._added = 0, 0  # the address of the last record added whole, and the rows' size then

    @classmethod
    def of(cls, log: Iterable[tuple[int, Record]], problems: list[str]) -> "Tables":
        """Build the tables from a log, which may have missing or invalid records."""
        tables = cls()
        for address, record in log:
            if isinstance(record, Metadata):
                tables.metadata.update(record.values)
                continue
            if isinstance(record, Marker):
                tables.add(address, record)
                continue
            ended = isinstance(record, End)
            repeated = record.op < len(tables._names) and not ended
            if record.op > address // _SMALLEST_FRAME_BYTES or repeated:
                problems.append(f"the record at byte {address:,} names an impossible operator")
                continue
            while len(tables._names) < record.op + ended:  # operators whose `Begin` is lost
                tables.add(0, Begin(len(tables._names), "", "", []))
            tables.add(address, record)
        return tables

    def add(self, address: int, record: Begin | End | Marker) -> None:
        """Add the next operator's `Begin`, an earlier one's `End` or `Report`, or a marker."""
        if isinstance(record, Marker):
            kind_number = MARKER_KINDS.index(type(record))
            self._markers.extend((kind_number, getattr(record, "id", 0), record.op, address))
            self._added = address, len(self._rows)
            return
        op, numbers, forms = record.op, self._numbers, self._forms
        time = -1 if record.time is None else record.time
        ended = isinstance(record, End)
        if isinstance(record, End):
            row = op * _WIDTH
            if type(record) is Report:
                numbers[row + _REPORT] = address
            else:
                numbers[row + _END], numbers[row + _END_NS] = address, time
            if numbers[row + _STATUS] != _FAILED:
                numbers[row + _STATUS] = _STATUSES.index(record.status)
        else:
            kind = record.type
            self._types.append(self._cells.get(kind) or self._cells.setdefault(kind, cell(kind)))
            self._names.append(cell(record.name))
            parent = -1 if record.parent is None else record.parent
            numbers.frombytes(
                _pack_numbers(record.step, parent, time, -1, address, 0, 0, _UNFINISHED)
            )
        for t in record.tensors:
            if ended or not t.role:
                key = t.role, t.slot, t.name, t.dtype, t.big_endian, t.shape, t.strides
                form = forms.setdefault(key, len(forms))
                at = NO_DATA if t.address is None else OWN_DATASET if t.compressed else t.address
                if t.place and t.place.version is not None:
                    self._buffers.extend((len(self._rows) // _ROW_BYTES, t.place.buffer))
                self._rows += _pack_row(op, form, ended, at, t.digest.encode("ascii", "replace"))
        self._added = address, len(self._rows)

    def recover(self, address: int, record: Begin | End | Marker) -> None:
        """Add the log's last record, of which an interrupt may have left any part in the tables."""
        added, size = self._added
        if added == address:
            return
        del self._rows[size:]
        while self._buffers and self._buffers[-2] >= size // _ROW_BYTES:
            del self._buffers[-2:]
        if self._markers and self._markers[-1] == address:
            del self._markers[-len(MARKERS) :]
        if type(record) is Begin:
            del self._types[record.op :], self._names[record.op :]
            del self._numbers[record.op * _WIDTH :]
        self.add(address, record)

    def operators(self) -> tuple[int, dict[str, int], Iterator[Array]]:
        """The row count, the text columns' widths, and the rows in batches."""
        texts = {"type": self._types, "name": self._names}
        widths = {name: max(map(len, column), default=0) or 1 for name, column in texts.items()}
        numbers = np.frombuffer(self._numbers, np.int64).reshape(-1, _WIDTH)

        def batch(start: int) -> Array:
            part = slice(start, start + _BATCH_ROWS)
            rows = np.empty(len(numbers[part]), table_dtype(OPERATORS, widths))
            for name, column in texts.items():
                rows[name] = column[part]
            for position, name in enumerate(_NUMBERS):
                rows[name] = numbers[part, position]
            rows["status"] = np.array(_STATUSES, "S")[numbers[part, _STATUS]]
            return rows

        return len(numbers), widths, map(batch, range(0, len(numbers), _BATCH_ROWS))

    def tensors(
        self, segments: Sequence[tuple[int, int]] = ((0, 0),)
    ) -> tuple[int, dict[str, int], Iterator[Array]]:
        """As `operators`. `segments` turns each address into a log dataset and an offset."""
        described = [_describe(*key) for key in self._forms]
        texts = [name for name, kind in TENSORS.items() if kind == "S"]
        widths = {name: max((len(f[name]) for f in described), default=0) or 1 for name in texts}
        placed, buffers = np.array(self._buffers, np.int64).reshape(-1, 2).T
        if len(placed):
            widths["buffer"] = buffers.itemsize
        forms = np.zeros(len(described), table_dtype(TENSORS, widths))
        for name in (*texts, "role", "slot"):
            forms[name] = [form[name] for form in described]
        packed = np.frombuffer(self._rows, _ROW_DTYPE)
        starts, sizes = np.array(segments, np.int64).T

        def batch(start: int) -> Array:
            part = packed[start : start + _BATCH_ROWS]
            rows: Array = forms.view(f"V{forms.itemsize}")[part["form"]].view(forms.dtype)
            for name in ("op", "after", "digest"):
                rows[name] = part[name]
            address = part["address"]
            segment = np.searchsorted(starts, address, "right") - 1
            offset = address - starts[segment]
            logged = (segment >= 0) & (offset < sizes[segment])
            rows["segment"] = np.where(logged, segment, np.minimum(address, OWN_DATASET))
            rows["offset"] = np.where(logged, offset, 0)
            if len(placed):
                here = slice(*np.searchsorted(placed, [start, start + len(part)]))
                rows["buffer"] = -1
                rows["buffer"][placed[here] - start] = buffers[here]
            return rows

        return len(packed), widths, map(batch, range(0, len(packed), _BATCH_ROWS))

    def markers(self) -> tuple[int, dict[str, int], Iterator[Array]]:
        """As `operators`."""
        rows = np.array(self._markers, "<i8").view(table_dtype(MARKERS, {}))
        return len(rows), {}, iter([rows])


def _describe(
    role: TensorType, slot: int, name: str, dtype: str, big: bool, shape: Shape, steps: Shape | None
) -> dict[str, Any]:
    return {
        "role": role.word,
        "slot": slot,
        "name": cell(name),
        "dtype": cell(f">{dtype}" if big else dtype),
        "shape": str(list(shape)).encode(),
        "strides": str(list(steps or c_strides(shape))).encode(),
    }


def join(columns: Columns, table: tuple[int, dict[str, int], Iterator[Array]]) -> Array:
    _, widths, batches = table
    return np.concatenate([np.empty(0, table_dtype(columns, widths)), *batches])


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
