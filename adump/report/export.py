"""Tensors as files for other tools. Every writer streams, so a tensor may be larger than memory."""

import json
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from adump.model import dtypes
from adump.model.blocks import boxes
from adump.model.digests import bytes_of
from adump.model.dtypes import DType
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.tensor import Tensor
from adump.readers.arrays import exported, safetensors
from adump.storage.outputs import check_output, new_file

Entries = Mapping[str, tuple[Operator, Tensor]]

# Rare 8-bit floats, which many readers of safetensors lack, are widened to float32.
_SAFETENSORS = {
    name: code for code, name in safetensors.DTYPES.items() if not name.endswith(("fnuz", "fnu"))
}


def entries(ops: Iterable[Operator], choose: Callable[[Operator], Iterable[Tensor]]) -> Entries:
    """The tensors that have data, each under a key that is safe as a file name."""
    found = {}
    for op in ops:
        for tensor in choose(op):
            if tensor.has_data:
                found[exported.key_of(op, tensor)] = op, tensor
    return found


def exported_dtype(tensor: Tensor, kind: str) -> DType:
    """The tensor's dtype or, if the format lacks it, one that holds its values exactly."""
    dtype = tensor.dtype.newbyteorder("=")
    known = kind == "bin" or (kind == "safetensors" and dtype.name in _SAFETENSORS)
    return dtype if known else exported.widened(tensor)


def _bytes(tensor: Tensor, dtype: DType) -> Iterator[memoryview]:
    with np.errstate(invalid="ignore"):
        for box in boxes(tensor.shape):
            yield bytes_of(tensor.read(box).astype(dtype, copy=False))


def _write_npy(file: IO[bytes], tensor: Tensor) -> None:
    dtype = exported_dtype(tensor, "npy")
    header = {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(_bytes(tensor, dtype))


def _write_bin(file: IO[bytes], tensor: Tensor) -> None:
    file.writelines(_bytes(tensor, exported_dtype(tensor, "bin")))


def _write_npz(path: Path, found: Entries) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for key, (_, tensor) in found.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                _write_npy(file, tensor)


def _write_safetensors(path: Path, found: Entries) -> None:
    stored_as = {key: exported_dtype(tensor, "safetensors") for key, (_, tensor) in found.items()}
    # Widest first, so that every tensor is aligned.
    tensors = {key: found[key][1] for key in sorted(found, key=lambda k: -stored_as[k].itemsize)}
    header, offset = {}, 0
    for key, tensor in tensors.items():
        dtype, shape = stored_as[key], tensor.shape
        name, size = dtypes.name_of(dtype), tensor.size * dtype.itemsize
        if name == "complex128":
            name, shape = "float64", (*shape, 2)
        if name not in _SAFETENSORS:
            raise AdumpError(f"safetensors cannot hold {key}, which is {name}; export to .npz")
        span = [offset, offset := offset + size]
        header[key] = {"dtype": _SAFETENSORS[name], "shape": shape, "data_offsets": span}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for key, tensor in tensors.items():
            file.writelines(_bytes(tensor, stored_as[key]))


def _write_h5(path: Path, found: Entries) -> None:
    import h5py

    with h5py.File(path, "w", libver=("v108", "v108"), track_order=True) as file:
        for key, (op, tensor) in found.items():
            folder, _, name = key.rpartition(".")
            group = file.require_group(folder)
            for fact in ("type", "name", "status"):  # attributes refuse NUL and lone surrogates
                value = str(getattr(op, fact))[:4096].encode("utf-8", "backslashreplace")
                group.attrs[fact] = value.decode().replace("\0", "\\x00")
            dataset = group.create_dataset(name, tensor.shape, exported_dtype(tensor, "h5"))
            dataset.attrs["dtype"] = tensor.dtype_name
            for box in boxes(tensor.shape):
                dataset[box] = tensor.read(box).astype(dataset.dtype)


_ONE_EACH = {"npy": _write_npy, "bin": _write_bin}
_ALL_IN_ONE = {"npz": _write_npz, "safetensors": _write_safetensors, "h5": _write_h5}
FORMATS = (*_ONE_EACH, *_ALL_IN_ONE)


def format_for(path: Path, chosen: str | None) -> str:
    suffix = path.suffix.lower().removeprefix(".").replace("hdf5", "h5")
    if suffix in FORMATS and chosen not in (None, suffix):
        raise AdumpError(f"{path} is named as {suffix}, but --format is {chosen}; change one")
    if suffix and suffix not in FORMATS and chosen is None and not path.is_dir():
        raise AdumpError(f"{path} names no known format; use {', '.join(FORMATS)}, or --format")
    return chosen or (suffix if suffix in FORMATS else "npy")


def export(found: Entries, path: Path, kind: str, overwrite: bool, inputs: list[Path]) -> None:
    """Write one file or, for `npy` and `bin` where `path` is not named as one, a folder."""
    if kind in _ALL_IN_ONE:
        with new_file(path, overwrite, inputs) as scratch:
            _ALL_IN_ONE[kind](scratch, found)
        return
    if path.suffix.lower() != f".{kind}":
        files = {path / _file_name(key, t, kind): t for key, (_, t) in found.items()}
    elif len(found) == 1:
        files = {path: next(iter(found.values()))[1]}
    else:
        raise AdumpError(
            f"{path} holds one tensor, but there are {len(found)}; choose one with --op and "
            f"--tensor, or give a folder and --format {kind}"
        )
    for target in files:
        check_output(target, overwrite, inputs)
    for target, tensor in files.items():
        with new_file(target, overwrite) as scratch, scratch.open("wb") as file:
            _ONE_EACH[kind](file, tensor)


def _file_name(key: str, tensor: Tensor, kind: str) -> str:
    described = f".{tensor.dtype.name}.{'x'.join(map(str, tensor.shape)) or 'scalar'}"
    return f"{key}{described}.bin" if kind == "bin" else f"{key}.{kind}"
