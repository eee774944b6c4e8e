"""From one failing case to the smallest, and to the rule that says when it fails."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adump.checking.cases import EXTREME, Case
from adump.checking.rules import Finder, Rule
from adump.checking.sweep import EDGES, Space

# Whether a case fails in the way at hand; None if it does something else, such as being refused.
Fails = Callable[[Case], bool | None]

_FRESH = 40  # cases that a rule is tested on
_ROUNDS = 4
_ENOUGH_SUPPORT, _PROBED = 4, 2  # cases for each part of a rule; with fewer, so many are probed
_FEW = 0.05  # the share of exceptions to a rough rule
_VARIED = 40  # extreme integers, among which one at a limit cannot decide the diagnosis
_DRAWS = 2  # of values, since a small case may be right by luck


def smallest(case: Case, space: Space, fails: Fails) -> Case:
    """Take the first simpler case that still fails, until there is none."""

    def failing(candidate: Case) -> Case | None:
        draws = (replace(candidate, seed=candidate.seed + at) for at in range(_DRAWS))
        return next(filter(fails, draws), None) if space.allows(candidate) else None

    while simpler := next(filter(None, map(failing, _simpler(case, space))), None):
        case = simpler
    return case


def _simpler(case: Case, space: Space) -> Iterator[Case]:
    for dtype in space.dtypes[: space.dtypes.index(case.dtype)]:
        yield replace(case, dtype=dtype)
    if case.values != space.values[0]:
        yield replace(case, values=space.values[0])
    for name, choices in space.layouts.items():
        if case.layouts[name] != choices[0]:
            yield replace(case, layouts={**case.layouts, name: choices[0]})
    for axis, size in case.sizes.items():
        below = [n for n in (space.sizes[axis] or EDGES) if n < size]
        if space.is_swept(axis) and below:  # and halve the way from the last of those
            gap = size - below[-1]
            below += [size - (gap >> bits) for bits in range(1, gap.bit_length())]
        yield from (case.resized(**{axis: n}) for n in below)
        # Sizes that must be equal, or in some order, can only shrink together.
        if tied := [other for other, n in case.sizes.items() if n == size and other != axis]:
            yield from (case.resized(**dict.fromkeys([axis, *tied], n)) for n in below)


def roomy(case: Case, space: Space, fails: Fails) -> Case:
    """A case near the smallest that has enough elements for a diagnosis, and still fails."""
    for axis, plain in space.plain(case.dtype, 0).sizes.items():
        size = _VARIED if case.values == EXTREME and space.is_swept(axis) else plain
        larger = case.resized(**{axis: size})
        if size > case.sizes[axis] and space.allows(larger) and fails(larger):
            case = larger
    return case


def rule(
    seen: Sequence[Case], space: Space, fails: Fails, random: np.random.Generator
) -> tuple[str, str]:
    """The rule in words, and how it was tested. `seen` begins with the smallest and a roomy case.

    A rule is stated only if it foretells fresh cases. Those that it gets wrong shape the next one.
    A part of it that rests on few cases may only fit their luck, so it is probed around those.
    """
    known = {case.key: case for case in (*seen, *space.tile_edges(seen[1]))}
    first, probed = set(known), set[Any]()
    for _ in range(_ROUNDS):
        failing, passing = _sides(known.values(), fails)
        if not failing or (found := Finder(failing, passing).exact()) is None:
            break
        probes = [
            probe
            for cases in found.supports(failing, passing)
            if sum(case.key in first for case in cases) < _ENOUGH_SUPPORT
            for at in random.permutation(len(cases))[:_PROBED]
            for probe in space.around(cases[at], random)
        ]
        fresh = [*_fresh(failing, space, random), *probes]
        judged = [case for case in fresh if fails(case) is not None]
        if judged and all(found.holds(case) == fails(case) for case in judged):
            return _words("fails when", found), f"it held on {len(judged)} fresh cases"
        known |= {case.key: case for case in fresh}
        probed |= {case.key for case in probes}
    fair = [case for key, case in known.items() if key not in probed]
    return _rough_rule(*_sides(known.values(), fails), *_sides(fair, fails))


def _sides(cases: Collection[Case], fails: Fails) -> tuple[list[Case], list[Case]]:
    return [c for c in cases if fails(c)], [c for c in cases if fails(c) is False]


def _rough_rule(
    failing: list[Case], passing: list[Case], fair_failing: list[Case], fair_passing: list[Case]
) -> tuple[str, str]:
    """What can be said where no rule is exact. The fair cases lack the probes around odd ones."""
    if not fair_failing:
        return "fails now and then", ""
    if len(fair_passing) <= _FEW * len(fair_failing):
        return "fails in nearly every case", f"{len(passing):,} of those that were tried passed"
    found = Finder(failing, passing).necessary()
    if main := Finder(fair_failing, passing).sufficient():
        missed = sum(not main.holds(case) for case in fair_failing)
        if missed <= 2 * _FEW * len(fair_failing) and missed < sum(map(found.holds, fair_passing)):
            others = sum(not main.holds(case) for case in failing)
            return f"fails mostly when {main}", f"{others:,} of {len(failing):,} failed otherwise"
    inside = len(failing) + sum(map(found.holds, passing))
    share = f"{len(failing):,} of the {inside:,} such cases that were tried"
    if not str(found):
        return "fails now and then", f"no simple rule tells which; it failed {share}"
    return _words("fails only when", found), f"not always: it failed {share}"


def _fresh(failing: Sequence[Case], space: Space, random: np.random.Generator) -> list[Case]:
    """Cases near failing ones, where a wrong rule would show. Small ones are quick."""
    small = sorted(failing, key=lambda case: max(case.sizes.values(), default=0))
    origins = [*list(failing[:2]) * 4, *small[: len(small) // 2 + 1]]
    near = (space.near(origins[at], random) for at in random.integers(len(origins), size=_FRESH))
    return list(filter(space.allows, near))


def _words(opening: str, found: Rule) -> str:
    return f"{opening} {found}" if str(found) else "fails in every case that was tried"
