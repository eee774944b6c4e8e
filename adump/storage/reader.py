"""Reading one dump, closed or not, with plain file reads. Only a repacked one needs HDF5."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from adump.model import dtypes, values
from adump.model.blocks import c_strides, memory_order
from adump.model.dtypes import Array
from adump.model.dump import Dump, Operators, Use
from adump.model.errors import AdumpError, DamageError, damaged
from adump.model.limits import MAX_BROADCAST_ELEMENTS, MAX_ELEMENTS
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.sources import Source, StridedSource
from adump.model.structure import ModuleCall, Step
from adump.model.summary import Summary
from adump.model.tensor import Tensor
from adump.storage import family, header, log, tables
from adump.storage.blobs import BlobReader
from adump.storage.files import InputFile, ReopenedFile
from adump.storage.markers import Markers
from adump.storage.records import Begin, End, Metadata, TensorRecord
from adump.storage.repacked import RepackedFile, is_repacked
from adump.storage.summaries import Summariser
from adump.storage.tabling import Tables

R = TypeVar("R", Begin, End, Metadata)
STILL_WRITTEN = "it is still being written"


class StoredDump(Dump):
    """A dump in adump's own format. With `salvage`, a truncated file is opened too.

    Without `keep_open`, each read opens the file anew.
    """

    _latest_family: tuple[int, Sequence[Operator]] = (-1, ())

    def __init__(self, path: Path, salvage: bool = False, keep_open: bool = True) -> None:
        self.file = InputFile(path)
        self.header, header_whole = header.read(self.file)
        closed = self.header.closed
        if closed and is_repacked(self.file, closed):
            self.file = RepackedFile(self.file, self.header)
        elif not keep_open:
            self.file = ReopenedFile(self.file)
        if closed and self.file.size < closed.size and not salvage:
            raise AdumpError(
                f"{path} is truncated: it has {self.file.size:,} of {closed.size:,} bytes; copy it "
                "again, or save what is left with `adump recover`"
            )
        problems = [] if header_whole else ["one copy of the header is damaged"]
        if isinstance(self.file, RepackedFile):
            problems += self.file.visible_damage()
        self._built: Tables | None = None
        try:
            if not closed:
                raise DamageError("it was never written")
            self.table = tables.Table.on_disk(self.file, tables.OPERATORS, closed.operators)
            marked = tables.join(tables.MARKERS, Tables().markers())
            if closed.markers:
                marked = tables.read(self.file, tables.MARKERS, closed.markers)
            metadata = self._record(closed.metadata, Metadata).values
        except DamageError as error:
            if closed:
                problems.append(f"the index is damaged, so the log was read instead: {error}")
            self._built = self._build(problems)
            self.table = tables.Table.of(tables.join(tables.OPERATORS, self._built.operators()))
            marked = tables.join(tables.MARKERS, self._built.markers())
            metadata = self._built.metadata
        self._markers = Markers(self.file, marked, len(self.table), self._tensor)
        self._size = self.file.size  # read after the table, since a live file keeps growing
        try:
            metadata = values.decode_all(metadata)
        except AdumpError as error:
            raise AdumpError(f"{path} has bad metadata: {error}") from error
        super().__init__(
            path,
            f"{header.FORMAT} {header.VERSION}",
            Operators(len(self.table), self.load),
            metadata,
            problems,
            self.header.incomplete or ("" if closed else self._why_unclosed(metadata)),
            self.header.stopped,
        )

    def _why_unclosed(self, metadata: Mapping[str, Any]) -> str:
        if self.header.terminated and not family.says(metadata, "own_rank"):
            idle = not np.any(self.table.column("status") == Status.UNFINISHED.encode())
            return "" if idle else "its process was terminated inside an operator"
        if self.file.has_writer():
            return STILL_WRITTEN
        return "its process ended without closing it"

    def _build(self, problems: list[str]) -> Tables:
        live = self.header.closed is None
        return Tables.of(log.scan(self.file, self.header.log, problems, live), problems)

    def close(self) -> None:
        self.file.close()
        if isinstance(self.file, RepackedFile):
            self.file.forget()

    def summaries(self) -> Iterator[Summary]:
        return Summariser(self.file, self._markers, self.load).all_of(self.table)

    def named(self, name: str) -> list[int]:
        candidates = np.flatnonzero(self.table.column("name") == tables.cell(name).rstrip(b"\0"))
        return [index for index in candidates.tolist() if self.ops[index].name == name]

    @cached_property
    def _tensor_table(self) -> Array:
        if self.header.closed and not self._built:
            try:
                return tables.read(self.file, tables.TENSORS, self.header.closed.tensors)
            except DamageError:
                pass  # the log has the same facts, and `verify` reports the damage
        return tables.join(tables.TENSORS, (self._built or self._build([])).tensors())

    def uses(self, digests: Collection[str], near: int) -> list[Use]:
        table = self._tensor_table
        cells = [digest.encode("ascii", "replace") for digest in digests]
        wanted = np.isin(table["digest"], np.array(cells, "S"))
        roles = {b"input": TensorType.INPUT, b"output": TensorType.OUTPUT}
        rows = table[wanted][["op", "role", "slot", "after", "digest"]].tolist()
        return sorted(
            Use(op, roles[role], slot, bool(after), digest.decode("ascii", "replace"))
            for op, role, slot, after, digest in rows
            if role in roles and 0 <= op < len(self.table)
        )

    def sharing(self, buffers: Collection[int], near: int) -> Iterable[int]:
        table = self._tensor_table
        if "buffer" not in (table.dtype.names or ()):
            return ()
        found = np.unique(table["op"][np.isin(table["buffer"], list(buffers))]).tolist()
        return [index for index in found if 0 <= index < len(self.table)]

    @property
    def steps(self) -> Sequence[Step]:
        return self._markers.steps

    @property
    def modules(self) -> Sequence[ModuleCall]:
        return self._markers.modules()

    def modules_around(self, op: Operator) -> list[ModuleCall]:
        calls = map(self.modules.__getitem__, self._markers.around(op.index))
        return [call for call in calls if call.thread == op.thread]

    def _record(self, address: int, kind: type[R]) -> R:
        record = log.read_record(self.file, max(address, 0))
        if not isinstance(record, kind):
            raise DamageError("another kind of record is in its place")
        return record

    def load(self, index: int) -> Operator:
        kind, name, status, step, _, _, _, begin_at, *ends_at = self.table.row(index)
        damage, ends = [], []
        for word, address in zip(("end", "exception"), ends_at, strict=True):
            try:
                if address:
                    ends.append(self._record(address, End))
            except DamageError as error:
                damage.append(f"its {word} record is damaged: {error}")
        status = _STATUSES.get(status, Status.UNFINISHED)
        try:
            begin = self._record(begin_at, Begin)
            return self._operator(index, status, begin, ends, "; ".join(damage))
        except AdumpError as error:
            if not self.file.close.alive:
                raise
            kind, name = (text.decode(errors="replace") or "?" for text in (kind, name))
            why = f"its begin record is damaged: {error}"
            return Operator(index, kind, name, status, step=step, damage=why)

    def _operator(
        self, index: int, status: Status, begin: Begin, ends: list[End], damage: str
    ) -> Operator:
        slots: tuple[dict[int, Tensor], ...] = ({}, {}, {})
        owner = f"op {index}"
        for record in begin.tensors:
            slots[record.role][record.slot] = self._tensor(owner, record)
        device_infos = {info.name: info for info in begin.device_infos}
        exception, notes = None, begin.notes
        for end in ends:
            for record in end.tensors:
                tensor = self._tensor(owner, record)
                before = slots[TensorType.INPUT].get(record.slot)
                if record.role is TensorType.INPUT and before:
                    tensor = replace(before, after=tensor)
                slots[record.role][record.slot] = tensor
            device_infos.update((info.name, info) for info in end.device_infos)
            exception = end.exception or exception
            notes += end.notes
        inputs, outputs, workspaces = (tuple(by[slot] for slot in sorted(by)) for by in slots)
        train_step, token = begin.train_step, begin.token
        if self._markers.steps:
            train_step, token = self._markers.steps_of(index, begin.thread)
        context, family = begin.context or {}, None
        if context.get("with_children"):
            family = partial(self._family, index)
        elif context.get("with_parent") and 0 <= (begin.parent or 0) < index:
            family = None if begin.parent is None else partial(self._family, begin.parent)
        return Operator(
            index,
            begin.type,
            begin.name,
            status,
            inputs,
            outputs,
            workspaces,
            step=begin.step,
            rank=begin.rank,
            parent=begin.parent if begin.parent is None or begin.parent < index else None,
            task=begin.task,
            aging=begin.aging,
            arguments=values.decode_all(begin.arguments or {}),
            additional_info=begin.additional_info or {},
            device_infos=tuple(device_infos.values()),
            exception=exception,
            start_ns=begin.time,
            end_ns=ends[0].time if ends else None,
            thread=begin.thread,
            call_site=begin.call_site,
            module=begin.module,
            precision=begin.precision,
            context=values.decode_all(context),
            notes=notes,
            damage=damage,
            unstored=ends[0].unstored if ends else (),
            train_step=train_step,
            token=token,
            family=family,
            earlier=partial(self._earlier, index) if workspaces else None,
        )

    def _earlier(self, index: int, names: Collection[str]) -> Sequence[Operator]:
        if not names:
            return ()
        cells, parents = [tables.cell(n).rstrip(b"\0") for n in names], self.table.column("parent")
        found = np.isin(self.table.column("name")[:index], cells)
        found &= parents[:index] == parents[index]
        return [op for op in map(self.load, np.flatnonzero(found).tolist()) if op.name in names]

    def _family(self, head: int) -> Sequence[Operator]:
        if self._latest_family[0] != head:
            children = np.flatnonzero(self.table.column("parent") == head)
            self._latest_family = head, [self.load(int(index)) for index in (head, *children)]
        return self._latest_family[1]

    def _tensor(self, owner: str, record: TensorRecord) -> Tensor:
        if record.strides is not None and len(record.strides) != len(record.shape):
            raise DamageError("a tensor's strides do not fit its shape")
        if record.dtype not in dtypes.ITEMSIZES:
            raise DamageError(f"a tensor has the unknown dtype {record.dtype!r}")
        around = record.surroundings
        if around and (around.surroundings or around.dtype != "uint8" or len(around.shape) != 1):
            raise DamageError("a tensor's surroundings are not plain bytes")
        tensor = Tensor(
            record.dtype,
            record.shape,
            None if record.address is None else self._source(owner, record),
            record.role,
            record.slot,
            record.name,
            record.digest,
            record.strides,
            record.memory_strides,
            record.big_endian,
            record.device,
            record.address_type,
            record.args_offset,
            record.axes,
            record.layout,
            recorded_statistics=record.statistics,
            batch=record.batch,
            attrs=values.decode_all(record.attrs or {}),
            poisoned=record.poisoned,
            note=record.note,
            place=record.place,
            variable=record.variable,
            surroundings=self._tensor(owner, around) if around else None,
        )
        if record.place and not record.variable and (name := self._markers.variable(tensor)):
            return replace(tensor, variable=name)
        return tensor

    def _source(self, owner: str, record: TensorRecord) -> Source:
        count = size = math.prod(record.shape)
        strides = record.strides or c_strides(record.shape)
        if record.strides:
            count = 1
            for axis in reversed(memory_order(strides)):
                if strides[axis] and record.shape[axis] != 1:
                    if strides[axis] != count:
                        raise DamageError("a tensor's strides leave gaps")
                    count *= record.shape[axis]
        if size > max(count, MAX_BROADCAST_ELEMENTS):
            raise DamageError(f"a tensor is broadcast past {MAX_BROADCAST_ELEMENTS:,} elements")
        if math.prod(filter(None, record.shape)) > MAX_ELEMENTS:
            raise DamageError("a tensor has an impossible shape")
        owner = f"{record.role.word} {record.slot} of {owner}"
        nbytes = count * dtypes.ITEMSIZES[record.dtype]
        blob = BlobReader(self.file, record, nbytes, owner)
        if blob.fits(self._size):
            if isinstance(self.file, RepackedFile):
                blob = BlobReader(*self.file.holder_of(record), nbytes, owner)
            return StridedSource(blob, record.dtype, strides, record.big_endian)

        def missing(box: Any) -> Array:
            raise damaged(f"{self.path}: {owner}", "the file ends before its data")

        return missing


_STATUSES = {status.encode(): status for status in Status}
