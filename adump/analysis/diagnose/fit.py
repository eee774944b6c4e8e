"""How well a hypothesis predicts the elements: the one test that every explanation must pass."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from adump.analysis.diagnose.hypothesis import Hypothesis, NoPrediction, V, View, numbers
from adump.analysis.diagnose.location import Location
from adump.model.dtypes import Array
from adump.model.statistics import finite_or_zero

NARROW_UNIT = 1e-4  # types of 16 bits and fewer round more coarsely than this
# Misfits, in roundings. One rounding to a narrow type gives 0.2 to 0.3; sums in float32 give tens.
_CLOSE_NARROW, _LOOSE_NARROW, _CLOSE_WIDE = 0.35, 1.5, 64.0
_LEAST_GAIN_BITS = 1.5  # per wrong element: a prediction is about 3 times nearer than the reference
_BITS_PER_EXACT_VALUE = 8.0
_MOST_BITS = 24.0
_LEAST_CLAIMED = 0.1  # of the wrong elements, where a hypothesis cannot know them all


@dataclass(frozen=True)
class Fit:
    """Counts of elements, which add up over the views of one tensor."""

    wrong: int = 0
    claimed: int = 0  # wrong elements that the hypothesis makes a claim about
    missed: int = 0  # those of them that it gets wrong
    spoilt: int = 0  # right elements that it would have made wrong
    spoilt_inside: int = 0  # those of them that lie among the wrong ones
    compared: int = 0
    squares: float = 0.0  # of the compared elements' misses, in roundings
    evidence: float = 0.0  # the bits by which it is nearer than the expected values

    def __add__(self, other: "Fit") -> "Fit":
        return Fit(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def misfit(self) -> float:
        return math.sqrt(self.squares / max(self.compared, 1))

    def holds(self, spare: float, unit: float) -> bool:
        """Whether it predicts the wrong elements, and the right ones that lie among them."""
        hit = self.claimed - self.missed
        return (
            self.claimed >= max(_LEAST_CLAIMED * self.wrong, 1)
            and self.missed + self.spoilt_inside <= spare * self.claimed
            and self.evidence >= _LEAST_GAIN_BITS * hit
            and (unit < NARROW_UNIT or self.misfit <= _LOOSE_NARROW)
        )

    def is_local(self, spare: float) -> bool:
        """Whether the mistake was made only in the part of the tensor that is wrong."""
        return self.missed + self.spoilt > spare * self.claimed

    def is_close(self, unit: float) -> bool:
        """Whether only rounding is left, so that no other cause could fit better."""
        return self.misfit <= (_CLOSE_WIDE if unit < NARROW_UNIT else _CLOSE_NARROW)

    def ties_with(self, best: "Fit", unit: float) -> bool:
        if unit < NARROW_UNIT:
            return self.misfit <= 1.5 * best.misfit + 1
        return self.misfit <= 1.03 * best.misfit + 0.005


def prediction(hypothesis: Hypothesis[V], view: V) -> tuple[Array, Array] | None:
    """The predicted values, and which of them are claimed."""
    try:
        predicted = hypothesis.predict(view)
    except NoPrediction:
        return None
    values = numbers(np.asarray(predicted))
    if values.shape != view.actual.shape:
        return None
    if np.ma.isMaskedArray(predicted):
        return values, ~np.atleast_1d(np.ma.getmaskarray(predicted))
    return values, np.broadcast_to(True, values.shape)


def is_promising(view: View, values: Array, claimed: Array) -> bool:
    """A quick look at a few wrong elements."""
    at = view.witnesses
    missed = claimed[at] & ~view.near(values, at)
    return bool(np.count_nonzero(missed) <= np.count_nonzero(claimed[at]) / 3)


def measure(
    hypothesis: Hypothesis[V], view: V, values: Array, claimed: Array, location: Location
) -> Fit:
    near = view.near(values)
    miss = finite_or_zero(np.abs(view.actual - values))
    if hypothesis.bound:
        near |= miss <= 2 * np.atleast_1d(hypothesis.bound(view.box))
    wrong, off = view.bad & claimed, claimed & ~near
    spoilt, inside = off & ~view.bad, location.spanned(view.box)
    compared = claimed & near & inside
    roundings = miss[compared] / view.scale[compared] / (view.unit or 1.0)
    hit = wrong & near
    if view.unit:
        error = np.fmin(np.abs(view.residual[hit]), np.inf)  # NaN is as far off as can be
        finest = finite_or_zero(view.unit * np.abs(view.actual[hit]) / 4)
        bits = np.log2(error / np.maximum(miss[hit], finest))
        evidence = float(np.fmin(np.fmax(bits, 0), _MOST_BITS).sum())
    else:
        evidence = _BITS_PER_EXACT_VALUE * int(hit.sum())
    return Fit(
        wrong=int(np.count_nonzero(view.bad)),
        claimed=int(np.count_nonzero(wrong)),
        missed=int(np.count_nonzero(wrong & off)),
        spoilt=int(np.count_nonzero(spoilt)),
        spoilt_inside=int(np.count_nonzero(spoilt & inside)),
        compared=roundings.size,
        squares=0.0 if hypothesis.bound else float(np.square(roundings).sum()),
        evidence=evidence,
    )
