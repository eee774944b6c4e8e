"""One axis of a resize: where each output lies in the input, and what it takes from there."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from adump.kernels.resizing.plan import Axis, Convention
from adump.model.dtypes import Array

SINGLE = 2.0**-24
COORDINATE_ROUNDINGS = 4  # the scale, its inverse, the product and the offset
_RADIUS = {"linear": 1, "cubic": 2}
_LONGEST_RUNNING_SUM = 1 << 16


def coordinates(convention: Convention, axis: Axis, rows: slice) -> Array:
    """The source coordinates of the outputs `rows`, rounded once where the lengths define them."""
    shift, (up, down), offset = _line(convention, axis)
    return np.asarray((np.arange(rows.start, rows.stop) + shift) * down / up + offset)


def rounded_coordinates(convention: Convention, axis: Axis, rows: slice) -> Iterator[Array]:
    """The same coordinates by each usual order of arithmetic, in float32 and in float64.

    If all of them fall on one side of a tie, the other side cannot be a rounding error.
    """
    shift, (up, down), offset = _line(convention, axis)
    fractions = [(up, down)]
    if math.isclose(up * axis.source, down * axis.target, rel_tol=2.0**-22):
        fractions.append((axis.target, axis.source))  # a scale that was rounded from the lengths
    index = np.arange(rows.start, rows.stop) + shift
    real: Any
    for real in (np.float32, np.float64):
        j, start = index.astype(real), real(offset)
        for up, down in fractions:
            scale, step = real(up / down if down else math.inf), real(down / up)
            yield j / scale + start
            yield j * real(down) / real(up) + start
            for factor in (step, 1 / scale):
                yield j * factor + start
                yield (index * float(factor) + offset).astype(real)  # fused
    symmetric = convention.coordinate_transformation_mode == "half_pixel_symmetric"
    if symmetric:
        inexact = offset != -0.5 or math.frexp(axis.step)[0] != 0.5
    else:
        inexact = any(end * 1024 % 1 for end in axis.roi)
    if inexact:
        # An offset that is itself computed can be rounded in too many ways to list.
        extent = axis.source * max(1, *map(abs, axis.roi))
        slack = COORDINATE_ROUNDINGS * SINGLE * extent * ((index != 0) | (offset != 0) | symmetric)
        yield from (coordinates(convention, axis, rows) + sign * slack for sign in (-1, 1))
    elif rows.stop <= _LONGEST_RUNNING_SUM:  # Pillow adds the step again and again
        steps = np.full(rows.stop, down / up)
        steps[0] *= shift
        yield np.cumsum(steps)[rows] + offset


def _line(convention: Convention, axis: Axis) -> tuple[float, tuple[float, float], float]:
    """Output j lies at (j + shift) / scale + offset; the scale is a fraction."""
    n, m = axis.source, axis.target
    match convention.coordinate_transformation_mode:
        case "asymmetric":
            return 0.0, axis.scale, 0.0
        case "tf_half_pixel_for_nn":
            return 0.5, axis.scale, 0.0
        case "align_corners" | "pytorch_half_pixel" if m == 1:
            return 0.0, (1, 0), 0.0
        case "align_corners":
            return 0.0, (m - 1, n - 1), 0.0
        case "half_pixel_symmetric":
            return 0.5, axis.scale, (n - m * axis.scale[1] / axis.scale[0]) / 2 - 0.5
        case "tf_crop_and_resize":
            first, last = axis.roi
            if m == 1:
                return 0.0, (1, 0), (first + last) * (n - 1) / 2
            return 0.0, (m - 1, (last - first) * (n - 1)), first * (n - 1)
    return 0.5, axis.scale, -0.5


def outside(convention: Convention, axis: Axis, at: Array) -> Array:
    """Which coordinates give `extrapolation_value`."""
    return np.asarray(((at < 0) | (at > axis.source - 1)) & convention.crops)


def nearest(convention: Convention, axis: Axis, at: Array) -> Array:
    """The input that each coordinate rounds to."""
    at = at.astype(np.float64)
    match convention.nearest_mode:
        case "floor":
            index = np.floor(at)
        case "ceil":
            index = np.ceil(at)
        case "round_prefer_ceil":
            index = np.floor(at + 0.5)
        case _:
            index = np.ceil(at - 0.5)
    return np.asarray(np.clip(index, 0, axis.source - 1), np.int64)


def filter_width(convention: Convention, axis: Axis) -> float:
    """How far antialiasing stretches the filter."""
    return max(axis.step, 1.0) if convention.antialias else 1.0


def tap_count(convention: Convention, axis: Axis) -> int:
    if convention.mode == "nearest":
        return 1
    return 2 * math.ceil(_RADIUS[convention.mode] * filter_width(convention, axis))


def taps(convention: Convention, axis: Axis, at: Array) -> tuple[Array, Array]:
    """For each coordinate a row of input indices, and a row of their weights."""
    if convention.mode == "nearest":
        return nearest(convention, axis, at)[:, None], np.ones((at.size, 1))
    index, weights = _filter(convention, axis, at)
    total = weights.sum(axis=1, keepdims=True)
    return index, weights / np.where(total == 0, 1, total)


def amplification(convention: Convention, axis: Axis, at: Array) -> Array:
    """How much a cubic's errors grow where `exclude_outside` leaves little of its weight."""
    if convention.mode != "cubic" or not convention.exclude_outside or axis.step > 2:
        return np.ones(at.size)
    total = np.abs(_filter(convention, axis, at)[1].sum(axis=1))
    return np.asarray(1 / np.where((total > 0) & (total < 1), total, 1))


def _filter(convention: Convention, axis: Axis, at: Array) -> tuple[Array, Array]:
    count = tap_count(convention, axis)
    index = np.floor(at)[:, None] + np.arange(1 - count // 2, 1 + count // 2)
    d = np.abs(index - at[:, None]) / filter_width(convention, axis)
    if convention.mode == "linear":
        weights = np.maximum(1 - d, 0)
    else:  # Keys' kernel, factored so that it is exactly zero at 1 and 2
        a = convention.cubic_coeff_a
        near, far = (d - 1) * ((a + 2) * d * d - d - 1), a * (d - 1) * (d - 2) ** 2
        weights = np.where(d < 1, near, np.where(d < 2, far, 0))
    inside = np.clip(index, 0, axis.source - 1)
    if convention.exclude_outside:
        weights[inside != index] = 0
    return inside.astype(np.int64), weights
