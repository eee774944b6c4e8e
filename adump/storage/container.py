"""The HDF5 side of a dump. HDF5 only reserves space; plain writes fill it."""

import atexit
import contextlib
import weakref
import zlib
from array import array
from typing import Any

import h5py
import numpy as np

from adump.model.blocks import Shape
from adump.model.digests import Bytes
from adump.model.dtypes import DType
from adump.storage import files, header
from adump.storage.hdf5_files import DirectFile, ScratchFile

# Room for what HDF5 adds on closing, and for the records of operators that are still running.
_SLACK_BYTES = 16 << 10
# HDF5 allocates less than this in one call. Its largest blocks, in a group's heap, are 64 KiB.
_MOST_ALLOCATED = 128 << 10
_OPEN: "weakref.WeakSet[Container]" = weakref.WeakSet()


class BudgetSpent(Exception):
    """The file would outgrow `max_bytes`."""


def _release(h5: h5py.File, file: ScratchFile | DirectFile) -> None:
    if isinstance(file, ScratchFile):
        file.disown()
    with contextlib.suppress(Exception):
        h5.close()
    if isinstance(file, ScratchFile):
        file.close()


@atexit.register
def _release_all() -> None:
    """Left open, HDF5 would write to its file object after Python has gone."""
    for container in list(_OPEN):
        container.abandon()


class Container:
    def __init__(self, fd: int, max_bytes: int | None, compress: bool) -> None:
        self.fd = fd
        self.max_bytes = max_bytes
        self.owed = 0  # bytes set aside for the tables that closing writes
        self.extents = array("Q")  # the address and size of everything reserved
        self._end = header.USER_BLOCK_BYTES
        self._unnamed: Any = None  # the newest dataset, until it has a name
        self.interrupted = False  # so a name may have been given already
        self._file = DirectFile(fd) if compress else ScratchFile(fd)
        self._make_room(_SLACK_BYTES)
        self._h5 = h5py.File(
            self._file,
            "w",
            userblock_size=header.USER_BLOCK_BYTES,
            libver=("v108", "v108"),
            alignment_threshold=8 << 20,  # whole pages go into the cache faster
            alignment_interval=4096,
        )
        self._on_freeing = weakref.finalize(self, _release, self._h5, self._file)
        self._on_freeing.atexit = False
        _OPEN.add(self)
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

    def reserve_at_end(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        """As `reserve`, but never in a hole, which an interrupt inside h5py can leave."""
        end = self._end
        while True:
            dataset, address = self.reserve(shape, dtype)
            if address >= end:
                return dataset, address

    def reserve(self, shape: Shape, dtype: DType) -> tuple[Any, int]:
        """A contiguous dataset that has no name yet, and its address."""
        kind = h5py.h5t.py_create(dtype, logical=True)
        space = h5py.h5s.create_simple(shape)
        self._keep_unnamed()
        dataset = self._unnamed = h5py.h5d.create(self._h5.id, None, kind, space, self._reserved)
        # Python ignores a Ctrl-C that comes while h5py frees a handle. A closed one goes quickly.
        kind.close()
        space.close()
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
        """Give a dataset its name, and close it."""
        if self.interrupted and name in self._h5:
            self._h5.move(name, self._spare_name())
        h5py.h5o.link(dataset, self._h5.id, name.encode())
        self._unnamed = None
        dataset.close()

    def _keep_unnamed(self) -> None:
        """HDF5 would hand out an unnamed dataset's space again, with its old bytes still in it."""
        if self._unnamed is not None:
            self.name(self._unnamed, self._spare_name())

    def _spare_name(self) -> str:
        return f"unused/{len(self._h5.require_group('unused'))}"

    def _make_room(self, size: int) -> None:
        if isinstance(self._file, ScratchFile):
            self._file.make_room(self._end + size)

    def _claim(self, address: int, size: int) -> None:
        if self._file.failure:
            raise self._file.failure
        self.extents.extend((address, size))
        self._end = max(self._end, address + size)

    def finish(self, metadata: bytes) -> None:
        """Have HDF5 write its own structure. This may be repeated after an interrupt."""
        if self._h5:
            self._make_room(len(metadata) + _MOST_ALLOCATED)
            self._keep_unnamed()
            self._h5.attrs["metadata"] = metadata.decode()
            self._h5.close()
        if self._file.failure:
            raise self._file.failure
        if isinstance(self._file, ScratchFile):
            self._file.deliver(zip(self.extents[::2], self.extents[1::2], strict=True))

    def disown(self) -> None:
        """Redirect all further writes to /dev/null."""
        files.redirect_to_null(self.fd)
        if isinstance(self._file, ScratchFile):
            self._file.disown()

    def abandon(self) -> None:
        """Close HDF5's side, if `finish` has not."""
        _release(self._h5, self._file)
        self._on_freeing.detach()
        _OPEN.discard(self)
