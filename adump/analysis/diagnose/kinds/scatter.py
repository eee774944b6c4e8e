"""Scatters, where updates that share a destination get lost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs.terms import Sum
from adump.model.blocks import Shape, c_strides
from adump.model.dtypes import Array

KIND = "lost update"
_MOST_SHARING = 10  # updates to one element, whose subsets are tried
_RACE = "updates to a repeated index are lost (the add is not atomic)"


@dataclass(frozen=True)
class _Updates:
    """`source` holds the updates, and `index` their destinations along the source's `axis`."""

    index: int
    source: int
    axis: int
    elementwise: bool  # whether each element has an index of its own, or each slice

    def places(self, call: Call) -> tuple[Array, Array]:
        """For each update in the order of memory: its destination, and its place along `axis`."""
        index = call.inputs[self.index].values.astype(np.int64)
        if not self.elementwise:
            return index.ravel(), np.arange(index.size)
        coordinates = np.indices(index.shape)
        others = np.arange(index.size).reshape(index.shape).take([0], self.axis)
        return (index * index.size + others).ravel(), coordinates[self.axis].ravel()

    def keeping(self, call: Call, kept: Array, neutral: float) -> Array:
        values = call.inputs[self.source].values
        if self.elementwise:
            return np.where(kept.reshape(values.shape), values, neutral)
        sides = call.inputs[self.index].shape
        shaped = kept.reshape(*sides, *[1] * (values.ndim - self.axis - len(sides)))
        return np.where(shaped, values, neutral)


def _candidates(call: Call) -> Iterator[_Updates]:
    for index in (x for x in call.operands if x.is_index and x.values.size > 1):
        rank = len(index.shape)
        for source in (x for x in call.operands if x is not index):
            if source.shape == index.shape and rank > 1:
                yield from (_Updates(index.slot, source.slot, axis, True) for axis in range(rank))
            for axis in range(len(source.shape) - rank + 1):
                if source.shape[axis : axis + rank] == index.shape:
                    yield _Updates(index.slot, source.slot, axis, False)


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    if len(call.operands) == 1 and call.operands[0].is_index:
        index = call.operands[0]
        for tile in (index.values.size, *indexing.tiles(index.values.size)):
            text = f"{_RACE}: duplicates within each tile of {tile} count once"
            yield Hypothesis(KIND, text, partial(_counted_once, index.slot, tile))
    for updates in _candidates(call):
        yield from _wrong_strides(call, updates)
        destinations, _ = updates.places(call)
        if np.unique(destinations).size == destinations.size:
            continue
        adds = call.without(call.inputs[updates.source]) is not None
        neutrals = [0.0] if adds else [0.0, -np.inf, np.inf, 1.0]
        for winner in ("last", "first"):
            for neutral in neutrals:
                text = f"{_RACE}: of duplicates only the {winner} counts"
                yield Hypothesis(KIND, text, partial(_lost, updates, winner, 0, False, neutral))
                for tile in indexing.tiles(destinations.size):
                    for flat in (False, True)[: 1 + updates.elementwise]:
                        predict = partial(_lost, updates, winner, tile, flat, neutral)
                        yield Hypothesis(KIND, f"{text} within each tile of {tile}", predict)
            for start in (x for x in call.operands if x.shape == call.shape):
                text = f"updates are stored and not added: the {winner} overwrites {start.name}"
                predict = partial(_stored, updates, winner, start.slot, neutrals[1 - adds])
                yield Hypothesis(KIND, text, predict)
        text = "of updates to a duplicate index the first wins, not the last: the order is reversed"
        yield Hypothesis(KIND, text, partial(_reversed, updates))


def _counted_once(slot: int, tile: int, call: Call) -> Array:
    """For a histogram, whose updates are all 1."""
    index = call.inputs[slot].values.ravel()
    tiles = np.split(index, range(tile, index.size, tile))
    return call.run({slot: np.concatenate([np.unique(part) for part in tiles])})


def _wrong_strides(call: Call, updates: _Updates) -> Iterator[Hypothesis[Call]]:
    own, others = c_strides(call.shape), [operand.shape for operand in call.operands]
    for axis in range(len(own)) if call.without(call.inputs[updates.source]) is not None else ():
        for stride in indexing.likely_strides(call.shape, own, axis, others):
            word = indexing.stride_word(len(own), axis)
            text = f"updates go into the output with {word} of {stride}, not {own[axis]}"
            strides = indexing.with_stride(own, axis, stride, outer_too=True)
            yield Hypothesis("wrong stride", text, partial(_added_at, updates.source, strides))


def _added_at(source: int, strides: Shape, call: Call) -> Array:
    base = Sum(source, 0, 0).base(call)
    targets = indexing.grid(
        [np.arange(n) * step for n, step in zip(call.shape, strides, strict=True)]
    )
    result, inside = base.flatten(), targets < base.size
    np.add.at(result, targets[inside], (call.expected - base)[inside])
    return result.reshape(call.shape)


def _winners(updates: _Updates, winner: str, tile: int, flat: bool, call: Call) -> Array:
    destinations, along = updates.places(call)
    order = np.arange(destinations.size)
    tiles = (order if flat else along) // tile if tile else 0 * order
    order = order[::-1] if winner == "last" else order
    keys = destinations * (tiles.max() + 1) + tiles
    kept = np.zeros(order.size, bool)
    kept[order[np.unique(keys[order], return_index=True)[1]]] = True
    return kept


def _lost(
    updates: _Updates, winner: str, tile: int, flat: bool, neutral: float, call: Call
) -> Array:
    kept = _winners(updates, winner, tile, flat, call)
    return call.run({updates.source: updates.keeping(call, kept, neutral)})


def _stored(updates: _Updates, winner: str, start: int, neutral: float, call: Call) -> Array:
    kept, old = _winners(updates, winner, 0, False, call), call.inputs[start].values
    source = call.inputs[updates.source].values
    if start == updates.source:
        raise NoPrediction
    hit = call.run({start: 0 * old, updates.source: np.ones_like(source)}) != 0
    alone = call.run(
        {start: np.full(old.shape, neutral), updates.source: updates.keeping(call, kept, neutral)}
    )
    return np.where(hit, alone, old)


def _reversed(updates: _Updates, call: Call) -> Array:
    index, source = (call.inputs[slot].values for slot in (updates.index, updates.source))
    own = (updates.axis,) if updates.elementwise else tuple(range(index.ndim))
    along = own if updates.elementwise else tuple(updates.axis + at for at in own)
    return call.run(
        {updates.index: np.flip(index, own).copy(), updates.source: np.flip(source, along).copy()}
    )


def races(call: Call) -> Iterator[Hypothesis[Call]]:
    """With no order to it: each element holds some of its updates, and lone updates all arrive."""
    for updates in _candidates(call):
        if call.without(call.inputs[updates.source]) is not None:
            yield Hypothesis(
                KIND, f"{_RACE}: a race leaves only some of them", partial(_some, updates)
            )


def _some(updates: _Updates, call: Call) -> Array:
    destinations, _ = updates.places(call)
    order = np.argsort(destinations, kind="stable")
    turn = np.empty(order.size, int)
    turn[order] = np.arange(order.size) - np.searchsorted(destinations[order], destinations[order])
    # In 16 bits, one of many subsets would be near any value.
    if not 0 < turn.max() < (_MOST_SHARING if call.unit < 1e-4 else _MOST_SHARING // 2):
        raise NoPrediction
    base = Sum(updates.source, 0, 0).base(call)
    parts = [
        call.run({updates.source: updates.keeping(call, turn == n, 0)}) - base
        for n in range(turn.max() + 1)
    ]
    best = call.expected
    for bits in range(1, 1 << len(parts)):
        call.budget.check()
        some = sum(part for n, part in enumerate(parts) if bits >> n & 1)
        nearer = (np.abs(base + some - call.actual) < np.abs(best - call.actual)) & (some != 0)
        best = np.where(nearer, base + some, best)
    return best
