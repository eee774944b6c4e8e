"""Relative error and cosine without a mask's huge values, which would swamp both."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from adump.analysis.compare.comparison import Basis, Comparison, element_check
from adump.analysis.compare.elements import ElementCheck
from adump.analysis.finals import tensor_of
from adump.analysis.regions.outputs import Output
from adump.analysis.verdict import growth
from adump.analysis.verdict.results import OpResult, counted
from adump.model import dtypes
from adump.model.dump import Dump
from adump.model.errors import DamageError
from adump.model.statistics import dot

WITHOUT_MASK = "its relative error and cosine leave out a mask's huge values, which agree"
_SMALLEST_MASK = 9e3  # masks add -1e4 or less
_SUSPECT_RMS = 100  # what such a mask on one element in 8,000 gives
_GAP = 10  # a mask is at least this many times the RMS of the other elements


def expected_rms(found: Comparison) -> float:
    """The typical size of the expected values. It is 0 where the figures do not tell."""
    if found.basis is not Basis.VALUES or not 0 < (found.max_abs_error or 0) < math.inf:
        return 0.0
    if not (found.rms_error and found.relative_l2_error):
        return math.inf
    return found.rms_error / found.relative_l2_error


def may_be_swamped(found: Comparison) -> bool:
    return expected_rms(found) >= _SUSPECT_RMS


def without_mask(found: Comparison, check: ElementCheck) -> Comparison:
    """`found` with the figures of the other elements, or as it is if the tensors hold no mask.

    A mask's elements are huge, far from all the others, and within their bounds.
    """
    if check.exact or dtypes.is_complex(check.actual.dtype_name):
        return found
    count, smallest_mask = 0, math.inf
    errors = ours = theirs = products = 0.0
    with np.errstate(all="ignore"):
        for box in check.boxes():
            block = check.block(box)
            size = np.abs(block.expected)
            is_mask = (size >= _SMALLEST_MASK) & ~block.bad
            kept = ~is_mask & np.isfinite(size) & np.isfinite(block.actual)
            smallest_mask = min(smallest_mask, float(size.min(where=is_mask, initial=np.inf)))
            a, e = (np.real(side[kept]).astype(np.float64) for side in block[:2])
            count, errors = count + a.size, errors + dot(a - e, a - e)
            ours, theirs, products = ours + dot(a, a), theirs + dot(e, e), products + dot(a, e)
    if not (theirs and math.isfinite(smallest_mask + errors + ours + theirs)):
        return found
    if smallest_mask < _GAP * math.sqrt(theirs / count):
        return found
    cosine = products / math.sqrt(ours) / math.sqrt(theirs) if ours else 0.0
    return replace(
        found,
        rms_error=math.sqrt(errors / count),
        relative_l2_error=math.sqrt(errors / theirs),
        cosine_similarity=max(min(cosine, 1.0), -1.0),
        notes=(*found.notes, WITHOUT_MASK),
    )


def outputs_without_masks(
    outputs: Sequence[Output], dumps: Sequence[Dump], ops: Sequence[OpResult]
) -> Iterator[Output]:
    """Whether a masked result is off by more than rounding is decided again, on its new figures."""
    for output in outputs:
        try:
            check = _check(output, dumps) if may_be_swamped(output.comparison) else None
            found = without_mask(output.comparison, check) if check else output.comparison
        except DamageError:  # the operator's own verdict reports it
            found = output.comparison
        if found is output.comparison:
            yield output
            continue
        is_small = growth.relative_error(found) <= growth.most_rounding(_coarsest_unit(ops))
        yield replace(output, comparison=found, close=found.passed or (output.close and is_small))


def _check(output: Output, dumps: Sequence[Dump]) -> ElementCheck | None:
    ours = tensor_of(output, dumps[0].ops[output.index])
    theirs = tensor_of(output, dumps[1].ops[output.expected_index])
    if not (ours and theirs and ours.has_data and theirs.has_data and ours.shape == theirs.shape):
        return None
    check = element_check(ours, theirs)
    return replace(check, tolerance=output.comparison.tolerance or check.tolerance)


def _coarsest_unit(ops: Sequence[OpResult]) -> float:
    names = {result.dtype for op, _ in counted(ops) for result in op.results}
    return max((dtypes.precision(n).unit for n in names if dtypes.is_floating(n)), default=0.0)
