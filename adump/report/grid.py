"""A tensor shrunk to a picture's size in one streaming pass."""

import math

import numpy as np

from adump.model.blocks import Box, Shape
from adump.model.dtypes import Array

ROWS, COLUMNS = 96, 256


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
