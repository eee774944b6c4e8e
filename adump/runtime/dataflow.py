"""Linking each recorded input to the recorded result that it came from.

A graph's recorded edges give the link, and so do places. Otherwise it is the newest earlier result
with that digest.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from adump.model.dtypes import Array
from adump.model.dump import Dump, Use
from adump.model.errors import DamageError
from adump.model.flow import ProducersByProcess, Trace, results_of
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Link:
    sources: tuple[Use, ...]  # the oldest first; several if the input was written in pieces
    doubt: str = ""
    places: tuple[Use, ...] = ()  # for each source, the result that says where in memory it went


def context(op: Operator, key: str, kind: type[T], default: T) -> T:
    """A value from an operator's context, or `default` if it is missing or of another type."""
    value = op.context.get(key)
    return value if isinstance(value, kind) else default


def run_of(op: Operator) -> tuple[int | None, int] | None:
    """Which run of a graph the operator is a node of."""
    run = context(op, "run", int, -1)
    return (op.rank, run) if run >= 0 and "graph" in op.context else None


class DataFlow:
    """Links inputs to their sources. Add the operators in order."""

    def __init__(self, dump: Dump, running: Container[int]) -> None:
        self.links: dict[int, dict[int, Link]] = {}  # by operator, then by input slot
        self.last_reader: dict[Use, int] = {}
        self._running = running
        self._processes = ProducersByProcess(dump)
        self._content: dict[Use, Any] = {}
        self._made_inside: dict[Use, Use] = {}  # results that only pass an inner one on
        self._outside: set[Any] = set()
        self._nodes: dict[Any, int] = {}
        self._runs: dict[int, Any] = {}

    def add(self, op: Operator, read: bool) -> None:
        """Enter an operator's results and, if it will `read` them, link its inputs."""
        producers = self._processes.around(op)
        producers.enter(op.index, op.parent)
        run = run_of(op)
        if not op.traits.computes and not run and op.index not in self._running:
            return  # a view: its readers are linked to the producer of its base
        edges = {
            edge[0]: Use(self._nodes.get((run, edge[1]), -1), TensorType.OUTPUT, edge[2])
            for edge in context(op, "edges", list, [])
            if isinstance(edge, list) and list(map(type, edge)) == [int, str, int]
        }
        for slot, tensor in enumerate(op.inputs if read else ()):
            trace = Trace.of(tensor, _content(op, tensor))
            if trace.content and (link := self._link(op, trace, edges.get(slot))):
                self.links.setdefault(op.index, {})[slot] = link
                self.last_reader.update(dict.fromkeys(link.sources, op.index))
            elif trace.content not in producers.writes:
                self._outside.add(trace.content)
            producers.add_read(trace, op.index)
        if run:
            self._nodes[run, op.name] = op.index
        if within := run or self._runs.get(producers.parents.get(op.index, -1)):
            self._runs[op.index] = within
        for written, tensor in results_of(op):
            self._enter(op, written, Trace.of(tensor, _content(op, tensor)))

    def _enter(self, op: Operator, written: Use, trace: Trace) -> None:
        producers = self._processes.around(op)
        producers.add(written, trace)
        if not trace.content:
            return
        self._content[written], writers = trace.content, producers.writes[trace.content]
        if len(writers) > 1 and producers.is_inside(written.op, writers[-2].op):
            self._made_inside[writers[-2]] = written
        # Only the newest two of a run can matter, and a search has to step over them.
        run = self._runs.get(written.op)
        if len(writers) > 2 and all(self._is_output_of(run, writer) for writer in writers[-3:]):
            del writers[-3]

    def _is_output_of(self, run: Any, written: Use) -> bool:
        return bool(run) and self._runs.get(written.op) == run and written.type is TensorType.OUTPUT

    def _link(self, op: Operator, trace: Trace, edge: Use | None) -> Link | None:
        if edge and self._content.get(edge) == trace.content:
            return Link((self._maker(edge),))
        if trace.place:
            found = self._processes.around(op).sources(trace, op.index)
            if found.view and found.view.op in self._running:
                return Link((found.view,))
            if found.exact and not found.copy_of:
                pieces = found.writers[::-1]
                return Link(tuple(map(self._maker, pieces)), places=pieces) if pieces else None
        return self._guess(op, trace.content)

    def _maker(self, result: Use) -> Use:
        """The result itself, or if its operator will not run, the inner one that it passed on."""
        while result.op not in self._running and result in self._made_inside:
            result = self._made_inside[result]
        return result

    def _guess(self, op: Operator, content: Any) -> Link | None:
        producers = self._processes.around(op)
        run, found = run_of(op), list[Use]()
        for writer in producers.of(content, op.index):
            # Within a graph run only an edge links two nodes, even if their bytes are equal.
            sibling = self._is_output_of(run, writer)
            passed_on = found and producers.is_inside(found[0].op, writer.op)
            if not (sibling or passed_on):
                found.append(writer)
            if len(found) == 2:
                break
        if not found:
            return None
        rival = f"op {found[1].op}'s result" if found[1:] else "an earlier input from outside"
        doubted = found[1:] or content in self._outside
        return Link((found[0],), f"{rival} had the same bytes" if doubted else "")


def _content(op: Operator, tensor: Tensor) -> Any:
    try:
        digest = tensor.content_digest() if tensor.size else ""
    except DamageError:
        return ""
    return (op.rank, tensor.dtype_name, digest) if digest else ""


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
