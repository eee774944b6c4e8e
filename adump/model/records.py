"""The small records that describe operators and tensors, used by builders and readers alike.

The dump format stores these by their field names, so fields may be added but never renamed.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Annotated

import msgspec

from adump.model import codes
from adump.model.validation import uint32

NO_ID = 0xFFFFFFFF

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class TensorType(IntEnum):
    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2

    @property
    def word(self) -> str:
        return self.name.lower()


class AddressType(IntEnum):
    """How a kernel's argument points to its data. adump records this but reads no address."""

    TRADITIONAL = 0  # a slot that holds the data's address
    NOTILING = 1  # a slot that leads to a descriptor
    RAW = 2  # the data's address


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    UNFINISHED = "unfinished"


class ExceptionKind(StrEnum):
    AICORE = "AICORE"
    FFTS_PLUS = "FFTS_PLUS"


@dataclass(frozen=True, slots=True)
class Task:
    """The ids that identify one launch on a device."""

    device_id: int
    task_id: int
    stream_id: int
    context_id: int = NO_ID

    def __str__(self) -> str:
        ids = self.device_id, self.stream_id, self.task_id, self.context_id
        named = zip(("device", "stream", "task", "context"), ids, strict=True)
        return ", ".join(f"{word} {number}" for word, number in named if number != NO_ID)


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A named range of device memory; `data` is its content, where the host had a copy."""

    name: str
    address: int
    length: int
    data: bytes | None = None


@dataclass(frozen=True, slots=True)
class ExceptionInfo:
    """An exception that a device reported, one that Python raised, or both."""

    device_id: int = NO_ID
    task_id: int = NO_ID
    stream_id: int = NO_ID
    return_code: int = 0
    context_id: int = NO_ID
    thread_id: int = NO_ID
    type: str = ""
    message: str = ""
    traceback: str = ""

    def __post_init__(self) -> None:
        for id_ in ("device_id", "task_id", "stream_id", "return_code", "context_id", "thread_id"):
            object.__setattr__(self, id_, uint32(id_, getattr(self, id_)))

    @property
    def kind(self) -> ExceptionKind:
        return ExceptionKind.AICORE if self.context_id == NO_ID else ExceptionKind.FFTS_PLUS

    @property
    def task(self) -> Task:
        return Task(self.device_id, self.task_id, self.stream_id, self.context_id)

    @property
    def meaning(self) -> str:
        """The return code in words."""
        return codes.meaning(self.return_code)

    def __str__(self) -> str:
        code = f"{self.meaning} ({self.return_code})" if self.return_code else ""
        return ": ".join(filter(None, (self.type, code, self.message))) or "device exception"


@dataclass(frozen=True, slots=True)
class CallSite:
    file: str
    line: int
    function: str = ""
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" in {self.function}" if self.function else "")


@dataclass(frozen=True, slots=True)
class Layout:
    """A device layout such as NC1HWC0, and the logical tensor that it holds.

    `axes` orders the logical axes, such as "NCHW"; left empty, it is inferred from the shapes.
    """

    format: str
    shape: tuple[int, ...]
    axes: str = ""
    groups: int = 1


class Place(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a tensor lay in the program's memory. A call's tensors of one `buffer` share memory.

    Where capture follows all writes, `version` counts those that the buffer has had, and the
    buffer's number holds for the whole run. The tensor with `written` set made that version.
    """

    buffer: Offset
    offset: Offset = 0  # of its first element, in bytes
    version: Offset | None = None
    written: bool = False


@dataclass(frozen=True, slots=True)
class Batch:
    """Which message made each row of a tensor along `axis`. Any further rows are padding."""

    messages: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True, slots=True)
class Statistics:
    """Summary statistics of a tensor. Each is None if unknown.

    adump takes min, max, mean and the L2 norm over the finite elements, by modulus if complex.
    """

    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    norm: float | None = None
    nan: int | None = None
    posinf: int | None = None
    neginf: int | None = None
    zeros: int | None = None

    @property
    def infinite(self) -> int:
        return (self.posinf or 0) + (self.neginf or 0)

    @property
    def nonfinite(self) -> int:
        return (self.nan or 0) + self.infinite
