"""The log: checksummed frames in a chain of segments.

A segment starts and ends with a link to the next one. A frame is a head, the bytes of small
tensors, and a record. It is written in one call, so a valid record means that all of it is there.
"""

import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_intdigest

from adump.model.errors import AdumpError, DamageError
from adump.model.limits import MAX_RECORD_BYTES
from adump.storage import records
from adump.storage.files import InputFile, write_at
from adump.storage.records import Marker, Record

if TYPE_CHECKING:
    from adump.storage.container import Container

_MAGIC = b"\xadREC"
_HEAD = struct.Struct("<4sIIQ")  # magic, data length, record length, checksum
_LINK = struct.Struct("<QQQ")  # the next segment's address and size, checksum
_HEAD_BYTES = _HEAD.size
_SMALLEST_SEGMENT = 16 << 10
_LARGEST_SEGMENT = 8 << 20  # unless one record needs more
_SEGMENTS_TO_LARGEST = 20  # each is half as large as those before it together
_SEGMENT_LIMIT = 2 * MAX_RECORD_BYTES
_WINDOW_BYTES = 64 << 10
_MOST_REHASHING = 8  # times a segment's size that the search for a valid frame may checksum


class RecordTooLarge(AdumpError):
    pass


def _link(address: int, size: int) -> bytes:
    return _LINK.pack(address, size, xxh3_64_intdigest(struct.pack("<QQ", address, size)))


class LogWriter:
    """An interrupt may cut any method short. `recover` then completes the step that was decided:
    a frame once it is `_latest`, and a segment once it is in `segments`."""

    def __init__(self, container: "Container") -> None:
        self._container = container
        self._fd = container.fd
        self.segments: list[tuple[int, int]] = []
        self._held = [b""]  # the next frame, with a place for its head
        self._free = self._at = self._limit = 0
        self._latest: tuple[int, bytes, Record | Marker | None] = -1, b"", None
        self._grow(0)

    def hold(self, data: bytes) -> int:
        """Keep `data` for the next frame, and return the address that it will have."""
        size = len(data)
        if self._free + size > self._limit:
            self._grow(size)
        self._held.append(data)
        self._free += size
        return self._free - size

    def append(self, record: Record | Marker) -> int:
        """Write the held data and `record`, and return the frame's address."""
        body = records.encode(record)
        if (size := len(body)) > MAX_RECORD_BYTES:
            raise RecordTooLarge(f"a record of {size:,} bytes is past the limit of 64 MiB")
        if self._free + size > self._limit:
            self._grow(size)
        return self._write(body, record)

    def recover(self) -> tuple[int, Record | Marker | None]:
        """Make the log whole after an interrupt. Return the last record and its address."""
        at, frame, record = self._latest
        if self._at == at:
            write_at(self._fd, frame, at)
            self._held = [b""]
            self._at = at + len(frame)
        if self._limit != sum(self.segments[-1]) - _LINK.size:
            self._enter_segment()
        self._free = self._at + _HEAD_BYTES + sum(map(len, self._held[1:]))
        return at, record

    def _write(self, body: bytes, record: Record | Marker | None) -> int:
        at, held = self._at, self._held
        # The address seeds the checksum, so a frame inside a tensor's data is never taken as real.
        checksum = xxh3_64_intdigest(body, at)
        held[0] = _HEAD.pack(_MAGIC, self._free - at - _HEAD_BYTES, len(body), checksum)
        frame = b"".join([*held, body])
        self._latest = at, frame, record
        if os.pwrite(self._fd, frame, at) < (size := len(frame)):
            write_at(self._fd, frame, at)
        self._held = [b""]
        self._at = at + size
        self._free = at + size + _HEAD_BYTES
        return at

    def _grow(self, needed: int) -> None:
        self._container.afford(needed)
        if len(self._held) > 1:
            self._write(b"", None)
        total = sum(size for _, size in self.segments[-_SEGMENTS_TO_LARGEST:])
        wanted = min(max(total // 2, _SMALLEST_SEGMENT), _LARGEST_SEGMENT)
        wanted = int(min(wanted, max(self._container.room / 8, 2048)))
        size = max(wanted, needed + _HEAD_BYTES + 2 * _LINK.size + 1024)
        dataset, address = self._container.reserve_at_end((size,), np.dtype(np.uint8))
        self._container.name(dataset, f"log/{len(self.segments)}")
        # The file now reaches the segment's end, so a shorter one is known to be cut.
        write_at(self._fd, bytes(_LINK.size), address + size - _LINK.size)
        self.segments.append((address, size))
        self._enter_segment()

    def _enter_segment(self) -> None:
        address, size = self.segments[-1]
        if len(self.segments) > 1:
            for place in (self.segments[-2][0], self._limit):
                write_at(self._fd, _link(address, size), place)
        self._at = address + _LINK.size
        self._free = self._at + _HEAD_BYTES
        self._limit = address + size - _LINK.size


class FrameReader:
    """Reads many frames that lie close together, with few reads of the file."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._start, self._window = 0, b""

    def read(self, address: int) -> bytes:
        """As `read_frame`."""
        at, window = address - self._start, self._window
        if at >= len(window) or at < -_WINDOW_BYTES:
            at, self._start = 0, max(address, 0)
            window = self._window = self._file.read(self._start, _WINDOW_BYTES)
        if 0 <= at <= len(window) - _HEAD_BYTES:
            magic, data_length, length, checksum = _HEAD.unpack_from(window, at)
            at += _HEAD_BYTES + data_length
            body = window[at : at + length]
            if xxh3_64_intdigest(body, address) == checksum and magic == _MAGIC:
                return body
        return read_frame(self._file, max(address, 0))


def read_frame(file: InputFile, address: int) -> bytes:
    """The record of the frame at `address`, checked but not decoded."""
    head = file.read(address, _HEAD_BYTES)
    if len(head) == _HEAD_BYTES:
        magic, data_length, length, checksum = _HEAD.unpack(head)
        if magic == _MAGIC and length <= MAX_RECORD_BYTES:
            body = file.read(address + _HEAD_BYTES + data_length, length)
            if xxh3_64_intdigest(body, address) == checksum:
                return body
    raise DamageError("it fails its checksum")


def read_record(file: InputFile, address: int) -> Record:
    return records.decode(read_frame(file, address))


def scan(
    file: InputFile, segment: tuple[int, int] | None, problems: list[str], live: bool = False
) -> Iterator[tuple[int, Record]]:
    """Every whole record with its address. Damage is skipped, and described in `problems`.

    `live` allows for a last frame that a writer has not finished, and perhaps never will.
    """
    while segment:
        address, size = segment
        if not 2 * _LINK.size <= size <= _SEGMENT_LIMIT:
            problems.append(f"the log segment at byte {address:,} has an impossible size")
            return
        links = _links(file, address, size)
        segment = _first_whole(links, address + size)
        last = live and not segment
        expected = _link(*segment) if segment else bytes(_LINK.size)
        if file.size < address + size:
            problems.append(f"the file is cut short inside the log segment at byte {address:,}")
        elif any(link != expected and not (live and not any(link)) for link in links):
            problems.append(f"a link of the log segment at byte {address:,} is damaged")
        start = address + _LINK.size
        content = file.read(start, size - 2 * _LINK.size).rstrip(b"\0")
        if last:  # Read again: a live writer has by now finished all bytes before the last seen.
            content = file.read(start, len(content))
        yield from _frames(content, start, problems, last)


def next_segment(file: InputFile, address: int, size: int) -> tuple[int, int] | None:
    """The address and size of the segment after this one."""
    return _first_whole(_links(file, address, size), address + max(size, 1))


def _links(file: InputFile, address: int, size: int) -> list[bytes]:
    return [file.read(at, _LINK.size) for at in (address, address + size - _LINK.size)]


def _first_whole(links: list[bytes], after: int) -> tuple[int, int] | None:
    return next(filter(None, (_follow(link, after) for link in links)), None)


def _follow(link: bytes, after: int) -> tuple[int, int] | None:
    if len(link) < _LINK.size:
        return None
    address, size, _ = _LINK.unpack(link)
    return (address, size) if address >= after and link == _link(address, size) else None


def _frames(
    content: bytes, start: int, problems: list[str], last: bool
) -> Iterator[tuple[int, Record]]:
    at, used, damage = 0, len(content), None
    content += bytes(_HEAD_BYTES)
    # Each false frame costs a checksum, and a crafted file could be nothing but false frames.
    patience = _MOST_REHASHING * used
    while 0 <= at < used and patience > 0:
        magic, data_length, length, checksum = _HEAD.unpack_from(content, at)
        end = at + _HEAD_BYTES + data_length + length
        body = content[end - length : end] if magic == _MAGIC and end <= used else b""
        if magic == _MAGIC and xxh3_64_intdigest(body, start + at) == checksum:
            if damage is not None:
                problems.append(f"the log is damaged from byte {damage:,} to {start + at:,}")
                damage = None
            try:
                if length:
                    yield start + at, records.decode(body)
            except DamageError as error:
                problems.append(f"the record at byte {start + at:,} is damaged: {error}")
            at = end
            continue
        if damage is None:
            cut = used - at < _HEAD_BYTES or (magic == _MAGIC and end > used)
            damage, torn = start + at, last and cut
        patience -= len(body)
        at = content.find(_MAGIC, at + 1)
    if damage is not None and not torn:
        problems.append(f"the log is damaged from byte {damage:,} to {start + used:,}")
