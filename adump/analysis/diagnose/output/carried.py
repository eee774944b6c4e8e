"""An accumulator that is not cleared, so that a result also holds an earlier one."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import words
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction, View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model.blocks import c_strides
from adump.model.dtypes import Array

_FEWEST_WRONG = 8
_MOST_DISTANCES = 12  # a persistent kernel's next tile lies at one of a few distances
_WITNESSES = 8


def _held(view: View, base: Array | float, whole: bool) -> Array:
    """What the accumulator held after each element, without the `base` that is added later."""
    return np.asarray((view.actual if whole else view.expected) - base).ravel()


def _distances(view: View, held: Array) -> list[int]:
    """How far back in memory each wrong element's surplus is found."""
    surplus, slack = view.residual.ravel(), view.slack.ravel()
    left, found = np.flatnonzero(view.bad), list[int]()
    total = left.size
    while left.size > total / 200 and len(found) < _MOST_DISTANCES:
        first = int(left[0])
        misses = np.zeros(held.size)
        for at in left[:_WITNESSES]:
            gap = np.abs(np.roll(held, first - at) - surplus[at]) / np.abs(surplus[at])
            misses += np.minimum(np.nan_to_num(gap, nan=1), 0.25)
        misses[first] = np.inf
        distance = first - int(misses.argmin())
        source = left - distance
        fits = np.abs(held.take(source, mode="clip") - surplus[left]) <= slack[left]
        if fits.sum() < min(_WITNESSES, total / 2):
            return found if left.size <= total / 100 else []
        found.append(distance)
        left = left[~fits]
    return found


def _predict(distances: list[int], base: Array | float, whole: bool, view: View) -> Array:
    if np.shape(base) not in ((), view.bad.shape):
        raise NoPrediction
    held, at = _held(view, base, whole), np.arange(view.bad.size)
    options = np.stack([0 * held, *(held.take(at - d, mode="clip") for d in distances)])
    best = np.abs(options - view.residual.ravel()).argmin(axis=0)
    return np.asarray(view.expected + options[best, at].reshape(view.bad.shape))


def carried_over(view: View, base: Array | float = 0.0) -> Iterator[Hypothesis[View]]:
    if view.bad.sum() < _FEWEST_WRONG or not np.isfinite(view.residual).all():
        return
    if np.unique(view.actual[view.witnesses]).size < _FEWEST_WRONG // 2:
        return
    for whole in (True, False):
        if distances := _distances(view, _held(view, base, whole)):
            earlier = "the result" if whole else "only the terms of the result"
            text = (
                "the accumulator is not cleared (stale): each wrong element also holds "
                f"{earlier} {_distance_words(view, distances)}"
            )
            predict = partial(_predict, distances, base, whole)
            yield Hypothesis("accumulated", text, predict, freedom=16.0 * len(distances))


def not_cleared(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    return carried_over(mismatch.view)


def _distance_words(view: View, distances: list[int]) -> str:
    shape, size = view.bad.shape, abs(distances[0])
    way = "before" if distances[0] > 0 else "after"
    strides = c_strides(shape)
    axis = next(at for at, step in enumerate(strides) if step <= size and shape[at] > 1)
    if size % strides[axis]:
        return "of a previous tile"
    text = f"{size // strides[axis]} {way} it along axis {axis}"
    if len(distances) > 1:
        return f"{text}, or of another previous tile"
    fresh = ~np.asarray(view.bad.any(tuple(at for at in range(len(shape)) if at != axis)))
    return f"{text}; it starts afresh at {words.spans(fresh)}" if fresh.any() else text
