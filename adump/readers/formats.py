"""Telling files apart: by their content, and by their name only where the content is no guide."""

import re
from enum import StrEnum
from pathlib import Path

from adump.readers.cann import names as cann_names
from adump.readers.payloads import opened
from adump.storage import header


class Kind(StrEnum):
    ADUMP = "adump"
    CANN = "CANN"
    STATISTICS = "statistics CSV"
    MSPROBE = "msprobe"
    NPY = "npy"
    NPZ = "npz"
    SAFETENSORS = "safetensors"
    HDF5 = "HDF5"
    RAW = "raw"


NANO = b"\x5a" * 4  # starts another container of CANN's
_SUFFIXES = {
    ".npy": Kind.NPY,
    ".npz": Kind.NPZ,
    ".safetensors": Kind.SAFETENSORS,
    ".h5": Kind.HDF5,
    ".hdf5": Kind.HDF5,
    ".bin": Kind.RAW,
    ".raw": Kind.RAW,
}
_CANN_VERSION = re.compile(rb".{4}\0{4}\x0a\x03[0-9]\.[0-9]", re.DOTALL)
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_STATISTICS = re.compile(
    rb'(?i)\b(input/output|io)"? *[,;\t|][^\r\n]{0,200}[,;\t|] *"?data[ _]?type"? *[,;\t|]'
)


def by_content(path: Path) -> Kind | None:
    with opened(path) as file:
        if _CANN_VERSION.match(file.read(0, 13)):  # first, so that none of its payload is read
            return Kind.CANN
        start = file.read(0, header.USER_BLOCK_BYTES)
        if header.is_header(start):
            return Kind.ADUMP
        if start.startswith(b"\x93NUMPY"):
            return Kind.NPY
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return Kind.NPZ
        if any(start.startswith(_HDF5_SIGNATURE, at) for at in (0, 512, 1024, 2048)):
            return Kind.HDF5
        last = 7 + int.from_bytes(start[:8], "little")
        if start.startswith(b'{"', 8) and file.read(last, 1) in (b"}", b" "):
            return Kind.SAFETENSORS
    # CANN's own configuration is often called dump.json too, but has no "data".
    keys = (b'"dump_data_dir"', b'"data"') if path.name == "dump.json" else (b'"dump_data_dir"',)
    if _JSON_OBJECT.match(start) and any(key in start for key in keys):
        return Kind.MSPROBE
    return Kind.STATISTICS if _STATISTICS.search(start) else None


def by_name(path: Path) -> Kind | None:
    """What a file that is damaged, or has no signature, was meant to be."""
    name = path.name
    if name == "dump.json":
        return Kind.MSPROBE
    if name == "statistic.csv" or (name.endswith(".csv") and cann_names.parse_name(path.stem)):
        return Kind.STATISTICS
    if cann_names.parse_name(name) or cann_names.is_number(name):
        return Kind.CANN
    return _SUFFIXES.get(path.suffix.lower())
