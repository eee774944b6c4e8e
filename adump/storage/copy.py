"""Writing the operators of any dump as a closed adump file."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from adump.model import values
from adump.model.dump import Dump
from adump.model.errors import DamageError
from adump.model.operator import Operator
from adump.model.records import Status
from adump.model.tensor import Tensor
from adump.storage import markers
from adump.storage.outputs import new_file
from adump.storage.reader import STILL_WRITTEN
from adump.storage.records import Begin, End, TensorRecord
from adump.storage.writer import Writer

R = TypeVar("R", Begin, TensorRecord)


def write_copy(
    dump: Dump,
    path: Path,
    indices: Iterable[int] | None = None,
    *,
    overwrite: bool = False,
    compress: bool = False,
) -> tuple[int, list[str]]:
    """Copy all operators, or those at `indices`. Return their count, and what was damaged."""
    with new_file(path, overwrite, dump.files()) as scratch:
        copier = _Copier(Writer(scratch, overwrite=True, compress=compress))
        try:
            source = {"file": dump.path.name, "format": dump.format}
            copier.writer.annotate({**dump.metadata, "copied_from": source})
            if indices is None:
                copier.lost += dump.problems
            for index in range(len(dump.ops)) if indices is None else indices:
                copier.copy(dump.ops[index], selected=indices is not None)
            copier.copy_markers(dump)
            reasons = [f"it was copied from a damaged dump: {lost}" for lost in copier.lost[:1]]
            if dump.incomplete and (indices is None or (dump.stopped and copier.unfinished)):
                copied = "it was copied while still being written"
                reasons.insert(0, dump.incomplete.replace(STILL_WRITTEN, copied))
            if reasons:
                copier.writer.mark_incomplete("; ".join(reasons), stopped=dump.stopped)
        except BaseException:
            copier.writer.discard()
            raise
        copier.writer.close()
    return copier.writer.count, copier.lost


def _record(kind: type[R], source: Operator | Tensor, /, **given: Any) -> R:
    """A record with the `given` fields, and those others that `source` has under the same name."""
    shared = source.__dataclass_fields__.keys() & kind.__struct_fields__
    return kind(**{name: getattr(source, name) for name in shared} | given)


class _Copier:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.lost: list[str] = []
        self.unfinished = False
        self._new_index: dict[int, int] = {}

    def copy(self, op: Operator, selected: bool) -> None:
        index = self._new_index[op.index] = self.writer.count
        notes, owner = op.notes, f"op {op.index}"
        if op.damage:
            self.lost.append(f"op {op.index}: {op.damage}")
            notes += (op.damage,)
        if selected and index != op.index:
            notes += (f"it was op {op.index} of the dump that it was cut from",)
        begin = _record(
            Begin,
            op,
            op=index,
            tensors=[self._tensor(owner, tensor) for tensor in op.inputs],
            time=op.start_ns,
            parent=None if op.parent is None else self._new_index.get(op.parent),
            arguments=values.encode_all(op.arguments) or None,
            additional_info=dict(op.additional_info) or None,
            context=values.encode_all(op.context) or None,
            notes=notes,
        )
        results = (*op.outputs, *op.workspaces)
        if op.status is Status.UNFINISHED:
            self.unfinished = True
            begin.tensors += (self._tensor(owner, tensor) for tensor in results)
        self.writer.append(begin)
        if op.status is not Status.UNFINISHED:
            tensors = [self._tensor(owner, tensor) for tensor in (*results, *op.changed_inputs)]
            self.writer.append(
                End(index, tensors, op.end_ns, op.status, op.exception, unstored=op.unstored)
            )

    def copy_markers(self, dump: Dump) -> None:
        for marker in markers.copies(dump, sorted(self._new_index), self._tensor):
            self.writer.append(marker)

    def _tensor(self, owner: str, tensor: Tensor) -> TensorRecord:
        stored = tensor.stored or tensor
        record = _record(
            TensorRecord,
            tensor,
            role=tensor.type,
            slot=tensor.index,
            dtype=stored.dtype_name,
            shape=stored.shape,
            strides=stored.strides,
            big_endian=stored.big_endian,
            statistics=tensor.recorded_statistics,
            attrs=values.encode_all(tensor.attrs) or None,
            surroundings=tensor.surroundings and self._tensor(owner, tensor.surroundings),
        )
        try:
            if stored.has_data:
                self.writer.store(record, stored)
        except DamageError:
            self.lost.append(f"{owner}: {tensor.title} is damaged")
            record.digest, record.note = "", "its data was damaged in the dump that it came from"
        return record
