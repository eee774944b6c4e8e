"""Aligning two long sequences that differ here and there, in time linear in their length."""

import bisect
from collections.abc import Hashable, Sequence
from typing import TypeAlias

# Myers' search is exact but quadratic in the edits, so it starts afresh after this many equal
# items in a row, or after this many edits without such a run.
_SURE_RUN = 32
_MOST_EDITS = 128

_Path: TypeAlias = "tuple[int, int, int, _Path] | None"  # runs: start in each, length, earlier ones


def align(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[tuple[int, int]]:
    """Positions of equal items that form a long common subsequence."""
    shared = set(first) & set(second)
    places = [[at for at, item in enumerate(side) if item in shared] for side in (first, second)]
    a, b = [first[at] for at in places[0]], [second[at] for at in places[1]]
    pairs, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        if a[i] == b[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
            continue
        path = _search(a, b, i, j)
        if path is None:  # nothing near: skip some of the side that has more left
            i, j = (i + _MOST_EDITS, j) if len(a) - i >= len(b) - j else (i, j + _MOST_EDITS)
            continue
        i, j = path[0] + path[2], path[1] + path[2]
        found = []
        while path:
            x, y, length, path = path
            found += [(x + at, y + at) for at in reversed(range(length))]
        pairs += reversed(found)
    return [(places[0][x], places[1][y]) for x, y in pairs]


def _search(a: list[Hashable], b: list[Hashable], i: int, j: int) -> _Path:
    frontier: dict[int, tuple[int, _Path]] = {i - j: (i, None)}
    best: tuple[int, _Path] = (0, None)
    for edits in range(1, _MOST_EDITS + 1):
        reached = {}
        for diagonal in {near + step for near in frontier for step in (-1, 1)}:
            x, path = frontier.get(diagonal + 1, (-1, None))
            if x - diagonal > len(b):
                x = -1
            if (left := frontier.get(diagonal - 1)) and x <= left[0] < len(a):
                x, path = left[0] + 1, left[1]
            if x < 0:
                continue
            start, stop = x, min(len(a), len(b) + diagonal, x + _SURE_RUN)
            while x < stop and a[x] == b[x - diagonal]:
                x += 1
            if x > start:
                path = start, start - diagonal, x - start, path
            if x - start == _SURE_RUN or (x, x - diagonal) == (len(a), len(b)):
                return path
            reached[diagonal] = x, path
            if (matched := 2 * x - diagonal - i - j - edits) > best[0]:
                best = matched, path
        frontier = reached
    return best[1]


def in_order(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest subsequence of pairs that increases on both sides."""
    ends: list[int] = []
    chains: list[_Path] = []
    for x, y in sorted(pairs):
        at = bisect.bisect_left(ends, y)
        ends[at : at + 1] = [y]
        chains[at : at + 1] = [(x, y, 1, chains[at - 1] if at else None)]
    kept, path = [], chains[-1] if chains else None
    while path:
        kept.append(path[:2])
        path = path[3]
    return kept[::-1]
