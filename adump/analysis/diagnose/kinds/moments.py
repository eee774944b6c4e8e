"""The mean and variance of rows, with their slips; and the ways that a tensor is cut into rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.kinds import reducing
from adump.analysis.diagnose.kinds.steps import Steps
from adump.model.blocks import Shape
from adump.model.dtypes import Array

VARIANCE = "the variance"
_BOTH = "each of the statistics (mean and variance)"
_ONE_PASS = "each of the statistics (the sums of x and of x^2)"
_MOST_GROUPS = 64


@dataclass(frozen=True)
class Layout:
    """The `axes` that a row runs over. With `groups`, the axis `channels` is first split in two."""

    axes: tuple[int, ...]
    groups: int = 0
    channels: int = 1
    interleaved: bool = False

    def _split(self, shape: Shape) -> Shape:
        if not self.groups:
            return shape
        at, sides = self.channels, (self.groups, shape[self.channels] // self.groups)
        return *shape[:at], *(sides[::-1] if self.interleaved else sides), *shape[at + 1 :]

    def _order(self, rank: int) -> list[int]:
        return [*(axis for axis in range(rank) if axis not in self.axes), *self.axes]

    def rows(self, x: Array) -> Array:
        split = x.reshape(self._split(x.shape))
        moved = split.transpose(self._order(split.ndim))
        return moved.reshape(*moved.shape[: split.ndim - len(self.axes)], -1)

    def back(self, rows: Array, shape: Shape) -> Array:
        """A value for each row, or for each of its elements, in the tensor's own shape."""
        split = self._split(shape)
        order = self._order(len(split))
        sides = [split[axis] for axis in order]
        outer = sides[: len(sides) - len(self.axes)]
        full = np.broadcast_to(rows, (*outer, int(np.prod(sides[len(outer) :]))))
        return full.reshape(sides).transpose(np.argsort(order)).reshape(shape)

    def __str__(self) -> str:
        if self.groups:
            return f"over {self.groups} {'interleaved groups' if self.interleaved else 'groups'}"
        return f"over {'axis' if len(self.axes) == 1 else 'axes'} {', '.join(map(str, self.axes))}"


def layouts(shape: Shape) -> list[Layout]:
    rank = len(shape)
    every = tuple(range(rank))
    sets = [every[first:] for first in reversed(every)] + [(axis,) for axis in every]
    sets += [every[:axis] + every[axis + 1 :] for axis in every] + [every[1:-1]]
    found = [Layout(axes) for axes in dict.fromkeys(sets) if np.prod([shape[a] for a in axes]) > 1]
    for channels in dict.fromkeys((1, rank - 1)) if rank > 1 else ():
        for groups in range(2, min(shape[channels], _MOST_GROUPS + 1)):
            if shape[channels] % groups == 0:
                axes = tuple(axis for axis in range(1, rank + 1) if axis != channels)
                found.append(Layout(axes, groups, channels))
    return found


def other_layouts(shape: Shape, own: Layout) -> Iterator[tuple[str, Layout]]:
    found = layouts(shape)
    if own.groups:
        axes = tuple(axis for axis in range(1, len(shape) + 1) if axis != own.channels + 1)
        found.append(Layout(axes, own.groups, own.channels, interleaved=True))
    return ((f"{other}, not {own}", other) for other in found if other != own)


def of_rows(
    steps: Steps, rows: Array, centred: bool, correction: int | None
) -> tuple[Array, Array]:
    """The mean and the variance; if not `centred`, zero and the mean square."""
    length, slip = rows.shape[-1], partial(steps.slip, "wrong variance")
    sizes, extra = indexing.tiles(length), [n - length for n in indexing.padded_lengths(length)]
    text = "the statistics' loads have no mask: {} elements of the next row count"
    if count := steps.sized("unmasked", text, [1, *extra]):
        flat = np.concatenate([rows.ravel(), np.full(count, np.nan)])
        starts = np.arange(0, rows.size, length).reshape(*rows.shape[:-1], 1)
        rows = flat[starts + np.arange(length + count)]
        steps.has_gaps = True
    flat = rows.reshape(-1, rows.shape[-1])
    text = "the statistics (mean and variance) are another row's: they are read {}"
    sources = partial(reducing.other_rows, len(flat))
    if (source := steps.choice("wrong row", text, sources)) is not None:
        rows = flat[source].reshape(rows.shape)
    text = "each {} rows share one mean and variance: the statistics run over the whole tile"
    if size := steps.sized("wrong axis", text, indexing.tiles(len(flat))):
        pooled = [_block_means(power.mean(-1), size) for power in (flat * centred, flat**2)]
        mean, square = (values.reshape(*rows.shape[:-1], 1) for values in pooled)
        return mean, square - mean**2
    text = f"the statistics count {{}} lanes of zero padding, and divide by more than {length}"
    if count := steps.sized("padding counted", text, extra if centred else ()):
        rows, length = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, count)]), length + count
    text = "each block of {} is normalised separately, with statistics of its own"
    if size := steps.sized("blocks apart", text, sizes):
        mean = _block_means(rows, size) * centred
        return mean, _block_means((rows - mean) ** 2, size)
    text = "the statistics come from the first {} elements only: the rest are missing"
    if count := steps.sized("dropped term", text, {length // n * n for n in sizes} | {*sizes}):
        rows, length = rows[..., :count], count
    divisor = steps.constant("wrong divisor", "the count that divides the statistics", length)
    weights: Array | float = 1.0
    text = "the means of blocks of {} are averaged with equal weights, though the last is partial"
    if size := steps.sized("reweighted term", text, [n for n in sizes if length % n]):
        weights = length / -(-length // size) / np.bincount(np.arange(length) // size)
        weights = reducing.spread(weights, size, length)
    mean = np.zeros((*rows.shape[:-1], 1))
    if centred or slip("the mean is subtracted, as in layer norm, though RMS norm has none"):
        mean = steps.reduce(["the mean's sum", _BOTH], np.add, rows * weights)
        mean = mean / steps.constant("wrong divisor", "the count that divides the mean", divisor)
        mean = steps.value("the mean", mean)
    squares = steps.value("each square", _squares(steps, rows, mean, centred)) * weights
    total = steps.reduce(["the sum of squares (variance)", _BOTH], np.add, squares)
    text = "{} lanes of padding are not masked after the mean is subtracted: each adds mean^2"
    if centred:
        total = total + steps.sized("padding counted", f"{text} to the variance", extra) * mean**2
    variance = (
        total if correction is None else total / _variance_divisor(steps, divisor, correction)
    )
    if centred and steps.tests(_ONE_PASS):
        sums = [steps.reduce([_ONE_PASS], np.add, terms) / length for terms in (rows, rows**2)]
        mean, variance = sums[0], sums[1] - sums[0] ** 2
    text = f"the one-pass variance divides by the padded length {{}}, not {length}"
    if centred and (count := steps.sized("wrong divisor", text, [length + n for n in extra])):
        variance = (rows**2).sum(-1, keepdims=True) / count - mean**2
    return mean, steps.value(VARIANCE, variance)


def _block_means(rows: Array, size: int) -> Array:
    length = rows.shape[-1]
    sums = reducing.by_block(np.add, rows, size)
    return reducing.spread(sums / np.bincount(np.arange(length) // size), size, length)


def _squares(steps: Steps, rows: Array, mean: Array, centred: bool) -> Array:
    slip, length = partial(steps.slip, "wrong variance"), rows.shape[-1]
    if slip("the variance sums absolute values, not squares"):
        return np.asarray(np.abs(rows - mean))
    if slip("the variance's terms are not squared"):
        return np.asarray(rows - mean)
    if centred:
        if slip("the variance is the mean square: the mean is not subtracted (not centred)"):
            return rows**2
        if slip("the variance is E[x^2] - E[x]: the mean is not squared"):
            return np.asarray(rows**2 - mean)
        if slip("the variance is E[x^2] + E[x]^2: the sign is wrong"):
            return np.asarray(rows**2 + mean**2)
        text = "merging the variances of blocks of {} (Welford) lacks the term for their means"
        if size := steps.sized("wrong variance", text, indexing.tiles(length)):
            return np.asarray((rows - _block_means(rows, size)) ** 2)
        text = "merging the variances of {} lanes (Welford) lacks the term for their means"
        if size := steps.sized("wrong variance", text, indexing.tiles(length)):
            counts = reducing.per_lane(size, np.add, np.ones(length))
            return np.asarray((rows - reducing.per_lane(size, np.add, rows) / counts) ** 2)
        for when, lag in (("after", 0), ("before", 1)):
            text = f"Welford's update of the variance uses the running mean {when} it twice"
            if slip(text):
                running = rows.cumsum(-1) / np.arange(1, length + 1)
                running = np.concatenate([0 * running[..., :lag], running[..., : length - lag]], -1)
                return np.asarray((rows - running) ** 2)
    return np.asarray((rows - mean) ** 2)


def _variance_divisor(steps: Steps, count: float, correction: int) -> float:
    right, other = count - correction, count - (not correction)
    which = "biased: the correction is missing" if correction else "unbiased (Bessel's n - 1)"
    if steps.slip(
        "wrong variance", f"the variance is divided by {other:g}, not {right:g}: it is {which}"
    ):
        return other
    if steps.slip("wrong variance", f"the sum of squares is not divided by {right:g}"):
        return 1
    return steps.constant("wrong divisor", "the count that divides the variance", right)
