"""The description of an operator that is about to be recorded, with its live tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self

import msgspec

from adump.model.location import Spot
from adump.model.records import AddressType, Batch, CallSite, DeviceInfo, Layout, Task, TensorType


class _Struct(msgspec.Struct, frozen=True, eq=False):
    """A record built for every launch. A frozen dataclass takes ten times as long to build."""

    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


class Keep(Enum):
    """The most that a dump should hold of a tensor."""

    DATA = "data"
    STATISTICS = "statistics"  # and the digest
    DIGEST = "digest"
    SHAPE = "shape"


@dataclass(frozen=True, slots=True)
class TensorDetails:
    """Rarely used fields of a tensor, kept separate so that `TensorInfo` is quick to build."""

    axes: tuple[str, ...] = ()
    layout: Layout | None = None
    batch: Batch | None = None
    attrs: Mapping[str, Any] | None = None
    keep: Keep = Keep.DATA
    device: str = ""
    note: str = ""


class TensorInfo(_Struct, frozen=True):
    """A live tensor. `args_offset` is the index of its 8-byte slot in the argument block."""

    tensor: Any
    type: TensorType
    name: str = ""
    address_type: AddressType = AddressType.TRADITIONAL
    args_offset: int = 0
    details: TensorDetails | None = None
    spot: Spot | None = None  # the recorder sets it


@dataclass(frozen=True, slots=True, eq=False)
class OperatorDetails:
    """Rarely used fields of an operator.

    `buffers` holds the live memory behind device infos, to be read again after an exception.
    `context` holds the operator's traits, which a diff reads, and what its launcher needs to run
    it again, such as a graph's edges or an ONNX node's opset.
    """

    precision: str = ""
    module: str = ""
    call_site: CallSite | None = None
    step: int | None = None
    buffers: Mapping[str, memoryview] | None = None
    context: Mapping[str, Any] | None = None
    notes: tuple[str, ...] = ()


class OperatorInfo(_Struct, frozen=True):
    """One launch. Among `arguments`, a `TensorRef` marks where a tensor stood in the call."""

    type: str
    name: str
    aging: bool
    task: Task | None
    tensors: tuple[TensorInfo, ...]
    device_infos: tuple[DeviceInfo, ...] = ()
    additional_info: Mapping[str, str] = {}
    arguments: Mapping[str, Any] = {}
    details: OperatorDetails | None = None


def call_info(
    op_type: str,
    name: str,
    tensors: Iterable[TensorInfo],
    arguments: Mapping[str, Any],
    details: OperatorDetails | None = None,
) -> OperatorInfo:
    """The `OperatorInfo` of a function call, which has no device task or device memory."""
    return OperatorInfo(op_type, name, True, None, tuple(tensors), (), {}, arguments, details)
