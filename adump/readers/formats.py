"""The table of file formats: how each is recognised, and which module reads it.

A file is recognised by its content, and by its name only if its content matches no format.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from adump.model import extensions
from adump.readers.atb import names as atb_names
from adump.readers.cann import names
from adump.readers.payloads import opened
from adump.storage import header
from adump.storage.files import InputFile

# Readers take these from beside the files that they are given, or have no need of them.
_COMPANIONS = re.compile(
    r"(^|/)((stack|construct|op_param)\.json|mapping\.csv|info/(layer|model)/[0-9_]+/[^/]+\.json"
    r"|data-dump/[0-9]+/[^/]+\.(json|o|core))$"
)
ADUMP, RAW = "adump", "raw"
ATB, ATB_TENSOR = atb_names.FORMAT, "ATB tensor"  # a file in an operation's folder, and elsewhere
# A reader takes a root, its files with their formats' names, the overrides and a list of problems.
_MSPROBE = "adump.readers.msprobe.tree:open_msprobe"
_CANN = "adump.readers.cann.tree:open_cann"
_ATB = "adump.readers.atb.tree:open_atb"
_ARRAYS = "adump.readers.arrays.folder:open_arrays"
_PLUGINS = "adump.readers.plugins:open_files"
# A folder goes to the first reader that has files in it.
READERS = (_PLUGINS, _MSPROBE, _ATB, _CANN, _ARRAYS)

_CANN_VERSION = re.compile(rb".{4}\0{4}\x0a\x03[0-9]\.[0-9]", re.DOTALL)
_CANN_WITHOUT_VERSION = re.compile(rb".{4}\0{4}[\x1a\x22\x42]", re.DOTALL)  # as callbacks write it
_ATB_STATISTICS = re.compile(
    rb'(?im)^(?=.{0,999}\bop[ _]?id"? *[,;\t|\r\n])(?=.{0,999}\bdtype"? *[,;\t|\r\n])'
    rb'.{0,999}\bop[ _]?name"? *[,;\t|\r\n]'
)
_JSON_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*\{")
_STATISTICS = re.compile(
    rb'(?i)\b(input/output|io)"? *[,;\t|][^\r\n]{0,200}[,;\t|] *"?data[ _]?type"? *[,;\t|]'
)


@dataclass(frozen=True)
class Format:
    name: str
    reader: str
    has_content: Callable[[InputFile], object]
    has_name: Callable[[Path], object] = lambda path: False


def _start(file: InputFile) -> bytes:
    return file.read(0, header.USER_BLOCK_BYTES)


def _begins(*signatures: bytes) -> Callable[[InputFile], bool]:
    return lambda file: file.read(0, 8).startswith(signatures)


def _ends(*suffixes: str) -> Callable[[Path], bool]:
    return lambda path: path.suffix.lower() in suffixes


def _is_hdf5(file: InputFile) -> bool:
    return any(file.read(at, 8) == b"\x89HDF\r\n\x1a\n" for at in (0, 512, 1024, 2048))


def _is_safetensors(file: InputFile) -> bool:
    last = 7 + int.from_bytes(file.read(0, 8), "little")
    return file.read(8, 2) == b'{"' and file.read(last, 1) in (b"}", b" ")


def _is_msprobe(file: InputFile) -> object:
    # CANN's own configuration is often called dump.json too, but has no "data".
    start, usual_name = _start(file), file.path.name == "dump.json"
    has_key = b'"dump_data_dir"' in start or (usual_name and b'"data"' in start)
    return has_key and _JSON_OBJECT.match(start)


def _is_cann(file: InputFile) -> object:
    start = file.read(0, 13)
    return _CANN_VERSION.match(start) or (
        _CANN_WITHOUT_VERSION.match(start) and names.parse_name(file.path.name)
    )


def _is_atb_tensor(file: InputFile) -> bool:
    return file.read(0, len(atb_names.SIGNATURE)) == atb_names.SIGNATURE


def _names_statistics(path: Path) -> object:
    return path.name == "statistic.csv" or (path.suffix == ".csv" and names.parse_name(path.stem))


def _names_cann(path: Path) -> object:
    known = names.parse_name(path.name) or names.is_number(path.name)
    return known and not _names_statistics(path)


# CANN's and ATB's come first, so that listing their files reads none of their payload.
_BUILT_IN = (
    Format("CANN", _CANN, _is_cann, _names_cann),
    Format(ATB, _ATB, lambda f: _is_atb_tensor(f) and atb_names.slot_of(f.path), atb_names.slot_of),
    Format(ATB_TENSOR, _ARRAYS, _is_atb_tensor),
    Format(ADUMP, "", lambda file: header.is_header(_start(file))),
    Format("npy", _ARRAYS, _begins(b"\x93NUMPY"), _ends(".npy")),
    Format("npz", _ARRAYS, _begins(b"PK\x03\x04", b"PK\x05\x06"), _ends(".npz")),
    Format("HDF5", _ARRAYS, _is_hdf5, _ends(".h5", ".hdf5")),
    Format("safetensors", _ARRAYS, _is_safetensors, _ends(".safetensors")),
    Format("msprobe", _MSPROBE, _is_msprobe, lambda path: path.name == "dump.json"),
    Format(
        "ATB statistics",
        _ATB,
        lambda f: _ATB_STATISTICS.search(_start(f)),
        atb_names.names_statistics,
    ),
    Format("statistics CSV", _CANN, lambda f: _STATISTICS.search(_start(f)), _names_statistics),
    Format(RAW, _ARRAYS, lambda file: False, _ends(".bin", ".raw")),
)


@cache
def formats() -> dict[str, Format]:
    """Other packages' formats come first, since they may be built on .npz files or HDF5."""

    def recognises(module: str, file: InputFile) -> bool:
        if header.is_header(_start(file)):
            return False
        with extensions.running(module):
            return bool(extensions.load(f"{module}:recognises")(file.path))

    installed = extensions.installed("formats").items()
    added = [Format(name, _PLUGINS, partial(recognises, module)) for name, module in installed]
    return {found.name: found for found in (*added, *_BUILT_IN)}


def is_companion(path: Path) -> bool:
    return bool(_COMPANIONS.search(path.absolute().as_posix()))


def by_content(path: Path) -> str:
    """The name of the file's format, or nothing."""
    with opened(path) as file:
        return next((name for name, found in formats().items() if found.has_content(file)), "")


def by_name(path: Path) -> str:
    """The format that a file's name suggests, for one that is damaged or has no signature."""
    return next((name for name, found in formats().items() if found.has_name(path)), "")
