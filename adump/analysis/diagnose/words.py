"""Sets of indices, in words."""

import re

import numpy as np

from adump.model.dtypes import Array

_MOST_RUNS = 5


def listed(words: list[str], joint: str = "and") -> str:
    return f" {joint} ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def plural(noun: str) -> str:
    if re.search("[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return noun + ("es" if noun.endswith(("ch", "sh", "s", "x")) else "s")


def runs(chosen: Array) -> list[tuple[int, int]]:
    """The start and stop of each run of true elements."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop) for start, stop in edges.tolist()]


def spans(chosen: Array) -> str:
    """ "3..5 and 9", or a rule where the runs repeat."""
    found = runs(chosen)
    shown = [str(a) if b == a + 1 else f"{a}..{b - 1}" for a, b in found]
    if len(found) > 2:
        period = found[2][0] - found[1][0]
        if np.array_equal(chosen[period:], chosen[:-period]):
            if period == 2:
                return f"at every {'even' if chosen[0] else 'odd'} index"
            return f"{spans(chosen[:period])} of every {period}"
    if len(found) > _MOST_RUNS:
        return f"{', '.join(shown[:_MOST_RUNS])} and {len(found) - _MOST_RUNS} more runs"
    return listed(shown)


def role(chosen: Array) -> str:
    """What a missing part of a loop is to a tiled kernel: ": the tail after ...", or nothing."""
    found, length = runs(chosen), len(chosen)
    if len(found) != 1:
        return ""
    start, stop = found[0]
    if stop == length and start == length - 1:
        return ": the loop ends one short, off by one"
    if stop == length:
        sizes = [str(1 << b) for b in range(2, 14) if start == length >> b << b]
        if sizes:
            return f": the tail after the last full tile of {listed(sizes, 'or')}"
        return ": the loop stops early"
    if start == 0 and stop > 1 and length - stop <= stop & -stop:
        return ": only the last step of the loop counts, as if each overwrote the one before"
    return ": the loop starts late" if start == 0 else ""


def times(weight: float) -> str:
    return "twice" if weight == 2 else f"{weight:g} times"
