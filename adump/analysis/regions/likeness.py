"""How alike two evaluated tensors are, whatever the order of their axes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from adump.model import dtypes
from adump.model.blocks import Shape
from adump.model.dtypes import Array
from adump.model.tensor import Tensor

# Two float64 evaluations of one formula were at most 1e-13 apart on the models of the benchmark.
EXACT = 1e-11
# A constant that only one run holds in float32 moves a result by a few units, or by more through
# a sharp softmax. Narrower types get the 4 units of the default tolerance, or they would hide much.
_WIDE_UNITS, _NARROW_UNITS, _WIDE = 32, 4, 2.0**-20
MASK = -9e3  # masks add -1e4 or less, which would swamp the errors of all other elements
_ANY_MASK = -1e30  # the lowest numbers of float32 and of bfloat16 differ, to the same effect
_PEAK_SHARE = 4  # the worst element may be so much further off than the tensor as a whole
_MOST_PERMUTED_AXES = 5


def tolerance_of(dtype_name: str) -> float:
    """The relative error that rounding a constant to this type may cause in a region."""
    unit = dtypes.precision(dtype_name).unit
    return max(unit * (_WIDE_UNITS if unit < _WIDE else _NARROW_UNITS), EXACT)


SINGLE = tolerance_of("float32")


class Gap(NamedTuple):
    """Relative errors: of the whole, and the part that is a common factor."""

    error: float
    bias: float = 0.0

    def within(self, tolerance: float) -> bool:
        """Rounding errors of many constants do not line up, so a factor gets less room."""
        return self.error <= tolerance and (tolerance <= SINGLE or self.bias <= tolerance / 3)


def gap(actual: Array, expected: Array) -> Gap:
    """For arrays of one shape. That of integers is the share of them that differ."""
    if expected.dtype.kind not in "fc":
        return Gap(np.count_nonzero(actual != expected) / expected.size)
    with np.errstate(all="ignore"):
        actual, expected = _reals(actual), _reals(expected)
        if actual.shape != expected.shape:  # only one is complex
            return Gap(math.inf)
        apart = 0.0
        if not _is_plain(expected):
            special = ~np.isfinite(expected) | (expected <= MASK)
            a, e = actual[special], expected[special]
            same = (a == e) | (np.isnan(a) & np.isnan(e)) | ((a <= _ANY_MASK) & (e <= _ANY_MASK))
            apart = float(np.nan_to_num(abs(a / e - 1)[~same], nan=np.inf).max(initial=0))
            actual, expected = actual[~special], expected[~special]
        difference = actual - expected
        if not difference.any():
            return Gap(apart)
        peak = abs(expected).max()
        difference, expected = difference / peak, expected / peak
        square = expected @ expected
        whole = math.sqrt(difference @ difference / square)
        error = max(whole, abs(difference).max() / _PEAK_SHARE, apart)
        if not math.isfinite(whole):
            return Gap(math.inf)
        return Gap(float(error), float(abs(difference @ expected) / square))


def _reals(array: Array) -> Array:
    flat = np.ravel(array)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _is_plain(flat: Array) -> bool:
    return bool(flat.min() > MASK and flat.max() < math.inf)


class Summary(NamedTuple):
    """Figures that stay the same when elements change places. Equal tensors are found by them."""

    size: int
    floating: bool
    norm: float
    total: float
    constant: bool  # such tensors are equal by chance
    masked: float = 0.0  # the sum of what the norm and the total leave out

    @classmethod
    def of(cls, array: Array) -> "Summary":
        floating = array.dtype.kind in "fc"
        flat = _reals(array.ravel("K") if floating else array.ravel("K").astype(np.float64))
        with np.errstate(all="ignore"):
            constant = bool(flat.min() == flat.max()) and (flat.size > 1 or flat[0] in (0, 1))
            masked = 0.0
            if not _is_plain(flat):
                plain = np.isfinite(flat) & (flat > (_ANY_MASK if flat.size == 1 else MASK))
                masked = float(np.nansum(flat[~plain].clip(_ANY_MASK, -_ANY_MASK)))
                flat = flat[plain]
            norm, total = min(math.sqrt(flat @ flat), 1e300), float(np.nan_to_num(flat.sum()))
            return cls(array.size, floating, norm, total, constant, masked)

    def distance(self, other: "Summary") -> float:
        """No more than the relative error between the two tensors, in any order."""
        sums = abs(self.total - other.total) / math.sqrt(2 * self.size)
        apart = max(abs(self.norm - other.norm), sums)
        return apart / other.norm if other.norm else math.inf if apart else 0.0


class Recoding(NamedTuple):
    """The values that stand for a mask's two, in its other form."""

    on: float  # for True, or for 0
    off: float

    def __call__(self, mask: Array) -> Array:
        return np.where(mask > MASK if mask.dtype.kind == "f" else mask, self.on, self.off)


class Arrangement(NamedTuple):
    """How to put the elements of an expected tensor in the order of an actual one."""

    their_axes: Shape
    our_axes: Shape
    shape: Shape  # ours
    recoding: Recoding | None = None

    @classmethod
    def flat(cls, ours: Tensor, theirs: Tensor) -> "Arrangement":
        return cls(tuple(range(len(theirs.shape))), tuple(range(len(ours.shape))), ours.shape)

    def __call__(self, theirs: Array) -> Array:
        theirs = self.recoding(theirs) if self.recoding else theirs
        laid = theirs.transpose(self.their_axes).reshape([self.shape[a] for a in self.our_axes])
        return laid.transpose(sorted(range(laid.ndim), key=self.our_axes.__getitem__))


def arrangements(ours: Tensor, theirs: Tensor) -> Iterator[Arrangement]:
    """The ways in which tensors of one size may hold the same elements, the likeliest first."""
    flat = Arrangement.flat(ours, theirs)
    orders = itertools.product((flat.their_axes, theirs.order), (flat.our_axes, ours.order))
    found = (Arrangement(*axes, ours.shape) for axes in orders)
    seen = set()
    for one in itertools.chain(found, _permutations(flat, theirs.shape)):
        if one not in seen:
            seen.add(one)
            yield one


def _permutations(flat: Arrangement, shape: Shape) -> Iterator[Arrangement]:
    long = [axis for axis, length in enumerate(shape) if length > 1]
    short = [axis for axis, length in enumerate(shape) if length == 1]
    wanted = [length for length in flat.shape if length > 1]
    if len(long) == len(wanted) <= _MOST_PERMUTED_AXES:
        for axes in itertools.permutations(long):
            if [shape[axis] for axis in axes] == wanted:
                yield flat._replace(their_axes=(*axes, *short))
