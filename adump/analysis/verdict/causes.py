"""Why an operator got its verdict. Code reads a cause's fields; its text is only ever shown."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct


class Origin(NamedTuple):
    """The operator at which a difference began."""

    op: int
    remark: str = ""  # such as its verdict

    def __str__(self) -> str:
        return f"op {self.op} ({self.remark})" if self.remark else f"op {self.op}"


class Cause(Struct, frozen=True, kw_only=True):
    origin: Origin | None = None


class Stated(Cause, frozen=True):
    """A cause with no details that code needs, such as an exception's message."""

    text: str

    def __str__(self) -> str:
        return self.text


class NoReference(Cause, frozen=True):
    def __str__(self) -> str:
        return "no reference"


class ChangedArguments(Cause, frozen=True):
    values: Mapping[str, tuple[str, str]]  # each one's actual and expected value, as text

    def __str__(self) -> str:
        changes = (f"{name} is {a}, expected {e}" for name, (a, e) in self.values.items())
        return "; ".join(f"changed argument: {change}" for change in changes)


class ChangedType(Cause, frozen=True):
    expected: str

    def __str__(self) -> str:
        return f"changed type: the expected operator is a {self.expected}"


class ChangedSourceData(Cause, frozen=True):
    input: str

    def __str__(self) -> str:
        return f"changed source data: no recorded operator produced {self.input}"


class OtherProducer(Cause, frozen=True):
    input: str
    producer: int

    def __str__(self) -> str:
        return f"{self.input} is from op {self.producer}, and another in the expected run"


class WrongInput(Cause, frozen=True):
    input: str

    def __str__(self) -> str:
        return f"the difference in {self.input} comes from {self.origin}"


class FaultInside(Cause, frozen=True):
    def __str__(self) -> str:
        return f"the difference comes from {self.origin}, which ran inside it"


class EarlierFault(Cause, frozen=True):
    other_rank: int | None

    def __str__(self) -> str:
        rank = "" if self.other_rank is None else f", on rank {self.other_rank}"
        return f"the difference comes from {self.origin}{rank}"
