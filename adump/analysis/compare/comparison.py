"""Comparing two tensors: structure, then NaN and infinity, then values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.metrics import costly_metrics
from adump.analysis.compare.statistics import statistic_gaps
from adump.analysis.compare.tolerance import (
    NO_OVERRIDE,
    Override,
    Tolerance,
    loosest,
    tolerance_for,
)
from adump.analysis.compare.totals import Element, Totals, add_up
from adump.kernels.bounds.survey import scale_finding
from adump.model import digests, dtypes
from adump.model.dtypes import Precision
from adump.model.errors import AdumpError, Caveat, warn
from adump.model.tensor import Tensor

TOO_LOOSE = Caveat("an all-zero output would have passed this tolerance too")
ONLY_XOR = Caveat("only XOR checksums were compared, which miss reordered or paired changes")
ONLY_STATISTICS = Caveat(
    "only statistics were compared: swapped, shifted or a few wrong values pass too"
)


ALL_NAN = Caveat("every element is NaN on both sides, which proves nothing")
EMPTY = Caveat("the tensors are empty, which proves nothing")
_LEAST_WEIGHT = 4  # the square root of the number of elements that a fitted scale needs


class MixedTypes(Caveat):
    """The two sides have different floating types."""


class Basis(StrEnum):
    """What a comparison rests on."""

    VALUES = "values"
    DIGEST = "digest"
    STATISTICS = "statistics"
    STRUCTURE = "structure"
    NOTHING = "nothing"


@dataclass(frozen=True, slots=True)
class Comparison:
    """A figure is None where the basis does not give it. It is true if it passed."""

    passed: bool
    basis: Basis
    size: int = 0
    reason: str = ""
    mismatched: int | None = None
    max_abs_error: int | float | None = None
    mean_abs_error: float | None = None
    rms_error: float | None = None
    relative_l2_error: float | None = None
    cosine_similarity: float | None = None
    max_ulp: int | None = None
    ratio: float | None = None  # the largest error over what was allowed there
    worst: Element | None = None
    actual_nan: int | None = None
    actual_inf: int | None = None
    expected_nan: int | None = None
    expected_inf: int | None = None
    tolerance: Tolerance | None = None  # None under a reference's own bound
    smallest_tolerance: Tolerance | None = None  # that would pass; None if none would
    costly: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    offset: float | None = None  # the size of the mean error, with the errors' signs kept
    zeros_expected: bool = False  # only zeros, so that no error is relative to anything

    def __bool__(self) -> bool:
        return self.passed

    @property
    def identical(self) -> bool:
        return self.passed and self.max_abs_error == 0

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics under the names that Ascend's tools use."""
        cheap = {
            "CosineSimilarity": self.cosine_similarity,
            "MaxAbsoluteError": self.max_abs_error,
            "MeanAbsoluteError": self.mean_abs_error,
            "RootMeanSquareError": self.rms_error,
            "RelativeEuclideanDistance": self.relative_l2_error,
        }
        return {name: value for name, value in cheap.items() if value is not None} | {**self.costly}


def compare(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    metrics: bool = False,
) -> Comparison:
    """Compare two arrays, or tensors of a dump. `metrics=True` adds the costly metrics.

    By default the tolerance follows the dtype and the scale of `expected`. Integers are exact.
    """
    result = compare_tensors(
        Tensor.of(actual), Tensor.of(expected), Override(rtol, atol), metrics=metrics
    )
    if result.basis is Basis.NOTHING:
        raise AdumpError(f"these tensors cannot be compared: {result.reason}")
    if TOO_LOOSE in result.notes:
        warn(f"{TOO_LOOSE}: {result.tolerance}")
    return result


def element_check(
    actual: Tensor,
    expected: Tensor,
    override: Override = NO_OVERRIDE,
    declared: Precision | None = None,
    bound: Tensor | None = None,
) -> ElementCheck:
    """The check of two tensors that have data and one shape, less a batch's padding rows."""
    unpadded = actual.without_padding()
    if unpadded is not actual:
        actual, expected = unpadded, replace(expected, shape=unpadded.shape)
    if bound is not None and not override:
        return ElementCheck(actual, expected, Tolerance(), bound)
    # Against integers a float is exact too, unless the user gave a tolerance.
    floating = dtypes.is_floating(actual.dtype_name) and (
        override or dtypes.is_floating(expected.dtype_name)
    )
    precision = loosest(actual, expected, declared=declared) if floating else None
    return ElementCheck(actual, expected, tolerance_for(precision, expected, override))


def compare_tensors(
    actual: Tensor,
    expected: Tensor,
    override: Override = NO_OVERRIDE,
    declared: Precision | None = None,
    bound: Tensor | None = None,
    metrics: bool = False,
) -> Comparison:
    size = actual.size
    raw = [t.dtype_name == dtypes.BYTES for t in (actual, expected)]
    if raw[0] != raw[1]:
        return Comparison(False, Basis.NOTHING, size, "one side has no known dtype; try --dtype")
    if actual.shape != expected.shape:
        reason = f"shape mismatch: {list(actual.shape)}, expected {list(expected.shape)}"
        return Comparison(False, Basis.STRUCTURE, size, reason)
    both = actual.has_data and expected.has_data
    if not size:
        return replace(_equal(Basis.VALUES, size), notes=(EMPTY,))
    if not both:
        actual, expected = (replace(t, digest=t.content_digest()) for t in (actual, expected))
    if actual.same_content(expected) and not (metrics and both):
        if actual.digest.startswith(digests.XOR) and actual.shape:
            return _equal_xor(actual)
        return _equal(Basis.DIGEST, size)
    if not both:
        return _without_data(actual, expected, override, declared)
    check = element_check(actual, expected, override, declared, bound)
    result = _from_totals(check, add_up(check), override)
    return replace(result, costly=costly_metrics(check)) if metrics else result


def _equal(basis: Basis, size: int) -> Comparison:
    return Comparison(
        True,
        basis,
        size,
        mismatched=0,
        max_abs_error=0,
        mean_abs_error=0.0,
        rms_error=0.0,
        relative_l2_error=0.0,
        cosine_similarity=1.0,
        max_ulp=0,
        ratio=0.0,
    )


def _equal_xor(actual: Tensor) -> Comparison:
    """Words cancel in pairs, so any constant tensor may have a checksum of zero."""
    if not actual.digest.removeprefix(digests.XOR).strip("0"):
        reason = "both XOR checksums are zero, which proves nothing; dump in md5 mode"
        return Comparison(False, Basis.NOTHING, actual.size, reason)
    return replace(_equal(Basis.DIGEST, actual.size), notes=(ONLY_XOR,))


def _from_totals(check: ElementCheck, found: Totals, override: Override) -> Comparison:
    tolerance, size = check.tolerance, check.actual.size
    nan, inf, expected_nan, expected_inf = found.nonfinite
    notes: list[str] = []
    names = check.actual.dtype_name, check.expected.dtype_name
    if names[0] != names[1] and check.bound is None and all(map(dtypes.is_floating, names)):
        notes.append(MixedTypes(f"{names[0]} against {names[1]}: the looser tolerance applies"))
    if override and not dtypes.is_floating(names[0]):
        notes.append("integers are compared exactly, whatever the tolerance")
    elif (
        override
        and found.largest_expected
        and found.largest_expected * (1 - tolerance.rtol) <= tolerance.atol
    ):
        notes.append(TOO_LOOSE)
    if size and nan == size and not found.mismatched:
        notes.append(ALL_NAN)
    elif any(found.nonfinite) and not found.mismatched:
        notes.append(
            f"both sides hold {nan:,} NaN and {inf:,} infinite elements, in the same places"
        )
    limit = "tolerance" if check.bound is None else "bound"
    reason = f"{found.mismatched:,} of {size:,} elements outside the {limit}"
    reason = reason if found.mismatched else "" if override else _scale_error(check, found)
    ratio = found.worst.ratio if found.worst else 0.0
    silent = not found.actual_norm and not found.expected_norm
    if found.expected_norm or not found.error_norm:
        relative = found.error_norm / (found.expected_norm or 1)
    else:
        relative = math.inf
    has_norms = max(found.actual_norm, found.expected_norm) < math.inf
    cosine = 1.0 if silent else max(min(found.cosine, 1.0), -1.0)
    return Comparison(
        not reason,
        Basis.VALUES,
        size,
        reason,
        found.mismatched,
        found.max_error,
        found.total_error / max(found.pairs, 1),
        found.error_norm / math.sqrt(max(found.pairs, 1)),
        relative if has_norms or not found.error_norm else None,
        cosine if has_norms else None,
        found.ulp if check.bound is None else None,
        ratio,
        found.worst,
        nan,
        inf,
        expected_nan,
        expected_inf,
        tolerance=tolerance if check.bound is None else None,
        smallest_tolerance=_smallest(check, found, ratio),
        notes=tuple(notes),
        offset=abs(found.offset) / max(found.pairs, 1),
        zeros_expected=not found.expected_norm and math.isfinite(found.max_error),
    )


def _scale_error(check: ElementCheck, found: Totals) -> str:
    """In narrow types a scale of 1% is within the tolerance, but rounding has no bias."""
    precision = loosest(check.actual, check.expected)
    if (
        check.bound is not None
        or not precision
        or precision.bits >= 32
        or not (found.largest_expected and found.max_error)
    ):
        return ""
    # A few large elements can dominate the fit, and then count as few.
    weight = found.expected_norm / found.largest_expected
    scale = found.cosine * found.actual_norm / found.expected_norm - 1
    allowed = check.tolerance.rtol / 2 + 3 * found.error_norm / found.expected_norm / weight
    if weight < _LEAST_WEIGHT or abs(scale) <= allowed:
        return ""
    if not found.ulp and scale < 0:  # each element is rightly rounded
        return scale_finding(scale, f"since the values underflow {precision.name}")
    return scale_finding(scale)


def _smallest(check: ElementCheck, found: Totals, ratio: float) -> Tolerance | None:
    """The tolerance in force, scaled until the worst element just passes."""
    if not math.isfinite(found.max_error) or (check.exact and found.mismatched):
        return None
    above = 1 + 1e-6  # so that it still passes after rounding
    if check.bound is None and math.isfinite(ratio):
        return Tolerance(check.tolerance.rtol * ratio * above, check.tolerance.atol * ratio * above)
    return Tolerance(0.0, found.max_error * above)


def _without_data(
    actual: Tensor, expected: Tensor, override: Override, declared: Precision | None
) -> Comparison:
    size = actual.size
    precision = loosest(actual, expected, declared=declared)
    gaps = statistic_gaps(actual, expected, precision, override) or []
    apart = [f"{name} {a:.7g}, expected {e:.7g}" for name, a, e, _, over in gaps if over > 1]
    # Equal but for the digest, and both digests of one kind: then some bit really differs.
    differs = 0 < len(actual.digest) == len(expected.digest) and actual.same_content(
        replace(expected, digest=actual.digest)
    )
    # Statistics are kept to allow for rounding, but another tool's checksum is kept to see it.
    exact = precision is None or override == Override(0, 0) or not gaps or ":" in actual.digest
    if differs and exact and not apart:
        return Comparison(
            False, Basis.DIGEST, size, "the digests differ, and no data was kept to say by how much"
        )
    if not gaps:
        return Comparison(
            False, Basis.NOTHING, size, actual.note or expected.note or "no data was kept"
        )
    return Comparison(
        not apart,
        Basis.STATISTICS,
        size,
        f"statistics differ: {'; '.join(apart)}" if apart else "",
        relative_l2_error=max(gap[3] for gap in gaps),
        ratio=max(gap[4] for gap in gaps),
        notes=() if apart else (ONLY_STATISTICS,),
        zeros_expected=all(
            e == 0 and math.isfinite(a) and not (a and name in ("nan", "posinf", "neginf"))
            for name, a, e, *_ in gaps
        ),
    )
