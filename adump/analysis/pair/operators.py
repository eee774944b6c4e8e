"""Pairing two runs' operators by name, by content and by order."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from adump.analysis.pair.alignment import align, in_order
from adump.analysis.pair.steps import step_offset
from adump.model.blocks import Shape
from adump.model.operator import ARRAY, Operator
from adump.model.records import Status

# Names that were read from file names have underscores in place of these.
_SEPARATORS = str.maketrans(" ./\\", "____")
# In names that count calls, such as `relu.7.forward`, one extra call renumbers all that follow.
_COUNTER = re.compile(r"\.\d+(?=\.(forward|backward)$)")

BY_USER = "the rules file"
WARM_UP = "warm-up"  # the `how` of an operator in a step before those that both runs have


class Pair(NamedTuple):
    """Indices of an operator in each dump, None where it has no partner, and how it was found."""

    actual: int | None
    expected: int | None
    how: str = ""


class Outline(NamedTuple):
    """The parts of an operator that pairing needs."""

    index_: int
    step: int
    type: str
    name: str
    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    input_digests: tuple[str, ...]
    output_digests: tuple[str, ...]

    @classmethod
    def of(cls, op: Operator) -> "Outline":
        outputs = op.outputs if op.status is Status.OK else ()
        return cls(
            index_=op.index,
            step=op.step,
            type=op.type,
            name=op.name,
            inputs=tuple([tensor.shape for tensor in op.inputs]),
            outputs=tuple([tensor.shape for tensor in outputs]),
            input_digests=tuple([tensor.digest for tensor in op.inputs]),
            output_digests=tuple([tensor.digest for tensor in outputs]),
        )


Key = Callable[[Outline], Hashable]

_ALIGNMENTS: dict[str, Key] = {
    "name and order": lambda op: (op.type, op.name, op.inputs, op.outputs),
    "type and shapes": lambda op: op.type != ARRAY and (op.type, op.inputs, op.outputs),
    "name, type and order": lambda op: (op.type, op.name),
}


def pair(
    actual: Sequence[Outline], expected: Sequence[Outline], explicit: Mapping[str, str]
) -> list[Pair]:
    """Every operator of both runs, in the actual run's order."""
    steps: dict[int, tuple[list[Outline], list[Outline]]] = defaultdict(lambda: ([], []))
    offset = step_offset(_read_by_step(actual), _read_by_step(expected))
    for side, ops in enumerate((actual, expected)):
        for op in ops:
            steps[op.step + side * offset][side].append(op)
    found: dict[int, tuple[int, str]] = {}
    for ours, theirs in steps.values():
        for x, (y, how) in _Step(ours, theirs).pair(explicit).items():
            found[ours[x].index_] = theirs[y].index_, how
    if len(actual) == len(expected) == 1 and not found:
        kinds = {actual[0].type, expected[0].type}
        if len(kinds) == 1 or ARRAY in kinds:
            found[actual[0].index_] = expected[0].index_, "being the only one"
    first = min((number for number, sides in steps.items() if all(sides)), default=0)
    warm_up = [
        Pair(None, op.index_, WARM_UP) if side else Pair(op.index_, None, WARM_UP)
        for number, sides in steps.items()
        if offset and number < first
        for side, ops in enumerate(sides)
        for op in ops
    ]
    indices = [
        [op.index_ for op in ops if not offset or op.step + side * offset >= first]
        for side, ops in enumerate((actual, expected))
    ]
    return [*warm_up, *merged(indices[0], indices[1], found)]


def _read_by_step(ops: Sequence[Outline]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = defaultdict(set)
    for op in ops:
        found[op.step].update(op.input_digests)
    return found


def merged(
    actual: Sequence[int], expected: Sequence[int], found: Mapping[int, tuple[int, str]]
) -> Iterator[Pair]:
    """Both runs' operators in one order. `found` gives partners, and how they were paired."""
    taken = {partner for partner, _ in found.values()}
    lone = [index for index in reversed(expected) if index not in taken]
    for index in actual:
        partner, how = found.get(index, (None, ""))
        while lone and partner is not None and lone[-1] < partner:
            yield Pair(None, lone.pop())
        yield Pair(index, partner, how)
    yield from (Pair(None, index) for index in reversed(lone))


class _Step:
    """Pairs one step's operators, trying the most reliable methods first."""

    def __init__(self, actual: list[Outline], expected: list[Outline]) -> None:
        self.sides = actual, expected
        self.found: dict[int, tuple[int, str]] = {}
        self.taken: set[int] = set()

    def pair(self, explicit: Mapping[str, str]) -> dict[int, tuple[int, str]]:
        if explicit:
            ours = self._groups(0, lambda op: [explicit[op.name]] if op.name in explicit else [])
            theirs = self._groups(1, lambda op: [op.name])
            for name, places in ours.items():
                self._add(zip(places, theirs.get(name, ()), strict=False), BY_USER)
        self.sides = _uncounted(*self.sides)
        self._unique(lambda op: [op.name], "name")
        self._unique(lambda op: [op.name.translate(_SEPARATORS)], "name")
        self._unique(_contents, "type and equal inputs")
        for how, key in _ALIGNMENTS.items():
            for xs, ys in self._gaps():
                a, b = self.sides
                keys = [key(a[x]) or (0, x) for x in xs], [key(b[y]) or (1, y) for y in ys]
                self._add(((xs[i], ys[j]) for i, j in align(*keys)), how)
        # Operators of different types can be paired only by their place between other pairs.
        for xs, ys in self._gaps() if self.found else ():
            self._add(self._fused(xs, ys), "place and shapes")
        return self.found

    def _add(self, pairs: Iterable[tuple[int, int]], how: str) -> None:
        for x, y in pairs:
            if x not in self.found and y not in self.taken:
                self.found[x] = y, how
                self.taken.add(y)

    def _groups(
        self, side: int, keys: Callable[[Outline], Iterable[Hashable]]
    ) -> dict[Hashable, list[int]]:
        groups = defaultdict(list)
        for at, op in enumerate(self.sides[side]):
            for key in keys(op):
                groups[key].append(at)
        return groups

    def _unique(self, keys: Callable[[Outline], Iterable[Hashable]], how: str) -> None:
        if len(self.found) == min(map(len, self.sides)):
            return
        ours, theirs = self._groups(0, keys), self._groups(1, keys)
        lone = ((xs, theirs.get(key, ())) for key, xs in ours.items() if len(xs) == 1)
        self._add(((xs[0], ys[0]) for xs, ys in lone if len(ys) == 1), how)

    def _gaps(self) -> Iterator[tuple[list[int], list[int]]]:
        """The unpaired operators of both sides between two neighbouring pairs."""
        if len(self.found) == min(map(len, self.sides)):
            return
        posts = in_order([(x, y) for x, (y, _) in self.found.items()])
        ends = len(self.sides[0]), len(self.sides[1])
        for (x0, y0), (x1, y1) in itertools.pairwise([(-1, -1), *posts, ends]):
            if x1 - x0 > 1 and y1 - y0 > 1:
                xs = [x for x in range(x0 + 1, x1) if x not in self.found]
                ys = [y for y in range(y0 + 1, y1) if y not in self.taken]
                if xs and ys:
                    yield xs, ys

    def _fused(self, xs: list[int], ys: list[int]) -> Iterator[tuple[int, int]]:
        """Pair a fused operator with the last one it replaces, by equal outputs or shapes."""
        a, b = self.sides
        by_output = {b[y].output_digests: y for y in ys if any(b[y].output_digests)}
        yield from (
            (x, by_output[a[x].output_digests]) for x in xs if a[x].output_digests in by_output
        )
        first, other, last, partner = a[xs[0]], b[ys[0]], a[xs[-1]], b[ys[-1]]
        same_ends = first.inputs[:1] == other.inputs[:1] and last.outputs == partner.outputs
        if same_ends and first.inputs and last.outputs and min(len(xs), len(ys)) == 1:
            yield xs[-1], ys[-1]


def _uncounted(
    actual: list[Outline], expected: list[Outline]
) -> tuple[list[Outline], list[Outline]]:
    """Drop the counters from names whose function the two runs do not call equally often."""
    ours, theirs = (Counter(op.type for op in side) for side in (actual, expected))
    uneven = (ours - theirs) + (theirs - ours)

    def renamed(side: list[Outline]) -> list[Outline]:
        return [
            op._replace(name=_COUNTER.sub("", op.name)) if op.type in uneven else op for op in side
        ]

    return renamed(actual), renamed(expected)


def _contents(op: Outline) -> Iterator[Hashable]:
    if any(op.input_digests):
        yield op.type, op.input_digests
    if len(op.input_digests) > 1:  # one weight is enough, where the activations differ by rounding
        yield from ((op.type, op.inputs, *item) for item in enumerate(op.input_digests) if item[1])
