"""The HDF5 side of a dump. HDF5 only reserves space; plain writes fill it."""

import contextlib
import os
import weakref
import zlib
from array import array
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from adump.model.blocks import Shape
from adump.model.digests import Bytes
from adump.model.dtypes import DType
from adump.storage import files, header

# Room for what HDF5 adds on closing, and for the records of operators that are still running.
_SLACK_BYTES = 16 << 10


class BudgetSpent(Exception):
    """The file would outgrow `max_bytes`."""


class _ErrorDeferringFile:
    """The file object that HDF5 writes to. A failed write can make HDF5 crash the interpreter, so
    every write reports success, and the error is raised once HDF5 has returned."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.failure: OSError | None = None
        self._at = self._end = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (self._end if whence == os.SEEK_END else 0)
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, length: int) -> bytes:
        return os.pread(self.fd, length, self._at).ljust(length, b"\0")

    def write(self, data: Bytes) -> int:
        self._attempt(files.write_at, data, self._at)
        self._end = max(self._end, self._at + len(data))
        return len(data)

    def truncate(self, size: int) -> None:
        self._attempt(os.ftruncate, size)
        self._end = size

    def flush(self) -> None:
        pass

    def _attempt(self, call: Any, *arguments: Any) -> None:
        try:
            if self.failure is None:
                call(self.fd, *arguments)
        except OSError as error:
            self.failure = error


def _close_quietly(h5: h5py.File) -> None:
    # Left open, HDF5 would write to the file after Python has gone.
    with contextlib.suppress(Exception):
        h5.close()


class Container:
    def __init__(self, path: Path, overwrite: bool, max_bytes: int | None) -> None:
        self.fd = files.create(path, overwrite)
        self.max_bytes = max_bytes
        self.owed = 0  # bytes set aside for the tables that closing writes
        self.extents = array("Q")  # the address and size of everything reserved
        self._end = header.USER_BLOCK_BYTES
        self._file = _ErrorDeferringFile(self.fd)
        self._file._attempt(files.write_at, header.encode(header.Header()), 0)
        self._h5 = h5py.File(
            self._file,
            "w",
            userblock_size=header.USER_BLOCK_BYTES,
            libver=("v108", "v108"),
            alignment_threshold=8 << 20,  # whole pages go into the cache faster
            alignment_interval=4096,
        )
        self._release = weakref.finalize(self, _close_quietly, self._h5)
        self._h5.attrs["format"] = header.FORMAT
        self._h5.create_group("log")
        self._h5.create_group("data")
        self._reserved = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._reserved.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        self._reserved.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        self._reserved.set_obj_track_times(False)

    @property
    def room(self) -> float:
        """How many more bytes the budget allows."""
        budget = float("inf") if self.max_bytes is None else self.max_bytes
        return budget - self._end - self.owed - _SLACK_BYTES

    def afford(self, size: int) -> None:
        if size > max(self.room, _SLACK_BYTES // 4):
            raise BudgetSpent

    def reserve(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        """A contiguous dataset that has no name yet, and its address."""
        kind = h5py.h5t.py_create(dtype, logical=True)
        space = h5py.h5s.create_simple(shape)
        dataset = h5py.h5d.create(self._h5.id, None, kind, space, self._reserved)
        address = dataset.get_offset() or 0  # an empty dataset has none
        self._claim(address, dataset.get_storage_size())
        return dataset, address

    def reserve_compressed(self, length: int, chunk_length: int, dtype: DType) -> Any:
        """A flat dataset with HDF5's shuffle and gzip filters, for `write_compressed`."""
        return self._h5.create_dataset(
            None, (length,), dtype, chunks=(chunk_length,), compression="gzip", shuffle=True
        ).id

    def write_compressed(self, dataset: Any, number: int, chunk: Bytes) -> tuple[int, int]:
        """Write one chunk as the filters would, and return its address and size."""
        (length,) = dataset.get_create_plist().get_chunk()
        padded = np.zeros((length, dataset.dtype.itemsize), np.uint8)
        padded.reshape(-1)[: len(chunk)] = np.frombuffer(chunk, np.uint8)
        dataset.write_direct_chunk((number * length,), zlib.compress(padded.T.tobytes(), 4))
        place = dataset.get_chunk_info_by_coord((number * length,))
        self._claim(place.byte_offset, place.size)
        return place.byte_offset, place.size

    def name(self, dataset: Any, name: str) -> None:
        h5py.h5o.link(dataset, self._h5.id, name.encode())

    def _claim(self, address: int, size: int) -> None:
        if self._file.failure:
            raise self._file.failure
        self.extents.extend((address, size))
        self._end = max(self._end, address + size)

    def finish(self, metadata: bytes) -> None:
        """Have HDF5 write its own structure."""
        self._h5.attrs["metadata"] = metadata.decode()
        self._h5.close()
        if self._file.failure:
            raise self._file.failure

    def disown(self) -> None:
        """In a forked child: redirect all further writes to /dev/null."""
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, self.fd, inheritable=False)
        os.close(nowhere)

    def close(self) -> None:
        self._release()
        os.close(self.fd)
