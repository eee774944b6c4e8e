"""Where NaN or infinity first appears."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from adump.model import dtypes, threads
from adump.model.blocks import boxes
from adump.model.dump import Dump
from adump.model.errors import DamageError
from adump.model.flow import ProducersByProcess, Trace, results_of
from adump.model.operator import Operator
from adump.model.statistics import count_nonfinite
from adump.model.tensor import UNINITIALISED, Tensor

_MOST_REMEMBERED = 1 << 16


class Role(StrEnum):
    MADE = "made"
    RECEIVED = "received"


@dataclass(frozen=True, slots=True)
class Count:
    """A tensor's NaN and infinite counts. With only min and max recorded, 1 means "some"."""

    label: str
    nan: int
    inf: int
    variable: str = ""

    @property
    def title(self) -> str:
        return f"{self.variable} ({self.label})" if self.variable else self.label


@dataclass(frozen=True, slots=True)
class Sighting:
    op: Operator
    origin: Role
    inputs: tuple[Count, ...]
    outputs: tuple[Count, ...]

    @property
    def from_uninitialised_memory(self) -> bool:
        labels = [count.label for count in self.inputs]
        return any(t.label in labels and t.attrs.get(UNINITIALISED) for t in self.op.inputs)

    @property
    def has_nan(self) -> bool:
        return any(count.nan for count in (*self.inputs, *self.outputs))


class Search:
    """Finds NaN and infinity, scanning equal data once. `unseen` counts unreadable tensors."""

    def __init__(self) -> None:
        self.unseen = 0
        self._known: dict[tuple[str, str, int], tuple[int, int]] = {}

    def know_finite(self, tensor: Tensor) -> None:
        """Spare a tensor the scan, since a comparison has read all of it."""
        self._known[_content(tensor.without_padding())] = 0, 0

    def sightings(self, ops: Iterable[Operator]) -> Iterator[Sighting]:
        for op in ops:
            inputs = self._counts(op.inputs, "")
            finished = op.outputs if op.status == "ok" else ()
            outputs = self._counts(finished, "") + self._counts(op.changed_inputs, " after")
            if inputs or outputs:
                # Turning infinity into NaN, as a fully masked softmax does, counts as making it.
                new_nan = any(c.nan for c in outputs) and not any(c.nan for c in inputs)
                origin = Role.MADE if new_nan or not inputs else Role.RECEIVED
                yield Sighting(op, origin, inputs, outputs)

    def _counts(self, tensors: Iterable[Tensor], suffix: str) -> tuple[Count, ...]:
        floats = (tensor for tensor in tensors if dtypes.is_floating(tensor.dtype_name))
        found = (Count(t.label + suffix, *self.count(t), t.variable) for t in floats)
        return tuple(count for count in found if count.nan or count.inf)

    def count(self, tensor: Tensor) -> tuple[int, int]:
        """How many of a floating tensor's elements are NaN, and how many infinite."""
        tensor = tensor.without_padding()
        key = _content(tensor)
        if tensor.digest and key in self._known:
            return self._known[key]
        try:
            found = _scanned(tensor) if tensor.has_data else _recorded(tensor)
        except DamageError:
            found = None
        if found is None:
            self.unseen += 1
            return 0, 0
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = found
        return found


def _content(tensor: Tensor) -> tuple[str, str, int]:
    return tensor.digest, tensor.dtype_name, tensor.size


def _scanned(tensor: Tensor) -> tuple[int, int]:
    every = boxes(tensor.shape, [tensor.order])
    counts = list(threads.in_parallel(lambda box: count_nonfinite([tensor.read(box)]), every))
    return sum(nan for nan, _ in counts), sum(inf for _, inf in counts)


def _recorded(tensor: Tensor) -> tuple[int, int] | None:
    """The counts of NaN and infinity that a tensor's recorded statistics imply, if it has any."""
    if not (statistics := tensor.recorded_statistics):
        return None
    extremes = [value for value in (statistics.min, statistics.max) if value is not None]
    # Some tools pass over NaN in min and max. Of the other figures, only NaN makes the norm NaN.
    nan = statistics.nan or int(any(map(math.isnan, [*extremes, statistics.norm or 0])))
    return nan, statistics.infinite or int(any(map(math.isinf, extremes)))


def firsts(dump: Dump, sightings: list[Sighting], results: Collection[int] = ()) -> list[Sighting]:
    """The first sighting and, if that has only infinities (as masks do), the first NaN.

    Those that reach the run's results come before any that a later operator makes harmless.
    The operators at `results` are known to write one, even if it is read afterwards.
    """
    if len({sighting.op.rank for sighting in sightings}) > 1:
        starts: dict[int | None, int] = {}
        for op in dump.ops:
            starts.setdefault(op.rank, op.index)
        # Hosts' clocks differ, so order by position in the program, which all ranks share.
        sightings = sorted(sightings, key=lambda s: (s.op.step, s.op.index - starts[s.op.rank]))
    sightings = _reaching_results(dump, sightings, results) or sightings
    found = [_innermost(sightings), _innermost([s for s in sightings if s.has_nan])]
    return [sighting for sighting in dict.fromkeys(found) if sighting]


def _reaching_results(
    dump: Dump, sightings: list[Sighting], results: Collection[int]
) -> list[Sighting]:
    """The sightings from which NaN or infinity flows into a result, or what nothing reads."""
    if not sightings:
        return []
    by_index = {sighting.op.index: sighting for sighting in sightings}
    processes, unread = ProducersByProcess(dump), set[int]()
    sources: dict[int, set[int]] = {}
    for index in range(min(by_index), len(dump.ops)):
        op, sighting = dump.ops[index], by_index.get(index)
        producers = processes.around(op)
        producers.enter(index, op.parent)
        labels = [count.label for count in sighting.inputs] if sighting else []
        read = [t for t in op.inputs if t.label in labels or not op.traits.computes]
        traces = (Trace.of(tensor, tensor.content_digest()) for tensor in read)
        found = {use.op for trace in traces for use in producers.sources(trace, index).likely}
        # A view has no data of its own, and stands for the operators that wrote its base.
        reached = {at for op in found for at in ([op] if op in by_index else sources.get(op, ()))}
        if sighting or reached:
            sources[index] = reached
        if sighting:
            unread -= reached
            unread |= {index} if sighting.outputs else set()
        for use, tensor in results_of(op):  # finite ones too, since they may overwrite others
            producers.add(
                use, Trace.of(tensor, tensor.content_digest() if index in sources else "")
            )
    unread |= by_index.keys() & results
    for index in sorted(by_index, reverse=True):
        if index in unread:
            unread |= sources[index]
    return [sighting for sighting in sightings if sighting.op.index in unread]


def _innermost(sightings: list[Sighting]) -> Sighting | None:
    """The first sighting, or one nested in it: inner operators write their outputs earlier."""
    first = next(iter(sightings), None)
    for sighting in sightings:
        if first and first.origin is Role.MADE and sighting.op.parent == first.op.index:
            first = sighting
    return first
