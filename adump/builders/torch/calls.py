"""A call of a module while it is being followed, and the tensors that cross its boundary."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.utils import checkpoint

from adump.model import adapters
from adump.model.info import TensorInfo
from adump.model.records import CallSite

MODULE_TYPE = "Module"

# Where a gradient goes: an autograd node's number and one of its slots, or the `id` of a leaf.
Edge = tuple[int, int] | int


@dataclass(eq=False, slots=True)
class LiveCall:
    """It keeps no tensor alive. The autograd graph keeps it alive until its backward pass."""

    id: int
    path: str
    type: str
    parent: "LiveCall | None"
    forward: "LiveCall | None" = None  # of a backward call
    thread: int = field(default_factory=threading.get_ident)
    site: CallSite | None = None
    recorded: bool = False
    ended: bool = False
    nodes: range = range(0)  # the numbers of the autograd nodes that it made
    inputs: dict[Edge, str] = field(default_factory=dict)  # those that get gradients, by name
    outputs: dict[Edge, str] = field(default_factory=dict)
    state: Any = None  # the writer's own

    @property
    def name(self) -> str:
        return f"{self.path}/backward" if self.forward else self.path


class CallWriter(Protocol):
    """Puts module calls in the dump: as markers around their operators, or as operators."""

    def wants(self, name: str) -> bool: ...

    def forward(
        self, call: LiveCall, module: Any, given: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Record `run()`, and return its result."""

    def backward_began(self, call: LiveCall, gradients: Sequence[TensorInfo]) -> None: ...

    def backward_ended(
        self, call: LiveCall, gradients: Sequence[TensorInfo], error: BaseException | None
    ) -> None: ...


class CallStack:
    """The calls, forward and backward, that each thread is inside."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._thread = threading.local()

    def push(self, path: str, kind: str, forward: LiveCall | None = None) -> LiveCall:
        """Begin a call. Setting its `ended` takes it off the stack, from any thread."""
        parent: LiveCall | None = getattr(self._thread, "call", None)
        while parent and parent.ended:
            parent = parent.parent
        call = LiveCall(next(self._ids), path, kind, parent, forward)
        self._thread.call = call
        return call

    def unwind(self, call: LiveCall | None) -> None:
        """Make `call` the innermost again, whatever an exception has left above it."""
        self._thread.call = call

    @property
    def top(self) -> LiveCall | None:
        return getattr(self._thread, "call", None)


def tensors_in(named: Iterable[tuple[str, Any]]) -> list[tuple[str, torch.Tensor]]:
    """The tensors in some named values, also inside their lists, mappings and dataclasses."""
    found = []
    for name, value in named:
        if isinstance(value, torch.Tensor):
            found.append((name, value))
        elif value is not None:
            parts = adapters.named_parts(value, name)
            found += [part for part in parts if isinstance(part[1], torch.Tensor)]
    return found


def failure(error: BaseException | None) -> BaseException | None:
    """None for the exception by which a checkpoint stops once it has recomputed enough."""
    return None if isinstance(error, checkpoint._StopRecomputationError) else error
