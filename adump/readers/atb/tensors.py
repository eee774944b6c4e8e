"""ATB's `.bin` files: lines of `key=value`, and then a tensor's bytes or the name of their file."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.errors import DamageError
from adump.model.tensor import Tensor
from adump.readers import folders, payloads
from adump.readers.atb import names
from adump.readers.cann import types as cann_types

# ACL's numbers, which are not those of a CANN dump's header.
_DATA_TYPES = {
    0: "float32",
    1: "float16",
    2: "int8",
    3: "int32",
    4: "uint8",
    6: "int16",
    7: "uint16",
    8: "uint32",
    9: "int64",
    10: "uint64",
    11: "float64",
    12: "bool",
    16: "complex64",
    17: "complex128",
    27: "bfloat16",
    33: "complex32",
    34: "hifloat8",
    35: "float8_e5m2",
    36: "float8_e4m3fn",
    37: "float8_e8m0fnu",
}
_HEADER_BYTES = (128, 256, 1 << 10, 1 << 14)  # read in these steps; the last is the limit
_END = re.compile(rb"\n\$End=[^\n]*\n")
_NUMBER = "-?[0-9]{1,18}"
# A tensor that several operations share is saved once, and named by its operation's ids.
_SHARED = re.compile(r"(?P<ids>([0-9]+_)+)(?P<file>(?P<role>in|out)tensor[0-9]+\.bin)")
_STALE_PREFIX = re.compile(r".*/[0-9]+_[0-9]+/[0-9]+/")
_MOST_HOPS = 8


@dataclass(frozen=True, slots=True)
class _Header:
    path: Path
    keys: dict[str, str]
    end: int
    size: int  # of the bytes after it


def read_tensor(path: Path, root: Path | None, follow_links: bool) -> Tensor:
    """The tensor in a file. Its bytes may lie elsewhere in its round, or in the `root` opened."""
    header = _read_header(path)
    number, layout, shape = _description(header)
    dtype, about = _DATA_TYPES.get(number), described(layout)
    holder = _holder(header, root, follow_links)
    if holder is None:
        about["note"] = "the dump's filter_level left out its data"
        return Tensor(dtype or dtypes.BYTES, shape, **about)
    read = payloads.FileBytes(holder.path, holder.end)
    needed = payloads.byte_count(dtype, shape) if dtype else None
    if dtype and needed == holder.size:
        return payloads.dense_tensor(read, dtype, shape, **about)
    if needed is None or (needed < holder.size and not cann_types.is_unpadded(layout)):
        what = f"{dtype or f'ACL type {number}'} {list(shape)} in {layout}"
        about["note"] = f"adump cannot decode {what}, so these are its raw bytes"
        return payloads.dense_tensor(read, dtypes.BYTES, (holder.size,), **about)
    cause = "is cut short" if holder.size < needed else "is too long"
    raise DamageError(
        f"{holder.path} {cause}: it has {holder.size:,} bytes of data, and {dtype} {list(shape)} "
        f"takes {needed:,}; copy it again"
    )


def described(layout: str) -> dict[str, Any]:
    """The fields of a tensor in this format. ATB gives no logical shape, so none is undone."""
    note = f"it is in its {layout} form, with any padding, since ATB gives no logical shape"
    return {"attrs": {"format": layout}, "note": "" if cann_types.is_unpadded(layout) else note}


def _read_header(path: Path) -> _Header:
    with payloads.opened(path) as file:
        start, size, end = b"", file.size, None
        for length in _HEADER_BYTES:
            start += file.read(len(start), length - len(start))
            if (end := _END.search(start)) or not start.startswith(names.SIGNATURE):
                break
    if not end or not start.startswith(names.SIGNATURE):
        raise DamageError(
            f"{path} is cut short or is not an ATB tensor: it has no header from $Version to $End "
            f"in its first {_HEADER_BYTES[-1] >> 10} KiB; copy it again"
        )
    lines = [
        line.partition("=") for line in start[: end.start()].decode(errors="replace").split("\n")
    ]
    keys = {key.strip(): value.strip() for key, _, value in lines}
    size -= end.end()
    if len(keys) < len(lines) or not all(sign for _, sign, _ in lines):
        raise DamageError(f"{path} has a header line that is repeated or has no =; copy it again")
    if "data" not in keys and (stated := keys.get("$Object.Length", str(size))) != str(size):
        raise DamageError(
            f"{path} is cut short or changed: it has {size:,} bytes of data, and its header says "
            f"{stated!r}; copy it again"
        )
    return _Header(path, keys, end.end(), size)


def _description(header: _Header) -> tuple[int, str, Shape]:
    keys = {"format": "2", **header.keys}
    lengths = rf"({_NUMBER}(\s*,\s*{_NUMBER})*,?)?"
    for key, form in (("dtype", _NUMBER), ("format", _NUMBER), ("dims", lengths)):
        if key not in keys or not re.fullmatch(form, keys[key]):
            found = f"{key}={keys[key]!r}" if key in keys else f"no {key}"
            raise DamageError(f"{header.path} has {found} in its header; copy it again")
    shape = payloads.checked_shape([int(n) for n in keys["dims"].split(",") if n], header.path)
    layout = int(keys["format"])
    return int(keys["dtype"]), cann_types.FORMATS.get(layout, f"format {layout}"), shape


def _holder(header: _Header, root: Path | None, follow_links: bool) -> _Header | None:
    """The file that has the bytes, after any `data=` lines. None if, by design, there is none."""
    if "data" not in header.keys:
        return header
    path = names.absolute(header.path)
    top = names.round_of(path.parent.parent) if names.slot_of(path) else path.parent
    bounds = root if root and top.is_relative_to(names.absolute(root)) else top
    for _ in range(_MOST_HOPS):
        if (name := header.keys.get("data")) is None:
            return header
        if name == header.path.name:
            return None
        places = _places(name, names.absolute(header.path).parent, top)
        target = next((at for at in places if folders.has_file(bounds, at, follow_links)), None)
        if target is None:
            raise DamageError(
                f"{header.path} says that its data is in {name!r}, which is not in {bounds}; copy "
                "the whole round"
            )
        with payloads.opened(target) as file:
            if file.read(0, len(names.SIGNATURE)) != names.SIGNATURE and not names.slot_of(target):
                return _Header(target, {}, 0, file.size)
        header = _read_header(target)
    raise DamageError(f"{path}: its data= lines lead in a circle; copy the round again")


def _places(name: str, beside: Path, top: Path) -> Iterator[Path]:
    """Where the file that a `data=` line names may be. `top` is the round's folder."""
    if shared := _SHARED.fullmatch(name):
        found = [top]
        with contextlib.suppress(OSError):
            for number in shared["ids"].split("_")[:-1]:
                found = [inner for outer in found for inner in outer.glob(f"{number}_*")]
            if len(found) == 1:
                yield found[0] / ("before" if shared["role"] == "in" else "after") / shared["file"]
    yield beside / name
    yield top / _STALE_PREFIX.sub("", f"/{name}").lstrip("/")
