"""A loop over the wrong extent of an axis, in any operator: padding or the next row counted as
data, a range left out, or each tile computed alone."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing, solving, words
from adump.analysis.diagnose.call import Call, Operand
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs.terms import Sum
from adump.analysis.diagnose.inputs.unknowns import Loaded, run_with_gaps
from adump.model.dtypes import Array

Axes = Mapping[int, int]  # for some inputs, by slot, the axis that one loop runs over


def _loops(call: Call) -> Iterator[Axes]:
    """Axes of one length, across the inputs that have it."""
    seen = []
    for operand in call.operands:
        for axis in operand.long_axes():
            length, rank = operand.shape[axis], len(operand.shape)
            everyone = {
                other.slot: min(fitting, key=lambda at: abs(len(other.shape) - at - rank + axis))
                for other in call.operands
                if (fitting := [at for at in other.long_axes() if other.shape[at] == length])
            }
            alike = {x.slot: axis for x in call.operands if x.shape == operand.shape}
            but_first = dict(list(alike.items())[1:])
            for axes in ({**everyone, operand.slot: axis}, alike, but_first):
                if axes and axes not in seen:
                    seen.append(axes)
                    if _interacts(call, axes):
                        yield axes


def _interacts(call: Call, axes: Axes) -> bool:
    """Whether the inputs can be cut along these axes, and what is left then depends on the cut."""
    if (key := ("interacts", *axes.items())) not in call.cache:
        at, call.cache[key] = np.arange(_length(call, axes)), False
        with contextlib.suppress(NoPrediction):
            half = len(at) // 2
            parts = [_taken(call, axes, part) for part in (at[:half], at[half:])]
            cut = [n for n, side in enumerate(call.shape) if parts[0].shape[n : n + 1] != (side,)]
            apart = len(cut) == 1 and parts[0].ndim == len(call.shape)
            call.cache[key] = not (apart and call.gives(np.concatenate(parts, cut[0])))
    return bool(call.cache[key])


def _place(call: Call, axes: Axes) -> str:
    return words.listed([f"{call.inputs[slot].name}'s axis {axis}" for slot, axis in axes.items()])


def _length(call: Call, axes: Axes) -> int:
    slot, axis = next(iter(axes.items()))
    return call.inputs[slot].shape[axis]


def _taken(call: Call, axes: Axes, chosen: Array) -> Array:
    return call.run({slot: call.inputs[slot].values.take(chosen, at) for slot, at in axes.items()})


def _extended(operand: Operand, axis: int, length: int, fill: str) -> Loaded:
    along = [np.arange(side.start, side.stop) for side in operand.box]
    own, along[axis] = len(along[axis]), np.arange(length)
    if fill == "memory":
        steps = zip(along, operand.memory.strides, strict=True)
        return operand.memory.load(indexing.grid([at * step for at, step in steps]))
    widths = [(0, length - own if at == axis else 0) for at in range(len(along))]
    if fill == "zeros":
        values = np.pad(operand.values, widths)
    else:
        values = np.pad(operand.values, widths, "edge" if fill == "edge" else "wrap")
    return values, np.ones((), bool)


def _cropped(call: Call, factor: float, result: Array) -> Array:
    if (
        result.ndim != len(call.shape)
        or np.count_nonzero(np.subtract(result.shape, call.shape)) > 1
    ):
        raise NoPrediction
    return np.asarray(result[tuple(slice(0, n) for n in call.shape)] * factor)


def _longer(axes: Axes, length: int, fill: str, factor: float, call: Call) -> Array:
    loads = {slot: _extended(call.inputs[slot], at, length, fill) for slot, at in axes.items()}
    return run_with_gaps(call, loads, partial(_cropped, call, factor), thorough=len(axes) > 1)


def too_long(call: Call) -> Iterator[Hypothesis[Call]]:
    for axes in _loops(call):
        own, place = _length(call, axes), _place(call, axes)
        lengths = {own + 1: 0} | indexing.padded_lengths(own)
        # A tile too many, where the loop's bound is inclusive.
        lengths |= {(own // t + 1) * t: t for t in (8, 16, 32, 64, 128) if own % t == 0}
        for length, tile in sorted(lengths.items()):
            extra = length - own
            lanes = f"{extra} lanes of padding" if extra > 1 else "one extra element"
            up_to = f"the loop over {place} runs to {length}, not {own}"
            up_to += f" (whole tiles of {tile})" if tile and extra > 1 else " (off by one)"
            for fill, kind, text in (
                ("zeros", "padding counted", f"{lanes}, loaded as zeros, count as data"),
                (
                    "memory",
                    "unmasked",
                    f"no mask: {extra} extra, from past the end (the next row), count",
                ),
                ("edge", "unmasked", f"clamped and not masked: the last counts {extra + 1} times"),
                ("wrap", "unmasked", f"wrapped and not masked: the first {extra} count twice"),
            ):
                # A mean still divides by the true length.
                for factor in (1.0, length / own) if own not in call.shape else (1.0,):
                    predict = partial(_longer, axes, length, fill, factor)
                    yield Hypothesis(kind, f"{text}: {up_to}", predict)


def _shorter(axes: Axes, kept: Array, call: Call) -> Array:
    """The elements of the output that lose their own inputs must all hold one filling."""
    result = _taken(call, axes, np.flatnonzero(kept))
    if result.shape == call.shape:
        return result
    cut = [at for at, n in enumerate(call.shape) if result.shape[at : at + 1] != (n,)]
    if len(cut) != 1 or result.ndim != len(call.shape) or call.shape[cut[0]] != len(kept):
        raise NoPrediction
    rest = call.actual.compress(~kept, cut[0])
    if result.shape[cut[0]] != kept.sum() or np.unique(rest).size > 1:
        raise NoPrediction
    whole = np.ma.masked_array(np.zeros(call.shape, result.dtype), call.actual != 0)
    whole[(slice(None),) * cut[0] + (kept,)] = result
    if call.near(whole.data)[call.bad & (call.actual != 0)].sum() == 0:
        raise NoPrediction
    return whole


def _up_to(axes: Axes, call: Call, end: int) -> Array:
    return _taken(call, axes, np.arange(end))


def too_short(call: Call) -> Iterator[Hypothesis[Call]]:
    for axes in _loops(call):
        length, place = _length(call, axes), _place(call, axes)
        if any(call.cache.get((Sum(slot, at, at), 1)) is not None for slot, at in axes.items()):
            continue  # the regression on this sum's terms has been tried, and finds any subset
        ends = solving.loop_end(call, partial(_up_to, axes, call), length)
        for kept in indexing.subsets(length, [*call.tile_hints(), *ends]):
            if kept.sum() == 1:  # the reference would broadcast it
                continue
            text = f"elements {words.spans(~kept)} along {place} are missing{words.role(~kept)}"
            yield Hypothesis("dropped term", text, partial(_shorter, axes, kept))


def _alone(axes: Axes, tile: int, call: Call) -> Array:
    at = np.arange(_length(call, axes))
    parts = [_taken(call, axes, at[start : start + tile]) for start in at[::tile]]
    cut = [axis for axis, n in enumerate(call.shape) if parts[0].shape[axis : axis + 1] != (n,)]
    if len(cut) != 1 or parts[0].ndim != len(call.shape):
        raise NoPrediction
    return np.concatenate(parts, axis=cut[0])


def _finished_early(call: Call, axes: Axes) -> Iterator[Hypothesis[Call]]:
    """Each share of a reduction gets the steps that only the total should get."""
    length = _length(call, axes)
    shares = [-(-length // parts) for parts in (2, 3, 4, 8)]
    for tile in (n for n in indexing.tiles(length, shares) if length <= 32 * n):
        text = (
            f"each split of {tile} along {_place(call, axes)} is finished separately (with its own "
            "activation or normalisation), and the partial results are"
        )
        for way in ("added", "averaged", "added, with the bias in the first"):
            yield Hypothesis("blocks apart", f"{text} {way}", partial(_merged, axes, tile, way))


def _merged(axes: Axes, tile: int, way: str, call: Call) -> Array:
    at, parts = np.arange(_length(call, axes)), list[Array]()
    for start in at[::tile]:
        chosen = at[start : start + tile]
        given = {slot: call.inputs[slot].values.take(chosen, n) for slot, n in axes.items()}
        if start and "bias" in way:
            given |= {x.slot: 0 * x.values for x in call.floats if x.slot not in axes}
        parts.append(call.run(given))
        if parts[-1].shape != call.shape:
            raise NoPrediction
    return np.asarray(np.sum(parts, axis=0) / (len(parts) if way == "averaged" else 1))


def tiles_alone(call: Call) -> Iterator[Hypothesis[Call]]:
    for axes in _loops(call):
        length = _length(call, axes)
        if length not in call.shape:
            yield from _finished_early(call, axes)
            continue
        largest = max(call.operands, key=lambda operand: operand.values.size)
        for tile in indexing.tiles(length, call.tile_hints()) if largest.slot in axes else ():
            if length <= 64 * tile:
                text = (
                    f"each block of {tile} along {_place(call, axes)} is computed separately: "
                    "it restarts, and no carry, sum or position passes between blocks"
                )
                yield Hypothesis("blocks apart", text, partial(_alone, axes, tile))
