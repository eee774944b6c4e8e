"""Mistakes that put right values in wrong places."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from adump.analysis.compare.elements import CheckedBlock, ElementCheck
from adump.analysis.diagnose.hypothesis import Hypothesis, View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model.blocks import Box, box_shape, sides_within, window
from adump.model.dtypes import Array
from adump.model.sources import Source
from adump.model.tensor import Tensor

IndexMap = Callable[[Array], Array]

_LOADED_ELEMENTS = 1 << 22  # the most that is searched as one flat run, or along one axis
_FEWEST_WRONG = 4  # fewer values turn up elsewhere in a tensor by chance
_WITNESSES = 8


def _rearranged(
    mismatch: Mismatch, kind: str, text: str, move: Callable[[Tensor], Source]
) -> Hypothesis[View]:
    source = move(mismatch.check.expected)
    return Hypothesis(kind, text, lambda view: source(view.box))


def _flat_positions(box: Box, shape: tuple[int, ...]) -> Array:
    grid = np.ix_(*(np.arange(side.start, side.stop) for side in box))
    return np.asarray(np.ravel_multi_index(grid, shape))


def _loaded(mismatch: Mismatch) -> Mismatch:
    """The same with its expected values and bound in memory."""
    check = mismatch.check
    expected, bound = (
        t and Tensor.of(replace(t, shape=check.actual.shape).numpy())
        for t in (check.expected, check.bound)
    )
    assert expected is not None
    return replace(mismatch, check=replace(check, expected=expected, bound=bound))


def transposed(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    shape = mismatch.location.shape
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    if mismatch.location.count < 2 or len(long_axes) < 2:
        return
    for one, other in itertools.combinations(long_axes, 2):
        if shape[one] == shape[other]:
            order = [{one: other, other: one}.get(axis, axis) for axis in range(len(shape))]

            def swap(tensor: Tensor, order: list[int] = order) -> Source:
                return lambda box: tensor.read(tuple(box[axis] for axis in order)).transpose(order)

            text = f"transposed: {mismatch.word(one)} and {mismatch.word(other)} are swapped"
            yield _rearranged(mismatch, "transposed", text, swap)
    if math.prod(shape) > _LOADED_ELEMENTS or len(long_axes) > 4:
        return
    mismatch = _loaded(mismatch)
    for moved_axes in itertools.islice(itertools.permutations(long_axes), 1, None):
        places = dict(zip(long_axes, moved_axes, strict=True))
        order = [places.get(axis, axis) for axis in range(len(shape))]

        def written(tensor: Tensor, order: list[int] = order) -> Source:
            turned = tensor.numpy().transpose(order)
            return lambda box: turned[np.unravel_index(_flat_positions(box, shape), turned.shape)]

        def read(tensor: Tensor, order: list[int] = order) -> Source:
            turned = tensor.numpy().reshape([shape[axis] for axis in order])
            return lambda box: turned.transpose(np.argsort(order))[box]

        yield _rearranged(
            mismatch, "transposed", f"transposed: written in axis order {order}", written
        )
        yield _rearranged(mismatch, "transposed", f"transposed: read in axis order {order}", read)


def moved(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    """Shifts, repeats and permutations along each axis, and then through memory."""
    shape = mismatch.location.shape
    if mismatch.location.count < _FEWEST_WRONG or not mismatch.wrong.actual.any():
        return
    long_axes = [axis for axis, length in enumerate(shape) if length > 1]
    small = math.prod(shape) <= _LOADED_ELEMENTS
    mismatch = _loaded(mismatch) if small else mismatch
    for finder in (_shifts, _repeats, _permutations):
        for axis in long_axes:
            for kind, text, source, spared in finder(mismatch.check, mismatch.worst, axis):
                found = _rearranged(
                    mismatch,
                    kind,
                    text.format(along=f"along {mismatch.word(axis)}"),
                    lambda tensor: _gathered(tensor, axis, source),  # noqa: B023
                )
                yield _sparing(found, axis, spared)
        if small and len(long_axes) > 1 and finder is not _permutations:
            yield from _through_memory(mismatch, finder)


_Found = Iterator[tuple[str, str, IndexMap, range]]


def _through_memory(
    mismatch: Mismatch, finder: Callable[[ElementCheck, tuple[int, ...], int], _Found]
) -> Iterator[Hypothesis[View]]:
    check, shape = mismatch.check, mismatch.location.shape
    actual, expected, bound = (
        t and Tensor.of(t.numpy().reshape(-1)) for t in (check.actual, check.expected, check.bound)
    )
    assert actual is not None
    assert expected is not None
    flat = ElementCheck(actual, expected, check.tolerance, bound)
    worst = int(np.ravel_multi_index(mismatch.worst, shape))
    for kind, text, source, spared in finder(flat, (worst,), 0):

        def predict(view: View, source: IndexMap = source, spared: range = spared) -> Array:
            at = _flat_positions(view.box, shape)
            edge = (at >= spared.start) & (at < spared.stop)
            return np.ma.masked_array(expected.numpy()[source(at)], edge)

        yield Hypothesis(kind, text.format(along="in memory"), predict)


def _sparing(hypothesis: Hypothesis[View], axis: int, spared: range) -> Hypothesis[View]:
    """The hypothesis, with no claim about the indices that a shift leaves empty."""

    def predict(view: View) -> Array:
        at, rank = np.arange(view.box[axis].start, view.box[axis].stop), len(view.box)
        edge = ((at >= spared.start) & (at < spared.stop)).reshape(-1, *[1] * (rank - axis - 1))
        values = hypothesis.predict(view)
        return np.ma.masked_array(values, np.broadcast_to(edge, values.shape))

    return replace(hypothesis, predict=predict) if spared else hypothesis


def _gathered(tensor: Tensor, axis: int, source: IndexMap) -> Source:
    def read(box: Box) -> Array:
        wanted = source(np.arange(box[axis].start, box[axis].stop))
        # Read the distinct indices in runs, and bridge gaps that are cheaper to read than to skip.
        needed = np.unique(wanted)
        gap = max(4096 * wanted.size // math.prod(box_shape(box)), 1)
        parts = []
        for run in np.split(needed, np.flatnonzero(np.diff(needed) > gap) + 1):
            side = slice(int(run[0]), int(run[-1]) + 1)
            parts.append(
                tensor.read((*box[:axis], side, *box[axis + 1 :])).take(run - run[0], axis)
            )
        return np.concatenate(parts, axis).take(np.searchsorted(needed, wanted), axis)

    return read


def _lines(
    check: ElementCheck, worst: tuple[int, ...], axis: int, count: int
) -> tuple[int, CheckedBlock]:
    """Up to `count` lines along `axis` near the worst element, as [index, line], and the first
    index that they cover."""
    shape = check.actual.shape
    span = min(shape[axis], _LOADED_ELEMENTS // 8)
    count = max(min(count, _LOADED_ELEMENTS // 8 // span), 1)
    sides = list(sides_within((*shape[:axis], 1, *shape[axis + 1 :]), count))
    sides[axis] = span
    block = check.block(box := window(shape, worst, sides))
    return box[axis].start, CheckedBlock(
        *(np.moveaxis(side, axis, 0).reshape(span, -1) for side in block)
    )


def _numbers(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values.astype("c16" if values.dtype.kind == "c" else "f8")))


def _shifts(check: ElementCheck, worst: tuple[int, ...], axis: int) -> _Found:
    """The offset at which most of a few wrong values turn up among the expected ones."""
    _, lines = _lines(check, worst, axis, 4)
    length, span = check.actual.shape[axis], len(lines.bad)
    rows, columns = np.nonzero(lines.bad)
    misses = np.zeros(span)
    for pick in np.linspace(0, rows.size - 1, _WITNESSES).astype(int) if rows.size else ():
        row, column = rows[pick], columns[pick]
        gap = np.abs(_numbers(lines.expected[:, column]) - _numbers(lines.actual[row, [column]]))
        limit = float(lines.error[row, column]) / 2
        misses += np.roll(np.minimum(gap / min(limit, 1e300), 1), -row)
    misses[0] = np.inf
    ahead = int(misses.argmin())
    shift = -ahead if ahead < span / 2 else span - ahead
    wrong = np.flatnonzero(lines.bad.any(axis=1))
    if not wrong.size:
        return
    if (
        span == length
        and wrong.size <= span / 2
        and not np.isin((wrong - shift) % span, wrong).any()
    ):
        return  # the source is still in its own place as well, which makes this a repeat
    text = f"shifted by {shift:+} {{along}}"
    yield "shifted", f"{text}, wrapping around", lambda at: (at - shift) % length, range(0)
    if abs(shift) <= wrong.size / 2 and abs(shift) < length / 2:
        spared = range(shift) if shift > 0 else range(length + shift, length)
        yield "shifted", text, lambda at: (at - shift) % length, spared


def _repeats(check: ElementCheck, worst: tuple[int, ...], axis: int) -> _Found:
    """A block whose values turn up again, once or from there on."""
    start, lines = _lines(check, worst, axis, 4)
    wrong = np.flatnonzero(lines.bad.any(axis=1))
    if not wrong.size:
        return
    first, last = int(wrong[0]), int(wrong[-1])
    window = min(_WITNESSES, int(np.argmax(np.diff(wrong, append=-1) != 1)) + 1)
    expected = _numbers(lines.expected)

    def best(width: int) -> int:
        stop = len(expected) - width + 1
        gaps = sum(
            np.abs(expected[at : stop + at] - _numbers(lines.actual[first + at])).sum(axis=1)
            for at in range(width)
        )
        return int(np.argmin(gaps))

    for origin in dict.fromkeys(map(best, (window, min(window, 2), 1))):
        widths = [first - origin, last - first + 1] if origin < first else [last - first + 1]
        widths += [1 << bits for bits in range(max(last - first, 1).bit_length())]
        for width in dict.fromkeys(sorted(widths)):
            if (
                origin + width > len(expected)
                or origin <= first < origin + width
                or first < origin <= last
            ):
                continue
            low, at = start + origin, start + first
            block = f"index {low}" if width == 1 else f"the block {low}..{low + width - 1}"
            yield (
                "repeated",
                f"one block repeated: {block} {{along}} appears again from {at}",
                lambda index, low=low, at=at, width=width: low + (index - at) % width,  # type: ignore[misc]
                range(0),
            )


def _permutations(check: ElementCheck, worst: tuple[int, ...], axis: int) -> _Found:
    """Sort the wrong slices of both sides by one projection, and pair them off."""
    length = check.actual.shape[axis]
    yield "permuted", "permuted: reversed {along}", lambda at: length - 1 - at, range(0)
    _, lines = _lines(check, worst, axis, 32)
    wrong = np.flatnonzero(lines.bad.any(axis=1))
    if len(lines.bad) < length or wrong.size < 2:
        return
    weights = np.random.default_rng(0).normal(size=lines.bad.shape[1:])
    ours, theirs = (_numbers(side[wrong]) for side in lines[:2])
    mine, other = (
        np.argsort((side @ weights).real + (side @ weights).imag) for side in (ours, theirs)
    )
    if weights.size > 1:  # rounding may have swapped near neighbours in the order
        near = np.clip(np.arange(wrong.size)[:, None] + np.arange(-3, 4), 0, wrong.size - 1)
        gaps = [np.abs(ours[mine] - theirs[other[column]]).sum(axis=1) for column in near.T]
        other = other[near[np.arange(wrong.size), np.argmin(gaps, axis=0)]]
    source = np.arange(length)
    source[wrong[mine]] = wrong[other]
    shown = ", ".join(f"{at} holds {source[at]}" for at in wrong[:3].tolist())
    if wrong.size > 3:
        shown += ", ..."
    text = f"permuted {{along}}: index {shown}"
    yield "permuted", text, source.__getitem__, range(0)
