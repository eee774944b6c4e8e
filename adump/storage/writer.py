"""Writing one dump. Callers that share a writer between threads hold their own lock."""

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64

from adump.model import dtypes, values
from adump.model.blocks import c_strides
from adump.model.digests import bytes_of
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.limits import MAX_BROADCAST_ELEMENTS, MAX_RANK
from adump.model.tensor import Tensor
from adump.storage import files, header, log, records, tables
from adump.storage.blobs import BlobWriter
from adump.storage.container import BudgetSpent, Container
from adump.storage.files import InputFile, write_at
from adump.storage.header import Closed, Header, TablePlace
from adump.storage.records import Begin, End, Marker, Metadata, Record, TensorRecord
from adump.storage.tabling import Tables

# Generous sizes of a table row, set aside from a budget as records are written.
_OPERATOR_ROW_BYTES = 330
_TENSOR_ROW_BYTES = 270
_MARKER_ROW_BYTES = 32


class Writer:
    """Failed writes raise OSError, and a spent budget `BudgetSpent`; then call `stop`.

    Any other exception, such as KeyboardInterrupt, may come at any bytecode. Call `recover` then:
    the record that was under way is either written whole or not at all.
    """

    def __init__(
        self,
        path: Path,
        *,
        overwrite: bool = False,
        max_bytes: int | None = None,
        sync: bool = False,
        compress: bool = False,
    ) -> None:
        self.path = path
        self.count = 0  # of operators begun
        self._sync = sync
        self._broken = False
        self._header = Header()
        self._tables = Tables()
        self._tables_written: Closed | None = None
        self._closed = False
        self._fd = files.create(path, overwrite)
        self.release = weakref.finalize(self, os.close, self._fd)
        self.release.atexit = False
        try:
            self._write_header()
            self._container = Container(self._fd, max_bytes, compress)
            self._log = log.LogWriter(self._container)
            self._header.log = self._log.segments[0]
            self._write_header()
            if sync:
                folder = os.open(path.parent, os.O_RDONLY)
                os.fsync(folder)
                os.close(folder)
            self._file = InputFile(path)  # now, before the program changes its directory
            self.blobs = BlobWriter(self._container, self._log, compress)
        except BaseException:
            path.unlink(missing_ok=True)
            self.release()
            raise

    def status(self) -> os.stat_result:
        """The open file's status, whatever has become of its path."""
        return os.fstat(self._fd)

    def recover(self) -> Record | Marker | None:
        """Make the dump whole after an interrupt, and return the last record that it holds."""
        if self._broken or self._closed:
            return None
        self._container.interrupted = True
        address, record = self._log.recover()
        if isinstance(record, Metadata):
            self._tables.metadata.update(record.values)
        elif record is not None:
            self._tables.recover(address, record)
            if type(record) is Begin:
                self.count = record.op + 1
        return record

    def annotate(self, facts: Mapping[str, Any]) -> None:
        """Add to the dump's metadata."""
        encoded = values.encode_all(facts)
        self._log.append(Metadata(encoded))
        self._tables.metadata.update(encoded)

    def store(self, record: TensorRecord, tensor: Tensor) -> None:
        """Store the tensor's data, and put its digest and place in `record`."""
        describe_storage(record, tensor)
        if tensor.nbytes > self._container.room and not self.blobs.knows(tensor.content_digest()):
            raise BudgetSpent
        shape = tuple(tensor.packed_shape[axis] for axis in tensor.order)
        try:
            self.blobs.store(record, shape, tensor.nbytes, tensor.stored_bytes)
        except Exception as error:  # callers go on to the next tensor, unless a write has failed
            if not (isinstance(error, OSError) and error.errno):
                self.recover()
            raise

    def append(self, record: Begin | End | Marker) -> None:
        """Write a record. A `Begin` must carry `count` as its index."""
        begins = type(record) is Begin
        if self._container.max_bytes is not None:
            self._container.owed += _OPERATOR_ROW_BYTES if begins else _MARKER_ROW_BYTES
            self._container.owed += len(record.tensors) * _TENSOR_ROW_BYTES
            if begins and self._container.room < 0:
                raise BudgetSpent
        if self._broken:
            return
        self._tables.add(self._log.append(record), record)
        self.count += begins
        if self._sync:
            os.fsync(self._container.fd)

    def stop(self, reason: str, *, broken: bool) -> None:
        """Mark the capture as stopped. After a failed write (`broken`), drop further records."""
        self._broken |= broken
        self.mark_incomplete(reason, stopped=True)

    def mark_incomplete(self, reason: str, *, stopped: bool = False) -> None:
        self._header.incomplete = reason
        self._header.stopped |= stopped
        with contextlib.suppress(OSError):  # an unclosed dump reads as incomplete anyway
            self._write_header()

    def close(self) -> None:
        """`finish`, and close the file."""
        try:
            self.finish()
        finally:
            self.abandon()
            self.release()

    def finish(self) -> None:
        """Write the tables, which makes the file plain HDF5. After a failed write, do nothing."""
        if self._broken or self._closed:
            return
        self.blobs.forget()
        closed = self._tables_written = self._tables_written or self._write_tables()
        self._container.finish(records.encode(Metadata(self._tables.metadata)))
        pairs = zip(self._container.extents[::2], self._container.extents[1::2], strict=True)
        closed.size = self._file.size
        closed.structure = tables.structure_checksum(self._file, pairs, closed.size)
        self._header.closed = closed
        if self._sync:
            os.fsync(self._fd)
        self._write_header()
        self._closed = True

    def disown(self) -> None:
        """Make sure that nothing more reaches the file, as a forked child must."""
        if self.release.alive:
            self._container.disown()

    def abandon(self) -> None:
        """Let go of the file. Until `release`, an unfinished write goes on, but to nowhere."""
        self._closed = True
        self.disown()
        self._container.abandon()
        self._file.close()

    def discard(self) -> None:
        """Delete the file."""
        self.abandon()
        self.release()
        self.path.unlink(missing_ok=True)

    def _write_tables(self) -> Closed:
        built = self._tables
        metadata_address = self._log.append(Metadata(built.metadata))
        operators = self._write_table("operators", tables.OPERATORS, *built.operators())
        tensors = self._write_table("tensors", tables.TENSORS, *built.tensors(self._log.segments))
        marked = built.markers()
        markers = self._write_table("markers", tables.MARKERS, *marked) if marked[0] else None

        def extents() -> Iterator[Array]:  # lazy, so that the table lists its own extent
            yield np.array(self._container.extents, "<u8")

        count = len(self._container.extents) // 2 + 1
        extents_place = self._write_table("extents", tables.EXTENTS, count, {}, extents())
        return Closed(0, metadata_address, operators, tensors, extents_place, "", markers)

    def _write_table(
        self,
        name: str,
        columns: tables.Columns,
        count: int,
        widths: dict[str, int],
        batches: Iterable[Array],
    ) -> TablePlace:
        dataset, address = self._container.reserve((count,), tables.table_dtype(columns, widths))
        self._container.name(dataset, name)
        checksum, at = xxh3_64(), address
        for data in map(bytes_of, batches):
            checksum.update(data)
            write_at(self._container.fd, data, at)
            at += len(data)
        return TablePlace(address, count, widths, checksum.hexdigest())

    def _write_header(self) -> None:
        write_at(self._fd, header.encode(self._header), 0)
        if self._sync:
            os.fsync(self._fd)


def describe_storage(record: TensorRecord, tensor: Tensor) -> None:
    """Put in `record` how the tensor's stored bytes are arranged."""
    if len(tensor.shape) > MAX_RANK:
        raise AdumpError(f"its rank, {len(tensor.shape)}, is past the limit of {MAX_RANK}")
    if tensor.size > max(tensor.nbytes // dtypes.ITEMSIZES[record.dtype], MAX_BROADCAST_ELEMENTS):
        raise AdumpError(f"it is broadcast past the limit of {MAX_BROADCAST_ELEMENTS:,} elements")
    record.big_endian = tensor.big_endian
    record.strides = None if tensor.strides == c_strides(tensor.shape) else tensor.strides
