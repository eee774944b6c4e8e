"""Data flow: which operators wrote each tensor, and which ones read it.

Where capture recorded a tensor's place, the answer is exact, through views and in-place writes.
Elsewhere it is a guess: the newest earlier result with the same bytes.
"""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from adump.model.dump import Dump, Use
from adump.model.history import History, Write, covers
from adump.model.memory import Footprint
from adump.model.operator import Operator
from adump.model.records import Place, TensorType
from adump.model.tensor import Tensor

_MOST_CONSUMERS = 1000
_MOST_ALIKE = 64  # earlier results with one digest that are looked at, for a single operator


class Trace(NamedTuple):
    """What data flow needs to know of a tensor. It is small, and holds no file open."""

    content: Hashable  # its digest or a similar key; false if it has none
    place: Place | None = None  # these two only if capture followed its buffer through the run
    footprint: Footprint | None = None

    @classmethod
    def of(cls, tensor: Tensor, content: Hashable = None) -> "Trace":
        content = tensor.digest if content is None else content
        place = tensor.place
        if place and place.version is not None and (footprint := Footprint.of(tensor)):
            return cls(content, place, footprint)
        return cls(content)


class Sources(NamedTuple):
    """Where an input came from. Source data has no writers."""

    writers: tuple[Use, ...] = ()  # the newest first; several if it was written in pieces
    whole: bool = False  # no part of it is source data
    exact: bool = False  # not a guess from equal bytes, nor across a write that was not recorded
    view: Use | None = None  # the last operator to give out just these elements since that write
    # Where unrecorded code filled it: a result with the same bytes, which it may have copied.
    copy_of: Use | None = None

    @property
    def likely(self) -> tuple[Use, ...]:
        """The results that its values most likely came from."""
        return (self.copy_of,) if self.copy_of else self.writers


def results_of(op: Operator) -> list[tuple[Use, Tensor]]:
    """All that an operator left behind: the inputs that it changed, and then its outputs."""
    tensors = (*op.changed_inputs, *op.outputs)
    return [(Use(op.index, tensor.type, tensor.index), tensor) for tensor in tensors]


class Producers:
    """Finds where tensors came from. Add one rank's operators, as they begin or as they end."""

    def __init__(self) -> None:
        self.writes: dict[Hashable, list[Use]] = defaultdict(list)  # by content, in order
        self.parents: dict[int, int] = {}
        self._history = History()
        self._views: dict[tuple[int, Footprint], tuple[Use, int]] = {}
        self._first_read: dict[tuple[int, int | None], int] = {}  # by buffer and version

    def enter(self, op: int, parent: int | None) -> None:
        if parent is not None and parent < op:
            self.parents[op] = parent

    def add(self, use: Use, trace: Trace) -> None:
        """Add a result. An operator that returns what one inside it wrote is not its producer."""
        if trace.content:
            alike = self.writes[trace.content]
            if not (alike and self.is_inside(alike[-1].op, use.op)):
                bisect.insort(alike, use)
        if trace.place and trace.footprint:
            buffer, version = trace.place.buffer, trace.place.version or 0
            if trace.place.written:
                self._history.add(buffer, Write(version, trace.footprint, use, trace.content))
            else:
                self._views[buffer, trace.footprint] = use, version

    def add_read(self, trace: Trace, reader: int) -> None:
        """Add an input. Whatever it holds is no copy of a later result."""
        if trace.place:
            self._first_read.setdefault((trace.place.buffer, trace.place.version), reader)

    def add_operator(self, op: Operator) -> None:
        self.enter(op.index, op.parent)
        for tensor in op.inputs:
            if tensor.place and tensor.place.version is not None:
                self.add_read(Trace("", tensor.place), op.index)
        for use, tensor in results_of(op):
            self.add(use, Trace.of(tensor, tensor.digest if tensor.size else ""))

    def is_inside(self, inner: int, outer: int) -> bool:
        while inner > outer and inner in self.parents:
            if (inner := self.parents[inner]) == outer:
                return True
        return False

    def of(self, content: Hashable, reader: int) -> Iterator[Use]:
        """The results with this content that operator `reader` may have read, the newest first.

        Operators that enclose the reader are left out: they give their results after it has ended.
        """
        alike = self.writes.get(content, ())
        earlier = map(alike.__getitem__, reversed(range(bisect.bisect_left(alike, (reader,)))))
        return (use for use in earlier if not self.is_inside(reader, use.op))

    def sources(self, trace: Trace, reader: int) -> Sources:
        """Where an input of operator `reader` came from."""
        alike = next(self.of(trace.content, reader), None)
        if not (trace.place and trace.footprint):
            return Sources((alike,), whole=True) if alike else Sources()
        buffer, version = trace.place.buffer, trace.place.version or 0
        writes, whole = self._history.seen(buffer, version, trace.footprint)
        exact = not self._history.has_gap(buffer, writes[-1].version if whole else 0, version)
        if len(writes) == 1 and _changed_since(writes[0], trace):
            writes, exact = [], False
        writers = tuple(write.use for write in writes if write.use.op != reader)
        if len(writers) == 1 and alike and self.is_inside(alike.op, writers[0].op):
            writers = (alike,)
        view, seen_at = self._views.get((buffer, trace.footprint), (None, version))
        if view and (seen_at != version or view.op >= reader or self.is_inside(reader, view.op)):
            view = None
        copy_of = None
        if not (writers and exact):
            first_read = min(self._first_read.get((buffer, version), reader), reader)
            copy_of = next(self.of(trace.content, first_read), None)
            if copy_of == view or (copy_of and writers and copy_of.op <= writers[0].op):
                copy_of = None
        return Sources(writers, whole and bool(writers), exact, view, copy_of)


class ProducersByProcess:
    """A `Producers` for each process of a run, since each numbers its own buffers."""

    def __init__(self, dump: Dump) -> None:
        self._starts = [start for _, start in dump.placed_parts()]
        self._found: dict[tuple[int, int | None], Producers] = defaultdict(Producers)

    def around(self, op: Operator) -> Producers:
        return self._found[bisect.bisect_right(self._starts, op.index), op.rank]


def _changed_since(write: Write, read: Trace) -> bool:
    """Whether the digests show that code which capture cannot see has written these bytes."""
    differs = bool(write.content and read.content) and write.content != read.content
    return differs and write.footprint == read.footprint


@dataclass(frozen=True, slots=True)
class Flow:
    sources: list[Sources]  # for each input
    consumers: list[list[Use]]  # for each output

    @property
    def producers(self) -> list[Use | None]:
        """Each input's last writer, or what it seems a copy of; None for source data."""
        return [next(iter(found.likely), None) for found in self.sources]


def flow_of(dump: Dump, op: Operator) -> Flow:
    """One operator's place in the data flow, found without reading all the others."""
    return Flow(sources_of(dump, op), _consumers_of(dump, op))


def sources_of(dump: Dump, op: Operator) -> list[Sources]:
    """Where each of an operator's inputs came from."""
    traces = [Trace.of(tensor) for tensor in op.inputs]
    alike: dict[str, list[int]] = defaultdict(list)
    for use in _uses(dump, op, op.inputs):
        if use.written and use.op < op.index:
            alike[use.digest].append(use.op)
    earlier = {index for found in alike.values() for index in found[-_MOST_ALIKE:]}
    for trace in set(traces):
        earlier.update(_writers_back_from(dump, op, trace))
    producers = _around(dump, op)
    for index in sorted(earlier):
        if (other := dump.ops[index]).rank == op.rank:
            producers.add_operator(other)
    return [producers.sources(trace, op.index) for trace in traces]


def _uses(dump: Dump, op: Operator, tensors: tuple[Tensor, ...]) -> list[Use]:
    digests = {tensor.digest for tensor in tensors if tensor.digest and tensor.size}
    return dump.uses(digests, op.index) if digests else []


def _around(dump: Dump, op: Operator) -> Producers:
    """Producers that know only which operators enclose this one."""
    producers = Producers()
    while op.parent is not None:
        producers.enter(op.index, op.parent)
        op = dump.ops[op.parent]
    return producers


def _writers_back_from(dump: Dump, op: Operator, read: Trace) -> Iterator[int]:
    """The earlier operators that touch an input's buffer, back to one that wrote all of it."""
    if not (read.place and read.footprint):
        return
    sharing = [index for index in dump.sharing([read.place.buffer], op.index) if index < op.index]
    if not read.place.version:  # nothing wrote it, so only its first reader and its view matter
        yield from sharing[:1] + sharing[-_MOST_ALIKE:]
        return
    for index in reversed(sharing):
        yield index
        if (other := dump.ops[index]).rank == op.rank and any(
            version <= read.place.version for version in _overwrites(other, read)
        ):
            return


def _overwrites(op: Operator, trace: Trace) -> Iterator[int]:
    """The versions that an operator made by writing all the bytes of this tensor."""
    for _, tensor in results_of(op) if trace.place else ():
        _, place, footprint = Trace.of(tensor)
        if place and footprint and trace.place and trace.footprint:
            in_its_buffer = place.written and place.buffer == trace.place.buffer
            if in_its_buffer and covers(footprint, trace.footprint):
                yield place.version or 0


def _consumers_of(dump: Dump, op: Operator) -> list[list[Use]]:
    """The readers of each output, also through views, until it is overwritten."""
    outputs = [Trace.of(tensor) for tensor in op.outputs]
    consumers: list[list[Use]] = [[] for _ in outputs]
    buffers = {trace.place.buffer for trace in outputs if trace.place}
    later = {use.op for use in _uses(dump, op, op.outputs)}
    later.update(dump.sharing(buffers, op.index) if buffers else ())
    producers = _around(dump, op)
    producers.add_operator(op)
    # The results that stand for an output, with its position: itself, and those that pass it on.
    carriers = {Use(op.index, t.type, t.index): at for at, t in enumerate(op.outputs)}
    live = set(range(len(outputs)))  # those that may have more readers
    for index in sorted(index for index in later if index > op.index):
        if (reader := dump.ops[index]).rank != op.rank:
            continue
        if reader.parent is None and not any(
            len(consumers[at]) < _MOST_CONSUMERS
            and _may_be_read(producers, outputs[at], carriers, index)
            for at in live
        ):
            break
        inner = reader
        while inner.parent is not None and inner.index not in producers.parents:
            producers.enter(inner.index, inner.parent)
            inner = dump.ops[inner.parent]
        passing = set(range(len(outputs))) if producers.is_inside(index, op.index) else set()
        for tensor in reader.inputs:
            found = producers.sources(Trace.of(tensor), index)
            # A write that seems unrecorded may be that of an operator before this one.
            guessed = found.copy_of and not outputs[carriers.get(found.copy_of, 0)].place
            seen = *found.writers, found.view, found.copy_of if guessed else None
            read = {carriers[use] for use in seen if use in carriers}
            for at in read:
                consumers[at].append(Use(index, TensorType.INPUT, tensor.index, written=False))
            passing |= read
        producers.add_operator(reader)
        if not producers.is_inside(index, op.index):
            live -= {at for at in live if any(_overwrites(reader, outputs[at]))}
        for use, tensor in results_of(reader):
            for at in passing:
                if _passes_on(Trace.of(tensor), outputs[at], producers.is_inside(index, op.index)):
                    carriers[use] = at
    return consumers


def _may_be_read(producers: Producers, output: Trace, carriers: dict[Use, int], at: int) -> bool:
    """Without a place, a result is out of reach once another has had the same bytes."""
    return bool(output.place) or next(producers.of(output.content, at), None) in carriers


def _passes_on(result: Trace, output: Trace, inside: bool) -> bool:
    """Whether a result of an operator that read `output`, or ran inside its maker, is that data."""
    if inside or not (result.place and output.place):
        return result.content == output.content
    # Readers of a written output are found by place, so only a view needs following.
    in_its_buffer = result.place.buffer == output.place.buffer
    return in_its_buffer and not (result.place.written or output.place.written)
