"""Buffers that `empty` made, and that recorded operators have not filled yet."""

from typing import NamedTuple

from adump.model.location import Location


class Unfilled(NamedTuple):
    """How many bytes of a buffer are missing, and the range that the writes so far lie in."""

    missing: int
    start: int = 0
    stop: int = 0

    def after_writing(self, written: Location) -> "Unfilled | None":
        """None once the buffer is full."""
        missing = max(self.missing - written.nbytes, 0)
        start = min(self.start, written.start) if self.stop else written.start
        stop = max(self.stop, written.stop)
        return Unfilled(missing, start, stop) if missing or stop - start < written.size else None

    def lacks(self, read: Location) -> bool:
        """Whether some of these bytes were certainly never written."""
        return read.start < self.start or read.stop > self.stop or read.whole
