"""Which capture is in force. This module is light, for `@record` is imported by programs that
never capture."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adump.builders.recorder import Recorder

# Process-wide, so that threads record without being told to.
OPEN: "list[Recorder]" = []
# A thread that opened a capture of its own records into that one.
OWN: "ContextVar[Recorder | None]" = ContextVar("adump.recorder", default=None)
# The type of the graph node that is running. A kernel of that type does not record itself again.
COVERED: ContextVar[str | None] = ContextVar("adump.covered", default=None)


def current() -> "Recorder | None":
    """The innermost open capture, or None."""
    if (own := OWN.get()) in OPEN:
        return own
    return next(reversed(OPEN), None)


def step(number: int | None = None) -> None:
    """Go on to the next step of the open capture, or to step `number`."""
    if recorder := current():
        recorder.step(number)
