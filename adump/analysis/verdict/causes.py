"""Why an operator got its verdict. Code reads a cause's fields; its text is only ever shown."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct


class Origin(NamedTuple):
    """The operator at which a difference began."""

    op: int
    remark: str = ""  # such as its verdict
    expected: bool = False  # it is an operator of the expected run, which the actual one lacks

    def __str__(self) -> str:
        op = f"expected op {self.op}" if self.expected else f"op {self.op}"
        return f"{op} ({self.remark})" if self.remark else op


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


class OtherRandomNumbers(Cause, frozen=True):
    def __str__(self) -> str:
        return (
            "it draws random numbers, which two runs share only if they are seeded alike and use "
            "one kind of device; do that, or turn the randomness off, as eval() does for dropout"
        )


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


class ChangedParameter(Cause, frozen=True):
    name: str
    how: str  # such as "is transposed"

    def __str__(self) -> str:
        return f"{self.name} {self.how}"


class LogicDiffers(Cause, frozen=True):
    """A region gives other values than its counterpart. Each side's operators are listed."""

    actual: str
    expected: str
    error: float
    by_growth: bool  # the region could not be evaluated, so the recorded values were compared
    positions: tuple[tuple[int, ...], ...] = (
        (),
        (),
    )  # of each side's operators, in its rank's dump

    def __str__(self) -> str:
        size = f"by {self.error:.2g}" if self.error < math.inf else "without bound"
        how = f"from equal inputs, in float64, the results differ {size}"
        if self.by_growth:
            how = f"the results differ {size}, more than the inputs' differences explain"
        if self.actual == self.expected:
            does = f"both runs do {self.actual}, but on other operands" if self.actual else ""
            does = does or "this run passes on another tensor, or another order of its elements"
        else:
            does = f"this run does {self.actual or 'nothing'}"
            does += f" where the expected one does {self.expected or 'nothing'}"
        return f"other logic: {does}; {how}"


class GradientDiffers(LogicDiffers, frozen=True):
    """A parameter's gradient, where the way that it is gathered differs, and not a module."""

    name: str = ""
    split: bool = False  # the runs split their batches in other ways

    def __str__(self) -> str:
        if self.split:
            return (
                f"{self.name} differs by {self.error:.2g}, in float64; the runs split their "
                "batches in other ways, so no earlier tensor can be compared: see how the losses "
                "are weighted, or compare runs with one split"
            )
        if self.actual == self.expected == "":
            return f"{self.name} has the right terms, but not their sum: see where it is cleared"
        return f"{self.name} has {super().__str__()}"


class NotEvaluated(Cause, frozen=True):
    why: str

    def __str__(self) -> str:
        return f"not evaluated ({self.why}), so its region was judged by the growth of its error"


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
