"""A run's operators as columns, so that millions of them can be paired at once."""

import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.operator import Operator
from adump.model.records import Status, Task
from adump.model.summary import Summary
from adump.model.tensor import UNINITIALISED

NONE = -1  # in a column of indices
_BATCH = 200  # so few that the garbage collector seldom sees them
_TASK = struct.Struct("<?4I")  # whether there is one, and its ids
_NO_TASK = bytes(_TASK.size)
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits spread evenly


class Outline(NamedTuple):
    """An operator's type and shapes."""

    type: str
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]

    @classmethod
    def of(cls, op: Operator) -> "Outline":
        outputs = op.outputs if op.status is Status.OK else ()
        return cls(op.type, tuple([t.shape for t in op.inputs]), tuple([t.shape for t in outputs]))


class Columns:
    """A row for each operator, in the order of the run. See `Summary` for the columns' meaning.

    Keys are hashes that hold in this process alone; 0 stands for no digest.
    """

    def __init__(
        self, summaries: Iterable[Summary], texts: dict[str, str], with_tasks: bool = False
    ) -> None:
        """Equal names are held once, in `texts`, which two runs can share."""
        self.names: list[str] = []
        self.modules: list[str] = []
        self.tasks = bytearray()  # see `tasks_at`
        self.outlines: list[Outline] = []  # each distinct one; `outline` says which
        self._numbers: dict[Outline, int] = {}
        self._by_form: dict[int, int] = {}
        self._unfilled: dict[int, list[int]] = {}  # the slots of uninitialised inputs, by form
        filled = [bytearray() for _ in range(10)]
        summaries = iter(summaries)
        while batch := list(itertools.islice(summaries, _BATCH)):
            for column, field in ((self.names, "name"), (self.modules, "module")):
                values = list(map(attrgetter(field), batch))
                column += map(texts.setdefault, values, values)
            if with_tasks:
                self.tasks += b"".join([_packed(op.task) if op.task else _NO_TASK for op in batch])
            for data, part in zip(filled, self._numbers_of(batch), strict=True):
                data += part.data
        self.index, self.step, self.parent, self.outline, self.input_count = (
            np.frombuffer(data, np.int64) for data in filled[:5]
        )
        # `input_keys` has a row for each input, of one operator after another.
        self.form, self.call, self.results, self.outputs_key, self.input_keys = (
            np.frombuffer(data, np.uint64) for data in filled[5:]
        )

    def __len__(self) -> int:
        return len(self.names)

    def _numbers_of(self, batch: Sequence[Summary]) -> list[Array]:
        def column(field: str, dtype: type) -> Array:
            return np.fromiter(map(attrgetter(field), batch), dtype, len(batch))

        known = self._by_form.get
        outlines = [self._add(op) if (at := known(op.form)) is None else at for op in batch]
        for op in batch if self._unfilled else ():
            for slot in self._unfilled.get(op.form, ()):
                op.input_digests[slot] = ""  # what lay there is chance, and pairs nothing
        inputs = list(map(attrgetter("input_digests"), batch))
        return [
            column("index", np.int64),
            column("step", np.int64),
            np.array([NONE if op.parent is None else op.parent for op in batch], np.int64),
            np.array(outlines, np.int64),
            np.fromiter(map(len, inputs), np.int64),
            column("form", np.uint64),
            column("call", np.uint64),
            column("results", np.uint64),
            keys(map("".join, map(attrgetter("output_digests"), batch))),
            keys(itertools.chain.from_iterable(inputs)),
        ]

    def _add(self, op: Summary) -> int:
        outline = Outline.of(op.like)
        number = self._numbers.setdefault(outline, len(self.outlines))
        if number == len(self.outlines):
            self.outlines.append(outline)
        if op.form:
            self._by_form[op.form] = number
            inputs = zip(op.like.inputs, range(len(op.input_digests)), strict=False)
            if slots := [slot for tensor, slot in inputs if UNINITIALISED in tensor.attrs]:
                self._unfilled[op.form] = slots
        return number

    def by_outline(self, key: Callable[[Outline], Hashable]) -> Array:
        """A key for each row, made from its outline."""
        found: Array = keys(map(key, self.outlines))[self.outline]
        return found

    def input_rows(self) -> Array:
        """For each of `input_keys`, its operator's row."""
        return np.repeat(np.arange(len(self)), self.input_count)


def _packed(task: Task) -> bytes:
    ids = task.device_id, task.task_id, task.stream_id, task.context_id
    try:
        return _TASK.pack(True, *ids)
    except struct.error:  # no device has such ids
        return _NO_TASK


def tasks_at(tasks: bytearray, rows: Iterable[int]) -> Iterator[Task | None]:
    """From `Columns.tasks`. As objects they would take eight times the memory."""
    unpacked = (_TASK.unpack_from(tasks, row * _TASK.size) for row in rows)
    return (Task(*found[1:]) if found[0] else None for found in unpacked)


def keys(values: Iterable[Hashable]) -> Array:
    """The values' hashes. That of an empty text is 0."""
    return np.fromiter(map(hash, values), np.int64).view(np.uint64)


def combined(*columns: Any) -> Array:
    """One key for each row of several columns of 64-bit integers."""
    found = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        found ^= column.view(np.uint64)
        found *= _MIXER
        found ^= found >> np.uint64(32)
    return found
