"""Pooling by mean or maximum. The windows are read off the reference, one axis at a time."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis
from adump.analysis.diagnose.kinds.steps import Steps, is_formula, slips
from adump.model.dtypes import Array

KIND = "wrong window"
_LONGEST_AXIS = 512


class _Windows(NamedTuple):
    """Along one axis of `length`. They may reach into the padding."""

    length: int
    start: Array
    stop: Array

    def even(self, rounded: Callable[[Array], Array], first: int) -> Array:
        count = len(self.start)
        return rounded(
            np.arange(first, count + first) * self.length / count + 1e-9 * (rounded is np.floor)
        ).astype(int)


def _fixed(w: _Windows, size: int, stride: int) -> _Windows:
    start = np.arange(len(w.start)) * stride
    return w._replace(start=start, stop=start + size)


_CHANGES: dict[str, Callable[[_Windows], _Windows]] = {
    "ends one early, so its last row or column is missing": lambda w: w._replace(stop=w.stop - 1),
    "ends one late (inclusive), so it has an extra element": lambda w: w._replace(stop=w.stop + 1),
    "starts one late, so its first row or column is missing": lambda w: w._replace(
        start=w.start + 1
    ),
    "starts one early, so it has an extra element": lambda w: w._replace(start=w.start - 1),
    "holds only its first element: the rest are missing": lambda w: w._replace(stop=w.start + 1),
    "holds only its last element: the rest are missing": lambda w: w._replace(start=w.stop - 1),
    "has its end rounded down (floor, not ceil)": lambda w: w._replace(stop=w.even(np.floor, 1)),
    "has its start rounded up (ceil, not floor)": lambda w: w._replace(start=w.even(np.ceil, 0)),
    "has a fixed size and stride, rounded down": lambda w: _fixed(
        w, *[w.length // len(w.start)] * 2
    ),
    "has a fixed size and stride, rounded up": lambda w: _fixed(
        w, *[-(-w.length // len(w.start))] * 2
    ),
    "has a fixed stride, rounded down, and a size that reaches the end": lambda w: _fixed(
        w, w.length - (len(w.start) - 1) * (w.length // len(w.start)), w.length // len(w.start)
    ),
    "has a fixed size, rounded up": lambda w: w._replace(
        stop=w.start - (-w.length // len(w.start))
    ),
    "has a fixed size, rounded down": lambda w: w._replace(stop=w.start + w.length // len(w.start)),
    "moves by its own size, not by the stride": lambda w: _Windows(
        w.length, *(np.arange(len(w.start)) * (w.stop[0] - w.start[0]) + at[0] for at in w[1:])
    ),
    "moves by 1: the stride is ignored": lambda w: _Windows(
        w.length, *(np.arange(len(w.start)) + at[0] for at in w[1:])
    ),
    "is clamped to start inside the input, keeping its size": lambda w: w._replace(
        start=w.start.clip(0), stop=w.stop - w.start + w.start.clip(0)
    ),
}


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    if len(call.floats) != 1 or call.position or call.expected.dtype.kind == "c":
        return
    x = call.floats[0]
    if len(x.shape) != len(call.shape) or max(x.shape, default=0) > _LONGEST_AXIS:
        return
    found = {axis: _windows(call, x, axis) for axis in x.long_axes()}
    windows = {axis: one for axis, one in found.items() if one is not None}
    if 0 < len(windows) <= 3 and any(len(one.start) > 1 for one in windows.values()):
        for divisor in ("valid", "full", "padded", ""):
            if is_formula(call, pool := _Pool(x.slot, windows, divisor)):
                yield from slips(call, pool)
                return


def _windows(call: Call, x: Operand, axis: int) -> _Windows | None:
    length, others = x.shape[axis], tuple(at for at in range(len(x.shape)) if at != axis)
    reached = []
    for at in range(length):
        probe = np.zeros(x.shape)
        probe[(slice(None),) * axis + (at,)] = 1
        reached.append((call.run({x.slot: probe}) > 0).any(axis=others))
    member = np.array(reached)
    start, stop = member.argmax(0), length - member[::-1].argmax(0)
    if member.shape[1] == length and (stop - start == 1).all():
        return None
    size, inner = (stop - start).max(), (start > 0) & (stop < length)
    if inner.any() and ((stop - start)[inner] == size).all():  # those at the edges are cut short
        start, stop = (
            np.where(start == 0, stop - size, start),
            np.where(stop == length, start + size, stop),
        )
    return _Windows(length, start, stop)


@dataclass(frozen=True)
class _Pool:
    slot: int
    windows: dict[int, _Windows]
    divisor: str  # which elements a mean counts; empty for a maximum

    def __call__(self, call: Call, steps: Steps) -> Array:
        windows, axes = dict(self.windows), list(self.windows)
        places = [("", axes), *((f" along axis {axis}", [axis]) for axis in axes if len(axes) > 1)]
        options = [
            (f"{place} {text}", (chosen, change, recount))
            for (place, chosen), (text, change) in itertools.product(places, _CHANGES.items())
            for recount in (True, False)[: 1 + bool(self.divisor)]
        ]
        counted = windows
        if changed := steps.choice(KIND, "each window{}", lambda: options):
            windows = {at: changed[1](w) if at in changed[0] else w for at, w in windows.items()}
            counted = windows if changed[2] else counted
        mean = bool(self.divisor) != steps.slip(
            "wrong step", "mean and maximum pooling are swapped"
        )
        taps = _taps(call.inputs[self.slot].values, windows, 0.0 if mean else -np.inf)
        total = steps.reduce(["each window"], np.add if mean else np.maximum, taps)[..., 0]
        if not mean:
            return total
        names = {
            "valid": "the count of elements inside the input (count_include_pad=False)",
            "full": "the whole window's size, padding and overhang included",
            "padded": "the count with the padding, but not the overhang (count_include_pad=True)",
            "largest": "one fixed window size",
            "smallest": "one fixed window size, rounded down",
        }
        others = [(text, name) for name, text in names.items() if name != self.divisor]
        divisor = steps.choice("wrong divisor", "each mean is divided by {}", lambda: others)
        for axis, w in counted.items():
            count = _count(w, divisor or self.divisor or "valid")
            total = total / count.reshape(-1, *[1] * (total.ndim - axis - 1))
        return total


def _count(w: _Windows, divisor: str) -> Array:
    if divisor in ("largest", "smallest"):
        return np.array(
            (w.stop - w.start).max() if divisor == "largest" else w.length // len(w.start)
        )
    reach = {"valid": 0, "padded": max(-int(w.start[0]), 0), "full": w.length}[divisor]
    return np.asarray(w.stop.clip(None, w.length + reach) - w.start.clip(-reach))


def _taps(x: Array, windows: dict[int, _Windows], neutral: float) -> Array:
    """[*output, taps], with the taps of all axes flattened."""
    rank = x.ndim
    for axis, w in windows.items():
        at = w.start[:, None] + np.arange(max((w.stop - w.start).max(), 1))
        inside = (at >= 0) & (at < w.length) & (at < w.stop[:, None])
        taken = np.where(inside, np.moveaxis(x, axis, -1).take(at, -1, mode="clip"), neutral)
        x = np.moveaxis(taken, -2, axis)
    return x.reshape(*x.shape[:rank], -1)
