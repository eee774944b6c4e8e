"""The datasets of any HDF5 file. Links to other files are never followed."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from adump.model import dtypes
from adump.model.blocks import Box, box_shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError, DamageError, collecting
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.arrays import npy
from adump.readers.overrides import Overrides
from adump.storage import header

_KIND = "readable HDF5"
_HAS_LAYOUT = 1 << 8  # among the kinds of message in an object's header: only datasets have this


def read_hdf5(path: Path, overrides: Overrides, problems: list[str]) -> dict[str, Tensor]:
    tensors = {}
    with payloads.parsing(path, _KIND), h5py.File(path, "r") as file:
        if file.id.links.exists(b"extents") and str(file.attrs.get("format")) == header.FORMAT:
            raise AdumpError(
                f"{path} is an adump file with a damaged header, or one whose HDF5 user block was "
                "removed; copy it again"
            )
        links: list[tuple[bytes, int]] = []
        file.id.links.visit(lambda name, info: links.append((name, info.type)), info=True)
        for name, link in links:
            key = name.decode(errors="replace")
            with collecting(problems), payloads.parsing(f"{path}: {key}", _KIND):
                if link == h5py.h5l.TYPE_EXTERNAL:
                    tensors[key] = npy.unread("it links to another file, which is not followed")
                elif link != h5py.h5l.TYPE_HARD:
                    if not file.id.links.get_val(name):  # any other is a second name for something
                        raise ValueError("it is a link without a target")
                elif isinstance(found := file[name], h5py.Dataset):
                    tensors[key] = _tensor(path, name, found, overrides.dtype(key))
                elif h5py.h5o.get_info(found.id).hdr.mesg.present & _HAS_LAYOUT:
                    raise ValueError("it is a dataset that has lost its shape or type")
    return tensors


def _tensor(path: Path, name: bytes, dataset: Any, given: str | None) -> Tensor:
    what = f"{path}: {name.decode(errors='replace')}"
    if dataset.external or dataset.is_virtual:
        return npy.unread("its data lies in other files, which are not followed")
    if dataset.shape is None:
        return npy.unread("it has no shape and no data")
    found = npy.element_type(dataset.dtype, payloads.checked_shape(dataset.shape, what), given)
    if found is None:
        return npy.unread(f"it holds {dataset.dtype} values")
    dtype, shape, note = found
    claimed = max(dataset.size, math.prod(dataset.chunks or ())) * dataset.dtype.itemsize
    filtered = dataset.id.get_create_plist().get_nfilters()
    inflation = payloads.MAX_INFLATION if filtered or dataset.chunks else 1
    if claimed > path.stat().st_size * inflation:
        raise DamageError(f"{what} claims {claimed:,} bytes, more than the file can hold")
    return Tensor(dtype, shape, _Dataset(path.absolute(), name, what, dtype), note=note)


@dataclass(frozen=True, slots=True)
class _Dataset:
    path: Path
    name: bytes
    what: str
    dtype_name: str

    def __call__(self, box: Box, /) -> Array:
        stored = dtypes.stored_dtype(self.dtype_name)
        if not all(box_shape(box)):
            return np.empty(box_shape(box), dtypes.read_dtype(self.dtype_name))
        with payloads.parsing(self.what, _KIND), h5py.File(self.path, "r") as file:
            dataset = file[self.name]
            values = np.asarray(dataset[box[: dataset.ndim]], order="C")
        if values.dtype.kind != "V":
            return values.astype(stored, copy=False)
        if len(box) > values.ndim:
            return values[..., None].view(stored)[..., box[-1]]
        return dtypes.decode(values.view(stored), self.dtype_name)
