"""Linking each recorded input to the recorded result that it came from.

A graph's recorded edges give the link. Otherwise it is the newest earlier result with that digest.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from adump.model.dtypes import Array
from adump.model.dump import Use
from adump.model.errors import DamageError
from adump.model.flow import Producers
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Link:
    source: Use
    doubt: str = ""


def context(op: Operator, key: str, kind: type[T], default: T) -> T:
    """A value from an operator's context, or `default` if it is missing or of another type."""
    value = op.context.get(key)
    return value if isinstance(value, kind) else default


def run_of(op: Operator) -> tuple[int | None, int] | None:
    """Which run of a graph the operator is a node of."""
    run = context(op, "run", int, -1)
    return (op.rank, run) if run >= 0 and "graph" in op.context else None


def results_of(op: Operator) -> list[tuple[Use, Tensor]]:
    tensors = (*op.changed_inputs, *op.outputs)
    return [(Use(op.index, tensor.type, tensor.index), tensor) for tensor in tensors]


class DataFlow:
    """Links inputs to their sources. Add the operators in order."""

    def __init__(self, running: Container[int]) -> None:
        self.links: dict[int, dict[int, Link]] = {}  # by operator, then by input slot
        self.last_reader: dict[Use, int] = {}
        self._running = running
        self._producers = Producers()
        self._content: dict[Use, Any] = {}
        self._made_inside: dict[Use, Use] = {}  # results that only pass an inner one on
        self._outside: set[Any] = set()
        self._nodes: dict[Any, int] = {}
        self._runs: dict[int, Any] = {}

    def add(self, op: Operator, read: bool) -> None:
        """Enter an operator's results and, if it will `read` them, link its inputs."""
        self._producers.enter(op.index, op.parent)
        run = run_of(op)
        if not op.traits.computes and not run and op.index not in self._running:
            return  # a view: its readers are linked to the producer of its base
        edges = {
            edge[0]: Use(self._nodes.get((run, edge[1]), -1), TensorType.OUTPUT, edge[2])
            for edge in context(op, "edges", list, [])
            if isinstance(edge, list) and list(map(type, edge)) == [int, str, int]
        }
        for slot, tensor in enumerate(op.inputs if read else ()):
            content = _content(op, tensor)
            if content and (link := self._link(op, content, edges.get(slot))):
                self.links.setdefault(op.index, {})[slot] = link
                self.last_reader[link.source] = op.index
            elif content not in self._producers.writes:
                self._outside.add(content)
        if run:
            self._nodes[run, op.name] = op.index
        if within := run or self._runs.get(self._producers.parents.get(op.index, -1)):
            self._runs[op.index] = within
        for written, tensor in results_of(op):
            if content := _content(op, tensor):
                self._content[written] = content
                self._enter(written, self._producers.writes[content])

    def _enter(self, written: Use, writers: list[Use]) -> None:
        if writers and self._producers.is_inside(written.op, writers[-1].op):
            self._made_inside[writers[-1]] = written
        writers.append(written)
        # Only the newest two of a run can matter, and a search has to step over them.
        run = self._runs.get(written.op)
        if len(writers) > 2 and all(self._is_output_of(run, writer) for writer in writers[-3:]):
            del writers[-3]

    def _is_output_of(self, run: Any, written: Use) -> bool:
        return bool(run) and self._runs.get(written.op) == run and written.type is TensorType.OUTPUT

    def _link(self, op: Operator, content: Any, edge: Use | None) -> Link | None:
        if edge and self._content.get(edge) == content:
            while edge.op not in self._running and edge in self._made_inside:
                edge = self._made_inside[edge]
            return Link(edge)
        run, found = run_of(op), list[Use]()
        for writer in self._producers.of(content, op.index):
            # Within a graph run only an edge links two nodes, even if their bytes are equal.
            sibling = self._is_output_of(run, writer)
            passed_on = found and self._producers.is_inside(found[0].op, writer.op)
            if not (sibling or passed_on):
                found.append(writer)
            if len(found) == 2:
                break
        if not found:
            return None
        rival = f"op {found[1].op}'s result" if found[1:] else "an earlier input from outside"
        doubted = found[1:] or content in self._outside
        return Link(found[0], f"{rival} had the same bytes" if doubted else "")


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
