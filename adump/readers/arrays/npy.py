"""NumPy's .npy and .npz files, read in place and never unpickled."""

import contextlib
import io
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array, DType
from adump.model.errors import AdumpError, DamageError, collecting
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.overrides import Overrides
from adump.readers.payloads import FileBytes, Read

_HEADER_BYTES = 10_012  # NumPy itself refuses a longer one
_IN_MEMORY_BYTES = 4 << 20
_ZIP_END_BYTES = 22  # of the record that ends an archive, and counts its members
_ZIP_HEADER_BYTES = 30  # it ends with the lengths of a name and an extra field, which follow it


def element_type(dtype: DType, shape: Shape, given: str | None) -> tuple[str, Shape, str] | None:
    """adump's dtype, shape and note for a NumPy dtype; None if it holds no numbers.

    NumPy and h5py save bfloat16 and similar types as opaque bytes; `given` names their real type.
    """
    if dtype.kind in "biufc":
        return dtypes.name_of(dtype), shape, ""
    if dtype.kind != "V" or dtype.names or dtype.subdtype or not dtype.itemsize:
        return None
    if given and dtypes.ITEMSIZES[given] == dtype.itemsize:
        return given, shape, ""
    note = f"its file has no name for its {dtype.itemsize}-byte elements: give --dtype"
    return dtypes.BYTES, (*shape, dtype.itemsize), note


def unread(why: str) -> Tensor:
    """A placeholder for a non-numeric entry, so that a diff counts it as unchecked."""
    return Tensor(dtypes.BYTES, (0,), note=why)


def read_npy(path: Path, given: str | None = None) -> Tensor:
    with payloads.opened(path) as file:
        tensor = _tensor(
            path, file.read(0, _HEADER_BYTES), file.size, partial(FileBytes, path), given
        )
    if not tensor.has_data:
        raise AdumpError(f"{path} cannot be read: {tensor.note}; save a numeric array")
    return tensor


def _tensor(
    what: object, start: bytes, size: int, read_from: Callable[[int], Read], given: str | None
) -> Tensor:
    stream = io.BytesIO(start)
    header: Any = np.lib.format
    with payloads.parsing(what, "a .npy array"), payloads.quietly():
        old = header.read_magic(stream) == (1, 0)
        parse = header.read_array_header_1_0 if old else header.read_array_header_2_0
        shape, fortran, dtype = parse(stream)
    address = stream.tell()
    found = element_type(dtype, payloads.checked_shape(shape, what), given)
    if found is None:
        held = "pickled objects, which adump never loads" if dtype.hasobject else f"{dtype} values"
        return unread(f"it holds {held}")
    name, shape, note = found
    if (needed := address + payloads.byte_count(name, shape)) > size:
        raise DamageError(
            f"{what} is cut short: it has {size:,} of {needed:,} bytes; copy it again"
        )
    strides = None
    if fortran and all(shape):
        strides = c_strides(shape[::-1])[::-1]
        if note:  # the last axis is one element's bytes
            strides = (*(step * shape[-1] for step in strides[:-1]), 1)
    big_endian = dtype.byteorder == ">"
    read = read_from(address)
    return payloads.dense_tensor(read, name, shape, strides, big_endian=big_endian, note=note)


def read_npz(path: Path, overrides: Overrides, problems: list[str]) -> dict[str, Tensor]:
    with payloads.parsing(path, "a .npz archive"), zipfile.ZipFile(path) as archive:
        infos = [info for info in archive.infolist() if not info.is_dir()]
        count = len(archive.infolist())
    with payloads.opened(path) as file:
        end = file.read(max(file.size - _ZIP_END_BYTES, 0), _ZIP_END_BYTES)
    stated = int.from_bytes(end[10:12], "little")
    if end.startswith(b"PK\x05\x06") and stated != min(count, 0xFFFF):
        problems.append(f"{path} lists {count:,} of its {stated:,} arrays; copy it again")
    if any(info.filename.endswith("/data.pkl") for info in infos):
        raise AdumpError(
            f"{path} was written by torch.save; open the msprobe folder that it belongs to, or "
            "save its tensors as .safetensors or .npy"
        )
    tensors = {}
    for info in infos:
        key = info.filename.removesuffix(".npy")
        with collecting(problems):
            if key in tensors:
                raise DamageError(f"{path} has two arrays called {key!r}; save it again")
            member = _ZipMember.find(path, info)
            with member.stream() as stream:
                start = stream.read(_HEADER_BYTES)
            tensors[key] = _tensor(
                member.what, start, info.file_size, member.read_from, overrides.dtype(key)
            )
    return tensors


@dataclass(eq=False)
class _ZipMember:
    """The bytes of one archive member. Its CRC is checked before any are returned."""

    what: str
    info: zipfile.ZipInfo
    packed: FileBytes
    checked: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @classmethod
    def find(cls, path: Path, info: zipfile.ZipInfo) -> "_ZipMember":
        what = f"{path}: {info.filename}"
        with payloads.opened(path) as file:
            local, size = file.read(max(info.header_offset, 0), _ZIP_HEADER_BYTES), file.size
        address = info.header_offset + _ZIP_HEADER_BYTES
        address += sum(int.from_bytes(local[at : at + 2], "little") for at in (26, 28))
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: payloads.MAX_INFLATION}
        if info.compress_type not in ratio:
            raise AdumpError(f"{what} is not compressed as NumPy does it; save it with np.savez")
        most = info.compress_size * ratio[info.compress_type]
        if not _ZIP_HEADER_BYTES <= address <= size - info.compress_size or info.file_size > most:
            raise DamageError(f"{what} claims more bytes than the file has; copy it again")
        return cls(what, info, FileBytes(path, address))

    @contextlib.contextmanager
    def stream(self) -> Iterator[zipfile.ZipExtFile]:
        with payloads.parsing(self.what, "intact"), self.packed.path.open("rb") as file:
            file.seek(self.packed.address)
            yield zipfile.ZipExtFile(file, "r", self.info)

    def read_from(self, address: int) -> Read:
        return lambda start, stop: self._read(address + start, address + stop)

    def _read(self, start: int, stop: int) -> Array:
        with self.lock:
            if self.info.compress_type == zipfile.ZIP_DEFLATED:
                return _inflated(self).read(start, stop)
            if not self.checked:
                with self.stream() as stream:
                    while stream.read(1 << 20):
                        pass
                self.checked = True
        return self.packed(start, stop)


class _Inflated:
    """A compressed member, unpacked once to a temporary file because a diff needs random access."""

    def __init__(self, member: _ZipMember) -> None:
        self._what = member.what
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with member.stream() as stream:
            try:
                shutil.copyfileobj(stream, self._file, 1 << 16)
            except OSError as error:
                raise AdumpError(
                    f"cannot unpack {self._what}: {error.strerror}; point TMPDIR at more space"
                ) from error
        self._size = self._file.tell()

    def read(self, start: int, stop: int) -> Array:
        if stop > self._size:
            raise DamageError(f"{self._what} is cut short; copy it again")
        array = np.empty(stop - start, np.uint8)
        self._file.seek(start)
        self._file.readinto(array.data)
        return array


_inflated = lru_cache(maxsize=8)(_Inflated)
forget_inflated = _inflated.cache_clear
