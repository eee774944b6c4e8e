"""The error that a correct kernel of each kind may make. docs/bounds.md gives the reasons."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from adump.kernels.bounds.kinds import Kind
from adump.kernels.bounds.magnitudes import Magnitudes
from adump.model import dtypes
from adump.model.blocks import Box
from adump.model.dtypes import Array, Precision
from adump.model.statistics import finite_or_zero

SINGLE = dtypes.precision("float32")
SMALLEST_NORMAL = 2.0**-126  # devices flush what is below it to zero

# Roundings of the result, in units of the accumulator. Device libraries state up to 8 for most of
# their functions, and a user's kernel chains several.
_ROUNDINGS = {Kind.ONE_STEP: 4, Kind.SUM: 4, Kind.PRODUCT: 4, Kind.UNKNOWN: 24}
_FUNCTION_ROUNDINGS = 12
_NARROW_ROUNDINGS, _NARROW_BIAS = 2.5, 2.0  # in units of a 16-bit type

# Adding n terms in strict order errs by 0.3 sqrt(n) units of the partial sums. Twice that:
_IN_ORDER = 0.6
# Matrix units truncate, so their error grows with n itself: as a scale, and as noise that follows
# the terms and the result. Each is twice what truncating after every 8 terms gives.
_TRUNCATION_BIAS, _TRUNCATION_OF_TERMS, _TRUNCATION_OF_RESULT = 0.1, 0.05, 0.015
_EQUAL_TERMS = 0.3  # they all round the same way, so their errors add up
# A 16-bit kernel may round its partial sums: one for so many terms, and 32 at the most.
_TERMS_PER_SPLIT = {Kind.PRODUCT: 32, Kind.UNKNOWN: 32, Kind.SUM: 256, Kind.GENERAL: math.inf}
_MOST_SPLITS = 32
_COVERED = 1.0  # units of noise, relative to the result, that `_NARROW_ROUNDINGS` has room for
# A 16-bit kernel may round a step on the way, such as attention's logits. Unless the operator is
# linear, that may cost at most so many roundings of the result: its inputs were exact.
MOST_AMPLIFIED = 8
_ONE_ROUNDING = 0.5  # the RMS of one rounding in units, which is 0.43, with a margin

# A kernel may be this much worse than the trusted one, but that excuses at most this many units of
# the sensitivity. PyTorch's correct kernels stay under 1 in 16-bit types and under 9 in float32.
_TRUSTED_MARGIN = 1.5
_MOST_EXCUSED, _MOST_EXCUSED_NARROW = 16, 2
_OTHER_FORM = 64  # times the trusted kernel's error, where that cancels inside

# Limits are needed twice, and are kept for a result of up to so many elements: about 50 MB.
_MOST_KEPT, _MOST_KEPT_BOXES = 1 << 21, 16
_ABSENT = np.zeros(())


class Limits(NamedTuple):
    """For the elements of one box."""

    rounding: Array  # the most that rounding the result can add
    noise: Array  # the RMS of what the arithmetic before that can add
    shared: Array | float = 0.0  # the most that an error which all elements share can add
    underflow: float = 0.0  # the part of `rounding` that does not follow the result's size


@dataclass(frozen=True)
class Arithmetic:
    """How a kernel may compute one result."""

    kind: Kind
    computed: Precision
    stored: Precision
    terms: float = 1  # in its longest sum
    repetitive: bool = False  # those terms are nearly equal
    operand: Array | None = None  # what it subtracts inside, so that its error follows this too
    additions: Array | None = None  # for each element, how many are rounded on their own (atomics)
    multiplies: bool = False  # though of an unknown kind, it may be a product of two inputs
    flushed_factor: float = 1.0  # the most that multiplies an input which may be flushed to zero
    step_factor: float = 1.0  # the most that multiplies a step which may underflow its 16-bit type

    @property
    def narrow(self) -> bool:
        return self.computed.bits < 32

    @property
    def accumulator(self) -> float:
        """Its unit roundoff. In float64 the reference errs as much again."""
        return SINGLE.unit if self.computed.bits <= 32 else 2 * self.computed.unit

    @property
    def truncates(self) -> bool:
        return self.kind is Kind.PRODUCT or self.multiplies

    @property
    def final_rounding(self) -> float:
        return self.stored.unit if self.stored.unit > self.computed.unit else 0.0

    @property
    def rounding(self) -> float:
        """The largest relative error of an element that is well conditioned."""
        wide = self.accumulator * _ROUNDINGS.get(self.kind, _FUNCTION_ROUNDINGS)
        narrow = _NARROW_ROUNDINGS * self.computed.unit if self.narrow else 0
        return wide + narrow + self.final_rounding

    @property
    def shared(self) -> float:
        """The relative error that long sums can give all elements alike, as a wrong scale does."""
        truncation = _TRUNCATION_BIAS * self.terms if self.truncates else 0
        return self.accumulator * (math.sqrt(self.terms) - 1 + truncation)

    @property
    def bias(self) -> float:
        """The most by which all elements together may be too large or too small."""
        wide = self.accumulator * _ROUNDINGS.get(self.kind, _FUNCTION_ROUNDINGS) * 2 / 3
        narrow = _NARROW_BIAS * self.computed.unit if self.narrow else 0
        return wide + narrow + self.final_rounding + self.shared

    @property
    def underflow(self) -> float:
        flushed = SMALLEST_NORMAL if min(self.computed.bits, self.stored.bits) <= 32 else 0
        lost = max(self.computed.tiny * self.step_factor, flushed * self.flushed_factor)
        return max(self.stored.tiny, lost * math.sqrt(self.terms))


@dataclass(frozen=True)
class Allowance:
    """The limits for one result. Without the optional arrays they are at their tightest."""

    how: Arithmetic
    exact: Array
    scattered: Array | None = None  # see `Sensitivity`
    coherent: Array | None = None
    trusted_error: Array | None = None
    linear: bool = False  # so its sensitivity is the size of the terms that it adds
    largest_input: float = 0.0
    lost: Array | None = None  # see `Runs.losses`

    @cached_property
    def _of_exact(self) -> Magnitudes:
        return Magnitudes(self.exact)

    @cached_property
    def _of_scattered(self) -> Magnitudes | None:
        return None if self.scattered is None else Magnitudes(self.scattered)

    @cached_property
    def _of_trusted_error(self) -> Magnitudes | None:
        return None if self.trusted_error is None else Magnitudes(self.trusted_error)

    @cached_property
    def _kept(self) -> dict[Hashable, Limits]:
        return {}

    def limits(self, box: Box) -> Limits:
        """The caller must not modify them."""
        key = tuple((side.start, side.stop) for side in box)
        if (found := self._kept.get(key)) is None:
            found = self._limits(box)
            if self.exact.size <= _MOST_KEPT and len(self._kept) < _MOST_KEPT_BOXES:
                self._kept[key] = found
        return found

    def _limits(self, box: Box) -> Limits:
        how, size = self.how, _sizes(self.exact, box)
        rounding = how.rounding * size + how.underflow
        if how.kind is Kind.ONE_STEP:
            return Limits(rounding, np.zeros(()), underflow=how.underflow)
        moved, operand = _sizes(self.scattered, box), _sizes(how.operand, box)
        if how.kind is Kind.POINTWISE:
            scale = size
            noise = how.accumulator * (2 * moved + 4 * operand)
            noise = noise + self._beyond_rounding(operand, size) if how.narrow else noise
        else:
            # An element that is small by chance has the errors of its neighbours.
            scale = np.maximum(size, self._of_exact.lesser(box))
            if self._of_scattered:
                moved = np.maximum(moved, self._of_scattered.lesser(box))
                scale = np.maximum(scale, np.fmin(moved, self._of_exact.greater(box)))
            noise = self._of_sums(box, size, scale, moved)
            if operand is not _ABSENT:
                noise += 4 * how.accumulator * operand
        if self.trusted_error is not None:
            error = _sizes(self.trusted_error, box)
            if self._of_trusted_error and how.kind is not Kind.POINTWISE:
                error = np.maximum(error, self._of_trusted_error.lesser(box))
            sensitivity = _largest(scale, moved, operand)
            most = self.most_excused * sensitivity
            # An error beyond that shows a step that cancels, as in log(sum(exp(x))) - x. Another
            # form of the same function may take a step as large as an input.
            step = np.minimum(_OTHER_FORM * error, how.accumulator * self.largest_input)
            excused = np.where(error > most, most + step, np.minimum(_TRUSTED_MARGIN * error, most))
            noise = np.maximum(noise, excused)
        if self.lost is not None:
            noise = np.maximum(noise, _sizes(self.lost, box))
        shared = how.shared * size if how.shared else 0.0
        return Limits(rounding, np.asarray(noise), shared, how.underflow)

    @property
    def most_excused(self) -> float:
        return self.how.computed.unit * (_MOST_EXCUSED_NARROW if self.how.narrow else _MOST_EXCUSED)

    def _of_sums(self, box: Box, size: Array, scale: Array, moved: Array) -> Array:
        """The noise of an operator with sums inside, whose partial sums are about `scale`."""
        how, terms = self.how, self.how.terms
        # Both factors of a product were nudged.
        coherent = _ABSENT if self.coherent is None else _sizes(self.coherent, box) / 2
        units = (2 + _IN_ORDER * math.sqrt(terms)) * _largest(scale, moved, coherent)
        if how.truncates:
            truncation = _TRUNCATION_OF_RESULT * size
            cancelled = moved if coherent is _ABSENT else np.maximum(moved, 2 * (coherent - size))
            if cancelled is not _ABSENT:
                truncation += _TRUNCATION_OF_TERMS * cancelled
            units += terms * truncation
        if how.repetitive:
            units += _EQUAL_TERMS * terms * scale
        noise: Array = how.accumulator * units
        if not how.narrow:
            return noise
        splits: Array | float = min(terms / _TERMS_PER_SPLIT[how.kind], _MOST_SPLITS)
        if how.additions is not None:
            splits = 2 * _sizes(how.additions, box)
        elif how.kind is Kind.SUM and splits < 2:
            return noise
        # The partial sums grow towards the result, so on average half of each rounding counts.
        roundings = np.sqrt(np.maximum(splits, 1) / 2 + 1) * scale
        if how.kind is not Kind.GENERAL:  # which computes in float32, and rounds a statistic or two
            step = moved if self.linear else np.minimum(moved, MOST_AMPLIFIED * scale)
            roundings = np.hypot(roundings, step)
        return noise + self._beyond_rounding(_ONE_ROUNDING * roundings, size)

    def _beyond_rounding(self, units: Array, size: Array) -> Array:
        """Noise in a 16-bit type, less the part that the result's own roundings already allow."""
        covered = np.minimum(_COVERED * size / (units + SMALLEST_NORMAL), 1)
        return np.asarray(self.how.computed.unit * units * np.sqrt(1 - covered * covered))


def _largest(*sizes: Array) -> Array:
    return reduce(np.maximum, (found for found in sizes if found is not _ABSENT))


def _sizes(values: Array | None, box: Box) -> Array:
    """The magnitudes in a box, as float64, with 0 for what is absent or not finite."""
    if values is None:
        return _ABSENT
    return finite_or_zero(np.asarray(np.abs(dtypes.widen(values[box or ...])), np.float64))
