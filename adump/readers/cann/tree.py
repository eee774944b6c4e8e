"""A tree of CANN's files, or one of them, as a dump: data, exceptions, overflows and statistics."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from adump.model.dump import Dump, Operators
from adump.model.errors import AdumpError, DamageError, collecting
from adump.model.operator import Operator
from adump.model.records import NO_ID, Status, Task
from adump.readers import folders
from adump.readers.cann import kernel_json, overflow
from adump.readers.cann import names as cann_names
from adump.readers.cann import operators as cann
from adump.readers.cann.header import FileHeader, read_header, text
from adump.readers.cann.mapping import NameMapping
from adump.readers.cann.names import FileName, Place
from adump.readers.cann.operators import DumpFile
from adump.readers.cann.statistics import read_statistics
from adump.readers.cann.tensors import payloads_of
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
    contexts: Sequence[int] = ()  # of all its slices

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
    tree = _Tree(root, files, overrides, problems)
    for path, kind in files.items():
        with collecting(problems):
            tree.add(path, kind)
    tree.join_slices()
    problems += cann_names.merged_folders({e.path.parent: e.place for e in tree.entries})
    entries = tree.entries + tree.tie_overflows()
    entries.sort(key=lambda e: (e.rank or 0, e.place.run, e.place.exceptions, e.place.step, e.time))
    kind = "CANN" if "CANN" in files.values() else _STATISTICS
    ops = Operators(len(entries), lambda index: entries[index].operator(index))
    return Dump(root, kind, ops, problems=problems)


class _Tree:
    def __init__(
        self, root: Path, files: Mapping[Path, str], overrides: Overrides, problems: list[str]
    ) -> None:
        self.entries: list[_LazyOperator] = []
        self._records: list[tuple[_LazyOperator, list[overflow.Overflow]]] = []
        self._slices: dict[tuple[Path, FileName], list[DumpFile]] = defaultdict(list)
        self._files = files
        self._alone = root in files
        self._overrides = overrides
        self._problems = problems
        self._place_of = cache(cann_names.place_of)
        self._mapping = cache(self._read_mapping)
        self._kernels = cache(
            lambda folder: kernel_json.read_kernels(folder, overrides.follow_links, problems)
        )

    def _read_mapping(self, folder: Path) -> NameMapping | None:
        with collecting(self._problems):
            if folders.has_file(
                folder, path := folder / "mapping.csv", self._overrides.follow_links
            ):
                return NameMapping(path)
        return None

    def _original_name(self, path: Path) -> str:
        name = path.name.removesuffix(".csv")
        if cann_names.is_number(name) and (mapping := self._mapping(path.parent)):
            with collecting(self._problems):
                return mapping.original(name)
        return name

    def add(self, path: Path, kind: str) -> None:
        original, place = self._original_name(path), self._place_of(path.parent)
        if kind == _STATISTICS:
            self._add_statistics(path, original, place)
            return
        header = read_header(path)
        known = cann_names.parse_name(original, text(header.fields.op_name))
        file = DumpFile(path.absolute(), name := known or FileName("Unknown"), place)
        if cann.is_exception(name, place, header):
            if kernels := self._kernels(path.parent):
                others = [other.name for other in self._files if other.parent == path.parent]
                file = replace(file, kernels=kernel_json.candidates(kernels, name, header, others))
        elif name.thread != NO_ID and name.type != cann_names.OVERFLOW_TYPE:
            common = cann_names.SLICE_SUFFIX.sub("", name.name)
            whole = FileName(name.type, common, name.task, name.stream, device=name.device)
            self._slices[path.parent, whole].append(file)
            return
        entry = self._entry([file], header.fields.dump_time)
        if not known:
            where = "mapping.csv does not name it" if cann_names.is_number(original) else "renamed"
            entry.notes = (f"its type and ids were in the name of its file, {path.name}: {where}",)
        if name.type == cann_names.OVERFLOW_TYPE:
            self._records.append((entry, self._overflows(path, header)))
        else:
            self.entries.append(entry)

    def _add_statistics(self, path: Path, original: str, place: Place) -> None:
        op_name = "".join(original.split(".")[1:2])  # no exception dump has statistics
        name = cann_names.parse_name(original, op_name) or FileName("Unknown", original)
        time = 0
        for op in read_statistics(path, name, place, self._problems):
            time = max(time, op.start_ns or 0)  # keeps the rows in file order when sorting
            load = partial(replace, op)
            self.entries.append(_LazyOperator(path.absolute(), place, op.task, op.rank, time, load))

    def _entry(self, files: Sequence[DumpFile], dump_time: int = 0) -> _LazyOperator:
        first = files[0]
        if self._overrides.dtypes or self._overrides.shapes:
            cann.read_operator(files, self._overrides, self._alone)  # raises if they do not fit
        op = cann.bare_operator(first.name, first.place)
        time = op.start_ns or cann.nanoseconds(dump_time) or first.name.time
        load = partial(_reload, files, self._overrides, self._alone)
        contexts = [file.name.context for file in files]
        return _LazyOperator(
            first.path, first.place, op.task, op.rank, time, load, contexts=contexts
        )

    def join_slices(self) -> None:
        """Add the FFTS+ operators. A slice that comes again begins its operator's next run."""
        for (folder, whole), files in self._slices.items():
            runs: list[dict[int, DumpFile]] = []
            for file in sorted(files, key=lambda file: file.name.time):
                if not runs or file.name.slice_number in runs[-1]:
                    runs.append({})
                runs[-1][file.name.slice_number] = file
            if len({len(run) for run in runs}) > 1:
                self._problems.append(
                    f"{folder} has more FFTS+ slices for some runs of {whole.name} than for "
                    "others, so they may be joined wrongly; copy them all"
                )
            for run in runs:
                with collecting(self._problems):
                    self.entries.append(self._entry([run[number] for number in sorted(run)]))

    def _overflows(self, path: Path, header: FileHeader) -> list[overflow.Overflow]:
        found = []
        for payload in payloads_of(path, header, []):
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
    return found.context not in entry.contexts, abs(entry.time - record.time)


def _reload(files: Sequence[DumpFile], overrides: Overrides, alone: bool) -> Operator:
    try:
        return cann.read_operator(files, overrides, alone)
    except AdumpError as error:  # such as a file that changed after the dump was opened
        return replace(cann.bare_operator(files[0].name, files[0].place), damage=str(error))
