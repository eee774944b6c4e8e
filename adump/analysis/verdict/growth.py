"""How an operator's difference from its partner compares with the difference in its inputs."""

import math

from adump.analysis.compare.comparison import Comparison
from adump.analysis.verdict.facts import Facts

# An ill-conditioned operator amplifies its inputs' errors, but seldom by more than this.
STEEP_GROWTH = 100
# Differences from rounding alone may grow this much in one operator that has no reference.
_GENTLE_GROWTH = 8
# With fewer elements, random errors can line up with the values by chance.
_FEWEST_FOR_BIAS = 16


def input_error(facts: Facts) -> float:
    return max(relative_error(found.comparison) for found in facts.inputs)


def output_error(facts: Facts) -> float:
    """Where only zeros are expected, it is relative to the size of the inputs that differ. Without
    their values that is unknown, and the output then shows no growth."""
    inputs = [found.comparison for found in facts.inputs]
    size = max(((c.rms_error or 0) / (relative_error(c) or math.inf) for c in inputs), default=0)
    size = size if size > 0 else math.inf
    return max(
        (wrong.rms_error or 0) / size if wrong.zeros_expected else relative_error(wrong)
        for wrong in facts.partner.wrong
    )


def is_steep(facts: Facts) -> bool:
    """It goes by the inputs' worst elements, since an operator may pick those out."""
    inputs = [found.comparison for found in facts.inputs]
    peaks = (
        relative_error(c) * max((c.max_abs_error or 0) / (c.rms_error or 1), 1) for c in inputs
    )
    return output_error(facts) > STEEP_GROWTH * max(facts.unit, *peaks)


def is_gentle(facts: Facts) -> bool:
    """Whether the error grows little, overall and at its worst, and is no bias."""
    before = facts.unit + input_error(facts)
    worst_before = max(found.comparison.ratio or 0 for found in facts.inputs)
    return all(
        relative_error(output) <= _GENTLE_GROWTH * before
        and (output.ratio or math.inf) <= 1 + _GENTLE_GROWTH * worst_before
        and (output.size <= _FEWEST_FOR_BIAS or _bias(output) <= 2 * before)
        for output in facts.partner.wrong
    )


def is_finite(facts: Facts) -> bool:
    """Whether NaN and infinity are in the same places."""
    return all(wrong.max_abs_error != math.inf for wrong in facts.partner.wrong)


def is_small(facts: Facts) -> bool:
    return max(map(relative_error, facts.partner.wrong)) <= most_rounding(facts.unit)


def most_rounding(unit: float) -> float:
    """The relative error that rounding can add up to over a run: half the digits, at most 10%."""
    return min(4 * math.sqrt(unit), 0.1)


def _bias(output: Comparison) -> float:
    """The part of the relative error that a wrong scale or a constant offset would make."""
    error, across = relative_error(output), 2 * (1 - (output.cosine_similarity or 0))
    shared = (output.offset or 0) / (output.rms_error or 1)
    return max(math.sqrt(max(error**2 - across, 0)), error * shared)


def relative_error(comparison: Comparison) -> float:
    if comparison.max_abs_error == math.inf or comparison.relative_l2_error is None:
        return math.inf
    return comparison.relative_l2_error
