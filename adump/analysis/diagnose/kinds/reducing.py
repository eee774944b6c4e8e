"""The ways in which any reduction over a row goes wrong, be it a sum, a maximum or a product."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing, rounding, words
from adump.analysis.diagnose.inputs.accumulators import accumulate, in_lanes
from adump.model.dtypes import Array

Reduce = Callable[[np.ufunc, Array], Array]

NEUTRAL: dict[np.ufunc, float] = {
    np.add: 0.0,
    np.multiply: 1.0,
    np.maximum: -np.inf,
    np.minimum: np.inf,
}
_MOST_ROWS_APART = 16
_MOST_STEPS = 512  # of a narrow accumulator, which are simulated one by one


def mistakes(
    name: str, how: np.ufunc, shape: tuple[int, ...], ends: list[int]
) -> Iterator[tuple[str, str, Reduce]]:
    """The kind, text and faulty reduction of each. `ends` are where the loop may have stopped."""
    length, rows = shape[-1], math.prod(shape[:-1])
    at, sizes = np.arange(length), indexing.tiles(length)
    for kept in indexing.subsets(length, ends):
        text = f"terms {words.spans(~kept)} are missing from {name}{words.role(~kept)}"
        yield "dropped term", text, partial(of, np.flatnonzero(kept))
    for size in sizes:
        text = f"each block of {size} has {name} of its own: the blocks or warps are not combined"
        yield "blocks apart", text, partial(_per_block, size)
        text = f"each of {size} lanes has {name} of its own: the lanes are not combined"
        yield "blocks apart", text, partial(per_lane, size)
    for start in (0.0, 1.0):
        if start != NEUTRAL[how]:
            text = f"{name} starts at {start:g}, not {NEUTRAL[how]:g}: its initial value or padding"
            yield "wrong start", text, partial(_starting, start)
    for text, carry in carries(rows, shape[:-1]):
        yield "accumulated", f"{name} is {text}", partial(_carried, carry)
    if how in (np.maximum, np.minimum):
        return
    for size in sizes:
        if length % size:
            again = at[length - size : length // size * size]
            text = f"terms {again[0]}..{again[-1]} count twice in {name}: the last tile overlaps"
            yield "repeated term", text, partial(of, np.r_[at, again])
    for padded in (length + 1, *indexing.padded_lengths(length)):
        text = f"the last term counts {padded - length + 1} times in {name}: clamped, not masked"
        yield "repeated term", text, partial(of, np.arange(padded).clip(0, length - 1))
    for narrow in ("bfloat16", "float16") if how is np.add else ():
        for size in (n for n in (1, *sizes) if length <= _MOST_STEPS * n and not n & (n - 1)):
            text = f"{rounding.PREFIX}{name} is accumulated in {narrow}"
            yield rounding.KIND, f"{text}, by tiles of {size}", partial(_narrow, narrow, size)
            yield rounding.KIND, f"{text}, in {size} lanes", partial(_narrow_lanes, narrow, size)


def of(chosen: Array, how: np.ufunc, terms: Array) -> Array:
    return np.asarray(how.reduce(terms[..., chosen], axis=-1, keepdims=True))


def by_block(how: np.ufunc, terms: Array, size: int) -> Array:
    """One result for each block of the last axis."""
    return np.asarray(how.reduceat(terms, np.arange(0, terms.shape[-1], size), axis=-1))


def spread(blocks: Array, size: int, length: int) -> Array:
    """Each block's value, at each of its elements."""
    return blocks[..., np.arange(length) // size]


def _per_block(size: int, how: np.ufunc, terms: Array) -> Array:
    return spread(by_block(how, terms, size), size, terms.shape[-1])


def per_lane(size: int, how: np.ufunc, terms: Array) -> Array:
    length = terms.shape[-1]
    padding = np.full((*terms.shape[:-1], -length % size), NEUTRAL[how])
    lanes = np.concatenate([terms, padding], -1).reshape(*terms.shape[:-1], -1, size)
    return np.asarray(how.reduce(lanes, axis=-2)[..., np.arange(length) % size])


def _starting(start: float, how: np.ufunc, terms: Array) -> Array:
    return np.asarray(how(how.reduce(terms, axis=-1, keepdims=True), start))


def carries(rows: int, sides: tuple[int, ...] = ()) -> Iterator[tuple[str, Reduce]]:
    """The ways that a program's rows follow each other, as running reductions over them."""
    stale = "not reset between rows (stale), so it also holds"
    for apart in (*range(1, _MOST_ROWS_APART + 1), 20, 24, 32, 48, 64):
        if apart < rows:
            earlier = (
                "all previous rows" if apart == 1 else f"the rows {apart}, {2 * apart}, ... before"
            )
            yield f"{stale} {earlier}", partial(_running, apart, rows)
    shares = [-(-rows // programs) for programs in range(2, 9)]
    for run in dict.fromkeys((*range(2, _MOST_ROWS_APART + 1), 32, 64, *sides, *shares)):
        if 1 < run < rows:
            yield f"{stale} the previous rows of its program's {run}", partial(_running, 1, run)


def other_rows(rows: int) -> Iterator[tuple[str, Array]]:
    """The ways that a value for each row is taken from another one."""
    for kind, text, source in indexing.remaps(rows) if rows > 1 else ():
        inside = source.min() >= 0 and source.max() < rows
        if inside and (kind == "repeated" or text.startswith("shifted by one")):
            yield text, source


def _running(apart: int, run: int, how: np.ufunc, totals: Array) -> Array:
    flat = totals.ravel()
    shape = (-1, apart) if apart > 1 else (-1, run)
    padded = np.concatenate([flat, np.zeros(-flat.size % shape[1])]).reshape(shape)
    running = how.accumulate(padded, axis=int(apart == 1))
    return np.asarray(running.ravel()[: flat.size].reshape(totals.shape))


def _carried(carry: Reduce, how: np.ufunc, terms: Array) -> Array:
    return carry(how, how.reduce(terms, axis=-1, keepdims=True))


def _narrow(name: str, size: int, how: np.ufunc, terms: Array) -> Array:
    parts = np.moveaxis(by_block(how, terms, size), -1, 0)
    return accumulate(parts, name, each_rounded=False)[..., None]


def _narrow_lanes(name: str, size: int, how: np.ufunc, terms: Array) -> Array:
    return in_lanes(np.moveaxis(terms, -1, 0), size, name, each_rounded=False)[..., None]
