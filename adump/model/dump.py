"""`Dump`: the recorded operators of a run, whatever format they were read from."""

import bisect
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, overload

from adump.model import notebook
from adump.model.errors import AdumpError, suggestion
from adump.model.operator import Operator
from adump.model.records import Status, TensorType
from adump.model.structure import ModuleCall, Step
from adump.model.summary import Summary
from adump.model.tensor import Tensor

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")

_MOST_SEARCHED = 10_000  # operators whose names are searched for a near match
_MOST_LISTED = 8  # indices in an error message


class LazySequence(Sequence[T]):
    """Items that are read when asked for, so that a dump may hold millions."""

    def __init__(self, count: int, load: Callable[[int], T], noun: str = "operator") -> None:
        self._count = count
        self._load = load
        self._noun = noun

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return map(self._load, range(self._count))

    @overload
    def __getitem__(self, key: int) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: int | slice) -> T | list[T]:
        if isinstance(key, slice):
            return [self._load(index) for index in range(self._count)[key]]
        if not -self._count <= operator.index(key) < self._count:
            raise IndexError(f"no {self._noun} {key}: the dump has {self._count}")
        return self._load(int(key) % self._count)

    def __repr__(self) -> str:
        return f"<{self._count} {self._noun}s>"


Operators = LazySequence[Operator]


def numbered(ops: Sequence[Operator], start: int = 0) -> list[Operator]:
    """Operators that were built by hand, with their indices, parents and slots made consistent."""

    def slots(tensors: Sequence[Tensor], role: TensorType) -> tuple[Tensor, ...]:
        if len({t.index for t in tensors if t.type is role}) == len(tensors):
            return tuple(tensors)
        return tuple(replace(t, type=role, index=slot) for slot, t in enumerate(tensors))

    distinct = len({op.index for op in ops}) == len(ops)
    places = {op.index if distinct else at: start + at for at, op in enumerate(ops)}
    found = []
    for at, op in enumerate(ops, start):
        parent = None if op.parent is None else places.get(op.parent)
        found.append(
            replace(
                op,
                index=at,
                parent=parent if parent is not None and parent < at else None,
                status=Status.FAILED if op.exception and op.status == "ok" else Status(op.status),
                inputs=slots(op.inputs, TensorType.INPUT),
                outputs=slots(op.outputs, TensorType.OUTPUT),
            )
        )
    return found


def _starts(lengths: Iterable[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


def _shifted(ops: range, by: int) -> range:
    return range(ops.start + by, ops.stop + by)


class Use(NamedTuple):
    """One place where an operator reads or writes a tensor."""

    op: int
    type: TensorType
    slot: int
    written: bool = True
    digest: str = ""


@dataclass(eq=False, repr=False)
class Dump:
    """Operators in the order in which they began: `ops[i].index` is `i`."""

    path: Path
    format: str
    ops: Sequence[Operator]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    problems: Sequence[str] = ()  # damage found on opening; the rest is readable
    incomplete: str = ""  # why the dump may lack part of the run
    stopped: bool = False  # whether capture stopped early while the program continued
    options: Mapping[str, Any] = field(default_factory=dict)  # what it was opened with
    left_out: Sequence[str] = ()  # the files of its folder that were not read
    found_files: Sequence[Path] = ()  # those that another tool's dump was read from

    def __post_init__(self) -> None:
        self.path = Path(self.path)
        if isinstance(self.ops, list | tuple):
            self.ops = numbered(self.ops)

    def close(self) -> None:
        """Close the dump's files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def parts(self) -> Sequence["Dump"]:
        """The dumps that this one is made of: one for each rank of a run, or just itself."""
        return [self]

    def files(self) -> list[Path]:
        """What it is read from, which no output may replace."""
        return [file for part in self.parts() for file in (part.path, *part.found_files)]

    def placed_parts(self) -> list[tuple["Dump", int]]:
        """The other dumps that this one is made of, each with the index of its first operator."""
        parts = [part for part in self.parts() if part is not self]
        return list(zip(parts, _starts(len(part.ops) for part in parts), strict=False))

    def summaries(self) -> Iterator[Summary]:
        """Every operator in brief. Some formats give these far more quickly than `ops`."""
        return map(Summary.of, self.ops)

    @property
    def steps(self) -> Sequence[Step]:
        """The training steps and generated tokens that capture found."""
        return [
            replace(step, ops=_shifted(step.ops, start), rank=part.metadata.get("rank"))
            for part, start in self.placed_parts()
            for step in part.steps
        ]

    @property
    def modules(self) -> Sequence[ModuleCall]:
        """The module calls around the operators, in the order in which they began."""
        parts = self.placed_parts()
        firsts = _starts(len(part.modules) for part, _ in parts)

        def load(index: int) -> ModuleCall:
            at = bisect.bisect_right(firsts, index) - 1
            (part, start), first = parts[at], firsts[at]
            call = part.modules[index - first]
            return replace(
                call,
                index=index,
                ops=_shifted(call.ops, start),
                parent=None if call.parent is None else first + call.parent,
                forward=None if call.forward is None else first + call.forward,
                rank=part.metadata.get("rank"),
            )

        return LazySequence(firsts[-1], load, "module call")

    def modules_around(self, op: Operator) -> list[ModuleCall]:
        """The module calls that an operator ran inside, the outermost first."""
        first = 0
        for part, start in self.placed_parts():
            if op.index < start + len(part.ops):
                inside = part.modules_around(replace(op, index=op.index - start))
                return [self.modules[first + call.index] for call in inside]
            first += len(part.modules)
        return []

    def sharing(self, buffers: Collection[int], near: int) -> Iterable[int]:
        """In order, the operators of `near`'s rank that may have a tensor in these buffers."""
        for part, start in self.placed_parts():
            if near < start + len(part.ops):
                return [start + index for index in part.sharing(buffers, near - start)]
        rank = self.ops[near].rank
        return (op.index for op in self.ops if op.rank == rank)

    def named(self, name: str) -> list[int]:
        """The indices of the operators that have this name."""
        return [op.index for op in self.ops if op.name == name]

    def uses(self, digests: Collection[str], near: int) -> list[Use]:
        """Where the rank of operator `near` reads or writes these digests, in operator order."""
        rank = self.ops[near].rank
        return [
            Use(op.index, tensor.type, tensor.index, written, tensor.digest)
            for op in self.ops
            for written, tensors in ((False, op.inputs), (True, op.outputs + op.changed_inputs))
            for tensor in tensors
            if tensor.digest in digests and op.rank == rank
        ]

    def op(self, key: int | str) -> Operator:
        """The operator with this index, or the only one with this name."""
        if isinstance(key, str) and not (key.isascii() and key.removeprefix("-").isdigit()):
            found = self.named(key)
        elif -len(self.ops) <= int(key) < len(self.ops):
            found = [int(key)]
        elif not (found := self.named(str(key))):
            span = f"its indices are 0 to {len(self.ops) - 1}" if self.ops else "it has none"
            raise AdumpError(f"{self.path} has no operator {key}: {span}")
        if not found:
            near = suggestion(str(key), {op.name for op in self.ops[:_MOST_SEARCHED]})
            raise AdumpError(
                f"{self.path} has no operator named {key!r}.{near or ' `adump ls` lists them.'}"
            )
        if len(found) > 1:
            some = ", ".join(map(str, found[:_MOST_LISTED]))
            some += ", ..." if len(found) > _MOST_LISTED else ""
            raise AdumpError(
                f"{self.path} has {len(found)} operators named {key!r}; give an index: {some}"
            )
        return self.ops[found[0]]

    def to_frame(self, statistics: bool = False) -> "pd.DataFrame":
        """A row per tensor. `statistics=True` reads the data, and adds min, max, mean and more."""
        import pandas as pd

        rows, measured = [], []
        for op in self.ops:
            for t in op.tensors:
                about = op.index, op.type, op.name, str(op.status), op.step, op.rank
                described = t.name, t.dtype_name, t.shape, t.digest, t.variable
                rows.append((*about, t.type.word, t.index, *described))
                if statistics:
                    measured.append(asdict(found) if (found := t.statistics()) else {})
        columns = "op type name status step rank role slot tensor dtype shape digest variable"
        frame = pd.DataFrame(rows, columns=columns.split())
        return frame.join(pd.DataFrame(measured)) if statistics else frame

    def ops_frame(self) -> "pd.DataFrame":
        """A row per operator."""
        import pandas as pd

        columns = ["index", "type", "name", "status", "step", "rank", "parent", "module"]
        columns += ["start_ns", "end_ns"]
        rows = map(operator.attrgetter(*columns), self.ops)
        frame = pd.DataFrame(list(rows), columns=columns, dtype=object)
        return frame.assign(status=frame["status"].map(str)).convert_dtypes()

    def _repr_html_(self) -> str:
        head = Dump(self.path, self.format, self.ops[: notebook.ROWS])
        frame = head.ops_frame()[["index", "type", "name", "status", "step"]]
        frame["outputs"] = [", ".join(t.signature for t in op.outputs) for op in head.ops]
        lines = [repr(self)[1:-1], self.incomplete and f"incomplete: {self.incomplete}"]
        return notebook.table([*lines, *self.problems[:5]], frame, len(self.ops))

    def __repr__(self) -> str:
        return f"<Dump {str(self.path)!r}: {self.format}, {len(self.ops):,} operators>"
