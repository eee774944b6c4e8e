"""A tensor, or its error, shrunk to a picture's size in one streaming pass."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.totals import Element, as_number
from adump.model import threads
from adump.model.blocks import Box, Shape
from adump.model.dtypes import Array

ROWS, COLUMNS = 96, 256
# The histogram's bins are powers of ten of error over tolerance; the outer two take the rest.
EDGES = np.arange(-4, 8.25, 0.25)
_WORST = 10


class Grid:
    """Cells over a tensor: its last axis across, and `row_axes`, flattened, down.

    Each cell reduces its elements with `ufunc`, so a maximum keeps a lone bad one visible.
    """

    def __init__(self, shape: Shape, row_axes: Shape, ufunc: np.ufunc, start: complex) -> None:
        self._shape, self._row_axes, self._ufunc = shape or (1,), row_axes, ufunc
        self.rows = math.prod(shape[axis] for axis in row_axes)
        self.columns = self._shape[-1]
        self.cells = np.full((min(self.rows, ROWS), min(self.columns, COLUMNS)), start)

    def add(self, box: Box, values: Array) -> None:
        box = box or (slice(0, 1),)
        height, width = self.cells.shape
        column = np.arange(box[-1].start, box[-1].stop) * width // self.columns
        starts = np.flatnonzero(np.diff(column, prepend=-1))
        reduced = self._ufunc.reduceat(np.atleast_1d(values), starts, axis=-1)
        row = np.zeros([1] * len(box), np.int64)
        for axis in self._row_axes:
            at = np.arange(box[axis].start, box[axis].stop)
            row = row * self._shape[axis] + at.reshape(-1, *[1] * (len(box) - axis - 1))
        cell = np.broadcast_to(row * height // self.rows * width + column[starts], reduced.shape)
        self._ufunc.at(self.cells.reshape(-1), cell.ravel(), reduced.ravel())

    def place(self, index: Shape) -> tuple[int, int]:
        """An element's column and row."""
        row = 0
        for axis in self._row_axes:
            row = row * self._shape[axis] + index[axis]
        return index[-1] if index else 0, row


@dataclass(frozen=True)
class ErrorMap:
    grids: list[Grid]  # the largest error over tolerance in each cell
    histogram: Array  # counts between `EDGES`
    exact: int  # elements with no error at all, which a log scale has no place for
    worst: list[Element]


def error_map(check: ElementCheck, views: list[Shape]) -> ErrorMap:
    """One grid for each choice of row axes."""
    grids = [Grid(check.actual.shape, row_axes, np.maximum, 0.0) for row_axes in views]
    counts, exact, worst = np.zeros(EDGES.size - 1, np.int64), 0, list[Element]()

    def measure(box: Box) -> tuple[Box, Array, Array, list[Element]]:
        block = check.block(box)
        ratio = block.ratio()
        powers = np.log10(ratio[ratio > 0]).clip(EDGES[0], EDGES[-1] - 0.1)
        bins = np.bincount(((powers - EDGES[0]) * 4).astype(np.intp), minlength=counts.size)
        wrong = np.flatnonzero(block.bad)
        rank = np.minimum(ratio, 1e300) if check.bound or not check.exact else block.error
        sizes = rank.ravel()[wrong].astype(np.float64)
        elements = []
        for at in wrong[np.argpartition(-sizes, min(_WORST, wrong.size) - 1)[:_WORST]]:
            inside = np.unravel_index(at, ratio.shape)
            index = tuple(side.start + int(i) for side, i in zip(box, inside, strict=False))
            got, due, error = (as_number(side[inside]) for side in block[:3])
            elements.append(Element(index, got, due, error.real, float(ratio[inside])))
        return box, ratio, bins, elements

    for box, ratio, bins, elements in threads.in_parallel(measure, check.boxes()):
        for grid in grids:
            grid.add(box, ratio)
        counts += bins
        exact += ratio.size - int(bins.sum())
        worst = heapq.nlargest(_WORST, worst + elements, key=lambda e: (e.ratio, e.error))
    return ErrorMap(grids, counts, exact, worst)
