"""Checking every checksum of a dump."""

from collections.abc import Iterable, Iterator

from adump.model.dump import Dump
from adump.model.errors import DamageError
from adump.model.tensor import Tensor
from adump.storage import log, tables
from adump.storage.reader import StoredDump
from adump.storage.repacked import RepackedFile


def find_damage(dump: Dump) -> list[str]:
    """Name each damaged record and tensor. For a format without checksums, read all of it."""
    found = [*dump.problems, *_damaged_operators(dump)]
    for part in dump.parts():
        if isinstance(part, StoredDump) and part.header.closed:
            where = "" if part.path == dump.path else f"{part.path.name}: "
            found += (where + problem for problem in _damaged_structure(part))
    return list(dict.fromkeys(found))


def _damaged_operators(dump: Dump) -> Iterator[str]:
    for op in dump.ops:
        if op.damage:
            yield f"op {op.index} ({op.name}): {op.damage}"
        around = (tensor.surroundings for tensor in op.inputs if tensor.surroundings)
        tensors = (*op.tensors, *op.changed_inputs, *around)
        yield from _damaged_tensors(f"op {op.index} ({op.name})", tensors)
    for call in dump.modules:
        owner = f"module call {call.index} ({call.name})"
        yield from _damaged_tensors(owner, call.inputs + call.outputs)


def _damaged_tensors(owner: str, tensors: Iterable[Tensor]) -> Iterator[str]:
    for tensor in tensors:
        if tensor.has_data:
            try:
                for _ in (tensor.stored or tensor).stored_bytes():
                    pass
            except DamageError as error:
                yield f"{owner}: {tensor.title} is damaged: {error.cause or error}"


def _damaged_structure(dump: StoredDump) -> list[str]:
    closed = dump.header.closed
    assert closed is not None
    found: list[str] = []
    for _ in log.scan(dump.file, dump.header.log, found):
        pass
    if dump.file.size < closed.size:
        return [f"the file is truncated: {dump.file.size:,} of {closed.size:,} bytes", *found]
    try:
        tables.read(dump.file, tables.TENSORS, closed.tensors)
    except DamageError as error:
        found.append(f"the tensor table is damaged: {error}")
    try:
        if closed.markers:
            tables.read(dump.file, tables.MARKERS, closed.markers)
    except DamageError as error:
        found.append(f"the marker table is damaged: {error}")
    try:
        extents = tables.read(dump.file, tables.EXTENTS, closed.extents).tolist()
        rewritten = isinstance(dump.file, RepackedFile)  # so the structure is not adump's
        if (
            not rewritten
            and tables.structure_checksum(dump.file, extents, closed.size) != closed.structure
        ):
            found.append("HDF5's own structure has changed since the dump was closed")
    except DamageError as error:
        found.append(f"the extent table is damaged: {error}")
    return found
