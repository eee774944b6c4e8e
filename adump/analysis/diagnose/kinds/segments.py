"""Sums whose terms differ from one row of the output to the next: segments, bags and scatters."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.call import Call
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction
from adump.analysis.diagnose.inputs.terms import Sum
from adump.model.dtypes import Array

# From the weights [rows of the output, rows of the input] to those that a faulty kernel uses.
Change = Callable[[Array], Array]

_MOST_WEIGHTS = 1 << 22


def _weights(slot: int, call: Call) -> tuple[Array, Array]:
    """The result as weights @ input + base, read out through inputs that are one-hot."""
    if (key := ("segments", slot)) not in call.cache:
        x, base = call.inputs[slot].values, Sum(slot, 0, 0).base(call)
        count, width = len(x), x[0].size
        if call.actual.size % width or call.actual.size // width * count > _MOST_WEIGHTS:
            raise NoPrediction
        probes = (np.eye(count, width, -at).reshape(x.shape) for at in range(0, count, width))
        parts = [(call.run({slot: probe}) - base).reshape(-1, width) for probe in probes]
        weights = np.concatenate(parts, axis=1)[:, :count]
        call.cache[key] = np.where(np.abs(weights) > 1e-12, weights, 0), base
    found: tuple[Array, Array] = call.cache[key]
    return found


def _predict(slot: int, change: Change, call: Call) -> Array:
    weights, base = _weights(slot, call)
    x = call.inputs[slot].values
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
    return turn < count // size * size


def _first(size: int, turn: Array, count: Array) -> Array:
    return turn < size


def _last(size: int, turn: Array, count: Array) -> Array:
    return np.asarray(turn >= (count - 1) // size * size)


def _to_whole(size: int, count: Array) -> Array:
    return np.asarray(-count % size)


def _recounted(step: int, weights: Array) -> Array:
    return np.asarray(weights * _count(weights) / (_count(weights) + step).clip(1))


def propose(call: Call) -> Iterator[Hypothesis[Call]]:
    if not any(operand.is_index for operand in call.operands):
        return
    for x in call.floats:
        rows = x.shape and 0 in x.long_axes() and call.actual.size % x.values[0].size == 0
        if rows and x.values.dtype.kind == "f" and call.without(x) is not None:
            weights, _ = _weights(x.slot, call)
            if _count(weights).max() > 1 and call.gives(
                np.asarray(_predict(x.slot, np.positive, call))
            ):
                for kind, text, change in _changes(weights):
                    yield Hypothesis(kind, text, partial(_predict, x.slot, change))
