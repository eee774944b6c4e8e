"""Reading a closed dump whose datasets an HDF5 tool, such as h5repack, has moved or compressed.

Records and tables name everything by its address in the original file. `RepackedFile` answers reads
at those addresses from the datasets that now hold the bytes, so every checksum still applies.
"""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from adump.model.blocks import Box, Shape, box_shape
from adump.model.digests import small_digest
from adump.model.dtypes import Array, DType
from adump.model.errors import AdumpError, DamageError
from adump.storage import log, tables
from adump.storage.files import InputFile, ReopenedFile
from adump.storage.header import USER_BLOCK_BYTES, Closed, Header
from adump.storage.records import TensorRecord

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_OF_FILE_AT = 28  # where the superblock that adump writes has the file's size
_LARGER_USER_BLOCKS = 16  # h5jam doubles the user block until its text fits
# Deflate, shuffle, Fletcher-32, SZIP, N-bit, scale-offset and h5py's LZF. For any other filter,
# HDF5 would look for a plug-in and run it.
_BUILT_IN_FILTERS = (1, 2, 3, 4, 5, 6, 32000)
_SCALE_OFFSET = 6
_FOR_INTEGERS = 2  # its first setting; the second is then a number of bits, or 0 for all needed
_CACHE_BYTES = 64 << 20  # twice the chunk that h5repack chooses, so that each is unpacked once
_MOST_INFLATION = 1 << 12  # well past deflate's limit, since filters can be stacked
_MOST_OPEN = 4


def is_repacked(file: InputFile, closed: Closed) -> bool:
    """Whether this is HDF5 that adump did not lay out, as opposed to a cut or damaged dump.

    Both the table that adump writes last and the size in HDF5's superblock must have changed.
    """
    with contextlib.suppress(DamageError):
        tables.read(file, tables.EXTENTS, closed.extents)
        return False
    stated = file.read(USER_BLOCK_BYTES + _END_OF_FILE_AT, 8)
    if len(stated) < 8 or int.from_bytes(stated, "little") == closed.size:
        return False
    starts = (USER_BLOCK_BYTES << doublings for doublings in range(_LARGER_USER_BLOCKS))
    return any(file.read(start, len(_SIGNATURE)) == _SIGNATURE for start in starts)


class RepackedFile(ReopenedFile):
    """The tables and the log at their original addresses. All other bytes are absent."""

    def __init__(self, file: InputFile, header: Header) -> None:
        super().__init__(file)
        assert header.closed is not None
        self._closed = closed = header.closed
        self._ranges: list[tuple[int, int, str, DType | None]] = []
        with self.through_hdf5():
            _root(self)
        for name, columns, place in (
            ("operators", tables.OPERATORS, closed.operators),
            ("tensors", tables.TENSORS, closed.tensors),
            ("markers", tables.MARKERS, closed.markers),
            ("extents", tables.EXTENTS, closed.extents),
        ):
            if place:
                row = tables.table_dtype(columns, place.widths)
                bisect.insort(self._ranges, (place.address, place.rows * row.itemsize, name, row))
        segment = header.log
        for number in itertools.count():
            if segment is None:
                break
            bisect.insort(self._ranges, (*segment, f"log/{number}", None))
            segment = log.next_segment(self, *segment)

    @property
    def size(self) -> int:
        return self._closed.size

    @property
    def size_on_disk(self) -> int:
        return super().size

    def _range_at(self, address: int) -> tuple[int, int, str, DType | None] | None:
        at = bisect.bisect_right(self._ranges, address, key=lambda found: found[0]) - 1
        return self._ranges[at] if at >= 0 and address < sum(self._ranges[at][:2]) else None

    def read(self, address: int, length: int) -> bytes:
        if found := self._range_at(address):
            with contextlib.suppress(DamageError):  # the caller's checksum reports what is absent
                return self.read_array(address, min(length, sum(found[:2]) - address)).tobytes()
        return b""

    def read_array(self, address: int, length: int) -> Array:
        if not length:
            return np.empty(0, np.uint8)
        if not (found := self._range_at(address)):
            raise DamageError(f"{self.path} has no dataset for what lay at byte {address:,}")
        start, _, name, row = found
        return self.dataset_bytes(name, address - start, length, row)

    def visible_damage(self) -> list[str]:
        """What shows without reading any tensor. A diff trusts equal digests, and would miss it."""
        try:
            table = tables.read(self, tables.TENSORS, self._closed.tensors)
        except DamageError as error:
            return [f"the tensor table is damaged: {error}"]
        own = np.unique(table["digest"][table["segment"] == tables.OWN_DATASET]).tolist()
        digests = {digest.decode("ascii", "replace") for digest in own} - {small_digest(b"")}
        names = [name for _, _, name, _ in self._ranges if name.startswith("log/")]
        found = []
        for name in (*names, *(f"data/{digest}" for digest in sorted(digests))):
            try:
                with self.through_hdf5():
                    if _is_lossy(_dataset(self, name)):
                        found.append(
                            f"/{name} went through HDF5's scale-offset filter, which can change "
                            "values; repack the original with -f GZIP=4"
                        )
            except DamageError as error:
                found.append(str(error).removeprefix(f"{self.path}: "))
        more = f" (damaged datasets: {len(found):,})" if len(found) > 1 else ""
        return [first + more for first in found[:1]]

    def holder_of(self, record: TensorRecord) -> tuple["RepackedFile | Dataset", TensorRecord]:
        """What to read a tensor's bytes from, and its record with the addresses that hold there."""
        if not record.compressed and self._range_at(record.address or 0):
            return self, record
        moved = msgspec.structs.replace(record, address=0, compressed=False)
        return Dataset(self, f"data/{record.digest}"), moved

    def dataset_bytes(self, name: str, start: int, length: int, row: DType | None = None) -> Array:
        """Bytes of a dataset in C order. A table is read as `row`, and the rest unconverted."""
        import h5py

        with self.through_hdf5():
            dataset = _dataset(self, name)
            kind = dataset.id.get_type() if row is None else h5py.h5t.py_create(row)
            width = kind.get_size()
            first, last = start // width, -(-(start + length) // width)
            if last > dataset.size:
                raise DamageError(f"{self.path}: /{name} is too short; copy the file again")
            data, done = np.empty((last - first) * width, np.uint8), 0
            for box in _boxes(dataset.shape, first, last):
                space, shape = dataset.id.get_space(), box_shape(box)
                if box:
                    space.select_hyperslab(tuple(side.start for side in box), shape)
                part = data[done : (done := done + math.prod(shape) * width)]
                dataset.id.read(h5py.h5s.create_simple(shape or (1,)), space, part, kind)
        return data[start - first * width :][:length]

    @contextlib.contextmanager
    def through_hdf5(self) -> Iterator[None]:
        self.check_open()
        try:
            yield
        except AdumpError:
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise DamageError(
                f"{self.path} was rewritten by an HDF5 tool, and HDF5 cannot read it ({cause}); "
                "copy it or repack the original again"
            ) from error

    def forget(self) -> None:
        """Close HDF5's handles. Other open dumps make theirs again when they need them."""
        _dataset.cache_clear()
        _root.cache_clear()


class Dataset:
    """One tensor's dataset, as a file that starts with its bytes. Its chunk sums are in the log."""

    def __init__(self, file: RepackedFile, name: str) -> None:
        self.path, self.read = file.path, file.read
        self._file, self._name = file, name

    def read_array(self, address: int, length: int) -> Array:
        return self._file.dataset_bytes(self._name, address, length)


@lru_cache(_MOST_OPEN)
def _root(file: RepackedFile) -> Any:
    import h5py

    return h5py.File(file.absolute_path, "r", locking=False, rdcc_nbytes=_CACHE_BYTES)


@lru_cache(_MOST_OPEN)
def _dataset(file: RepackedFile, name: str) -> Any:
    """A dataset that lies in this file, and that HDF5 reads without a plug-in."""
    import h5py

    what, found = f"{file.path}: /{name}", _root(file)
    for part in name.split("/"):
        if not isinstance(found, h5py.Group) or not found.id.links.exists(part.encode()):
            raise DamageError(f"{what} is missing; repack the whole of the original")
        if found.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
            raise DamageError(f"{what} is a link, which adump does not follow; use the original")
        found = found[part]
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise DamageError(f"{what} has no data in this file; use the original")
    settings = found.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if number not in _BUILT_IN_FILTERS:
            raise DamageError(
                f"{what} needs the plug-in for HDF5's filter {number}, which adump does not load; "
                "repack it with -f GZIP=4"
            )
    claimed = max(found.size, math.prod(found.chunks or ())) * found.dtype.itemsize
    if found.dtype.hasobject or claimed > file.size_on_disk * _MOST_INFLATION:
        raise DamageError(f"{what} is not what adump wrote there; use the original")
    return found


def _is_lossy(dataset: Any) -> bool:
    """Scale-offset rounds floats, and cuts integers to a given width. HDF5 skips it where its
    settings are for the other kind."""
    settings, is_float = dataset.id.get_create_plist(), dataset.dtype.kind == "f"
    for number, _, values, _ in map(settings.get_filter, range(settings.get_nfilters())):
        if number == _SCALE_OFFSET:
            return bool(values[1] and not is_float) if values[0] == _FOR_INTEGERS else is_float
    return False


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The boxes that hold the elements from `start` to `stop` in C order, one after another."""
    if not shape:
        yield ()
        return
    step = math.prod(shape[1:])
    while start < stop:
        row, inside = divmod(start, step)
        if not inside and (rows := (stop - start) // step):
            yield (slice(row, row + rows), *(slice(0, length) for length in shape[1:]))
            start += rows * step
        else:
            end = min(stop - row * step, step)
            yield from ((slice(row, row + 1), *box) for box in _boxes(shape[1:], inside, end))
            start = row * step + end
