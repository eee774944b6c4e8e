"""The borders of anything that slides a window: convolution and pooling, in any layout.

The input is given a margin, filled as a faulty kernel would see it, and the result is cropped.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs.unknowns import run_with_gaps
from adump.model.dtypes import Array

KIND = "wrong padding"
_MARGIN = 12  # a multiple of the usual strides, and wider than the usual padding
_MOST_AXES = 3
_MODES = {
    "edge": "repeats the edge (replicate): coordinates are clamped, not masked",
    "reflect": "reflects the input",
    "symmetric": "mirrors the input, edge included",
    "wrap": "wraps around (circular)",
    "zeros": "is zeros that count as data, where it should be ignored (as -inf, or in the divisor)",
    "ones": "is ones",
    "memory": "is not masked, so it reads the neighbouring or previous rows in memory",
}


@dataclass(frozen=True)
class _Window:
    slot: int
    axes: Mapping[int, tuple[int, int]]  # of the input: the output's axis, and the stride
    neutral: float  # the padding that leaves the result as it is

    def crop(self, call: Call, result: Array) -> Array:
        sides = [slice(None)] * result.ndim
        for out, stride in self.axes.values():
            sides[out] = slice(_MARGIN // stride, _MARGIN // stride + call.shape[out])
        return result[tuple(sides)]

    def widths(self, rank: int) -> list[tuple[int, int]]:
        return [(_MARGIN, _MARGIN) if axis in self.axes else (0, 0) for axis in range(rank)]

    def padded(self, call: Call) -> Array:
        values = call.inputs[self.slot].values
        return np.pad(values, self.widths(values.ndim), constant_values=self.neutral)


def _recognised(call: Call, x: Operand) -> _Window | None:
    """The axes along which a longer input gives the same result inside a longer one."""
    axes = {}
    for axis in x.long_axes():
        widths = [(_MARGIN, _MARGIN) if at == axis else (0, 0) for at in range(len(x.shape))]
        result = call.attempt({x.slot: np.pad(x.values, widths, constant_values=np.nan)})
        if result is None or result.ndim != len(call.shape):
            continue
        grown = [at for at, n in enumerate(call.shape) if result.shape[at] != n]
        growth = result.shape[grown[0]] - call.shape[grown[0]] if len(grown) == 1 else 0
        if growth > 0 and growth % 2 == 0 and 2 * _MARGIN % growth == 0:
            one = _Window(x.slot, {axis: (grown[0], 2 * _MARGIN // growth)}, 0.0)
            inner = one.crop(call, result)
            reached = np.isnan(inner)
            if inner.shape != call.shape or reached.all():
                continue
            # Along a batch, no window reaches the margin, and the result grows just as much.
            slides = reached.any() or call.shape[grown[0]] != x.shape[axis]
            if slides and call.gives(np.where(reached, call.run(), inner)):
                axes[axis] = one.axes[axis]
    if not 0 < len(axes) <= _MOST_AXES:
        return None
    for neutral in (0.0, -np.inf, np.inf):
        window = _Window(x.slot, axes, neutral)
        result = call.attempt({x.slot: window.padded(call)})
        if result is not None and call.gives(window.crop(call, result)):
            return window
    return _Window(x.slot, axes, 0.0)


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    found = (_recognised(call, x) for x in call.floats[:2] if len(x.shape) <= len(call.shape) + 1)
    window = next(filter(None, found), None)
    if window is None:
        return
    name, axes = call.inputs[window.slot].name, list(window.axes)
    sides = [(axis, end) for axis in axes for end in (0, 1)]
    choices = [("", sides)]
    if len(axes) > 1:
        choices += [(f" along axis {axis}", [(axis, 0), (axis, 1)]) for axis in axes]
    for end, word in enumerate(("start", "end")):
        choices += [(f" at the {word}", [(axis, end) for axis in axes])]
        choices += [(f" at the {word} of axis {axis}", [(axis, end)]) for axis in axes]
    for (place, chosen), (mode, text) in itertools.product(choices, _MODES.items()):
        predict = partial(_filled, window, mode, chosen)
        yield Hypothesis(KIND, f"the padding of {name}{place} {text}", predict)
    for place, chosen in choices:
        text = f"the mask is off by one: the outermost elements of {name}{place} count as padding"
        yield Hypothesis(KIND, f"{text}, and are missing", partial(_trimmed, window, chosen))
    reach = range(-3, 4) if len(axes) < _MOST_AXES else range(-1, 2)
    shifts = [
        *itertools.product(reach, repeat=len(axes)),
        *((n,) * len(axes) for n in range(-8, 9)),
    ]
    for shift in dict.fromkeys(filter(any, shifts)):
        text = f"the window's origin is shifted by {list(shift)} along {name}'s axes {axes}"
        text += ": the padding that is subtracted is wrong or missing"
        yield Hypothesis(KIND, text, partial(_shifted, window, shift))
    for chosen_axes in dict.fromkeys([*((axis,) for axis in axes), tuple(axes)]):
        length = min(call.shape[window.axes[axis][0]] for axis in chosen_axes)
        for tile in (n for n in indexing.tiles(length, call.tile_hints()) if length <= 32 * n):
            for ends, word in (((0, 1), ""), ((0,), " before it"), ((1,), " after it")):
                text = (
                    f"each tile of {tile} along axes {list(chosen_axes)} lacks its halo{word}: "
                    "the terms from across its boundary are missing"
                )
                yield Hypothesis(
                    "blocks apart", text, partial(_no_halo, window, chosen_axes, tile, ends)
                )


def _beyond(
    window: _Window, shape: tuple[int, ...], sides: list[tuple[int, int]], inset: int = 0
) -> Array:
    """Which elements of the padded input lie past any of some sides."""
    found = np.zeros(shape, bool)
    for axis, end in sides:
        part = slice(shape[axis] - _MARGIN - inset, None) if end else slice(0, _MARGIN + inset)
        found[(slice(None),) * axis + (part,)] = True
    return found


def _filled(window: _Window, mode: str, chosen: list[tuple[int, int]], call: Call) -> Array:
    x, known = call.inputs[window.slot], np.ones((), bool)
    widths = window.widths(len(x.shape))
    if mode == "memory":
        ranges = zip(x.box, widths, x.memory.strides, strict=True)
        offsets = [np.arange(s.start - w, s.stop + w) * step for s, (w, _), step in ranges]
        values, known = x.memory.load(indexing.grid(offsets))
    elif mode in ("zeros", "ones"):
        values = np.pad(x.values, widths, constant_values=float(mode == "ones"))
    else:
        values = np.pad(x.values, widths, mode)  # type: ignore[call-overload]
    others = [(axis, end) for axis in window.axes for end in (0, 1) if (axis, end) not in chosen]
    masked = _beyond(window, values.shape, others)
    loaded = np.where(masked, window.neutral, values), known | masked
    return run_with_gaps(call, {window.slot: loaded}, partial(window.crop, call))


def _trimmed(window: _Window, chosen: list[tuple[int, int]], call: Call) -> Array:
    values = window.padded(call)
    values[_beyond(window, values.shape, chosen, inset=1)] = window.neutral
    return window.crop(call, call.run({window.slot: values}))


def _shifted(window: _Window, shift: tuple[int, ...], call: Call) -> Array:
    values = np.roll(window.padded(call), [-n for n in shift], list(window.axes))
    return window.crop(call, call.run({window.slot: values}))


def _no_halo(
    window: _Window, axes: tuple[int, ...], tile: int, ends: tuple[int, ...], call: Call
) -> Array:
    """Tiles three apart do not reach each other, so a few runs serve them all."""
    x, result = call.inputs[window.slot].values, call.expected.copy()
    for phases in itertools.product(range(3), repeat=len(axes)):
        values, owned = x.copy(), np.ones(call.shape, bool)
        for axis, phase in zip(axes, phases, strict=True):
            out, stride = window.axes[axis]
            place = (np.arange(x.shape[axis]) // (tile * stride) - phase) % 3
            hidden = ((place == 2) & (0 in ends)) | ((place == 1) & (1 in ends))
            values[(slice(None),) * axis + (hidden,)] = window.neutral
            owned[(slice(None),) * out + (np.arange(call.shape[out]) // tile % 3 != phase,)] = False
        result[owned] = call.run({window.slot: values})[owned]
        if owned.any() and call.near(result)[owned].mean() < 0.9:
            raise NoPrediction
    return result
