"""The wrong indices and strides that tiled kernels compute, for loads and for stores alike."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from adump.model.blocks import Shape
from adump.model.dtypes import Array

_POWERS = tuple(1 << bits for bits in range(1, 13))
_MOST_DIVISORS = 8
_LONGEST_AXIS = 1 << 20


class Remap(NamedTuple):
    """Index i of an axis is taken as `source[i]`, which may lie outside the axis."""

    kind: str
    text: str
    source: Array


def tiles(length: int, hints: Iterable[int] = ()) -> list[int]:
    """Tile sizes worth trying on an axis: powers of two, `hints` from the data, and divisors."""
    divisors = [n for n in range(3, min(length, 512)) if length % n == 0 and n not in _POWERS]
    found = [*_POWERS, *hints, 48, 96, 192, *divisors[:_MOST_DIVISORS]]
    return [tile for tile in dict.fromkeys(found) if 1 < tile < length]


def padded_lengths(length: int) -> dict[int, int]:
    """Each length that rounding up to a tile gives, and the largest tile that gives it."""
    found = {-(-length // tile) * tile: tile for tile in (48, 96, *_POWERS)}
    return {n: tile for n, tile in sorted(found.items()) if length < n <= max(8 * length, 128)}


def remaps(length: int, hints: Iterable[int] = ()) -> Iterator[Remap]:
    """Each distinct wrong way to index an axis, the simplest first."""
    if length > _LONGEST_AXIS:
        return
    i = np.arange(length)
    seen = {i.tobytes()}
    for kind, text, source in itertools.chain(_plain(i), _tiled(i, tiles(length, hints))):
        if (key := source.tobytes()) not in seen:
            seen.add(key)
            yield Remap(kind, text, source)


def _plain(i: Array) -> Iterator[tuple[str, str, Array]]:
    n = len(i)
    yield "repeated", "always at index 0: the offset is missing, so the first is reused", 0 * i
    yield "repeated", f"always at the last index, {n - 1}", 0 * i + n - 1
    yield "permuted", "in reverse (flipped)", n - 1 - i
    for step, word in ((1, "next"), (-1, "previous")):
        text = f"shifted by one: each index takes the {word}"
        yield "shifted", f"{text} (off by one)", i + step
        yield "shifted", f"{text}, clamped at the end", (i + step).clip(0, n - 1)
        yield "shifted", f"{text}, wrapping around", (i + step) % n
    yield "shifted", "at index 2i: the stride is doubled", 2 * i
    if n % 2 == 0:
        yield "permuted", "with its two halves swapped", (i + n // 2) % n
        yield (
            "permuted",
            "as interleaved pairs, not as two halves",
            i % (n // 2) * 2 + i // (n // 2),
        )
        yield "permuted", "as two halves, not as interleaved pairs", i // 2 + i % 2 * (n // 2)


def _tiled(i: Array, sizes: Sequence[int]) -> Iterator[tuple[str, str, Array]]:
    for size in sizes:
        tile, lane = i // size, i % size
        start = i - lane
        text = f"at index i % {size}: the tile's offset is missing or the pointer is not advanced"
        yield "repeated", f"{text}, so the first {size} are reused", lane
        yield "repeated", f"at index i // {size}, that of its group or tile", tile
        yield "repeated", f"once for each {size}: the first of them is reused, stale", start
    for size in sizes:
        tile, lane = i // size, i % size
        start, each = i - lane, f"each tile of {size}"
        for step in dict.fromkeys((1, size // 2, size - 1, size + 1, 2 * size)):
            yield "shifted", f"with a tile offset of {step}, not {size}", tile * step + lane
        late = np.maximum(start - size, 0) + lane
        yield "repeated", f"one tile late: {each} is the previous one, stale", late
        yield "shifted", f"one tile early: {each} is the next one", i + size
        text = f"from one buffer of two: each odd tile of {size} repeats the previous one, stale"
        yield "repeated", text, i - tile % 2 * size
        text = f"from the buffer two tiles back: tiles 0 and 1 of {size} are reused, stale"
        yield "repeated", text, i % (2 * size)
        last = start == start[-1]
        text = f"with its last tile of {size} shifted back to end at the edge"
        yield "shifted", text, np.where(last, len(i) - size + lane, i)
        text = f"with its last, partial tile of {size} still holding the previous one, stale"
        yield "repeated", text, np.where(last, i - size, i)
        yield "permuted", f"in reverse order within {each}", start + size - 1 - lane
        if size in _POWERS:
            yield "permuted", f"with the halves of {each} swapped", i ^ (size // 2)
        if size % 2 == 0:
            half = size // 2
            yield "permuted", f"interleaved within {each}", start + lane % half * 2 + lane // half
            yield "permuted", f"de-interleaved within {each}", start + lane // 2 + lane % 2 * half
        if len(i) % size == 0:
            count = len(i) // size
            text = f"as [{size}, {count}] transposed: i % {size} and i // {size} are swapped"
            yield "permuted", text, lane * count + tile


def subsets(length: int, hints: Iterable[int] = ()) -> Iterator[Array]:
    """Each distinct part of an axis that a faulty loop, or a faulty tree of lanes, keeps."""
    i = np.arange(length)
    found = [i < length - 1, i > 0]
    for size in tiles(length, hints):
        tail, lane = length // size * size, i % size
        last = (length - 1) // size * size
        found += [i < tail, i < last, i < tail - size, i < size, i >= last, i >= size]
        found += [lane < size // 2, lane >= size // 2, lane < size - 1, lane > 0, lane == 0]
        found += [lane < warp for warp in (16, 32, 64) if warp < size]
        found += [lane < size - 32]
    found += [i < length // parts * parts for parts in (3, 5, 6, 7)]
    found += [i < length // parts for parts in (2, 3, 4, 8)]
    distinct = {kept.tobytes(): kept for kept in found if 0 < kept.sum() < length}
    yield from distinct.values()


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of a dense buffer whose axes lie in `order`, the slowest first."""
    place = {axis: at for at, axis in enumerate(order)}
    return tuple(
        math.prod(shape[n] for n in order[place[axis] + 1 :]) for axis in range(len(shape))
    )


def with_stride(strides: Shape, axis: int, stride: int, *, outer_too: bool) -> Shape:
    """One stride changed. With `outer_too`, the strides that are multiples of it follow."""
    old = strides[axis]
    return tuple(
        stride if at == axis else s // old * stride if outer_too and 0 < old < s else s
        for at, s in enumerate(strides)
    )


def likely_strides(shape: Shape, strides: Shape, axis: int, others: Iterable[Shape]) -> list[int]:
    """Strides that come of a padded length, or of a length or stride of the `others` shapes."""
    own = strides[axis]
    inner = max((s for s, n in zip(strides, shape, strict=True) if s < own and n > 1), default=1)
    extent = own // max(inner, 1)
    lengths = [*padded_lengths(extent), extent - 1, extent + 1, 1, 2, 4]
    found = [2 * own, own // 2, 1, *padded_lengths(own)]
    for other in others:
        lengths += other
        found += [math.prod(other[at:]) for at in range(1, len(other))]
    found = [length * inner for length in lengths] + found
    return [stride for stride in dict.fromkeys(found) if 0 < stride != own]


def stride_word(rank: int, axis: int, axes: Sequence[str] = ()) -> str:
    if axis == rank - 2:
        return "a row pitch"
    if len(axes) == rank and axes[axis]:
        return f"a {axes[axis]} stride"
    return "a batch stride" if axis == 0 and rank > 2 else f"a stride along axis {axis}"


def grid(offsets: Sequence[Array]) -> Array:
    """The flat offset of each element, from the offsets along each axis."""
    return np.asarray(sum(np.ix_(*offsets), np.zeros((), np.int64)))
