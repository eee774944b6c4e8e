"""Content digests. One pass over a tensor gives its digest and a checksum for each chunk."""

from collections.abc import Iterable, Iterator

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from adump.model.dtypes import Array

XOR = "xor:"  # before another tool's checksum that is only the XOR of a tensor's words
CHUNK_BYTES = 1 << 20
SUM_BYTES = 16

Bytes = bytes | bytearray | memoryview

chunk_sum = xxh3_128_digest
small_digest = xxh3_128_hexdigest  # the digest of up to one chunk


def bytes_of(array: Array) -> memoryview:
    """An array's bytes in C order, without a copy if it is already contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def chunks(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """The same bytes, cut into whole chunks and one last part."""
    held: Bytes = b""
    for piece in pieces:
        rest = memoryview(piece)
        if held:
            missing = CHUNK_BYTES - len(held)
            held = held if isinstance(held, bytearray) else bytearray(held)
            held += rest[:missing]
            rest = rest[missing:]
            if len(held) < CHUNK_BYTES:
                continue
            yield held
        whole = len(rest) - len(rest) % CHUNK_BYTES
        for start in range(0, whole, CHUNK_BYTES):
            yield rest[start : start + CHUNK_BYTES]
        held = rest[whole:]  # copied only if more follows
    if held:
        yield held


def digest_of_sums(sums: Bytes, nbytes: int) -> str:
    """The digest of `nbytes` bytes, from their chunks' sums."""
    if nbytes > CHUNK_BYTES:
        # Without the seed, a small tensor that holds these checksums would have the same digest.
        return xxh3_128_hexdigest(sums, seed=nbytes)
    return sums.hex() or small_digest(b"")


def digest(pieces: Iterable[Bytes], nbytes: int) -> str:
    return digest_of_sums(b"".join(map(chunk_sum, chunks(pieces))), nbytes)
