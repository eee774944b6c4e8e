"""The metrics that need passes of their own, under the names that Ascend's tools give them."""

import math
from collections.abc import Iterator

import numpy as np

from adump.analysis.compare.elements import ElementCheck
from adump.model.dtypes import Array
from adump.model.statistics import l2_norm, measure, real_values

_KL_FLOOR = 1.19e-7


def costly_metrics(check: ElementCheck) -> dict[str, float]:
    """Over the pairs of finite elements. Complex data counts by modulus, except in the errors."""

    def blocks() -> Iterator[tuple[Array, Array, Array]]:
        for box in check.boxes():
            judged = check.block(box)
            sides = (judged.actual, judged.expected, judged.error)
            a, e, error = (
                real_values(np.ascontiguousarray(side, "f8" if check.exact else None))
                for side in sides
            )
            finite = np.isfinite(a) & np.isfinite(e)
            yield a[finite], e[finite], error[finite]

    about = [measure(block[side] for block in blocks()) for side in (0, 1)]
    means = [statistics.mean or 0.0 for statistics in about]
    count = within_1 = within_5 = 0
    largest = total = cross = 0.0
    spreads, masses = [0.0, 0.0], [0.0, 0.0]
    with np.errstate(all="ignore"):
        for *sides, error in blocks():
            relative = np.where(error == 0, 0, error / np.abs(sides[1]))
            count += error.size
            largest, total = max(largest, relative.max(initial=0)), total + relative.sum()
            within_1 += int(np.count_nonzero(relative < 0.001))
            within_5 += int(np.count_nonzero(relative < 0.005))
            scaled = []
            for at, (values, statistics) in enumerate(zip(sides, about, strict=True)):
                low, high = (statistics.min or 0) / 2, (statistics.max or 0) / 2
                scaled.append(np.maximum((values / 2 - low) / (high - low or 1), _KL_FLOOR))
                masses[at] += float(scaled[at].sum())
                spreads[at] = math.hypot(spreads[at], l2_norm(values - means[at]))
            cross += float((scaled[0] * np.log(scaled[0] / scaled[1])).sum())
    divergence = cross / masses[0] + math.log(masses[1] / masses[0]) if count else 0.0
    return {
        "MaxRelativeError": float(largest),
        "MeanRelativeError": float(total) / max(count, 1),
        "AccumulatedRelativeError": float(total),
        "KullbackLeiblerDivergence": max(divergence, 0.0),
        "ActualMean": means[0],
        "ActualStandardDeviation": spreads[0] / math.sqrt(max(count, 1)),
        "ExpectedMean": means[1],
        "ExpectedStandardDeviation": spreads[1] / math.sqrt(max(count, 1)),
        "OneThousandthErrRatio": within_1 / count if count else 1.0,
        "FiveThousandthsErrRatio": within_5 / count if count else 1.0,
    }
