"""Describing a graph."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from adump.model.errors import invalid
from adump.model.validation import as_list, integer, text, uint32
from adump.runtime import nodes
from adump.runtime.batching import Batching
from adump.runtime.messages import INT64_MAX
from adump.runtime.nodes import WATCHER, Extra, Node

_MOST_OUTPUTS = 1 << 16
_REQUESTS: dict[Any, str] = {
    **{key: extra.name.lower() for extra in Extra for key in (extra, extra.name.lower())},
    WATCHER: WATCHER,
}


class Graph:
    """Inputs and nodes, joined by name. Each method returns the name that it was given.

    With `outputs`, a result holds only those values, and the others are freed once they are read.
    """

    def __init__(self, name: str = "graph", *, outputs: str | Iterable[str] | None = None) -> None:
        self.name = text("the graph's name", name)
        self.outputs = None if outputs is None else _names("outputs", outputs)
        self.inputs: dict[str, Batching | None] = {}
        self.nodes: dict[str, Node] = {}

    def input(self, name: str, batch: Batching | None = None) -> str:
        """Declare an input, and how its messages are batched when they stream in."""
        self._check_new(name)
        if not isinstance(batch, Batching | None):
            raise invalid(f"the batch of input {name!r}", batch, "one CountBatch or one TimeBatch")
        self.inputs[name] = batch
        return name

    def add(
        self,
        name: str,
        kernel: Callable[..., Any],
        inputs: str | Iterable[str] = (),
        *,
        priority: int | None = None,
        stream: int = 0,
        type: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        after: str | Iterable[str] = (),
        outputs: int = 1,
        workspace: int | Callable[..., int] | None = None,
        requests: str | Iterable[str | int] = (),
        batched: bool | None = None,
    ) -> str:
        """Add a node that runs `kernel(*inputs, **attrs)`. docs/runtime.md explains the options."""
        self._check_new(name)
        if not callable(kernel):
            raise invalid(f"the kernel of {name!r}", kernel, "callable")
        if priority is not None:
            priority = integer("priority", priority, -INT64_MAX - 1, INT64_MAX)
        if workspace is not None and not callable(workspace):
            workspace = integer("workspace", workspace, 0, INT64_MAX)
        if batched is not None and not isinstance(batched, bool):
            raise invalid("batched", batched, "True, False or None")
        requested = () if requests == () else _requests(requests)
        self.nodes[name] = Node(
            name=name,
            kernel=kernel,
            inputs=_names("inputs", inputs),
            priority=priority,
            stream=uint32("stream", stream),
            type=None if type is None else text("type", type),
            attrs={} if attrs is None else _attrs(attrs, requested, workspace is not None),
            after=_names("after", after),
            outputs=integer("outputs", outputs, 1, _MOST_OUTPUTS),
            workspace=workspace,
            requests=requested,
            batched=batched,
        )
        return name

    def switch(
        self,
        name: str,
        selector: str,
        branches: Iterable[str | Iterable[str]],
        *,
        priority: int | None = None,
        stream: int = 0,
    ) -> str:
        """Add a node that lets only one branch run. Each branch names the nodes that begin it."""
        several = isinstance(branches, Iterable) and not isinstance(branches, str)
        heads = tuple(_names("a branch", branch) for branch in branches) if several else ()
        if len(heads) < 2:
            raise invalid("branches", branches, "a list of two or more, of which some may be empty")
        self.add(
            name,
            nodes.switch,
            text("selector", selector),
            priority=priority,
            stream=stream,
            type=nodes.SWITCH,
            attrs={"branches": len(heads)},
        )
        self.nodes[name] = self.nodes[name]._replace(branches=heads)
        return name

    def merge(
        self, name: str, inputs: Iterable[str], *, priority: int | None = None, stream: int = 0
    ) -> str:
        """Add a node that passes on whichever of its inputs is there first."""
        if not (sources := _names("inputs", inputs)):
            raise invalid("inputs", inputs, "at least one name")
        return self.add(
            name, nodes.merge, sources, priority=priority, stream=stream, type=nodes.MERGE
        )

    def _check_new(self, name: str) -> None:
        if not text("the name", name) or name in self.nodes or name in self.inputs:
            raise invalid("the name", name, f"new to graph {self.name!r}, and not empty")

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.inputs)} inputs, {len(self.nodes):,} nodes>"


def _names(field: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    try:
        if not isinstance(names, dict | set):  # whose order or values would be lost unnoticed
            found = tuple(names)
            "".join(found)  # raises TypeError unless all are strings
            return found
    except TypeError:
        pass
    raise invalid(field, names, "a name or a list of names")


def _requests(requests: Any) -> tuple[str, ...]:
    found = as_list(requests)
    for request in found:
        if not isinstance(request, str | int) or request not in _REQUESTS:
            names = ", ".join(dict.fromkeys(_REQUESTS.values()))
            raise invalid("a request", request, f"an extra from -1 to -4, or one of {names}")
    return tuple(_REQUESTS[request] for request in found)


def _attrs(attrs: Any, requested: tuple[str, ...], has_workspace: bool) -> dict[str, Any]:
    if not isinstance(attrs, Mapping):
        raise invalid("attrs", attrs, "a mapping from names to values")
    for key in attrs:
        if text("an attribute's name", key) in requested or (has_workspace and key == "workspace"):
            raise invalid(
                "an attribute's name", key, "none that the node also asks the executor for"
            )
    return dict(attrs)
