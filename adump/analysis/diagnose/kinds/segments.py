"""Sums whose terms differ from one row of the output to the next: segments, bags and scatters."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.model.dtypes import Array

# From the weights [rows of the output, rows of the input] to those that a faulty kernel uses.
Change = Callable[[Array], Array]

_MOST_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class _Rows:
    """The rows that are summed: those of one input, or those that `index` picks from it."""

    slot: int
    index: int | None = None

    def values(self, call: Call) -> Array:
        x = call.inputs[self.slot].values
        if self.index is None:
            return x
        return np.asarray(x.take(call.inputs[self.index].values.ravel(), axis=0, mode="clip"))

    def run(self, call: Call, rows: Array) -> Array:
        if self.index is None:
            return call.run({self.slot: rows})
        index = call.inputs[self.index].values
        return call.run({self.slot: rows, self.index: np.arange(index.size).reshape(index.shape)})

    def weights(self, call: Call) -> tuple[Array, Array]:
        """The result as weights @ rows + base, read out through rows that are one-hot."""
        if self not in call.cache:
            x = self.values(call)
            base, count, width = self.run(call, 0 * x), len(x), x[0].size
            if base.shape != call.shape or base.size // width * count > _MOST_WEIGHTS:
                raise NoPrediction
            probes = (np.eye(count, width, -at).reshape(x.shape) for at in range(0, count, width))
            parts = [(self.run(call, probe) - base).reshape(-1, width) for probe in probes]
            weights = np.concatenate(parts, axis=1)[:, :count]
            call.cache[self] = np.where(np.abs(weights) > 1e-12, weights, 0), base
        found: tuple[Array, Array] = call.cache[self]
        return found


def _predict(rows: _Rows, change: Change, call: Call) -> Array:
    (weights, base), x = rows.weights(call), rows.values(call)
    # One more row of input stands for whatever lies past the end.
    changed = change(np.pad(weights, [(0, 0), (0, 1)]))
    values = (changed[:, :-1] @ x.reshape(len(x), -1)).reshape(base.shape) + base
    gaps = np.repeat(changed[:, -1] != 0, x[0].size).reshape(base.shape)
    return np.ma.masked_array(values, gaps & ~call.near(values))


def _turn(weights: Array) -> Array:
    """Each term's place among its row's, from 0."""
    return np.asarray((weights != 0).cumsum(1) - 1)


def _count(weights: Array) -> Array:
    return np.asarray((weights != 0).sum(1, keepdims=True))


def _keeping(keep: Callable[[Array, Array], Array], mean: bool, weights: Array) -> Array:
    kept = weights * keep(_turn(weights), _count(weights))
    return np.asarray(kept * _count(weights) / _count(kept).clip(1) if mean else kept)


def _extended(
    reach: Callable[[Array], Array | int], side: int, mean: bool, weights: Array
) -> Array:
    at, member = np.arange(weights.shape[1]), weights != 0
    edge = member.argmax(1) if side < 0 else at[-1] - member[:, ::-1].argmax(1)
    beyond = side * (at - edge[:, None])
    added = (beyond > 0) & (beyond <= reach(_count(weights)))
    longer = weights + added * weights[np.arange(len(weights)), edge][:, None]
    return np.asarray(longer * _count(weights) / _count(longer).clip(1) if mean else longer)


def _changes(weights: Array) -> Iterator[tuple[str, str, Change]]:
    longest = int(_count(weights).max())
    kept: dict[str, Callable[[Array, Array], Array]] = {
        "lacks its last term (missing: off by one)": lambda k, n: k < n - 1,
        "lacks its first term (missing: off by one)": lambda k, n: k > 0,
        "keeps only its last term: each overwrites the one before": lambda k, n: k == n - 1,
        "keeps only its first term: the rest are missing": lambda k, n: k == 0,
    }
    for size in indexing.tiles(longest + 1):
        kept[f"is missing its tail after the last full tile of {size}"] = partial(_full_tiles, size)
        kept[f"keeps only its first {size} terms: the rest are missing"] = partial(_first, size)
        kept[f"keeps only its last tile of {size}: the rest are missing"] = partial(_last, size)
    for mean in (False, True):
        for text, keep in kept.items():
            yield "dropped term", f"each segment's sum {text}", partial(_keeping, keep, mean)
        text = "each segment's end is inclusive: it has one extra term, the first of the next"
        yield "unmasked", text, partial(_extended, np.ones_like, 1, mean)
        text = "each segment starts one early: it has one extra term, the last of the previous"
        yield "unmasked", text, partial(_extended, np.ones_like, -1, mean)
        for size in indexing.tiles(2 * longest):
            text = f"each segment's last tile of {size} has no mask, so it runs into the next"
            yield "unmasked", text, partial(_extended, partial(_to_whole, size), 1, mean)
    yield "wrong divisor", "each segment's sum is not divided by its count", lambda w: w * _count(w)
    yield (
        "wrong divisor",
        "each segment's sum is divided by its count",
        lambda w: w / _count(w).clip(1),
    )
    for step in (1, -1):
        text = f"each segment's mean is divided by its count {step:+} (off by one)"
        yield "wrong divisor", text, partial(_recounted, step)
    text = "each segment's mean is divided by the longest count, not by its own"
    yield "wrong divisor", text, lambda w: w * _count(w) / longest
    text = "a row that is picked twice (a duplicate index) counts once: an update is lost"
    if (weights == np.rint(weights)).all() and (weights == 1).any():
        yield "lost update", text, np.sign


def _full_tiles(size: int, turn: Array, count: Array) -> Array:
    return np.asarray(turn < count // size * size)


def _first(size: int, turn: Array, count: Array) -> Array:
    return turn < size


def _last(size: int, turn: Array, count: Array) -> Array:
    return np.asarray(turn >= (count - 1) // size * size)


def _to_whole(size: int, count: Array) -> Array:
    return np.asarray(-count % size)


def _recounted(step: int, weights: Array) -> Array:
    return np.asarray(weights * _count(weights) / (_count(weights) + step).clip(1))


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    indices = [operand.slot for operand in call.operands if operand.is_index]
    for x in call.floats if indices else ():
        if 0 not in x.long_axes() or call.actual.size % x.values[0].size:
            continue
        if x.values.dtype.kind != "f" or call.without(x) is None:
            continue
        for rows in (_Rows(x.slot, index) for index in (*indices, None)):
            with contextlib.suppress(NoPrediction):
                weights, _ = rows.weights(call)
                right = np.asarray(_predict(rows, np.positive, call))
                if _count(weights).max() > 1 and call.gives(right):
                    for kind, text, change in _changes(weights):
                        yield Hypothesis(kind, text, partial(_predict, rows, change))
