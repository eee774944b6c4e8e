"""Rows that are only added to, of which all but the newest wait in a temporary file."""

import io
import os
import struct
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

from adump.model.dtypes import Array
from adump.storage.files import write_at

_BATCH_ROWS = 1 << 14


class Spool:
    """Add a row with `spool.newest += spool.pack(...)`. Its first field is a record's address."""

    def __init__(self, **fields: str) -> None:
        """Each field has its code of the `struct` module."""
        self.pack = struct.Struct(f"<q{''.join(fields.values())}").pack
        kinds = [f"S{code[:-1]}" if code[-1] == "s" else f"<{code}" for code in fields.values()]
        self.dtype = np.dtype([("record", "<q"), *zip(fields, kinds, strict=True)])
        self.newest = bytearray()
        self._stored = 0  # bytes in the file
        self._file: io.FileIO | None = None

    def __len__(self) -> int:
        return (self._stored + len(self.newest)) // self.dtype.itemsize

    def store(self) -> None:
        """Move the newest rows to the file. Where there is no room for them, they stay."""
        if not self.newest:
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close).atexit = False
            write_at(self._file.fileno(), bytes(self.newest), self._stored)
        except OSError as error:
            if error.errno is None:  # a signal handler's TimeoutError
                raise
            return
        # One call sets both, so that no interrupt can come between them.
        vars(self).update(_stored=self._stored + len(self.newest), newest=bytearray())

    def drop(self, record: int) -> None:
        """Remove the last rows, if they are this record's and not yet stored."""
        size, start = self.dtype.itemsize, struct.pack("<q", record)
        while self.newest[-size:].startswith(start):
            del self.newest[-size:]

    def batches(self) -> Iterator[Array]:
        return map(self.batch, range(-(-len(self) // _BATCH_ROWS)))

    def batch(self, number: int) -> Array:
        size = _BATCH_ROWS * self.dtype.itemsize
        start, stop = number * size, (number + 1) * size
        data = self.newest[max(start - self._stored, 0) : max(stop - self._stored, 0)]
        if self._file and start < self._stored:
            data[:0] = os.pread(self._file.fileno(), min(stop, self._stored) - start, start)
        return np.frombuffer(data, self.dtype)
