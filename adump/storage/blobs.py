"""Tensor bytes: stored once for each digest, and checked whenever they are read."""

import contextlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from adump.model import digests, dtypes
from adump.model.blocks import Shape
from adump.model.digests import CHUNK_BYTES, SUM_BYTES, Bytes, small_digest
from adump.model.dtypes import Array
from adump.model.errors import DamageError, damaged
from adump.storage.files import InputFile, write_at
from adump.storage.log import LogWriter
from adump.storage.records import TensorRecord

if TYPE_CHECKING:
    from adump.storage.container import Container
    from adump.storage.repacked import Dataset

# To bound memory, only the last two generations of this many small digests are remembered.
_GENERATION = 1 << 15
_DEFLATE_RATIO = 1040  # no deflate stream expands further


class BlobWriter:
    def __init__(self, container: "Container", log: LogWriter, compress: bool) -> None:
        self._container = container
        self._log = log
        self._compress = compress
        self.small_limit = 4 << 10 if compress else 128 << 10
        self._small: dict[str, int] = {}
        self._older: dict[str, int] = {}
        self._large: dict[str, tuple[int, int | None]] = {}
        self._openings: set[tuple[int, bytes]] = set()

    def store_small(self, record: TensorRecord, data: bytes) -> None:
        """Put `data` in the log, and its place in `record`."""
        record.digest = digest = small_digest(data)
        address = self._small.get(digest)
        if address is None:
            address = self._older.get(digest) or self._log.hold(data)
            if len(self._small) >= _GENERATION:
                self._older, self._small = self._small, {}
            self._small[digest] = address
        record.address = address

    def store(
        self, record: TensorRecord, shape: Shape, nbytes: int, read: Callable[[], Iterable[Bytes]]
    ) -> None:
        """Store the bytes that `read()` yields, an array of `shape`, and note where in `record`."""
        if nbytes < self.small_limit:
            self.store_small(record, b"".join(read()))
            return
        chunks = digests.chunks(read())
        first = next(chunks)
        opening = nbytes, digests.chunk_sum(first)
        chunks = itertools.chain([first], chunks)
        digest = ""
        # Data with an unseen size or first chunk is new, so it can be hashed as it is written.
        if nbytes <= CHUNK_BYTES:
            digest = digests.digest_of_sums(opening[1], nbytes)
        elif opening in self._openings:
            digest = digests.digest(chunks, nbytes)
            chunks = digests.chunks(read())
        if digest not in self._large:
            digest = self._write(record, shape, nbytes, chunks)
            self._openings.add(opening)
        record.digest, record.compressed = digest, self._compress
        record.address, record.sums = self._large[digest]

    def _write(self, record: TensorRecord, shape: Shape, size: int, chunks: Iterable[Bytes]) -> str:
        container = self._container
        dtype = dtypes.hdf5_dtype(record.dtype, record.big_endian)
        sums = bytearray()
        if self._compress:
            lengths = size // dtype.itemsize, min(size, CHUNK_BYTES) // dtype.itemsize
            dataset = container.reserve_compressed(*lengths, dtype)
            places = [dtype.itemsize]
            for number, chunk in enumerate(chunks):
                sums += digests.chunk_sum(chunk)
                places += container.write_compressed(dataset, number, chunk)
            address = self._log.hold(np.array(places, "<u8").tobytes())
        else:
            dataset, address = container.reserve_at_end(shape, dtype)
            try:
                for number, chunk in enumerate(chunks):
                    write_at(container.fd, chunk, address + number * CHUNK_BYTES)
                    sums += digests.chunk_sum(chunk)  # while the chunk is still in the CPU cache
            except OSError as error:
                if error.errno:  # free the space, which the program may need
                    with contextlib.suppress(OSError):
                        os.ftruncate(container.fd, address)
                raise
        digest = digests.digest_of_sums(sums, size)
        if digest not in self._large:
            container.name(dataset, f"data/{digest}")
            sums_address = self._log.hold(bytes(sums)) if size > CHUNK_BYTES else None
            self._large[digest] = address, sums_address
        return digest

    def knows(self, digest: str) -> bool:
        return digest in self._large or digest in self._small or digest in self._older

    def forget(self) -> None:
        self._small, self._older = {}, {}


class BlobReader:
    """Reads ranges of one tensor's bytes. No byte is returned before its chunk was checked."""

    def __init__(
        self, file: "InputFile | Dataset", record: TensorRecord, nbytes: int, owner: str
    ) -> None:
        self._file = file
        self._record = record
        self._address = record.address or 0
        self._nbytes = nbytes
        self._owner = owner
        self._sums = b""
        self._checked: set[int] = set()
        self._inflated: tuple[int, Array] | None = None

    def fits(self, file_size: int) -> bool:
        """Whether the file is large enough to hold what the record claims."""
        if self._record.compressed:
            return self._nbytes <= file_size * _DEFLATE_RATIO
        return self._address + self._nbytes <= file_size

    def __call__(self, start: int, stop: int) -> Array:
        numbers = range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES))
        if self._record.compressed:
            first = numbers[0] * CHUNK_BYTES
            parts = [self._inflate(number) for number in numbers]
            if len(parts) == 1:
                return parts[0][start - first : stop - first].copy()
            return np.concatenate(parts)[start - first : stop - first]
        # A chunk that is only partly wanted is read whole the first time, to be checked.
        low = start if numbers[0] in self._checked else numbers[0] * CHUNK_BYTES
        high = stop if numbers[-1] in self._checked else self._chunk_end(numbers[-1])
        data = self._file.read_array(self._address + low, high - low)
        for number in numbers:
            begin, end = number * CHUNK_BYTES, self._chunk_end(number)
            if low <= begin and end <= high:
                self._check(number, data[begin - low : end - low])
        part = data[start - low : stop - low]
        return part.copy() if 2 * part.size < data.size else part

    def _chunk_end(self, number: int) -> int:
        return min((number + 1) * CHUNK_BYTES, self._nbytes)

    def _check(self, number: int, chunk: Array) -> None:
        found = digests.chunk_sum(chunk.data)
        if self._nbytes <= CHUNK_BYTES:
            whole = found.hex() == self._record.digest
        else:
            whole = found == self._all_sums()[number * SUM_BYTES : (number + 1) * SUM_BYTES]
        if not whole:
            raise self._damaged(number)
        self._checked.add(number)

    def _all_sums(self) -> bytes:
        if not self._sums:
            length = -(-self._nbytes // CHUNK_BYTES) * SUM_BYTES
            sums = self._file.read(self._record.sums or 0, length)
            if digests.digest_of_sums(sums, self._nbytes) == self._record.digest:
                self._sums = sums
        return self._sums

    def _inflate(self, number: int) -> Array:
        if (latest := self._inflated) and latest[0] == number:
            return latest[1]
        (itemsize,) = self._file.read_array(self._address, 8).view("<u8").tolist()
        place = self._file.read_array(self._address + 8 + 16 * number, 16)
        address, size = place.view("<u8").tolist()
        packed = self._file.read(address, min(size, 2 * CHUNK_BYTES))
        try:
            shuffled = np.frombuffer(zlib.decompressobj().decompress(packed, CHUNK_BYTES), np.uint8)
            chunk = shuffled.reshape(itemsize, -1).T.ravel()
        except (zlib.error, ValueError):
            raise self._damaged(number) from None
        length = self._chunk_end(number) - number * CHUNK_BYTES
        if chunk.size < length:
            raise self._damaged(number)
        self._check(number, chunk[:length])
        self._inflated = number, chunk[:length]
        return chunk[:length]

    def _damaged(self, number: int) -> DamageError:
        span = f"{number * CHUNK_BYTES:,} to {self._chunk_end(number):,}"
        return damaged(f"{self._file.path}: {self._owner}", f"its bytes {span} fail their checksum")
