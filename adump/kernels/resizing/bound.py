"""The error bound of a resize, and the cases in which several results are correct."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from adump.kernels.expected import Expected
from adump.kernels.resizing import taps
from adump.kernels.resizing.filter import (
    Locate,
    Read,
    along,
    passes,
    resized,
    weighted_sum,
    widened,
)
from adump.kernels.resizing.plan import CROP, Axis, ResizePlan
from adump.kernels.resizing.taps import COORDINATE_ROUNDINGS, SINGLE
from adump.model import dtypes
from adump.model.blocks import Box, box_shape
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

# Per axis: the weights' own error in units of float32, the sum of their
# magnitudes, and the most that an output moves per unit of coordinate and of range in its inputs.
_WEIGHT_UNITS = {"linear": 4, "cubic": 48}
_GAIN = {"linear": 1.0, "cubic": 1.4}
_SLOPE = {"linear": 1.0, "cubic": 2.0}
_MAX_CHOICES = 81
_MAX_GROWTH = 64  # an image between two passes, relative to the input and output together
_SHORT_AXIS = 16  # up to this length, a loop reduces an axis faster than NumPy does


@dataclass(frozen=True)
class Resizing:
    """One recorded resize.

    Where several results are correct, as at a tie that rounding can decide either way, the expected
    value is whichever of them the kernel gave.
    """

    x: Tensor
    actual: Tensor
    plan: ResizePlan
    unit: float  # the roundoff of the data
    shortcuts: Mapping[int, Axis] = field(default_factory=dict)  # other valid mappings, by axis

    def expected(self) -> Expected:
        shape = self.plan.shape
        if not dtypes.is_floating(self.actual.dtype_name):
            return Expected(Tensor(self.actual.dtype_name, shape, self._integers))
        name = dtypes.name_of(dtypes.wide_dtype(self.x.dtype_name))
        return Expected(Tensor(name, shape, self._floats), Tensor("float64", shape, self._bound))

    def fits(self, box: Box) -> bool:
        """Whether the kernel's output is right throughout `box`."""
        return bool(self._settle(box)[1].all())

    def _floats(self, box: Box) -> Array:
        with np.errstate(all="ignore"):
            settled = self.actual.shape == self.plan.shape and (
                next(self._choices(box), None) or np.isnan(self.actual.read(box)).any()
            )
        values = self._settle(box)[0] if settled else resized(self.x, self.plan)(box)
        return values.astype(dtypes.wide_dtype(self.x.dtype_name), copy=False)

    def _integers(self, box: Box) -> Array:
        values, right = self._settle(box)
        with np.errstate(invalid="ignore"):
            rounded = np.rint(values) if values.dtype.kind == "f" else values
            rounded = rounded.astype(self.actual.dtype)
        return np.where(right, self.actual.read(box), rounded) if right.any() else rounded

    def _settle(self, box: Box) -> tuple[Array, Array]:
        """The expected values, and where the kernel's agree with them."""
        with np.errstate(all="ignore"):
            values = self._saturated(resized(self.x, self.plan)(box))
            if self.actual.shape != self.plan.shape or not values.size:
                return values, np.zeros(values.shape, bool)
            actual = dtypes.widen(self.actual.read(box))
            bound, tainted = self._allowance(box)
            right = _within(actual, values, bound)
            for choice in self._choices(box):
                if right.all():
                    break
                other = self._saturated(choice(box))
                better = ~right & _within(actual, other, bound)
                values, right = np.where(better, other, values), right | better
            # Kernels differ in whether they multiply an infinity by a weight of zero.
            if (spread := tainted & ~right & np.isnan(actual)).any():
                values, right = np.where(spread, actual, values), right | spread
        return values, right

    def _saturated(self, values: Array) -> Array:
        if self.actual.dtype.kind not in "iu" or values.dtype.kind != "f":
            return values
        limits = np.iinfo(self.actual.dtype)
        return np.asarray(np.clip(values, limits.min, limits.max))

    def _choices(self, box: Box) -> Iterator[Read]:
        """The other correct results."""
        moving = passes(self.plan)
        options = [self._readings(at, box[at]) for at in moving]
        for choice in itertools.islice(itertools.product(*options), 1, _MAX_CHOICES):
            locate = {at: found for at, found in zip(moving, choice, strict=True) if found}
            yield resized(self.x, self.plan, locate)
        if self.actual.dtype.kind in "iu" and self.plan.convention.mode == "cubic":
            yield from self._saturating_between(moving)

    def _readings(self, at: int, rows: slice) -> list[Locate | None]:
        convention, axis = self.plan.convention, self.plan.axes[at]
        readings: list[Locate | None] = [None]
        if at in self.shortcuts:
            readings.append(partial(taps.coordinates, convention, self.shortcuts[at]))
        if convention.mode != "nearest" and not convention.crops:
            return readings

        def leaning(extreme: np.ufunc, rows: slice) -> Array:
            where = taps.coordinates(convention, axis, rows)
            if where.size:
                for rounded in taps.rounded_coordinates(convention, axis, rows):
                    where = extreme(where, rounded)
            return where

        def decisions(where: Array) -> Array:
            index = taps.nearest(convention, axis, where) if convention.mode == "nearest" else 0
            return np.where(taps.outside(convention, axis, where), -1, index)

        exact = decisions(taps.coordinates(convention, axis, rows))
        for extreme in (np.fmin, np.fmax):
            if (decisions(leaning(extreme, rows)) != exact).any():
                readings.append(partial(leaning, extreme))

        def on_the_edge(rows: slice) -> Array:
            where = taps.coordinates(convention, axis, rows)
            edge = np.clip(where, 0, axis.source - 1)
            return np.where(
                (leaning(np.fmin, rows) <= edge) & (edge <= leaning(np.fmax, rows)), edge, where
            )

        if (exact < 0).any() and (decisions(on_the_edge(rows)) != exact).any():
            readings.append(on_the_edge)
        return readings

    def _saturating_between(self, moving: list[int]) -> Iterator[Read]:
        """Pillow and PyTorch keep an image in its integer type between the two passes."""
        if len(moving) != 2:
            return
        for first, second in itertools.permutations(moving):
            axis = self.plan.axes[first]
            largest = _MAX_GROWTH * (self.x.size + self.actual.size)
            if self.x.size * axis.target <= largest * axis.source:
                between = along(widened(self.x), self.plan, first, weighted_sum)
                yield along(partial(self._read_saturated, between), self.plan, second, weighted_sum)

    def _read_saturated(self, read: Read, box: Box) -> Array:
        return self._saturated(read(box))

    def _bound(self, box: Box) -> Array:
        with np.errstate(all="ignore"):
            return self._allowance(box)[0]

    def _allowance(self, box: Box) -> tuple[Array, Array]:
        """The error allowed, and which outputs have a NaN or infinity in or beside their filter."""
        plan, shape = self.plan, box_shape(box)
        floating = dtypes.is_floating(self.actual.dtype_name)
        stored = dtypes.precision(self.actual.dtype_name) if floating else None
        mode, moving = plan.convention.mode, passes(plan)
        if mode == "nearest" or not moving or not all(shape):
            bound = np.zeros(shape)
            if stored and (plan.convention.crops or self.actual.dtype_name != self.x.dtype_name):
                size = np.abs(resized(self.x, plan)(box).astype(np.complex128))
                bound = stored.unit * np.where(np.isfinite(size), size, 0) + stored.tiny
            return bound, np.zeros(shape, bool)

        high, low = self._envelope(box, 1), -self._envelope(box, -1)
        tainted = np.isposinf(high)
        if tainted.any():
            high, low = self._envelope(box, 1, finite=True), -self._envelope(box, -1, finite=True)
        relative, drift, gain = self.unit, np.zeros(()), np.array(_GAIN[mode] ** (len(moving) - 1))
        for at in moving:
            axis = plan.axes[at]
            count = taps.tap_count(plan.convention, axis)
            # Narrow types round each weight and each pass, and sum in float32.
            units = _WEIGHT_UNITS[mode] + min(count, 8 * math.sqrt(count))
            relative += 2 * self.unit + units * SINGLE
            column = (-1, *[1] * (len(shape) - at - 1))
            where = taps.coordinates(plan.convention, axis, box[at])
            gain = gain * taps.amplification(plan.convention, axis, where).reshape(column)
            where = np.abs(where) + 1
            if plan.convention.coordinate_transformation_mode in (CROP, "half_pixel_symmetric"):
                where += axis.source * max(1, *map(abs, axis.roi))  # the offset has its own error
            error = np.minimum(COORDINATE_ROUNDINGS * SINGLE * where, 0.5)
            error *= _SLOPE[mode] / math.sqrt(taps.filter_width(plan.convention, axis))
            drift = drift + error.reshape(column)
        bound = gain * (relative * np.maximum(high, -low) + drift * (high - low))
        # Integer kernels may truncate, and may round between the passes.
        bound += stored.tiny * 4 * len(moving) if stored else 1 + gain * (len(moving) - 1) / 2
        return np.nan_to_num(bound, nan=0, posinf=np.finfo(np.float64).max), tainted

    def _envelope(self, box: Box, sign: int, finite: bool = False) -> Array:
        """The largest of `sign * x` in and beside each output's filter."""
        x = widened(self.x)

        def values(box: Box) -> Array:
            block = x(box)
            block = np.abs(block) if block.dtype.kind == "c" else sign * block
            return np.where(np.isfinite(block), block, 0 if finite else np.inf)

        read: Read = values
        fill = sign * self.plan.convention.extrapolation_value
        for at in passes(self.plan):
            read = along(read, self.plan, at, _largest, margin=1)
        found = read(box)
        crops = self.plan.convention.crops
        # Extrapolated outputs are rounded too, but a huge fill must not loosen the others.
        return np.maximum(found, np.where(self._beyond(box), fill, -np.inf)) if crops else found

    def _beyond(self, box: Box) -> Array:
        found = np.zeros(box_shape(box), bool)
        for at, axis in enumerate(self.plan.axes):
            where = taps.coordinates(self.plan.convention, axis, box[at])
            beyond = taps.outside(self.plan.convention, axis, where)
            found |= beyond.reshape(-1, *[1] * (len(box) - at - 1))
        return found


def _largest(inputs: Array, weights: Array) -> Array:
    count = inputs.shape[2]
    if count > _SHORT_AXIS:
        return np.asarray(inputs.max(axis=2))
    found = inputs[:, :, 0].copy()
    for tap in range(1, count):
        np.maximum(found, inputs[:, :, tap], out=found)
    return found


def _within(actual: Array, values: Array, bound: Array) -> Array:
    same = (actual == values) | ((actual != actual) & (values != values))
    if not bound.any():
        return np.asarray(same)
    return np.asarray(same | (np.abs(actual - values * 1.0) <= bound))
