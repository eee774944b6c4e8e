"""The captures that are open. Programs that never capture import this too, so it imports little."""

from contextvars import ContextVar
from typing import Any

# All open recorders. A thread without a capture of its own records into the newest.
OPEN: list[Any] = []
# A thread that opened a capture of its own records into that one.
OWN: ContextVar[Any] = ContextVar("adump.recorder", default=None)
# The type of the graph node that is running. A kernel of that type does not record itself again.
COVERED: ContextVar[str | None] = ContextVar("adump.covered", default=None)
