"""Aligning two runs' steps by the data that they read, since one may have warmed up first."""

from collections import Counter
from collections.abc import Mapping, Set


def step_offset(ours: Mapping[int, Set[str]], theirs: Mapping[int, Set[str]]) -> int:
    """How far the actual run's step numbers are ahead. Each step comes with its inputs' digests.

    A digest that just one step of each run reads is a vote. Equal numbers win a tie.
    """
    if len(ours) == len(theirs) == 1:
        return min(ours) - min(theirs)
    actual, expected = _readers(ours), _readers(theirs)
    votes = Counter(actual[digest] - expected[digest] for digest in actual.keys() & expected.keys())
    return max([0, *sorted(votes)], key=votes.__getitem__)


def _readers(steps: Mapping[int, Set[str]]) -> dict[str, int]:
    counts = Counter(digest for digests in steps.values() for digest in digests)
    return {d: step for step, digests in steps.items() for d in digests if d and counts[d] == 1}
