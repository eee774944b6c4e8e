"""Comparing tensors of which only statistics were kept."""

import math

from adump.analysis.compare.tolerance import Override
from adump.kernels.bounds import tolerances
from adump.model.dtypes import Precision
from adump.model.records import Statistics
from adump.model.tensor import RESOLUTION, Tensor

# Other tools print their statistics with about six digits.
_PRINTED = 1e-5


def statistic_gaps(
    actual: Tensor, expected: Tensor, precision: Precision | None, override: Override
) -> list[tuple[str, float, float, float, float]] | None:
    """For each statistic that both have: its name, both values, their gap over the data's scale,
    and their gap over the tolerance. None if they have none in common."""
    ours, theirs = actual.statistics(), expected.statistics()
    if ours is None or theirs is None:
        return None
    rtol, share = tolerances.default_tolerance(precision) if precision else (0.0, 0.0)
    rtol = override.rtol if precision and override.rtol is not None else rtol
    steps = (tensor.attrs.get(RESOLUTION) for tensor in (actual, expected))
    printed = max((step for step in steps if isinstance(step, float)), default=0.0)
    gaps = []
    for name in ("nan", "posinf", "neginf", "min", "max", "mean", "norm"):
        a, e = getattr(ours, name), getattr(theirs, name)
        if a is None or e is None:
            continue
        if not (math.isfinite(a) and math.isfinite(e)):
            # adump leaves NaN and infinity out of its statistics, and other tools do not.
            counted = ours.nonfinite if math.isfinite(a) else theirs.nonfinite
            same = (
                a == e or (a != a and e != e) or bool(counted and math.isfinite(min(a, e, key=abs)))
            )
            over = 0.0 if same else math.inf
            gaps.append((name, a, e, over, over))
            continue
        counts = name in ("nan", "posinf", "neginf") or (not precision and name in ("min", "max"))
        scale = _scale(theirs, name, expected.size)
        atol = override.atol if precision and override.atol is not None else share * scale
        allowed = 0 if counts else max(rtol, _PRINTED) * abs(e) + atol + printed
        gap = abs(a - e)
        size = max(abs(e), scale)
        gaps.append((name, a, e, _over(gap, size), _over(gap, allowed)))
    return gaps or None


def _over(gap: float, limit: float) -> float:
    return gap / limit if limit else math.inf if gap else 0.0


def _scale(statistics: Statistics, name: str, size: int) -> float:
    ends = [abs(end) for end in (statistics.min, statistics.max) if end is not None]
    scale = statistics.norm / math.sqrt(size or 1) if statistics.norm else max(ends, default=0)
    if name in ("min", "max") and max(ends, default=0) > 9e3:  # the far end may be a mask
        scale = min(scale, *ends)
    return scale if math.isfinite(scale) else 0.0
