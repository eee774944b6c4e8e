"""Where NaN or infinity first appears."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from adump.model import dtypes
from adump.model.dump import Dump
from adump.model.errors import DamageError
from adump.model.operator import Operator
from adump.model.statistics import count_nonfinite
from adump.model.tensor import Tensor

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


@dataclass(frozen=True, slots=True)
class Sighting:
    op: Operator
    origin: Role
    inputs: tuple[Count, ...]
    outputs: tuple[Count, ...]

    @property
    def has_nan(self) -> bool:
        return any(count.nan for count in (*self.inputs, *self.outputs))


class Search:
    """Finds NaN and infinity, scanning equal data once. `unseen` counts unreadable tensors."""

    def __init__(self) -> None:
        self.unseen = 0
        self._known: dict[tuple[str, str, int], tuple[int, int]] = {}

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
        found = (Count(tensor.label + suffix, *self._count(tensor)) for tensor in floats)
        return tuple(count for count in found if count.nan or count.inf)

    def _count(self, tensor: Tensor) -> tuple[int, int]:
        tensor = tensor.without_padding()
        key = tensor.digest, tensor.dtype_name, tensor.size
        if tensor.digest and key in self._known:
            return self._known[key]
        try:
            found = count_nonfinite(tensor.blocks()) if tensor.has_data else _recorded(tensor)
        except DamageError:
            found = None
        if found is None:
            self.unseen += 1
            return 0, 0
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = found
        return found


def _recorded(tensor: Tensor) -> tuple[int, int] | None:
    """The counts of NaN and infinity that a tensor's recorded statistics imply, if it has any."""
    if not (statistics := tensor.recorded_statistics):
        return None
    extremes = [value for value in (statistics.min, statistics.max) if value is not None]
    nan = statistics.nan or int(any(map(math.isnan, extremes)))
    return nan, statistics.infinite or int(any(map(math.isinf, extremes)))


def firsts(dump: Dump, sightings: list[Sighting]) -> list[Sighting]:
    """The first sighting and, if that has only infinities (as masks do), the first NaN."""
    if len({sighting.op.rank for sighting in sightings}) > 1:
        starts: dict[int | None, int] = {}
        for op in dump.ops:
            starts.setdefault(op.rank, op.index)
        # Hosts' clocks differ, so order by position in the program, which all ranks share.
        sightings = sorted(sightings, key=lambda s: (s.op.step, s.op.index - starts[s.op.rank]))
    found = [_innermost(sightings), _innermost([s for s in sightings if s.has_nan])]
    return [sighting for sighting in dict.fromkeys(found) if sighting]


def _innermost(sightings: list[Sighting]) -> Sighting | None:
    """The first sighting, or one nested in it: inner operators write their outputs earlier."""
    first = next(iter(sightings), None)
    for sighting in sightings:
        if first and first.origin is Role.MADE and sighting.op.parent == first.op.index:
            first = sighting
    return first
