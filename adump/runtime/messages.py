"""What streams into a graph."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from adump.model.errors import invalid
from adump.model.validation import integer, text

EOS = 1  # the end of the stream
SEG = 2  # the end of a segment

INT64_MAX = 2**63 - 1


@dataclass(frozen=True, slots=True, eq=False)
class Message:
    """One item for a graph's input, which `input` names if several are streamed.

    `start` and `end` are in milliseconds. Without an `id`, an input's messages count from 0.
    """

    data: Any = None
    start: int = 0
    end: int = 0
    flags: int = 0
    _: KW_ONLY
    id: int | None = None
    input: str | None = None

    def __post_init__(self) -> None:
        for name in ("start", "end") if self.id is None else ("start", "end", "id"):
            number = integer(f"a message's {name}", getattr(self, name), 0, INT64_MAX)
            object.__setattr__(self, name, number)
        if self.flags not in (0, EOS, SEG, EOS | SEG) or isinstance(self.flags, bool | float):
            raise invalid("a message's flags", self.flags, "0, EOS, SEG or EOS | SEG")
        if self.input is not None:
            text("a message's input", self.input)
