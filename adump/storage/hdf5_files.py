"""The file objects that HDF5 writes to. An exception from one can make HDF5 crash the process."""

import io
import os
import tempfile
from collections.abc import Iterable
from typing import Any

from adump.model.digests import Bytes
from adump.storage.files import redirect_to_null, write_at
from adump.storage.header import USER_BLOCK_BYTES

_COPIED_BYTES = 1 << 20


class ScratchFile(io.FileIO):
    """Collects HDF5's structure in a sparse file in memory, to be copied to the dump on closing.

    Every method that HDF5 calls is written in C, so no signal handler can run, or raise, while
    HDF5 waits for one. A full disk does not reach it either.
    """

    failure = None

    def __init__(self, target: int) -> None:
        if hasattr(os, "memfd_create"):
            fd = os.memfd_create("adump")
        else:
            fd, name = tempfile.mkstemp()
            os.unlink(name)  # noqa: PTH108
        super().__init__(fd, "r+")
        self._target = target
        self._sizes: list[int] = []
        self.truncate = self._sizes.append  # type: ignore[assignment, method-assign]

    def make_room(self, size: int) -> None:
        """Raise now, and not inside HDF5, if this process may not write a file of this size."""
        before = os.fstat(self.fileno()).st_size
        os.ftruncate(self.fileno(), max(size, before))
        os.ftruncate(self.fileno(), before)

    def deliver(self, extents: Iterable[tuple[int, int]]) -> None:
        """Once HDF5 has closed, copy all that lies between the extents, which are filled."""
        size, at = self._sizes[-1], USER_BLOCK_BYTES
        os.ftruncate(self._target, size)
        for address, length in sorted([*extents, (size, 0)]):
            for start in range(at, address, _COPIED_BYTES):
                data = os.pread(self.fileno(), min(address - start, _COPIED_BYTES), start)
                write_at(self._target, data, start)
            at = max(at, address + length)

    def disown(self) -> None:
        if not self.closed:
            redirect_to_null(self.fileno())


class DirectFile:
    """Writes to the dump itself, for copies whose compressed data passes through HDF5. Every write
    reports success, and `failure` is raised once HDF5 has returned."""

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
        self._attempt(write_at, data, self._at)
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
