"""Faults that need no reference: stray writes and reads, and results that vary.

The kernel runs several times, with other bytes in all the memory that should not matter. If its
result changes, further runs tell which memory it read, or that it changes by itself.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np

from adump.builders.launch import exception_info
from adump.kernels.bounds.tolerances import default_tolerance
from adump.kernels.expected import Unchecked, operator_precision
from adump.model import dtypes, poison
from adump.model.operator import Operator
from adump.model.records import ExceptionInfo, Status, TensorType
from adump.model.tensor import Tensor
from adump.runtime import memory, rerun
from adump.runtime.bands import Area, Bands, Fill, Side, Stray

REPEATS = len(Fill)
VARIES = "its results vary from run to run, though only by rounding"
# No kernel raises these to say that it does not take an input.
_ACCIDENTS = (LookupError, ArithmeticError, NameError, AttributeError, MemoryError, SystemExit)

Run = Callable[[Callable[[], Any]], Any]


class Trouble(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    STRAY_WRITE = "stray write"
    CHANGED_INPUT = "changed input"
    RACE = "race"
    STRAY_READ = "stray read"
    UNINITIALISED = "uninitialised"  # it reads an output or a workspace before writing it
    UNWRITTEN = "unwritten"
    WRONG = "wrong"  # only a reference can say this
    ERROR = "error"
    REFUSED = "refused"


@dataclass(frozen=True)
class Guarded:
    """What came of running a kernel under guard."""

    op: Operator  # with the results of its first run, if that ended
    trouble: Trouble | None = None
    text: str = ""
    others: tuple[Operator, ...] = ()  # the runs whose results were not the same as the first's
    calls: int = 1

    @property
    def marked(self) -> Operator:
        """The operator for a dump, in which a diff finds the trouble too."""
        if self.trouble is None or self.op.exception:
            return self.op
        exception = ExceptionInfo(type=self.trouble.value, message=self.text)
        return replace(self.op, status=Status.FAILED, exception=exception)


def ended(op: Operator, trouble: Trouble, text: str) -> Guarded:
    """For a kernel that did not return."""
    bare = replace(
        op,
        inputs=tuple(replace(tensor, after=None) for tensor in op.inputs),
        outputs=tuple(rerun.emptied(tensor, "the kernel failed") for tensor in op.outputs),
        workspaces=tuple(rerun.emptied(tensor, "the kernel failed") for tensor in op.workspaces),
        exception=None,
    )
    return Guarded(bare, trouble, text)


def guarded(op: Operator, kernel: Callable[..., Any], repeats: int, run: Run) -> Guarded:
    """Run `kernel` on the inputs of `op` at least `repeats` times. `run` makes each call."""
    runs = _Runs(op, kernel, run)
    try:
        found = runs.examine(repeats)
    except _Strayed as strayed:
        found = Guarded(strayed.op, Trouble.STRAY_WRITE, str(strayed))
    except Unchecked:
        raise
    except (Exception, SystemExit) as error:
        # An input that the kernel took once is not one that it refuses.
        accident = isinstance(error, _ACCIDENTS) or runs.calls > 1
        trouble = Trouble.ERROR if accident else Trouble.REFUSED
        found = ended(op, trouble, f"it raised {type(error).__name__}: {error}")
        failed = replace(found.op, status=Status.FAILED, exception=exception_info(error, op.task))
        found = replace(found, op=failed)
    return replace(found, calls=runs.calls)


def with_inputs_checked(found: Guarded, may_change: Collection[int]) -> Guarded:
    """`found`, with a change to any input outside the slots `may_change` as its trouble."""
    changed = [t for t in found.op.inputs if t.after and t.index not in may_change]
    for tensor in () if found.trouble else changed:
        assert tensor.after
        due = _under_results(found.op, tensor)
        before, after = (_bytes(t).reshape(tensor.size, -1) for t in (due, tensor.after))
        if count := int((before != after).any(axis=1).sum()):
            text = f"it changes {count:,} of the {tensor.size:,} elements of its input"
            return replace(found, trouble=Trouble.CHANGED_INPUT, text=f"{text} {_name(tensor)}")
    return found


def _under_results(op: Operator, tensor: Tensor) -> Tensor:
    """An input as it must be once the outputs and workspaces that share its memory are written."""
    sharing = [
        other
        for other in (*op.workspaces, *op.outputs)
        if other.has_data and other.place and tensor.place
        if other.place.buffer == tensor.place.buffer
    ]
    (values, *views), _ = memory.rebuild([tensor, *sharing], poisoned=False)
    for view, other in zip(views, sharing, strict=True):
        memory.store(view, other.numpy())
    return Tensor.of(values)


class _Strayed(Exception):
    def __init__(self, op: Operator, stray: Stray) -> None:
        tensor, side = stray.area
        text = f"it writes {stray.size:,} bytes {side} {_name(tensor)}"
        text += _strides(tensor)
        if side is not Side.BETWEEN and stray.distance:
            text += f"; the nearest is {stray.distance:,} bytes away"
        super().__init__(text)
        self.op = op


class _Runs:
    def __init__(self, op: Operator, kernel: Callable[..., Any], run: Run) -> None:
        self._op, self._kernel, self._run = op, kernel, run
        self._tensors = [*op.inputs, *rerun.buffers_of(op, kernel).values()]
        self._areas: list[Area] = []
        self.calls = 0

    def _once(self, fill: Fill, but: tuple[Area, Fill] | None = None) -> Operator:
        bands = Bands(self._tensors, lambda area: but[1] if but and area == but[0] else fill)
        self._areas = bands.areas
        self.calls += 1
        op = rerun.on_arrays(self._op, self._kernel, bands.arrays, bands.poisoned, self._run)
        # A kernel may return the same buffer each time.
        outputs = (
            replace(rerun.holding(t, t.numpy().copy()), poisoned=t.poisoned) for t in op.outputs
        )
        op = replace(op, outputs=tuple(outputs), status=Status.OK, exception=None)
        if strays := bands.strays():
            raise _Strayed(op, strays[0])
        return op

    def examine(self, repeats: int) -> Guarded:
        first = self._once(Fill.POISON)
        fills = itertools.islice(itertools.cycle(Fill), 1, repeats)
        odd: dict[Fill, Operator] = {}
        for fill in fills:
            if _differ(first, op := self._once(fill), roughly=fill in odd):
                odd[fill] = op
        return self._explain(first, odd) if odd else Guarded(first)

    def _explain(self, first: Operator, odd: dict[Fill, Operator]) -> Guarded:
        """Why the results of the runs in `odd` were not those of the first."""
        runs = {fill: [odd.get(fill, first), self._once(fill), self._once(fill)] for fill in Fill}
        runs[Fill.POISON].append(first)
        pairs = [(ops[0], op) for ops in runs.values() for op in ops[1:]]
        others = tuple(op for ops in runs.values() for op in ops if _differ(first, op))
        if uneven := next((pair for pair in pairs if _differ(*pair, roughly=True)), None):
            count = _differ(*uneven, roughly=True)
            text = f"equal inputs gave other results in {count:,} of the elements, as a race would"
            return Guarded(first, Trouble.RACE, text, others)
        noisy = any(_differ(*pair) for pair in pairs)
        clean = runs[Fill.PLAIN][0]
        fill = next((fill for fill in Fill if _differ(clean, runs[fill][0], noisy)), None)
        if fill is None:
            return Guarded(replace(first, notes=(*first.notes, VARIES)), others=others)
        for area in list(self._areas):
            if _differ(clean, self._once(Fill.PLAIN, (area, fill)), noisy):
                if count := _unwritten(area, first, clean):
                    text = f"it leaves {count:,} of the elements of {_name(area.tensor)} unwritten"
                    return Guarded(first, Trouble.UNWRITTEN, text, others)
                return Guarded(runs[fill][0], *_reading(area), others)
        text = "its results depend on memory outside its inputs"
        return Guarded(runs[fill][0], Trouble.STRAY_READ, text, others)


def _unwritten(area: Area, poisoned: Operator, zeroed: Operator) -> int:
    """How many elements of an output kept both fills. A `+=` keeps the poison alone."""
    if area.side is not Side.INSIDE or area.tensor.type is not TensorType.OUTPUT:
        return 0
    one, other = (op.outputs[area.tensor.index] for op in (poisoned, zeroed))
    kept = _bytes(one).reshape(one.size, -1) == np.frombuffer(poison.pattern(one.dtype_name), "u1")
    zeros = _bytes(other).reshape(one.size, -1) == 0
    holds_poison = kept.all(axis=1)
    return int(holds_poison.sum()) if zeros[holds_poison].all() else 0


def _reading(area: Area) -> tuple[Trouble, str]:
    tensor, side = area
    if side is Side.INSIDE:
        return Trouble.UNINITIALISED, f"it reads {_name(tensor)} before it writes it"
    return Trouble.STRAY_READ, f"it reads {side} {_name(tensor)}{_strides(tensor)}"


def _strides(tensor: Tensor) -> str:
    steps = [step // tensor.dtype.itemsize for step in tensor.memory_strides or ()]
    return f", whose strides are {steps}" if steps else ""


def _name(tensor: Tensor) -> str:
    return tensor.name if tensor.name.isidentifier() else tensor.label


def _bytes(tensor: Tensor) -> dtypes.Array:
    return np.frombuffer(tensor.numpy().tobytes(), np.uint8)


def _left(op: Operator) -> Sequence[Tensor]:
    """The outputs, and the inputs as the kernel left them."""
    return [*op.outputs, *(tensor.after or tensor for tensor in op.inputs)]


def _differ(one: Operator, other: Operator, roughly: bool = False) -> int:
    """How many elements of two runs' results differ: at all, or `roughly`, beyond rounding."""
    count = 0
    for ours, theirs in itertools.zip_longest(_left(one), _left(other)):
        if ours is None or theirs is None or ours.signature != theirs.signature:
            return max((ours or theirs).size, 1)
        if ours.source is theirs.source or rerun.same_values(ours, theirs):
            continue
        a, b = dtypes.widen(ours.numpy()), dtypes.widen(theirs.numpy())
        precision = operator_precision(one, ours) if a.dtype.kind in "fc" else None
        if precision is None:
            count += int(np.count_nonzero(a != b))
            continue
        rtol, share = default_tolerance(precision) if roughly else (0.0, 0.0)
        with np.errstate(all="ignore"):
            finite = np.abs(a[np.isfinite(a)])
            atol = share * float(np.median(finite)) if finite.size else 0.0
            count += int(np.count_nonzero(~np.isclose(a, b, rtol, atol, equal_nan=True)))
    return count
