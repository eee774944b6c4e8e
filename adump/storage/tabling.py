"""Building the tables from the records: as a dump is written, or on reading an unclosed one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array
from adump.model.records import Status, TensorType
from adump.storage.records import Begin, End, Marker, Metadata, Record, Report
from adump.storage.spool import Spool
from adump.storage.tables import (
    MARKER_KINDS,
    MARKERS,
    NO_DATA,
    OPERATORS,
    OWN_DATASET,
    TENSORS,
    Batches,
    cell,
    table_dtype,
)

_SMALLEST_FRAME_BYTES = 32  # bounds how many operators can precede an address
_HELD_RECORDS = 8192  # whose rows stay in memory
_STATUSES = {status: number for number, status in enumerate(Status)}
_NO_BUFFER = -1


class Tables:
    """Rows are held packed, and widened a batch at a time, since there may be millions."""

    def __init__(self) -> None:
        self.metadata: dict[str, Any] = {}
        self._begins = Spool(type="I", step="q", parent="q", time="q", name="128s")
        self._ends = Spool(op="q", time="q", status="B", is_report="?")
        self._tensors = Spool(op="q", form="I", after="?", address="q", buffer="q", digest="32s")
        self._markers = Spool(kind="q", id="q", op="q")
        self._spools = self._begins, self._ends, self._tensors, self._markers
        self._held = self._longest_name = 0
        self._has_buffers = False
        self._types: dict[str, int] = {}
        self._forms: dict[tuple[Any, ...], int] = {}

    @classmethod
    def of(cls, log: Iterable[tuple[int, Record]], problems: list[str]) -> "Tables":
        """Build the tables from a log, which may have missing or invalid records."""
        tables, count = cls(), 0
        for address, record in log:
            if isinstance(record, Metadata):
                tables.metadata.update(record.values)
                continue
            if isinstance(record, Marker):
                tables.add(address, record)
                continue
            ended = isinstance(record, End)
            if record.op > address // _SMALLEST_FRAME_BYTES or (record.op < count and not ended):
                problems.append(f"the record at byte {address:,} names an impossible operator")
                continue
            for lost in range(count, record.op + ended):
                tables.add(0, Begin(lost, "", "", []))
            tables.add(address, record)
            count = max(count, record.op + 1)
        return tables

    def add(self, address: int, record: Begin | End | Marker) -> None:
        """Add the next operator's `Begin`, an earlier one's `End` or `Report`, or a marker."""
        self._held += 1
        if self._held > _HELD_RECORDS:  # before adding, so that `recover` finds the last rows
            for spool in self._spools:
                spool.store()
            self._held = 0
        op, forms, rows = record.op, self._forms, self._tensors
        if type(record) is Begin:
            kind, spool = self._types.setdefault(record.type, len(self._types)), self._begins
            time = -1 if record.time is None else record.time
            parent = -1 if record.parent is None else record.parent
            name = record.name.encode("utf-8", "backslashreplace")  # packing cuts it as `cell` does
            if len(name) > self._longest_name:
                self._longest_name = len(name)
            spool.newest += spool.pack(address, kind, record.step, parent, time, name)
            ended = False
        elif isinstance(record, End):
            status, spool = _STATUSES[record.status], self._ends
            time = -1 if record.time is None else record.time
            spool.newest += spool.pack(address, op, time, status, type(record) is Report)
            ended = True
        else:
            assert isinstance(record, Marker)
            kind, spool = MARKER_KINDS.index(type(record)), self._markers
            spool.newest += spool.pack(address, kind, getattr(record, "id", 0), op)
            return
        for t in record.tensors:
            if ended or not t.role:
                key = t.role, t.slot, t.name, t.dtype, t.big_endian, t.shape, t.strides
                form = forms.setdefault(key, len(forms))
                at = NO_DATA if t.address is None else OWN_DATASET if t.compressed else t.address
                buffer = _NO_BUFFER
                if t.place and t.place.version is not None:
                    buffer, self._has_buffers = t.place.buffer, True
                digest = t.digest.encode("ascii", "replace")
                rows.newest += rows.pack(address, op, form, ended, at, buffer, digest)

    def recover(self, address: int, record: Begin | End | Marker) -> None:
        """Add the log's last record, of which an interrupt may have left any part in the tables."""
        for spool in self._spools:
            spool.drop(address)
        self.add(address, record)

    def operators(self) -> Batches:
        types = np.array([cell(text) for text in self._types] or [b""])
        longest = min(self._longest_name, self._begins.dtype["name"].itemsize)
        widths = {"type": types.itemsize, "name": longest or 1}

        def batches() -> Iterator[Array]:
            first, ends = 0, _Ends(self._ends)
            for begins in self._begins.batches():
                rows = np.zeros(len(begins), table_dtype(OPERATORS, widths))
                for name in ("name", "step", "parent"):
                    rows[name] = begins[name]
                rows["type"], rows["begin"] = types[begins["type"]], begins["record"]
                rows["start_ns"] = begins["time"]
                ends.fill(rows, first)
                first += len(rows)
                yield rows

        return len(self._begins), widths, batches()

    def tensors(self, segments: Sequence[tuple[int, int]] = ((0, 0),)) -> Batches:
        """`segments` turns each address into a log dataset and an offset."""
        described = [_describe(*key) for key in self._forms]
        texts = [name for name, kind in TENSORS.items() if kind == "S"]
        widths = {name: max((len(f[name]) for f in described), default=0) or 1 for name in texts}
        if self._has_buffers:
            widths["buffer"] = self._tensors.dtype["buffer"].itemsize
        forms = np.zeros(len(described), table_dtype(TENSORS, widths))
        for name in (*texts, "role", "slot"):
            forms[name] = [form[name] for form in described]
        starts, sizes = np.array(segments, np.int64).T

        def batch(part: Array) -> Array:
            rows: Array = forms.view(f"V{forms.itemsize}")[part["form"]].view(forms.dtype)
            for name in ("op", "after", "digest", *widths.keys() & {"buffer"}):
                rows[name] = part[name]
            address = part["address"]
            segment = np.searchsorted(starts, address, "right") - 1
            offset = address - starts[segment]
            logged = (segment >= 0) & (offset < sizes[segment])
            rows["segment"] = np.where(logged, segment, np.minimum(address, OWN_DATASET))
            rows["offset"] = np.where(logged, offset, 0)
            return rows

        return len(self._tensors), widths, map(batch, self._tensors.batches())

    def markers(self) -> Batches:
        fields, dtype = ["kind", "id", "op", "record"], table_dtype(MARKERS, {})
        batches = (rows[fields].astype(dtype) for rows in self._markers.batches())
        return len(self._markers), {}, batches


class _Ends:
    """Operators mostly end in order. The few that end late are found by reading ahead once."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._ranges = [(rows["op"].min(), rows["op"].max()) for rows in spool.batches()]

    def fill(self, rows: Array, first: int) -> None:
        """Complete the rows of the operators from `first` on."""
        rows["status"], rows["end_ns"] = Status.UNFINISHED.encode(), -1
        failed, stop = np.zeros(len(rows), bool), first + len(rows)
        for number, (low, high) in enumerate(self._ranges):
            if low < stop and high >= first:
                ends = self._spool.batch(number)
                ends = ends[(first <= ends["op"]) & (ends["op"] < stop)]
                at, reports = ends["op"] - first, ends["is_report"]
                rows["status"][at] = np.array(list(_STATUSES), "S")[ends["status"]]
                rows["report"][at[reports]] = ends["record"][reports]
                rows["end"][at[~reports]] = ends["record"][~reports]
                rows["end_ns"][at[~reports]] = ends["time"][~reports]
                failed[at[ends["status"] == _STATUSES[Status.FAILED]]] = True
        rows["status"][failed] = Status.FAILED.encode()  # whatever a later record says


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
