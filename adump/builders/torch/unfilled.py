"""Buffers that `empty` made, and that recorded operators have not filled yet."""

import ctypes
from typing import NamedTuple

import torch

from adump.model.digests import small_digest
from adump.model.location import Location

_SAMPLE_BYTES = 4096  # reading all of a new buffer would make the system commit its pages


class Unfilled(NamedTuple):
    """How many bytes of a buffer are missing, and the range that the writes so far lie in."""

    missing: int
    start: int = 0
    stop: int = 0
    sample: str = ""  # of the buffer as it was allocated, until the first write

    def after_writing(self, written: Location) -> "Unfilled | None":
        """None once the buffer is full."""
        missing = max(self.missing - written.nbytes, 0)
        start = min(self.start, written.start) if self.stop else written.start
        stop = max(self.stop, written.stop)
        return Unfilled(missing, start, stop) if missing or stop - start < written.size else None

    def lacks(self, read: Location) -> bool:
        """Whether some of these bytes were certainly never written."""
        written = read.size - self.missing
        return (
            read.start < self.start
            or read.stop > self.stop
            or (read.packed and read.nbytes > written)
        )


def sample(storage: torch.UntypedStorage | None) -> str:
    """A digest of both ends of a buffer on the host; otherwise nothing."""
    if storage is None or storage.device.type != "cpu" or not (size := storage.nbytes()):
        return ""
    count, address = min(size, _SAMPLE_BYTES), storage.data_ptr()
    ends = ctypes.string_at(address, count) + ctypes.string_at(address + size - count, count)
    return small_digest(ends)
