"""Where in a tensor the wrong elements lie, and the words for it."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from adump.analysis.compare.elements import ElementCheck
from adump.analysis.diagnose.words import plural
from adump.model import threads
from adump.model.blocks import Box, Shape, overlap
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

_MOST_MARKS = 1 << 22  # along one axis; a longer one is marked in coarser steps
_MOST_RUNS = 4
_FILLED = 0.9  # a few elements of a wrong region are right by chance
_SHORTEST_OFFSET = 1 << 15  # the first offset that a narrow integer cannot hold
# An output's attribute "blocks": a name, a size, and an axis or None where the tensor is flat.
_Size = Annotated[int, msgspec.Meta(ge=1)]
_Axis = Annotated[int, msgspec.Meta(ge=0)]
_Blocks = list[tuple[str, _Size, _Axis | None]]


@dataclass(frozen=True)
class Location:
    shape: Shape
    count: int
    boxes: list[Box]  # those that hold a wrong element
    marks: list[Array]  # for each axis, which of its steps hold one
    first: int  # flat positions, in C order
    last: int

    @property
    def first_index(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.first, self.shape))) if self.shape else ()

    def indices(self, axis: int) -> Array:
        """The indices along `axis` that hold a wrong element."""
        return np.flatnonzero(self.marks[axis]) * _grain(self.shape[axis])

    def spanned(self, box: Box) -> Array:
        """Which elements of `box` lie among the wrong ones: along every axis, and in memory."""
        inside, flat = np.ones(1, bool), np.zeros(1, np.int64)
        sides = np.ix_(*(np.arange(side.start, side.stop) for side in box))
        for at, marks, length in zip(sides, self.marks, self.shape, strict=True):
            inside, flat = inside & marks[at // _grain(length)], flat * length + at
        return np.asarray(inside & (flat >= self.first) & (flat <= self.last))

    @property
    def is_solid(self) -> bool:
        return self.density >= _FILLED

    @property
    def density(self) -> float:
        """The share of one box, or of one run of memory, that the wrong elements fill."""
        ends = [self.indices(axis)[[0, -1]] for axis in range(len(self.shape))]
        box = math.prod(int(last - first) + 1 for first, last in ends)
        return self.count / min(box, self.last - self.first + 1)


def _grain(length: int) -> int:
    return 1 << ((length - 1) // _MOST_MARKS).bit_length()


def locate(check: ElementCheck, among: Box | None = None) -> Location:
    """`among` is a box that is known to hold all the wrong elements."""
    shape = check.actual.shape
    suspects = (box for box in check.boxes() if among is None or overlap(box, among))
    marks = [np.zeros(-(-length // _grain(length)), bool) for length in shape]
    count, boxes, ends = 0, [], []
    for box, bad in threads.in_parallel(lambda box: (box, check.block(box).bad), suspects):
        if not (wrong := int(np.count_nonzero(bad))):
            continue
        count += wrong
        boxes.append(box)
        for axis, side in enumerate(box):
            hit = bad.any(axis=tuple(other for other in range(bad.ndim) if other != axis))
            marks[axis][(np.flatnonzero(hit) + side.start) // _grain(shape[axis])] = True
        flat = bad.ravel()
        for offset in (flat.argmax(), flat.size - 1 - flat[::-1].argmax()):
            inside = np.unravel_index(offset, bad.shape)
            index = [side.start + int(at) for side, at in zip(box, inside, strict=False)]
            ends.append(int(np.ravel_multi_index(index, shape)) if shape else 0)
    return Location(shape, count, boxes, marks, min(ends, default=0), max(ends, default=0))


def axis_word(axes: tuple[str, ...], axis: int, rank: int) -> str:
    return axes[axis] if len(axes) == rank and axes[axis] else f"axis {axis}"


def describe(location: Location, axes: tuple[str, ...]) -> str:
    shape, count = location.shape, location.count
    size = math.prod(shape)
    if count == 1:
        return f"one element, {list(location.first_index)}"
    if count == size:
        return "every element"
    spanned = math.prod(
        min(int(marks.sum()) * _grain(length), length)
        for marks, length in zip(location.marks, shape, strict=True)
    )
    run = location.last - location.first + 1
    at_limit = location.first >= _SHORTEST_OFFSET and not location.first & (location.first - 1)
    if (
        count >= _FILLED * run
        and at_limit
        and location.last == size - 1
        and run > location.first // 4
    ):
        return f"from flat offset 2^{location.first.bit_length() - 1} ({location.first}) on"
    if count >= _FILLED * run and (len(shape) == 1 or run < 0.97 * spanned) and run < 0.97 * size:
        flat = "elements" if len(shape) == 1 else "in memory order, elements"
        return (
            f"{flat} {location.first}..{location.last}{_tail(location.first, location.last, size)}"
        )
    parts = [_along(location, axis, axes) for axis in range(len(shape))]
    narrow = [text for text, whole in parts if text and not whole]
    if not narrow:
        if count > size / 2:
            return f"{min(100 * count // size, 99)}% of the elements, at every index of each axis"
        return f"scattered over the tensor, in {100 * count / size:.2g}% of its elements"
    if count < spanned / 2:
        return f"scattered within {', '.join(narrow)}"
    return ", ".join(text for text, _ in parts if text)


def _along(location: Location, axis: int, axes: tuple[str, ...]) -> tuple[str, bool]:
    """The words for one axis, and whether they leave all of it in."""
    length = location.shape[axis]
    word = axis_word(axes, axis, len(location.shape))
    named = word != f"axis {axis}"
    one, many = (word, plural(word)) if named else (f"{word} at",) * 2
    at, grain = location.indices(axis), _grain(length)
    if at.size == location.marks[axis].size:
        return ("" if length == 1 else f"every {word}" if named else f"all of {word}"), True
    breaks = np.flatnonzero(np.diff(at) > grain)
    starts = at[np.r_[0, breaks + 1]]
    stops = np.minimum(at[np.r_[breaks, -1]] + grain, length) - 1
    periods, widths = np.unique(np.diff(starts)), np.unique((stops - starts)[:-1])
    if starts.size > 2 and periods.size == widths.size == 1 and stops[-1] - starts[-1] <= widths[0]:
        first = _runs(starts[:1], stops[:1])
        return f"{many} {first} and on with stride {periods[0]} up to {stops[-1]}", False
    if starts.size > _MOST_RUNS:
        if stops[-1] - starts[0] > 0.9 * length:
            return f"scattered over {'the ' + many if named else word}", True
        return f"{many} {starts[0]}..{stops[-1]} (with gaps)", False
    tail = _tail(int(starts[0]), int(stops[0]), length) if starts.size == 1 else ""
    return f"{one if at.size == 1 else many} {_runs(starts, stops)}{tail}", False


def _runs(starts: Array, stops: Array) -> str:
    runs = zip(starts.tolist(), stops.tolist(), strict=True)
    return " and ".join(str(a) if a == b else f"{a}..{b}" for a, b in runs)


def _tail(first: int, last: int, length: int) -> str:
    tile = first & -first  # the largest power of two that divides it
    is_tail = last == length - 1 and tile >= 4 and length - first < tile
    return f" (the tail after the last full tile of {tile})" if is_tail else ""


def describe_blocks(location: Location, tensor: Tensor) -> str:
    """Which of the blocks that the kernel stores hold a wrong element."""
    try:
        blocks = msgspec.convert(tensor.attrs.get("blocks", []), _Blocks)
    except msgspec.ValidationError:  # an attribute of the user's that has the same name
        return ""
    told = []
    for name, size, axis in blocks:
        if axis is None:
            length, along = math.prod(location.shape), "in memory order"
            at = np.arange(location.first // size, location.last // size + 1)
        elif axis < len(location.shape):
            length, along = location.shape[axis], f"along axis {axis}"
            at = np.unique(location.indices(axis) // size)
        else:
            continue
        if at.size < (count := -(-length // size)):
            breaks = np.flatnonzero(np.diff(at) > 1)
            runs = at[np.r_[0, breaks + 1]], at[np.r_[breaks, -1]]
            which = _runs(*runs) if breaks.size < _MOST_RUNS else f"{at[0]}..{at[-1]} (with gaps)"
            word = "block" if at.size == 1 else "blocks"
            told.append(f"{word} {which} of 0..{count - 1} {along} ({name} = {size})")
    return ", ".join(told)


def describe_messages(location: Location, check: ElementCheck) -> str:
    """Which messages the wrong rows of a batch came from."""
    batch = check.actual.batch
    if batch is None or not 0 <= batch.axis < len(location.shape):
        return ""
    rows = [row for row in location.indices(batch.axis).tolist() if row < len(batch.messages)]
    told = [f"batch row {row} is message {batch.messages[row]}" for row in rows[:8]]
    if rest := sorted({batch.messages[row] for row in rows[8:]}):
        told.append(f"{len(rows) - 8} more rows are among messages {rest[0]}..{rest[-1]}")
    return ", ".join(told)
