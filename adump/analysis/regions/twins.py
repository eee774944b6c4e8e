"""Finding, by its values alone, the expected tensor that an actual one equals: its *twin*."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator

from adump.analysis.regions.likeness import Summary
from adump.model.dump import Use

_MOST_TRIED = 3  # kinds of candidates, and members of each
_MOST_SCANNED = 200


def content_of(summary: Summary) -> Hashable:
    """Equal for a value and its copies, casts and transposes."""
    scale = summary.norm or 1.0
    figures = f"{summary.norm:.10g} {summary.masked:.10g}", round(summary.total / scale, 8)
    return summary.size, summary.floating, *figures


class Index:
    """The expected run's values and lone source data, sorted by their norms."""

    def __init__(self, summaries: dict[Use, Summary]) -> None:
        self.summaries = summaries
        self._members: dict[Hashable, list[Use]] = defaultdict(list)
        self._by_size: dict[tuple[int, bool], list[Summary]] = defaultdict(list)
        for site, summary in sorted(summaries.items()):
            members = self._members[content_of(summary)]
            if not members:
                self._by_size[summary.size, summary.floating].append(summary)
            members.append(site)
        for found in self._by_size.values():
            found.sort(key=_norm)

    def candidates(self, summary: Summary, tolerance: float, near: int) -> Iterator[Use]:
        """Those that may be within `tolerance`: the closest first, and then from op `near` on."""
        found = self._by_size.get((summary.size, summary.floating), [])
        at = bisect.bisect_left(found, summary.norm, key=_norm)
        start = bisect.bisect_left(found, summary.norm * (1 - 2 * tolerance), key=_norm)
        stop = bisect.bisect_right(found, summary.norm * (1 + 2 * tolerance), key=_norm)
        window = found[max(start, at - _MOST_SCANNED) : min(stop, at + _MOST_SCANNED)]
        close = [other for other in window if summary.distance(other) <= tolerance]
        close.sort(key=lambda other: (summary.distance(other), abs(summary.masked - other.masked)))
        for other in close[:_MOST_TRIED]:
            members = self._members[content_of(other)]
            first = min(bisect.bisect_left(members, (near,)), len(members) - 1)
            yield from members[first : first + _MOST_TRIED]
            yield from reversed(members[max(first - _MOST_TRIED, 0) : first])


def _norm(summary: Summary) -> float:
    return summary.norm
