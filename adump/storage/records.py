"""The log's records, as they are on disk. Decoding checks every field's type."""

import json
import math
from typing import Annotated, Any, Literal, cast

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
    Place,
    Statistics,
    Status,
    Task,
    TensorType,
)
from adump.model.structure import StepKind

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Dims = Annotated[tuple[Offset, ...], msgspec.Meta(max_length=MAX_RANK)]
Figure = float | Literal["nan", "inf", "-inf"]  # JSON has no such numbers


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
    place: Place | None = None
    variable: str = ""
    surroundings: "TensorRecord | None" = None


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
    train_step: Offset | None = None  # only where no `Progress` record says it
    token: Offset | None = None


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
    """What is learnt of an operator apart from its `End`, such as a device exception."""


class Marker(_Record, kw_only=True):
    """A record that stands between operators, and that takes no operator's index."""

    op: Offset = 0  # how many operators began before it
    tensors: list[TensorRecord] = []


class Call(Marker):
    """A module's call begins. It has the tensors that go in."""

    id: Offset
    path: str
    type: str
    parent: Offset | None = None  # the ids of other calls
    backward: bool = False
    forward: Offset | None = None
    thread: int | None = None


class Return(Marker):
    """A module's call ends. It has the results, and inputs that were not known at its start."""

    id: Offset
    status: Status = Status.OK


class Progress(Marker):
    """A training step or a generated token. A later record with its id replaces it."""

    id: Offset
    kind: StepKind
    number: Offset
    start: Offset
    stop: Offset | None = None  # None until it ends
    loss: Figure | None = None
    grad_norm: Figure | None = None
    ids: tuple[Int64, ...] = ()
    thread: int | None = None
    sharded: bool = False

    @staticmethod
    def figure(value: float | None) -> Figure | None:
        return value if value is None or math.isfinite(value) else cast(Figure, str(value))


class Variables(Marker):
    """Names for memory that earlier records have without them."""

    names: list[tuple[Offset, Offset, Offset, str]]  # a buffer, a range of its bytes, the name


Record = Metadata | Begin | End | Report | Call | Return | Progress | Variables

_ENCODER = msgspec.json.Encoder()
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


# msgspec refuses lone surrogates, which file names and exception texts do contain. The standard
# library escapes them, at several times the cost, so only such records go through it.
def encode(record: Record | Marker) -> bytes:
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
