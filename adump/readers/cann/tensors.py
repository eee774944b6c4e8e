"""The tensors of one CANN dump file: where their bytes lie, and what type and layout they have."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.limits import MAX_RANK
from adump.model.records import Layout, TensorType
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.cann import types as cann_types
from adump.readers.cann.header import FileHeader, text
from adump.readers.overrides import ANY, AXIS_ORDERS, Overrides, fit_shape
from adump.readers.payloads import Read

_ALIGNMENT = 32  # the device rounds a tensor's size up to this, and may add as much again


@dataclass(frozen=True, slots=True)
class Payload:
    """One tensor's entry in the header, and its bytes."""

    type: TensorType
    index: int
    name: str
    fields: Any
    read: Read
    size: int
    present: int  # how many of its bytes the file still has
    absence: str = ""  # why it has none, if that is not just that the file ends

    @property
    def key(self) -> str:
        return f"{self.type.word}{self.index}"

    @property
    def dims(self) -> Shape:
        return () if self.type is TensorType.WORKSPACE else tuple(self.fields.shape.dim)


def payloads_of(path: Path, header: FileHeader, damage: list[str]) -> Iterator[Payload]:
    """The tensors in file order. L1 buffers are numbered as further workspaces.

    The AI CPU writes no bytes for a tensor whose address is null, but other writers give no address
    at all. So a null address counts only beside a real one, and if the file's length agrees.
    """
    fields, address, scratch = header.fields, header.end, TensorType.WORKSPACE
    entries = [
        *((TensorType.INPUT, index, "", item) for index, item in enumerate(fields.inputs)),
        *((TensorType.OUTPUT, index, "", item) for index, item in enumerate(fields.outputs)),
        *(
            (scratch, len(fields.workspaces) + index, f"L1 buffer {index}", item)
            for index, item in enumerate(fields.buffers)
        ),
        *((scratch, index, "", item) for index, item in enumerate(fields.workspaces)),
    ]
    lacking = header.end + sum(item.size for *_, item in entries) - header.file_size
    if lacking < 0:
        damage.append(f"{-lacking:,} bytes follow the tensors that its header lists")
    tensors = [*fields.inputs, *fields.outputs]
    null_bytes = sum(item.size for item in tensors if not item.address)
    has_addresses = any(item.address for item in tensors)
    may_skip = lacking > 0 and (has_addresses or lacking == null_bytes)
    lost = ""
    for role, index, name, item in entries:
        entry = partial(Payload, role, index, name, item)
        read, size = payloads.FileBytes(path, address), item.size
        null = may_skip and role is not scratch and size and not item.address
        if data := item.data:
            yield entry(partial(_inline, data), len(data), len(data))
        elif null and has_addresses and lacking == null_bytes:
            yield entry(read, 0, 0, "its address was null, so CANN wrote no data for it")
            continue
        else:
            if null and not lost and address < header.file_size:
                lost = (
                    f"the file is cut short, and may or may not hold {role.word} {index}, whose "
                    "address is null, so no later tensor can be found"
                )
            present = 0 if lost else min(size, max(header.file_size - address, 0))
            yield entry(read, size, present, lost if size else "")
        address += size


def _inline(data: bytes, start: int, stop: int) -> Array:
    return np.frombuffer(data, np.uint8)[start:stop].copy()


def _bits(read: Read, start: int, stop: int) -> Array:
    return np.unpackbits(read(start // 8, -(-stop // 8)))[start % 8 :][: stop - start]


@dataclass(frozen=True, slots=True)
class TensorReader:
    """Makes one file's tensors, as they are stored, and adds to `damage`."""

    path: Path
    overrides: Overrides
    failed: bool  # it is an exception dump
    kernel_dtypes: Mapping[str, str]
    damage: list[str]

    def tensor(self, payload: Payload, dims: Shape) -> Tensor:
        label, overrides = f"{payload.type.word} {payload.index}", self.overrides
        scratch = payload.type is TensorType.WORKSPACE
        number = 0 if scratch else payload.fields.data_type
        stated = cann_types.DATA_TYPES.get(number, f"data type {number}")
        dtype = "uint8" if stated == "UINT1" else cann_types.dtype_named(stated)
        if not number:
            dtype = self._kernel_dtype(payload)
        shape: Shape | None = dims if dims or number else None
        # --dtype for this tensor overrides an exception dump. Otherwise it supplies unknown types.
        keys = [payload.key] if self.failed or dtype is None else []
        keys += [ANY] if not (number or dtype or scratch) and payload.size else []
        given = next((overrides.dtypes[key] for key in keys if key in overrides.dtypes), None)
        packed = stated == "UINT1" and not given
        dtype, note = given or dtype, "UINT1, unpacked to a byte for each bit" if packed else ""
        if dtype and (shape is None or (payload.key in keys and payload.key in overrides.shapes)):
            shape, note = self._given_shape(payload, dtype)
            packed = False
        if dtype is None or shape is None:
            about = f"{stated} {list(dims)}" if dims else stated
            note = f"adump cannot decode {about}, so these are its raw bytes"
            if not number:
                note = (
                    "" if scratch else f"the dump gives no dtype: try --dtype {payload.key}=float16"
                )
                note += f" (its shape is {list(dims)})" if dims else ""
            return self._read(payload, dtypes.BYTES, (payload.size,), note)
        needed = -(-math.prod(shape) // 8) if packed else payloads.byte_count(dtype, shape)
        if not payloads.is_possible(shape) or 0 < payload.size < needed:
            note = f"its {payload.size:,} bytes cannot hold {dtype} {list(shape)}"
            if payload.key in overrides.dtypes and given:
                raise AdumpError(f"{self.path}: {label}: {note}; check --dtype")
            if not given:
                self.damage.append(f"{label}: {note}")
            return self._read(payload, dtypes.BYTES, (payload.size,), f"{note}, so they are raw")
        return self._read(payload, dtype, shape, note, needed, packed)

    def _kernel_dtype(self, payload: Payload) -> str | None:
        """The kernel's type for this tensor, unless the tensor's size speaks against it."""
        if (dtype := self.kernel_dtypes.get(payload.key)) is None:
            return None
        if not payload.dims:
            return None if payload.size % dtypes.ITEMSIZES[dtype] else dtype
        spare = payload.size - payloads.byte_count(dtype, payload.dims)
        aligned = not payload.size % _ALIGNMENT and 0 < spare < 2 * _ALIGNMENT
        return dtype if aligned or not spare else None

    def _given_shape(self, payload: Payload, dtype: str) -> tuple[Shape, str]:
        count = payload.size // dtypes.ITEMSIZES[dtype]
        given = self.overrides.shape(payload.key)
        if given is None:
            return (count,), ""
        shape = fit_shape(given, count)
        if math.prod(shape) <= count:
            spare = payload.size - payloads.byte_count(dtype, shape)
            return shape, f"{spare:,} more bytes follow the shape that was given" if spare else ""
        cause = f"its {payload.size:,} bytes cannot hold {dtype} {list(given)}"
        if payload.key in self.overrides.shapes:
            raise AdumpError(f"{self.path}: {payload.key}: {cause}; check --dtype and --shape")
        return (count,), f"{cause}, so it is flat"

    def _read(
        self,
        payload: Payload,
        dtype: str,
        shape: Shape,
        note: str,
        needed: int | None = None,
        packed: bool = False,
    ) -> Tensor:
        about: dict[str, Any] = {"type": payload.type, "index": payload.index, "name": payload.name}
        if (payload.size if needed is None else needed) <= payload.present and not payload.absence:
            read = partial(_bits, payload.read) if packed else payload.read
            return payloads.dense_tensor(read, dtype, shape, note=note, **about)
        note = payload.absence or "the dump has no payload for it"
        if payload.size:
            cut = (
                f"the file is cut short, and has {payload.present:,} of its {payload.size:,} bytes"
            )
            note = payload.absence or cut
            self.damage.append(f"{payload.type.word} {payload.index}: {note}")
        return Tensor(dtype, shape if payloads.is_possible(shape) else (0,), note=note, **about)


def with_format(tensor: Tensor, payload: Payload, overrides: Overrides) -> Tensor:
    """`tensor`, which has its stored shape, with the layout that the header gives it."""
    fields = payload.fields
    number = fields.format & 0xFF
    name = cann_types.FORMATS.get(number, f"format {number}")
    attrs: dict[str, Any] = {"format": name}
    axes = ""
    if fields.address:
        attrs["address"] = hex(fields.address)
    if payload.type is TensorType.OUTPUT and fields.HasField("original_op"):
        origin = fields.original_op
        axes = cann_types.FORMATS.get(origin.format & 0xFF, "")
        if origin.name:
            attrs |= {"original_op": text(origin.name), "original_output": origin.output_index}
    # A missing format decodes as NCHW, so NCHW proves nothing, and the user's --axes overrides it.
    if axes not in AXIS_ORDERS or (axes == "NCHW" and ANY in overrides.axes):
        axes = ""
    logical = tuple(fields.original_shape.dim)
    logical = logical if len(logical) <= MAX_RANK and payloads.is_possible(logical) else ()
    reordered = len(logical) == len(name) and sorted(logical) == sorted(tensor.shape)
    reordered &= logical != tensor.shape or (axes not in ("", name) and "NCHW" not in (axes, name))
    if name in cann_types.PLAIN_FORMATS or (name in AXIS_ORDERS and not reordered):
        return replace(tensor, attrs=attrs)
    groups = max(fields.sub_format or fields.format >> 8 & 0xFFFF, 1)
    layout = name.partition(cann_types.WITH_C0)[0]  # C0 is the last stored axis in any case
    return replace(tensor, attrs=attrs, layout=Layout(layout, logical, axes, groups))
