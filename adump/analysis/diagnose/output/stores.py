"""Right values stored at wrong addresses, where they may overwrite each other or leave gaps."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction, View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model.blocks import c_strides
from adump.model.dtypes import Array

_FEWEST_WRONG = 8
_SAMPLED = 256
_SOUGHT = 6  # values in a row, which tell where a slice landed


def stored(view: View, values: Array, offsets: Sequence[Array]) -> Array:
    """`values` stored at the `offsets` along each axis. Of several stores, any may come last."""
    if values.shape != view.bad.shape or values.shape != tuple(map(len, offsets)):
        raise NoPrediction
    targets, actual = indexing.grid(offsets).ravel(), view.actual.ravel()
    inside = (targets >= 0) & (targets < actual.size)
    targets, values = targets[inside], np.ma.filled(values, np.nan).ravel()[inside]
    # What no store reaches keeps whatever was there, but that cannot be the right value.
    predicted = np.where(view.bad.ravel() | (actual == 0), actual, np.nan)
    predicted[targets] = values
    won = np.abs(actual[targets] - values) <= view.slack.ravel()[targets]
    predicted[targets[won]] = values[won]
    unknown = view.bad.ravel() & (actual != 0)
    unknown[targets] = False
    unknown[targets[np.isnan(values)]] = True
    if (won & view.bad.ravel()[targets] & (values != 0)).sum() < _FEWEST_WRONG:
        raise NoPrediction
    return np.ma.masked_array(predicted, unknown).reshape(view.bad.shape)


def _predict(offsets: Sequence[Array], view: View) -> Array:
    if view.bad.shape != tuple(map(len, offsets)):
        raise NoPrediction
    picks = np.random.default_rng(0).integers(view.bad.size, size=_SAMPLED)
    index = np.unravel_index(picks, view.bad.shape)
    targets = sum(along[at] for along, at in zip(offsets, index, strict=True))
    moved = (targets != picks) & (targets >= 0) & (targets < view.bad.size)
    at = np.asarray(targets)[moved]
    if not (
        np.abs(view.actual.flat[at] - view.expected[index][moved]) <= view.slack.flat[at]
    ).any():
        raise NoPrediction
    return stored(view, view.expected, offsets)


def _split_by(axis: int, width: int, view: View) -> Array:
    shape = view.bad.shape
    rows, columns = np.divmod(np.arange(shape[axis] * shape[axis + 1]), width)
    merged = view.expected.reshape(*shape[:axis], -1, *shape[axis + 2 :])
    values = merged.take(rows * shape[axis + 1] + columns, axis, mode="clip")
    outside = (rows >= shape[axis]) | (columns >= shape[axis + 1])
    gaps = np.broadcast_to(outside.reshape(-1, *[1] * (len(shape) - axis - 2)), values.shape)
    return np.ma.masked_array(values, gaps).reshape(shape)


def misplaced(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    shape = mismatch.location.shape
    if not mismatch.in_view or mismatch.location.count < _FEWEST_WRONG:
        return
    strides, ranges = c_strides(shape), [np.arange(n) for n in shape]
    others = [shape, *(tensor.shape for tensor in (mismatch.op.inputs if mismatch.op else ()))]
    for axis in (at for at, n in enumerate(shape) if n > 1):
        likely = indexing.likely_strides(shape, strides, axis, others)
        for stride in dict.fromkeys([*_landings(mismatch.view, axis), *likely]):
            word = indexing.stride_word(len(shape), axis, mismatch.axes)
            text = f"the output is stored with {word} of {stride}, not {strides[axis]}"
            inner = math.prod(shape[axis + 2 :])
            if axis < len(shape) - 2 and stride % inner == 0:
                text += f" ({stride // inner} and not {shape[axis + 1]} along the next axis)"
            for outer in (True, False)[: 1 + bool(axis)]:
                changed = indexing.with_stride(strides, axis, stride, outer_too=outer)
                offsets = [at * step for at, step in zip(ranges, changed, strict=True)]
                yield Hypothesis("wrong stride", text, partial(_predict, offsets))
    for axis, length in enumerate(shape[:-1]):
        for other in dict.fromkeys(n for sides in others for n in sides):
            if length > 1 and 1 < other != shape[axis + 1]:
                text = (
                    f"the flat index is split into axes {axis} and {axis + 1} by a width (row "
                    f"pitch) of {other}, not {shape[axis + 1]}"
                )
                yield Hypothesis("wrong stride", text, partial(_split_by, axis, other))
    for axis, length in enumerate(shape):
        for kind, text, target in indexing.remaps(length) if length > 1 else ():
            if kind == "permuted" or "stale" in text:
                continue
            offsets = [at * step for at, step in zip(ranges, strides, strict=True)]
            offsets[axis] = target * strides[axis]
            text = text.partition(", so ")[0].partition(" or the pointer")[0]
            text = f"the output is stored along {mismatch.word(axis)} {text}"
            if np.unique(target).size < length:
                text += "; stores overwrite each other, and the rest is never written"
            yield Hypothesis("misplaced", text, partial(_predict, offsets))


def _landings(view: View, axis: int) -> list[int]:
    """The offsets at which the first and the last values of slice 1 along `axis` turn up."""
    stride, actual = c_strides(view.bad.shape)[axis], view.actual.ravel()
    count, found = min(_SOUGHT, stride), []
    for skip in (0, stride - count):
        sought = view.expected.ravel()[stride + skip : stride + skip + count]
        end = actual.size - count + 1
        gaps = sum(np.abs(actual[at : end + at] - value) for at, value in enumerate(sought))
        found.append(int(np.argmin(np.nan_to_num(gaps, nan=np.inf))) - skip)
    return [offset for offset in found if 0 < offset != stride]
