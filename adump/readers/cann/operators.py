"""One CANN dump file, of data or of an exception, as an operator."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.limits import MAX_RANK
from adump.model.operator import Operator
from adump.model.records import NO_ID, ExceptionInfo, Layout, Status, Task, TensorType
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.cann import types as cann_types
from adump.readers.cann.header import FileHeader, read_header, text
from adump.readers.cann.names import EXCEPTION_TYPE, FileName, Place
from adump.readers.layouts import to_logical
from adump.readers.overrides import ANY, AXIS_ORDERS, Overrides, fit_shape
from adump.readers.payloads import Read

_UNTYPED_INPUT = 1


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

    @property
    def key(self) -> str:
        return f"{self.type.word}{self.index}"


def bare_operator(name: FileName, place: Place) -> Operator:
    """The operator as far as the names of its file and folder describe it."""
    device = place.device if name.device == NO_ID else name.device
    return Operator(
        index=0,
        type=name.type,
        name=name.name,
        step=place.step,
        rank=device if place.rank is None and device != NO_ID else place.rank,
        task=None if name.task == NO_ID else Task(device, name.task, name.stream, name.context),
        start_ns=None if name.is_dated else nanoseconds(name.time),
        thread=None if name.thread == NO_ID else name.thread,
    )


def nanoseconds(microseconds: int) -> int | None:
    return microseconds * 1000 if 0 < microseconds * 1000 < 2**63 else None


def read_operator(path: Path, name: FileName, place: Place, overrides: Overrides) -> Operator:
    header = read_header(path)
    message = text(header.fields.dfx_message).strip()
    failed = bool(message) or place.exceptions or name.is_dated or name.type == EXCEPTION_TYPE
    damage: list[str] = []
    found = sorted(payloads_of(path, header), key=lambda payload: payload.index)
    tensors = [
        to_logical(_tensor(path, payload, overrides, failed, damage), payload.key, overrides.axes)
        for payload in found
    ]
    op = payloads.with_tensors(bare_operator(name, place), tensors)
    op = replace(
        op,
        name=text(header.fields.op_name) or name.name or path.name,
        arguments={text(item.name): text(item.value) for item in header.fields.attributes},
        start_ns=op.start_ns or nanoseconds(header.fields.dump_time),
        damage="; ".join(damage[: payloads.MOST_DAMAGE]),
    )
    if not failed:
        return op
    notes = ["CANN writes device memory that it cannot read as zeros"]
    if unknown := {*overrides.dtypes, *overrides.shapes} - {ANY, *(item.key for item in found)}:
        notes.append(f"it has no tensor called {' or '.join(sorted(unknown))}")
    exception = exception_of(op, "Device exception", message)
    return replace(op, status=Status.FAILED, exception=exception, notes=tuple(notes))


def exception_of(op: Operator, kind: str, message: str) -> ExceptionInfo:
    ids = asdict(op.task) if op.task else {}
    thread = NO_ID if op.thread is None else op.thread
    return ExceptionInfo(**ids, thread_id=thread, type=kind, message=message)


def payloads_of(path: Path, header: FileHeader) -> Iterator[Payload]:
    """The tensors in file order. L1 buffers are numbered as further workspaces."""
    fields, address = header.fields, header.end
    inputs = [(TensorType.INPUT, index, "", item) for index, item in enumerate(fields.inputs)]
    untyped = [item.input_type == _UNTYPED_INPUT and not item.shape.dim for item in fields.inputs]
    scratch = TensorType.WORKSPACE
    for role, index, name, item in (
        *(entry for entry, late in zip(inputs, untyped, strict=True) if not late),
        *((TensorType.OUTPUT, index, "", item) for index, item in enumerate(fields.outputs)),
        *(
            (scratch, len(fields.workspaces) + index, f"L1 buffer {index}", item)
            for index, item in enumerate(fields.buffers)
        ),
        *((scratch, index, "", item) for index, item in enumerate(fields.workspaces)),
        *(entry for entry, late in zip(inputs, untyped, strict=True) if late),
    ):
        if data := item.data:
            yield Payload(role, index, name, item, partial(_inline, data), len(data), len(data))
        else:
            present = min(item.size, max(header.file_size - address, 0))
            read = payloads.FileBytes(path, address)
            yield Payload(role, index, name, item, read, item.size, present)
        address += item.size


def _inline(data: bytes, start: int, stop: int) -> Array:
    return np.frombuffer(data, np.uint8)[start:stop].copy()


def _bits(read: Read, start: int, stop: int) -> Array:
    return np.unpackbits(read(start // 8, -(-stop // 8)))[start % 8 :][: stop - start]


def _tensor(
    path: Path, payload: Payload, overrides: Overrides, failed: bool, damage: list[str]
) -> Tensor:
    label = f"{payload.type.word} {payload.index}"
    scratch = payload.type is TensorType.WORKSPACE
    dims: Shape = () if scratch else tuple(payload.fields.shape.dim)
    number = 0 if scratch else payload.fields.data_type
    stated = cann_types.DATA_TYPES.get(number, f"data type {number}")
    dtype = "uint8" if stated == "UINT1" else cann_types.dtype_named(stated)
    shape: Shape | None = dims if dims or number else None
    # --dtype for this tensor overrides an exception dump. Otherwise it only supplies unknown types.
    keys = [payload.key] if failed or dtype is None else []
    keys += [ANY] if not number and not scratch and payload.size else []
    given = next((overrides.dtypes[key] for key in keys if key in overrides.dtypes), None)
    packed = stated == "UINT1" and not given
    dtype, note = given or dtype, "UINT1, unpacked to a byte for each bit" if packed else ""
    if dtype and (shape is None or (payload.key in keys and payload.key in overrides.shapes)):
        shape, note = _given_shape(path, payload, dtype, overrides)
        packed = False
    if dtype is None or shape is None:
        about = f"{stated} {list(dims)}" if dims else stated
        note = f"adump cannot decode {about}, so these are its raw bytes"
        if not number:
            note = "" if scratch else f"the dump gives no dtype: try --dtype {payload.key}=float16"
            note += f" (its shape is {list(dims)})" if dims else ""
        return _read(payload, dtypes.BYTES, (payload.size,), note, damage)
    needed = -(-math.prod(shape) // 8) if packed else payloads.byte_count(dtype, shape)
    if not payloads.is_possible(shape) or 0 < payload.size < needed:
        note = f"its {payload.size:,} bytes cannot hold {dtype} {list(shape)}"
        if payload.key in overrides.dtypes and given:
            raise AdumpError(f"{path}: {label}: {note}; check --dtype")
        if not given:
            damage.append(f"{label}: {note}")
        return _read(payload, dtypes.BYTES, (payload.size,), f"{note}, so they are raw", damage)
    tensor = _read(payload, dtype, shape, note, damage, needed, packed)
    return tensor if scratch or shape != dims else _with_format(tensor, payload, overrides)


def _given_shape(
    path: Path, payload: Payload, dtype: str, overrides: Overrides
) -> tuple[Shape, str]:
    count = payload.size // dtypes.ITEMSIZES[dtype]
    given = overrides.shape(payload.key)
    if given is None:
        return (count,), ""
    shape = fit_shape(given, count)
    if math.prod(shape) <= count:
        spare = payload.size - payloads.byte_count(dtype, shape)
        return shape, f"{spare:,} more bytes follow the shape that was given" if spare else ""
    cause = f"its {payload.size:,} bytes cannot hold {dtype} {list(given)}"
    if payload.key in overrides.shapes:
        raise AdumpError(f"{path}: {payload.key}: {cause}; check --dtype and --shape")
    return (count,), f"{cause}, so it is flat"


def _read(
    payload: Payload,
    dtype: str,
    shape: Shape,
    note: str,
    damage: list[str],
    needed: int | None = None,
    packed: bool = False,
) -> Tensor:
    about: dict[str, Any] = {"type": payload.type, "index": payload.index, "name": payload.name}
    if (payload.size if needed is None else needed) <= payload.present:
        read = partial(_bits, payload.read) if packed else payload.read
        return payloads.dense_tensor(read, dtype, shape, note=note, **about)
    note = "the dump has no payload for it"
    if payload.size:
        note = f"the file is cut short, and has {payload.present:,} of its {payload.size:,} bytes"
        damage.append(f"{payload.type.word} {payload.index}: {note}")
    return Tensor(dtype, shape if payloads.is_possible(shape) else (0,), note=note, **about)


def _with_format(tensor: Tensor, payload: Payload, overrides: Overrides) -> Tensor:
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
    return replace(tensor, attrs=attrs, layout=Layout(name, logical, axes, groups))
