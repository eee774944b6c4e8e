"""A box of a tensor shrunk to a grid, in one streaming pass.

Each cell is stood for by one real element, its worst. So a lone wrong element stays visible, and
every value that is shown can be found in the tensor.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adump.model import dtypes, threads
from adump.model.blocks import COMPARED_ELEMENTS, Box, Shape, box_shape, boxes
from adump.model.dtypes import Array
from adump.report.values.beside import Beside, Block

ROWS, COLUMNS = 64, 128
_INFINITY_BITS = 0x7F80_0000  # of a float32

Elements = dict[str, Array]  # `index` is flat and in C order; the rest are the fields of `Block`


class Plane(NamedTuple):
    """The axes that run down and across. A cell takes in the whole box along all the others."""

    down: int | None
    across: int


def planes(shape: Shape) -> list[Plane]:
    """The ways to look at a tensor, the best first: its last axis across, and a long one down."""
    long = [axis for axis, length in enumerate(shape) if length > 1] or [len(shape) - 1]
    others = sorted(long[:-1], key=lambda axis: (-shape[axis], -axis))
    return [Plane(axis, long[-1]) for axis in others] or [Plane(None, long[-1])]


def every_element(shown: Beside, box: Box) -> Elements:
    return _picked(shown, box, shown.block(box), np.arange(math.prod(box_shape(box))))


def worst_elements(shown: Beside, box: Box, wanted: Sequence[Plane]) -> Elements:
    """The worst element in each cell of each plane, with the worst of all first."""
    tensors = [shown.tensor, *([shown.check.expected] if shown.check else [])]
    orders = [tensor.order for tensor in tensors if tensor.shape]

    def search(inner: Box) -> tuple[Array, Array, Elements]:
        part = tuple(
            slice(side.start + at.start, side.start + at.stop)
            for side, at in zip(box, inner, strict=True)
        )
        block = shown.block(part)
        keys = _keys(shown, block)
        found = [_by_cell(keys, box, inner, plane) for plane in wanted]
        cells = np.concatenate([cell + n * ROWS * COLUMNS for n, (cell, _) in enumerate(found)])
        best = np.concatenate([key for _, key in found])
        places = (~best.astype(np.uint32)).astype(np.intp)
        return cells, (best >> np.uint64(32)).astype(np.int64), _picked(shown, part, block, places)

    count = len(wanted) * ROWS * COLUMNS
    scores, kept = np.full(count, -1, np.int64), Elements()
    parts = boxes(box_shape(box), orders, COMPARED_ELEMENTS)
    for cells, found, elements in threads.in_parallel(search, parts):
        better = found > scores[cells]
        scores[cells[better]] = found[better]
        for name, values in elements.items():
            kept.setdefault(name, np.zeros(count, values.dtype))[cells[better]] = values[better]
    order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= 0)]
    return {name: values[order] for name, values in kept.items()}


def joined(*parts: Elements) -> Elements:
    """Each element once, in the order of their indices."""
    merged = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    _, first = np.unique(merged["index"], return_index=True)
    return {name: values[first] for name, values in merged.items()}


def _keys(shown: Beside, block: Block) -> Array:
    """Numbers whose maximum is the worst element's, and tells its place in the block.

    From the top: a bit for being outside the bound, the size as a float32, and the place,
    inverted so that the first of equals wins. NaN is larger than +inf, and that than any size.
    So is -inf, unless it is as expected: a mask must not hide the errors beside it.
    """
    with np.errstate(all="ignore"):
        if block.error is None or block.bound is None:
            size = np.abs(_wide(block.got)).astype(np.float32)
        else:
            size = block.error.astype(np.float32)
            if shown.check and not shown.check.exact:
                size = np.divide(block.error, block.bound).astype(np.float32)
                size[np.isnan(size)] = 0
        bits = np.abs(size).view(np.uint32)
        if dtypes.is_floating(shown.tensor.dtype_name) and not np.isfinite(block.got).all():
            is_mask = block.got == -np.inf
            bits[np.isinf(block.got) & ~is_mask] = _INFINITY_BITS + 2
            bits[np.isnan(block.got)] = _INFINITY_BITS + 3
            bits[is_mask & (block.outside | (block.error is None))] = _INFINITY_BITS + 1
    bits |= block.outside.astype(np.uint32) << np.uint32(31)
    keys: Array = bits.astype(np.uint64) << np.uint64(32)
    return keys | _places(bits.size).reshape(bits.shape)


@functools.lru_cache(4)
def _places(count: int) -> Array:
    return (~np.arange(count, dtype=np.uint32)).astype(np.uint64)


def _by_cell(keys: Array, box: Box, inner: Box, plane: Plane) -> tuple[Array, Array]:
    """The cells that a block touches, and its largest key in each. `inner` lies within `box`."""
    keys = keys.max(tuple(axis for axis in range(keys.ndim) if axis not in plane), keepdims=True)
    cells = np.zeros([1] * keys.ndim, np.int64)
    for axis, most, stride in ((plane.across, COLUMNS, 1), (plane.down, ROWS, COLUMNS)):
        if axis is not None:
            step = -(-box_shape(box)[axis] // most)
            start, stop = inner[axis].start, inner[axis].stop
            at = np.arange(start // step, (stop - 1) // step + 1)
            keys = np.maximum.reduceat(keys, (at * step - start).clip(0), axis)
            cells = cells + stride * at.reshape(-1, *[1] * (keys.ndim - axis - 1))
    return cells.ravel(), keys.ravel()


def _picked(shown: Beside, box: Box, block: Block, places: Array) -> Elements:
    inside = np.unravel_index(places, block.got.shape)
    index = np.ravel_multi_index(
        [at + s.start for at, s in zip(inside, box, strict=True)], shown.shape
    )
    found = {"index": np.asarray(index), "outside": block.outside[inside]}
    for name, values in (("got", block.got), ("expected", block.expected)):
        if values is not None:
            found[name] = _wide(values[inside])
    for name, values in (("error", block.error), ("bound", block.bound)):
        if values is not None:
            with np.errstate(all="ignore"):
                found[name] = np.broadcast_to(values, block.got.shape)[inside].astype(np.float64)
    return found


def _wide(values: Array) -> Array:
    """In the 64-bit type of its kind."""
    name = dtypes.name_of(values.dtype)
    if not dtypes.is_floating(name):
        return values.astype(np.uint64 if name == "uint64" else np.int64)
    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if dtypes.is_complex(name) else np.float64)
