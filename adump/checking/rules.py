"""A short condition that separates the cases that fail from those that pass.

A set of cases is held as an integer, with one bit for each case.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from adump.checking.cases import CONTIGUOUS, Case

_MODULI = (*(1 << bits for bits in range(1, 13)), 3, 5, 6, 7, 10, 12, 24, 48, 96, 192)
_MOST_TESTS, _MOST_CLAUSES = 4, 3
_BEAM = 24


@dataclass(frozen=True)
class Test:
    text: str
    holds: Callable[[Case], bool]
    cost: float = 1  # of two tests that fit, the cheaper is the likelier cause


Clause = tuple[Test, ...]


@dataclass(frozen=True)
class Rule:
    """It holds if all the tests of any clause do. A clause without tests always holds."""

    clauses: tuple[Clause, ...]

    def holds(self, case: Case) -> bool:
        return any(all(test.holds(case) for test in clause) for clause in self.clauses)

    def supports(self, failing: Sequence[Case], passing: Sequence[Case]) -> Iterator[list[Case]]:
        """For each clause and each test, the cases that the rule would get wrong without it."""
        for at, clause in enumerate(self.clauses):
            others = Rule((*self.clauses[:at], *self.clauses[at + 1 :]))
            yield [case for case in failing if not others.holds(case)]
            for test in clause:
                wider = Rule((tuple(other for other in clause if other is not test),))
                yield [case for case in passing if wider.holds(case)]

    def __str__(self) -> str:
        return ", or when ".join(" and ".join(t.text for t in clause) for clause in self.clauses)


class Finder:
    """Rules for these cases. The first that fails should be the smallest."""

    def __init__(self, failing: Sequence[Case], passing: Sequence[Case]) -> None:
        cases = [*failing, *passing]
        self._failing = (1 << len(failing)) - 1
        self._passing = (1 << len(cases)) - 1 - self._failing
        tests = list(_tests(failing, cases))
        self._order = {test: at for at, test in enumerate(tests)}
        self._tests: dict[int, Test] = {}  # the cheapest for each set of cases
        for test in sorted(tests, key=lambda test: test.cost):
            covered = sum(1 << at for at, case in enumerate(cases) if test.holds(case))
            self._tests.setdefault(covered, test)

    def exact(self) -> Rule | None:
        """A rule that holds for all that fail and none that pass. Each clause takes what it can."""
        left, clauses = self._failing, list[Clause]()
        while left and len(clauses) < _MOST_CLAUSES:
            if (found := self._clause(left)) is None:
                return None
            clauses.append(found[0])
            left &= ~found[1]
        return None if left else Rule(tuple(clauses))

    def sufficient(self) -> Rule | None:
        """One clause that holds for the most that fail, and for none that pass."""
        found = self._clause(self._failing)
        return found and Rule((found[0],))

    def necessary(self) -> Rule:
        """What all that fail have in common, as far as it rules out a good share of the rest."""
        common = [covered for covered in self._tests if covered & self._failing == self._failing]
        left, chosen = self._passing, list[int]()
        while len(chosen) < _MOST_TESTS:
            best = min(common, key=lambda covered: (covered & left).bit_count(), default=left)
            # A test that random failing cases would all meet by luck says nothing.
            luck = ((best & left).bit_count() + 1) / (left.bit_count() + 1)
            if luck > 0.9 or luck ** self._failing.bit_count() > 1e-3:
                break
            chosen.append(best)
            left &= best
        return Rule((self._sorted(chosen),))

    def _sorted(self, chosen: Sequence[int]) -> Clause:
        return tuple(
            sorted((self._tests[covered] for covered in chosen), key=self._order.__getitem__)
        )

    def _clause(self, wanted: int) -> tuple[Clause, int] | None:
        """By a beam search, the clause for the first wanted case that covers most of the others."""
        first = wanted & -wanted
        usable = [covered for covered in self._tests if covered & first]
        beam: dict[int, tuple[int, ...]] = {wanted | self._passing: ()}
        pure: list[tuple[int, float, int, tuple[int, ...]]] = []

        def cost(chosen: tuple[int, ...]) -> float:
            return sum(self._tests[covered].cost for covered in chosen)

        def gain(covered: int) -> float:
            right = (covered & wanted).bit_count()
            return right * math.log(right * everything / covered.bit_count() / wanted.bit_count())

        everything = (wanted | self._passing).bit_count()
        for _ in range(_MOST_TESTS + 1):
            longer: dict[int, tuple[int, ...]] = {}
            for covered, chosen in beam.items():
                if not covered & self._passing:
                    pure.append((-covered.bit_count(), cost(chosen), covered, chosen))
                    continue
                for test in usable:
                    both, known = covered & test, longer.get(covered & test)
                    if both != covered and (not known or cost((*chosen, test)) < cost(known)):
                        longer[both] = (*chosen, test)
            whole = [covered for covered in longer if covered & wanted == wanted]
            best = [
                *sorted(longer, key=gain, reverse=True)[:_BEAM],
                *sorted(whole, key=gain, reverse=True)[:_BEAM],
            ]
            beam = {covered: longer[covered] for covered in best}
        if not pure:
            return None
        *_, covered, chosen = min(pure)
        return self._sorted(chosen), covered


def _tests(failing: Sequence[Case], cases: Sequence[Case]) -> Iterator[Test]:
    axes = list(cases[0].sizes)
    products = [*itertools.combinations(axes, 2), *([tuple(axes)] if len(axes) > 2 else [])]
    for names in (*((axis,) for axis in axes), *products):
        yield from _size_tests(names, failing)
    signs = {"!=": operator.ne, "==": operator.eq, ">": operator.gt, "<": operator.lt}
    for (one, other), (sign, compare) in itertools.product(
        itertools.combinations(axes, 2), signs.items()
    ):
        yield Test(f"{one} {sign} {other}", partial(_related, compare, one, other), 1.2)
    yield from _choice_tests("the dtype is", operator.attrgetter("dtype"), cases)
    yield from _choice_tests("the values are", operator.attrgetter("values"), cases)
    for name in cases[0].layouts:
        layout = partial(_layout, name)
        yield Test(f"{name} is not contiguous", partial(_has_strides, name), 1.05)
        yield from _choice_tests(f"{name} is", layout, cases)


def _size_tests(axes: tuple[str, ...], failing: Sequence[Case]) -> Iterator[Test]:
    name, cost = " * ".join(axes), 1 if len(axes) == 1 else 1.5

    def size(case: Case) -> int:
        return math.prod(case.sizes[axis] for axis in axes)

    def test(text: str, holds: Callable[[int, int], bool], number: int, more: float = 0) -> Test:
        return Test(f"{name} {text}", lambda case: holds(size(case), number), cost + more)

    sizes = sorted({size(case) for case in failing})
    for number in sizes if len(axes) == 1 else (sizes[0], sizes[-1]):
        yield test(f"> {number - 1}", operator.gt, number - 1)
        yield test(f"== {number}", operator.eq, number, -0.01 if len(sizes) == 1 else 0.3)
        yield test(f"<= {number}", operator.le, number, 0.1)
    for modulus in dict.fromkeys((*_MODULI, max(sizes[0] - 1, 2))):
        yield test(f"% {modulus} != 0", lambda n, modulus: n % modulus != 0, modulus)
        yield test(f"% {modulus} == 0", lambda n, modulus: n % modulus == 0, modulus, 0.1)
        if rest := size(failing[0]) % modulus:
            yield test(f"% {modulus} == {rest}", partial(_leaves, rest), modulus, 0.4)


def _leaves(rest: int, size: int, modulus: int) -> bool:
    return size % modulus == rest


def _related(compare: Callable[[int, int], bool], one: str, other: str, case: Case) -> bool:
    return compare(case.sizes[one], case.sizes[other])


def _layout(name: str, case: Case) -> str:
    return case.layouts[name]


def _has_strides(name: str, case: Case) -> bool:
    return case.layouts[name] not in (CONTIGUOUS, "unaligned")


def _choice_tests(
    text: str, choice: Callable[[Case], str], cases: Sequence[Case]
) -> Iterator[Test]:
    seen = sorted(set(map(choice, cases)))
    for count in range(1, len(seen)):
        for some in itertools.combinations(seen, count):
            words = " or ".join(some)
            yield Test(f"{text} {words}", partial(_among, choice, some), 1 + (count - 1) / 10)


def _among(choice: Callable[[Case], str], some: tuple[str, ...], case: Case) -> bool:
    return choice(case) in some
