"""Markers: the records between operators, which hold module calls, steps and variables' names."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from adump.model.dtypes import Array
from adump.model.dump import Dump, LazySequence
from adump.model.errors import AdumpError, DamageError
from adump.model.memory import Footprint, NamedBytes, name_of
from adump.model.records import Status, TensorType
from adump.model.structure import ModuleCall, Step, StepKind
from adump.model.tensor import Tensor
from adump.storage import log
from adump.storage.files import InputFile
from adump.storage.records import Call, Marker, Progress, Return, TensorRecord, Variables
from adump.storage.tables import MARKER_KINDS

M = TypeVar("M", bound=Marker)


class Markers:
    """Reads the markers of one dump when asked. A damaged one is left out; `verify` names it."""

    def __init__(
        self,
        file: InputFile,
        table: Array,
        count: int,
        tensor: Callable[[str, TensorRecord], Tensor],
    ) -> None:
        self._file = file
        self._table = table
        self._count = count  # of operators
        self._tensor = tensor

    def _rows(self, kind: type[Marker]) -> Array:
        rows: Array = self._table[self._table["kind"] == MARKER_KINDS.index(kind)]
        return rows

    def _read(self, kind: type[M], address: int) -> M | None:
        with suppress(DamageError):
            record = log.read_record(self._file, max(address, 0))
            return record if isinstance(record, kind) else None
        return None

    def _all(self, kind: type[M]) -> Iterator[M]:
        return filter(None, (self._read(kind, at) for at in self._rows(kind)["address"].tolist()))

    @cached_property
    def variables(self) -> dict[int, list[NamedBytes]]:
        """The names that were given late, by buffer."""
        found = defaultdict(list)
        for record in self._all(Variables):
            for buffer, *named in record.names:
                found[buffer].append(NamedBytes(*named))  # type: ignore[arg-type]
        return found

    def variable(self, tensor: Tensor) -> str:
        """The name that a tensor's memory got only after the tensor was recorded."""
        named = self.variables.get(tensor.place.buffer) if tensor.place else None
        if named and (footprint := Footprint.of(tensor)):
            return name_of(named, *footprint.span)
        return ""

    @cached_property
    def steps(self) -> list[Step]:
        """A step is written when it is found and again when it ends, so the last record holds."""
        latest = {record.id: record for record in self._all(Progress)}
        found = []
        for record in latest.values():
            stop = min(self._count if record.stop is None else record.stop, self._count)
            loss, norm = (None if x is None else float(x) for x in (record.loss, record.grad_norm))
            ops = range(min(record.start, stop), stop)
            step = Step(record.kind, record.number, ops, loss, norm, record.ids, record.thread)
            found.append(replace(step, sharded=record.sharded))
        return sorted(found, key=lambda step: step.ops.start)

    @cached_property
    def _steps_by_thread(self) -> dict[tuple[StepKind, int | None], list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            found[step.kind, step.thread].append(step)
        return found

    def steps_of(self, op: int, thread: int | None) -> tuple[int | None, int | None]:
        """The training step and the token that an operator belongs to."""
        return self._step_of(StepKind.TRAINING, op, None), self._step_of(StepKind.TOKEN, op, thread)

    def _step_of(self, kind: StepKind, op: int, thread: int | None) -> int | None:
        if steps := self._steps_by_thread.get((kind, thread)):
            step = steps[bisect.bisect_right(steps, op, key=lambda step: step.ops.start) - 1]
            return step.number if op in step.ops else None
        return None

    @cached_property
    def _calls(self) -> Array:
        return self._rows(Call)

    @cached_property
    def _indices(self) -> dict[int | None, int]:
        """Each call's index, by its id."""
        return {number: at for at, number in enumerate(self._calls["id"].tolist())}

    @cached_property
    def _ends(self) -> tuple[Array, Array]:
        """For each call, the operator before which it returned, and its `Return`'s address."""
        stops, addresses = np.full(len(self._calls), self._count), np.zeros(len(self._calls), int)
        for number, op, address in self._rows(Return)[["id", "op", "address"]].tolist():
            if (at := self._indices.get(number)) is not None:
                stops[at], addresses[at] = min(op, self._count), address
        return stops, addresses

    def modules(self) -> Sequence[ModuleCall]:
        return LazySequence(len(self._calls), self._module, "module call")

    def around(self, op: int) -> list[int]:
        """The indices of the calls that were open, in any thread, when an operator began."""
        found: list[int] = np.flatnonzero((self._calls["op"] <= op) & (op < self._ends[0])).tolist()
        return found

    def _module(self, index: int) -> ModuleCall:
        stop, end_at = (max(int(column[index]), 0) for column in self._ends)
        ops = range(min(max(int(self._calls["op"][index]), 0), stop), stop)
        call = self._read(Call, int(self._calls["address"][index]))
        if call is None:
            return ModuleCall(index, "?", "?", ops, status=Status.UNFINISHED)
        end = self._read(Return, end_at) if end_at else None
        tensors = []
        for record in call.tensors + (end.tensors if end else []):
            with suppress(AdumpError):
                tensors.append(self._tensor(f"module call {index}", record))
        parent, forward = self._indices.get(call.parent), self._indices.get(call.forward)
        return ModuleCall(
            index,
            call.path,
            call.type,
            ops,
            inputs=tuple(tensor for tensor in tensors if tensor.type is TensorType.INPUT),
            outputs=tuple(tensor for tensor in tensors if tensor.type is TensorType.OUTPUT),
            status=end.status if end else Status.UNFINISHED,
            parent=parent if parent is not None and parent < index else None,
            backward=call.backward,
            forward=forward,
            thread=call.thread,
        )


def copies(
    dump: Dump, kept: Sequence[int], tensor: Callable[[str, Tensor], TensorRecord]
) -> Iterator[Marker]:
    """The markers for a copy of `dump` that has the operators at `kept`, which are in order."""
    whole = len(kept) == len(dump.ops)

    def moved(ops: range) -> range:
        return range(bisect.bisect_left(kept, ops.start), bisect.bisect_left(kept, ops.stop))

    for at, step in enumerate(dump.steps):
        if (ops := moved(step.ops)) or whole:
            loss, norm = Progress.figure(step.loss), Progress.figure(step.grad_norm)
            marker = Progress(at, step.kind, step.number, ops.start, ops.stop, loss, norm, step.ids)
            marker.thread, marker.sharded = step.thread, step.sharded
            yield marker
    for call in dump.modules:
        # A call's tensors belong to all of its operators, so a cut through it leaves it out.
        if len(ops := moved(call.ops)) == len(call.ops) and (ops or whole):
            owner = f"module call {call.index}"
            yield Call(
                call.index,
                call.path,
                call.type,
                call.parent,
                call.backward,
                call.forward,
                call.thread,
                op=ops.start,
                tensors=[tensor(owner, given) for given in call.inputs],
            )
            if call.status is not Status.UNFINISHED:
                outputs = [tensor(owner, result) for result in call.outputs]
                yield Return(call.index, call.status, op=ops.stop, tensors=outputs)
