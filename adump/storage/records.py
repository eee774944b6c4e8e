"""The log's records, as they are on disk. Decoding checks every field's type."""

import json
from typing import Annotated, Any

import msgspec

from adump.model.errors import DamageError
from adump.model.limits import MAX_RANK
from adump.model.records import (
    AddressType,
    Batch,
    CallSite,
    DeviceInfo,
    ExceptionInfo,
    Layout,
    Statistics,
    Status,
    Task,
    TensorType,
)

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Dims = Annotated[tuple[Offset, ...], msgspec.Meta(max_length=MAX_RANK)]


class TensorRecord(msgspec.Struct, omit_defaults=True, gc=False):
    role: TensorType
    slot: Annotated[int, msgspec.Meta(ge=0, le=2**31)]
    dtype: str
    shape: Dims
    name: str = ""
    address_type: AddressType = AddressType.TRADITIONAL
    args_offset: int = 0
    digest: str = ""
    address: Offset | None = None  # of the bytes; None where they were not kept
    sums: Offset | None = None  # the address of the chunks' checksums, if there are several
    compressed: bool = False  # then `address` leads to each chunk's address and size
    strides: Dims | None = None
    memory_strides: tuple[int, ...] | None = None
    big_endian: bool = False
    device: str = ""
    axes: tuple[str, ...] = ()
    layout: Layout | None = None
    batch: Batch | None = None
    statistics: Statistics | None = None
    attrs: dict[str, Any] | None = None
    poisoned: bool = False
    note: str = ""


class _Record(msgspec.Struct, omit_defaults=True, gc=False, tag_field="record", tag=str.lower):
    pass


class Metadata(_Record):
    """Facts about the whole dump. A later record replaces the keys that it repeats."""

    values: dict[str, Any]


class Begin(_Record):
    """Written before the kernel starts: the inputs, and the description of declared outputs."""

    op: Offset
    type: str
    name: str
    tensors: list[TensorRecord]
    time: Int64 | None = None
    step: Int64 = 0
    parent: Offset | None = None
    task: Task | None = None
    aging: bool = True
    thread: int | None = None
    call_site: CallSite | None = None
    arguments: dict[str, Any] | None = None
    additional_info: dict[str, str] | None = None
    device_infos: tuple[DeviceInfo, ...] = ()
    rank: Offset | None = None
    module: str = ""
    precision: str = ""
    context: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()


class End(_Record):
    """Written when the kernel returns or raises: outputs, workspaces and changed inputs."""

    op: Offset
    tensors: list[TensorRecord]
    time: Int64 | None = None
    status: Status = Status.OK
    exception: ExceptionInfo | None = None
    device_infos: tuple[DeviceInfo, ...] = ()
    notes: tuple[str, ...] = ()
    unstored: tuple[str, ...] = ()


class Report(End):
    """A device exception, which may come before or long after the operator's `End`."""


Record = Metadata | Begin | End | Report

_ENCODER = msgspec.json.Encoder()
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


# msgspec refuses lone surrogates, which file names and exception texts do contain. The standard
# library escapes them, at several times the cost, so only such records go through it.
def encode(record: Record) -> bytes:
    try:
        return _ENCODER.encode(record)
    except UnicodeEncodeError:
        plain = json.loads(json.dumps(msgspec.to_builtins(record)), parse_constant=lambda _: None)
        return json.dumps(plain).encode()


def decode(body: bytes) -> Record:
    try:
        try:
            return _DECODER.decode(body)
        except msgspec.DecodeError:
            record: Record = msgspec.convert(json.loads(body), Record)
            return record
    except Exception as error:  # a record's own checks raise too, and so does deep nesting
        raise DamageError(f"it is not a valid record ({error})") from error
