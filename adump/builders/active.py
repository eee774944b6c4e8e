"""The captures that are open. Programs that never capture import this too, so it stays light."""

from contextvars import ContextVar
from typing import Any

# The open recorders of the whole process, so that threads record without being told to.
OPEN: list[Any] = []
# A thread that opened a capture of its own records into that one.
OWN: ContextVar[Any] = ContextVar("adump.recorder", default=None)
# The type of the graph node that is running. A kernel of that type does not record itself again.
COVERED: ContextVar[str | None] = ContextVar("adump.covered", default=None)
