"""From one failing case to the smallest, and to the rule that says when it fails."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from adump.checking.cases import Case
from adump.checking.rules import Finder, Rule
from adump.checking.sweep import EDGES, Space

# Whether a case fails in the way at hand; None if it does something else, such as being refused.
Fails = Callable[[Case], bool | None]

_FRESH = 40  # cases that a rule is tested on
_ROUNDS = 4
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
    for axis, size in space.plain(case.dtype, 0).sizes.items():
        larger = case.resized(**{axis: size})
        if size > case.sizes[axis] and space.allows(larger) and fails(larger):
            case = larger
    return case


def rule(
    seen: Sequence[Case], space: Space, fails: Fails, random: np.random.Generator
) -> tuple[str, str]:
    """The rule in words, and how it was tested. `seen` begins with the smallest and a roomy case.

    A rule is stated only if it foretells fresh cases. Those that it gets wrong shape the next one.
    """
    known = {case.key: case for case in (*seen, *space.tile_edges(seen[1]))}

    def sides() -> tuple[list[Case], list[Case]]:
        cases = known.values()
        return [c for c in cases if fails(c)], [c for c in cases if fails(c) is False]

    for _ in range(_ROUNDS):
        failing, passing = sides()
        if not failing or (found := Finder(failing, passing).exact()) is None:
            break
        fresh = _fresh(failing, space, random)
        judged = [case for case in fresh if fails(case) is not None]
        if judged and all(found.holds(case) == fails(case) for case in judged):
            return _words("fails when", found), f"it held on {len(judged)} fresh cases"
        known |= {case.key: case for case in fresh}
    failing, passing = sides()
    if not failing:
        return "fails now and then", ""
    found = Finder(failing, passing).necessary()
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
