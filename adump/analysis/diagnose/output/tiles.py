"""Right values rearranged within tiles, or as the parts of complex numbers."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from adump.analysis.diagnose import indexing
from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction, View
from adump.analysis.diagnose.mismatch import Mismatch
from adump.model.dtypes import Array

# From rows and columns to those that their values come from.
Move = Callable[[Array, Array], tuple[Array, Array]]

_FEWEST_WRONG = 8
_SIDES = (2, 4, 8, 16, 32, 64, 128)


def _along(axis: int, source: Array, view: View) -> Array:
    side = view.box[axis]
    local = source[side] - side.start
    outside = (local < 0) | (local >= len(local))
    values = view.expected.take(local, axis, mode="clip")
    gaps = outside.reshape(-1, *[1] * (values.ndim - axis - 1))
    return np.ma.masked_array(values, np.broadcast_to(gaps, values.shape))


def _in_plane(move: Move, view: View) -> Array:
    """Each element of the last two axes comes from where `move` says."""
    down, across = view.box[-2:]
    rows, columns = np.broadcast_arrays(*move(*np.ogrid[down, across]))
    rows, columns = rows - down.start, columns - across.start
    height, width = view.bad.shape[-2:]
    outside = (rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)
    values = view.expected[..., rows.clip(0, height - 1), columns.clip(0, width - 1)]
    return np.ma.masked_array(values, np.broadcast_to(outside, values.shape))


def _tile_transposed(height: int, width: int, r: Array, c: Array) -> tuple[Array, Array]:
    place = r % height * width + c % width
    return r - r % height + place % height, c - c % width + place // height


def _tiles_swapped(height: int, width: int, r: Array, c: Array) -> tuple[Array, Array]:
    return c // width * height + r % height, r // height * width + c % width


def _swizzled(size: int, vector: int, r: Array, c: Array) -> tuple[Array, Array]:
    return r, c ^ (r % size * vector)


def within_tiles(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    shape, view = mismatch.location.shape, mismatch.view
    if mismatch.location.count < _FEWEST_WRONG or not _holds_right_values(view):
        return
    for axis, length in enumerate(shape):
        if length > 2 and view.bad.shape[axis] > 2:
            for kind, text, source in indexing.remaps(length):
                if kind == "permuted" and source[0] != length - 1:
                    text = f"permuted: {mismatch.word(axis)} is written {text}"
                    yield Hypothesis(kind, text, partial(_along, axis, source), everywhere=True)
    for kind, text, move in plane_moves(shape):
        yield Hypothesis(kind, text, partial(_in_plane, move), everywhere=True)


def plane_moves(shape: tuple[int, ...]) -> Iterator[tuple[str, str, Move]]:
    """Rearrangements of the tiles of the last two axes, or within them."""
    if len(shape) < 2:
        return
    heights, widths = ([n for n in _SIDES if n <= length] for length in shape[-2:])
    for height, width in itertools.product(heights, widths):
        tile = f"{height} x {width}"
        text = f"transposed within each tile of {tile}"
        yield "transposed", text, partial(_tile_transposed, height, width)
        text = f"the row and column of each {tile} tile are swapped"
        yield "permuted", text, partial(_tiles_swapped, height, width)
        text = f"a swizzle is not undone: the column is column ^ (row % {height} * {width // 2})"
        yield "permuted", text, partial(_swizzled, height, width // 2)


def _holds_right_values(view: View) -> bool:
    """Whether a fair share of the wrong values is expected somewhere else."""
    due, got = np.sort(view.expected.real, axis=None), view.actual.real[view.witnesses]
    after = np.searchsorted(due, got).clip(1, due.size - 1)
    gap = np.minimum(np.abs(due[after] - got), np.abs(due[after - 1] - got))
    return bool((gap <= view.slack[view.witnesses]).mean() > 0.25)


def as_planes(values: Array, tile: int) -> Array:
    """Rows of complex numbers laid out, tile by tile, as real parts and then imaginary parts."""
    parts = []
    for start in range(0, values.shape[-1], tile):
        block = values[..., start : start + tile]
        parts += [block.real, block.imag]
    floats = np.concatenate(parts, axis=-1)
    return np.asarray(floats[..., ::2] + 1j * floats[..., 1::2])


def from_planes(values: Array, tile: int) -> Array:
    """The inverse of `as_planes`."""
    parts = []
    for start in range(0, values.shape[-1], tile):
        floats = np.ascontiguousarray(values[..., start : start + tile]).view(np.float64)
        real, imaginary = np.split(floats, 2, axis=-1)
        parts.append(real + 1j * imaginary)
    return np.concatenate(parts, axis=-1)


def plane_layouts(shape: tuple[int, ...]) -> Iterator[tuple[str, int, int]]:
    """The runs that a kernel may split into parts: words, the length of a row, and of a tile."""
    for first in reversed(range(len(shape))):
        length = int(np.prod(shape[first:]))
        yield f"each run of {length}", length, length
    for tile in indexing.tiles(shape[-1]) if shape else ():
        yield f"each tile of {tile}", shape[-1], tile


def relaid(change: Callable[[Array, int], Array], length: int, tile: int, values: Array) -> Array:
    if values.size % length:
        raise NoPrediction
    return change(values.reshape(-1, length), tile).reshape(values.shape)


def _relaid(change: Callable[[Array], Array], view: View) -> Array:
    return change(view.expected)


def not_interleaved(mismatch: Mismatch) -> Iterator[Hypothesis[View]]:
    if mismatch.view.expected.dtype.kind != "c" or mismatch.location.count < _FEWEST_WRONG:
        return
    for each, length, tile in plane_layouts(mismatch.view.bad.shape):
        for change, text in (
            (as_planes, "is stored as its real parts, then its imaginary parts: not interleaved"),
            (from_planes, "has its real and imaginary parts interleaved once too often"),
        ):
            move = partial(relaid, change, length, tile)
            yield Hypothesis("not interleaved", f"{each} {text}", partial(_relaid, move))
