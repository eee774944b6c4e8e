"""The HDF5 user block: the format's name and version, and where everything else starts."""

import re
from typing import Annotated

import msgspec
from xxhash import xxh3_64_hexdigest

from adump.model.errors import AdumpError
from adump.storage.files import InputFile
from adump.storage.records import Offset

FORMAT = "adump"
VERSION = 1
USER_BLOCK_BYTES = 4096
_COPY_BYTES = USER_BLOCK_BYTES // 2
_LONGEST_REASON = 400  # so that the header fits in `_COPY_BYTES`
_LINE = re.compile(rb"adump (\d{1,9}) (?:([0-9a-f]{16}) (\{.*\}))?")


class TablePlace(msgspec.Struct):
    address: Offset
    rows: Offset
    widths: dict[str, Annotated[int, msgspec.Meta(ge=1, le=4096)]]  # of the text columns
    checksum: str


class Closed(msgspec.Struct, omit_defaults=True):
    size: Offset
    metadata: Offset
    operators: TablePlace
    tensors: TablePlace
    extents: TablePlace
    structure: str  # the checksum of HDF5's own bytes
    markers: TablePlace | None = None


class Header(msgspec.Struct, omit_defaults=True):
    log: tuple[Offset, Offset] | None = None  # the first segment's address and size
    incomplete: str = ""
    stopped: bool = False
    closed: Closed | None = None
    terminated: bool = False  # by its parent, which sets this


def encode(header: Header) -> bytes:
    """The user block: the same line twice, so that damage to one loses nothing."""
    reason = header.incomplete.encode("ascii", "backslashreplace")[:_LONGEST_REASON].decode()
    body = msgspec.json.encode(msgspec.structs.replace(header, incomplete=reason))
    line = b"adump %d %s %s" % (VERSION, xxh3_64_hexdigest(body).encode(), body)
    return 2 * (line.ljust(_COPY_BYTES - 1) + b"\n")


def is_header(start: bytes) -> bool:
    """Whether a file that starts with these bytes is adump's."""
    return any(_LINE.match(start, at) for at in (0, _COPY_BYTES))


def read(file: InputFile) -> tuple[Header, bool]:
    """The header, and whether both of its copies are whole."""
    block = file.read(0, USER_BLOCK_BYTES)
    lines = [line for at in (0, _COPY_BYTES) if (line := _LINE.match(block, at, at + _COPY_BYTES))]
    for line in lines:
        version, checksum, body = line.groups()
        if int(version) == VERSION and body and xxh3_64_hexdigest(body).encode() == checksum:
            try:
                header = msgspec.json.decode(body, type=Header)
            except (msgspec.DecodeError, RecursionError):
                continue
            return header, block == 2 * (line[0].ljust(_COPY_BYTES - 1) + b"\n")
    if newer := [int(line[1]) for line in lines if int(line[1]) > VERSION]:
        raise AdumpError(
            f"{file.path} has format version {newer[0]}, and this adump reads up to {VERSION}; "
            "upgrade adump"
        )
    cause = "is truncated" if len(block) < USER_BLOCK_BYTES else "has a damaged header"
    raise AdumpError(f"{file.path} {cause}, and nothing can be read from it; copy it again")
