"""Watching an execution."""

from dataclasses import dataclass
from typing import Any

from adump.model.dtypes import Array
from adump.model.records import Status
from adump.runtime.nodes import Arguments, Node
from adump.runtime.results import Result


@dataclass(slots=True, eq=False)
class Call:
    """One run of one node. `outputs` holds None for each output until the kernel has returned."""

    node: Node
    sources: tuple[str, ...]  # the names of the inputs; a merge has only the one that it took
    inputs: list[Any]
    outputs: list[Any]
    extras: tuple[Any, ...]
    workspace: Array | None = None
    status: Status = Status.UNFINISHED
    error: BaseException | None = None
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def arguments(self) -> Arguments:
        workspace = [] if self.workspace is None else [self.workspace]
        return Arguments([*self.inputs, *self.outputs, *workspace, *self.extras])


class Subscriber:
    """Override any of these. Every start event is followed by its end event, even on errors."""

    def model_start(self, graph: str) -> None:
        """A run of the graph of this name begins."""

    def node_start(self, call: Call) -> None:
        """A kernel is about to be launched."""

    def node_end(self, call: Call) -> None:
        """The kernel is done: `call` has its status, and its outputs or its error."""

    def model_end(self, result: Result) -> None:
        """The run is over."""
