"""Which recorded result each recorded input was.

A graph's recorded edges say so. Elsewhere an input is the newest earlier result with its digest.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from adump.model.dtypes import Array
from adump.model.errors import DamageError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor

T = TypeVar("T")


class Written(NamedTuple):
    """An output, or an input that its kernel changed."""

    op: int
    type: TensorType
    slot: int


@dataclass(frozen=True, slots=True)
class Link:
    source: Written
    doubt: str = ""


def context(op: Operator, key: str, kind: type[T], default: T) -> T:
    """A value of an operator's context, which a dump may have filled with anything."""
    value = op.context.get(key)
    return value if isinstance(value, kind) else default


def run_of(op: Operator) -> tuple[int | None, int] | None:
    """Which run of a graph the operator is a node of."""
    run = context(op, "run", int, -1)
    return (op.rank, run) if run >= 0 and "graph" in op.context else None


def results_of(op: Operator) -> list[tuple[Written, Tensor]]:
    outputs = [(Written(op.index, TensorType.OUTPUT, n), t) for n, t in enumerate(op.outputs)]
    changed = [(n, t.after) for n, t in enumerate(op.inputs) if t.after is not None]
    return [(Written(op.index, TensorType.INPUT, n), t) for n, t in changed] + outputs


class DataFlow:
    """Fed the operators in order, it links each one's inputs to their sources."""

    def __init__(self, running: Container[int]) -> None:
        self.links: dict[int, dict[int, Link]] = {}  # by operator, then by input slot
        self.last_reader: dict[Written, int] = {}
        self._running = running
        self._writers: dict[Any, list[Written]] = defaultdict(list)
        self._content: dict[Written, Any] = {}
        self._made_inside: dict[Written, Written] = {}  # results that only pass an inner one on
        self._outside: set[Any] = set()
        self._nodes: dict[Any, int] = {}
        self._runs: dict[int, Any] = {}
        self._parents: dict[int, int] = {}

    def add(self, op: Operator, read: bool) -> None:
        """Enter an operator's results and, if it will `read` them, link its inputs."""
        if op.parent is not None and op.parent < op.index:
            self._parents[op.index] = op.parent
        run = run_of(op)
        if op.context.get("computes") is False and not run and op.index not in self._running:
            return  # a view: what it shows flows past it
        edges = {
            edge[0]: Written(self._nodes.get((run, edge[1]), -1), TensorType.OUTPUT, edge[2])
            for edge in context(op, "edges", list, [])
            if isinstance(edge, list) and list(map(type, edge)) == [int, str, int]
        }
        for slot, tensor in enumerate(op.inputs if read else ()):
            content = _content(op, tensor)
            if content and (link := self._link(op, content, edges.get(slot))):
                self.links.setdefault(op.index, {})[slot] = link
                self.last_reader[link.source] = op.index
            elif content not in self._writers:
                self._outside.add(content)
        if run:
            self._nodes[run, op.name] = op.index
        if within := run or self._runs.get(self._parents.get(op.index, -1)):
            self._runs[op.index] = within
        for written, tensor in results_of(op):
            if content := _content(op, tensor):
                self._content[written] = content
                self._enter(written, self._writers[content])

    def _enter(self, written: Written, writers: list[Written]) -> None:
        if writers and self._inside(written.op, writers[-1].op):
            self._made_inside[writers[-1]] = written
        writers.append(written)
        # Only the newest two of a run can matter, and a search has to step over them.
        run = self._runs.get(written.op)
        if len(writers) > 2 and all(self._is_output_of(run, writer) for writer in writers[-3:]):
            del writers[-3]

    def _is_output_of(self, run: Any, written: Written) -> bool:
        return bool(run) and self._runs.get(written.op) == run and written.type is TensorType.OUTPUT

    def _link(self, op: Operator, content: Any, edge: Written | None) -> Link | None:
        if edge and self._content.get(edge) == content:
            while edge.op not in self._running and edge in self._made_inside:
                edge = self._made_inside[edge]
            return Link(edge)
        run, found = run_of(op), list[Written]()
        for writer in reversed(self._writers.get(content, ())):
            # Within a run, what no edge brings is not another node's output, however equal.
            sibling = self._is_output_of(run, writer)
            passed_on = found and self._inside(found[0].op, writer.op)
            if not (sibling or passed_on or self._inside(op.index, writer.op)):
                found.append(writer)
            if len(found) == 2:
                break
        if not found:
            return None
        rival = f"op {found[1].op}'s result" if found[1:] else "an earlier input from outside"
        doubted = found[1:] or content in self._outside
        return Link(found[0], f"{rival} had the same bytes" if doubted else "")

    def _inside(self, inner: int, outer: int) -> bool:
        while inner > outer and inner in self._parents:
            if (inner := self._parents[inner]) == outer:
                return True
        return False


def _content(op: Operator, tensor: Tensor) -> Any:
    try:
        digest = tensor.content_digest() if tensor.size else ""
    except DamageError:
        return None
    return (op.rank, tensor.dtype_name, digest) if digest else None


def carried(new: Array, made: Tensor, read: Tensor) -> Array | None:
    """`new`, which replaces the result `made`, as the input `read` viewed that result: it may have
    been reshaped or transposed on the way. None if it cannot be viewed so."""
    if (made.shape, made.order, made.layout) == (read.shape, read.order, read.layout):
        return new
    packed = read.packed_shape
    if made.layout or read.layout or new.shape != made.shape or new.size != np.prod(packed):
        return None
    stored = new.transpose(made.order).reshape([packed[axis] for axis in read.order])
    return np.broadcast_to(stored.transpose(np.argsort(read.order)), read.shape)
