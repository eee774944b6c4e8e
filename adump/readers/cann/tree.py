"""A tree of CANN's files, or one of them, as a dump: data, exceptions, overflows and statistics."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from adump.model.dump import Dump, Operators
from adump.model.errors import AdumpError, DamageError, collecting
from adump.model.operator import Operator
from adump.model.records import NO_ID, Status, Task
from adump.readers.cann import names as cann_names
from adump.readers.cann import operators as cann
from adump.readers.cann import overflow
from adump.readers.cann.header import FileHeader, read_header
from adump.readers.cann.names import FileName, Place
from adump.readers.cann.statistics import read_statistics
from adump.readers.overrides import Overrides

_STATISTICS = "statistics CSV"


@dataclass(slots=True)
class _LazyOperator:
    """The little that is kept in memory of an operator until it is loaded."""

    path: Path
    place: Place
    task: Task | None
    rank: int | None
    time: int
    load: Callable[[], Operator]
    overflows: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    def operator(self, index: int) -> Operator:
        op = self.load()
        op = replace(op, index=index, notes=op.notes + self.notes)
        if not self.overflows:
            return op
        words = [*self.overflows, *([str(op.exception)] if op.exception else [])]
        exception = cann.exception_of(op, "Overflow", "; ".join(dict.fromkeys(words)))
        return replace(op, status=Status.FAILED, exception=exception)


def open_cann(
    root: Path, files: Mapping[Path, str], overrides: Overrides, problems: list[str]
) -> Dump:
    tree = _Tree(overrides, problems)
    for path, kind in files.items():
        with collecting(problems):
            tree.add(path, kind)
    entries = tree.entries + tree.tie_overflows()
    entries.sort(key=lambda e: (e.rank or 0, e.place.run, e.place.exceptions, e.place.step, e.time))
    kind = "CANN" if "CANN" in files.values() else _STATISTICS
    ops = Operators(len(entries), lambda index: entries[index].operator(index))
    return Dump(root, kind, ops, problems=problems)


class _Tree:
    def __init__(self, overrides: Overrides, problems: list[str]) -> None:
        self.entries: list[_LazyOperator] = []
        self._records: list[tuple[_LazyOperator, list[overflow.Overflow]]] = []
        self._overrides = overrides
        self._problems = problems
        self._place_of = cache(cann_names.place_of)
        self._mapping = cache(self._read_mapping)

    def _read_mapping(self, folder: Path) -> dict[str, str]:
        with collecting(self._problems):
            return cann_names.read_mapping(folder)
        return {}

    def add(self, path: Path, kind: str) -> None:
        original, folder = path.name.removesuffix(".csv"), path.parent
        if cann_names.is_number(original):
            mapping = self._mapping(folder)
            original = mapping.get(path.name, mapping.get(original, original)).removesuffix(".csv")
        known, place = cann_names.parse_name(original), self._place_of(folder)
        name = known or FileName("Unknown")
        if kind == _STATISTICS:
            fallback = name if known else replace(name, name=original)
            time = 0
            for op in read_statistics(path, fallback, place, self._problems):
                time = max(time, op.start_ns or 0)  # keeps the rows in file order when sorting
                entry = _LazyOperator(path, place, op.task, op.rank, time, partial(replace, op))
                self.entries.append(entry)
            return
        header, op = read_header(path), cann.bare_operator(name, place)
        if self._overrides.dtypes or self._overrides.shapes:
            cann.read_operator(path, name, place, self._overrides)  # raises if they do not fit
        load = partial(_reload, path.absolute(), name, place, self._overrides)
        time = op.start_ns or cann.nanoseconds(header.fields.dump_time) or name.time
        entry = _LazyOperator(path, place, op.task, op.rank, time, load)
        if not known:
            where = "mapping.csv does not name it" if cann_names.is_number(original) else "renamed"
            entry.notes = (f"its type and ids were in the name of its file, {path.name}: {where}",)
        if name.type == cann_names.OVERFLOW_TYPE:
            self._records.append((entry, self._overflows(path, header)))
        else:
            self.entries.append(entry)

    def _overflows(self, path: Path, header: FileHeader) -> list[overflow.Overflow]:
        found = []
        for payload in cann.payloads_of(path, header):
            if payload.key.startswith("output") and payload.size:
                length = min(payload.present, overflow.OLD_RECORD_BYTES)
                try:
                    record = payload.read(0, length).tobytes() if length else b""
                    found += overflow.decode(record, payload.size)
                except DamageError as error:
                    self._problems.append(f"{path}: {error}")
        return found

    def tie_overflows(self) -> list[_LazyOperator]:
        """Mark each operator that overflowed, and return the records that match no operator."""
        by_ids: dict[tuple[Path, int, int], list[_LazyOperator]] = {}
        for entry in self.entries if self._records else ():
            if task := entry.task:
                key = entry.path.parent, task.stream_id, task.task_id
                by_ids.setdefault(key, []).append(entry)
        alone = []
        for record, overflows in self._records:
            for found in overflows:
                folder = record.path.parent
                matches = by_ids.get((folder, found.stream, found.task))
                matches = matches or by_ids.get((folder, NO_ID, found.task))  # the older names
                if matches:
                    nearest = min(matches, key=partial(_distance, record, found))
                    nearest.overflows.append(found.words)
                else:
                    ids = f"stream {found.stream}, task {found.task}"
                    record.overflows.append(f"{found.words} in {ids}, whose dump was not read")
            if not overflows:
                record.notes += ("this record reports no overflow",)
            if record.overflows or not overflows:
                alone.append(record)
        return alone


def _distance(
    record: _LazyOperator, found: overflow.Overflow, entry: _LazyOperator
) -> tuple[bool, int]:
    """Task ids are reused, so the operator is the one of the same context and nearest in time."""
    same_context = entry.task is not None and entry.task.context_id == found.context
    return not same_context, abs(entry.time - record.time)


def _reload(path: Path, name: FileName, place: Place, overrides: Overrides) -> Operator:
    try:
        return cann.read_operator(path, name, place, overrides)
    except AdumpError as error:  # the file changed after the dump was opened
        return replace(cann.bare_operator(name, place), damage=str(error))
