"""Pairing two runs' operators by name, by content and by order, each within its step."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from adump.analysis.pair.alignment import align, in_order
from adump.analysis.pair.columns import NONE, Columns, combined, keys
from adump.analysis.pair.pairs import BY_USER, WARM_UP, Pairs
from adump.analysis.pair.steps import Steps, align_steps
from adump.model.dtypes import Array
from adump.model.operator import ARRAY

# Names that were read from file names have underscores in place of these.
_SEPARATORS = str.maketrans(" ./\\", "____")
# In names that count calls, such as `relu.7.forward`, one extra call renumbers all that follow.
_COUNTER = re.compile(r"\.\d+(?=\.(forward|backward)$)")


def pair(
    actual: Columns, expected: Columns, explicit: Mapping[str, str], steps: Steps | None = None
) -> Pairs:
    """Every operator of both runs, in the actual run's order."""
    steps = steps or align_steps((actual, expected))
    pairing = _Pairing(_Side(actual, steps.numbers[0]), _Side(expected, steps.numbers[1]))
    pairing.run(explicit)
    partners = np.append(expected.index, NONE)[pairing.partner]
    ours, theirs = (~warm_up for warm_up in steps.warm_up)
    rest = Pairs.merged(
        actual.index[ours], expected.index[theirs], partners[ours], pairing.how[ours]
    )
    if any(steps.missing):
        rest = rest.with_lone_steps(actual.index[steps.lone[0]], expected.index[steps.lone[1]])
    if ours.all() and theirs.all():
        return rest
    early = actual.index[~ours], expected.index[~theirs]
    return Pairs(
        np.concatenate([early[0], np.full(len(early[1]), NONE), rest.actual]),
        np.concatenate([np.full(len(early[0]), NONE), early[1], rest.expected]),
        np.concatenate([np.array([WARM_UP] * sum(map(len, early)), object), rest.how]),
    )


class _Side:
    """One run's keys. Operators may be partners if they have equal keys of one kind."""

    def __init__(self, run: Columns, steps: Array) -> None:
        self.run, self.steps, self.names = run, steps, run.names
        self.types = combined(steps, run.by_outline(lambda outline: outline.type))

    def by_name(self) -> tuple[Array, Array]:
        """Keys, and the row that each belongs to."""
        return combined(self.steps, keys(self.names)), np.arange(len(self.run))

    def by_file_name(self) -> tuple[Array, Array]:
        names = {name: hash(name.translate(_SEPARATORS)) for name in set(self.names)}
        found = np.fromiter(map(names.__getitem__, self.names), np.int64)
        return combined(self.steps, found), np.arange(len(self.run))

    def by_inputs(self) -> tuple[Array, Array]:
        """A key for all inputs together and, since one weight is enough where the activations
        differ by rounding, one for each of several."""
        run, rows = self.run, self.run.input_rows()
        slots = np.arange(len(rows)) - (np.cumsum(run.input_count) - run.input_count)[rows]
        each, known = combined(slots + 1, run.input_keys), run.input_keys != 0
        together = np.zeros(len(run), np.uint64)
        np.add.at(together, rows, each)
        whole, several = np.unique(rows[known]), known & (run.input_count[rows] > 1)
        shaped = combined(self.types, run.by_outline(lambda outline: outline.inputs))
        found = combined(self.types, together)[whole], combined(shaped[rows], each)[several]
        return np.concatenate(found), np.concatenate([whole, rows[several]])

    def by_all(self) -> Array:
        return combined(self.by_type_and_name(), self.run.by_outline(lambda outline: outline))

    def by_shapes(self) -> Array:
        """0, which pairs with nothing, for a plain array."""
        return self.run.by_outline(lambda outline: "" if outline.type == ARRAY else outline)

    def by_type_and_name(self) -> Array:
        return combined(self.types, keys(self.names))

    def rows_by_step(self, wanted: Array) -> Iterator[list[int]]:
        order = np.argsort(self.steps, kind="stable")
        ends = (np.searchsorted(self.steps[order], wanted, side) for side in ("left", "right"))
        return (order[start:stop].tolist() for start, stop in zip(*ends, strict=True))


_BY_ALL = "name and order"
_ALIGNMENTS: dict[str, Callable[[_Side], Array]] = {
    _BY_ALL: _Side.by_all,
    "type and shapes": _Side.by_shapes,
    "name, type and order": _Side.by_type_and_name,
}


class _Pairing:
    """Pairs rows, trying the most reliable methods first."""

    def __init__(self, actual: _Side, expected: _Side) -> None:
        self.sides = actual, expected
        self.partner = np.full(len(actual.run), NONE)
        self.how = np.full(len(actual.run), "", object)
        self.taken = np.zeros(len(expected.run), bool)

    def run(self, explicit: Mapping[str, str]) -> None:
        if explicit:
            self._as_told(explicit)
        self._drop_counters()
        self._unique(_Side.by_name, "name")
        self._unique(_Side.by_file_name, "name")
        self._unique(_Side.by_inputs, "type and equal inputs")
        if not self._is_done():
            self._align()
        if len(self.partner) == len(self.taken) == 1:
            kinds = {side.run.outlines[0].type for side in self.sides}
            if len(kinds) == 1 or ARRAY in kinds:
                self._add([(0, 0)], "being the only one")

    def _is_done(self) -> bool:
        return bool(self.taken.all() or (self.partner != NONE).all())

    def _add(self, pairs: Iterable[tuple[int, int]], how: str) -> None:
        for x, y in pairs:
            if self.partner[x] == NONE and not self.taken[y]:
                self.partner[x], self.how[x], self.taken[y] = y, how, True

    def _add_all(self, xs: Array, ys: Array, how: str) -> None:
        """As `_add`. Only the pairs that compete for a row are taken one by one."""
        free = (self.partner[xs] == NONE) & ~self.taken[ys]
        xs, ys = xs[free], ys[free]
        one_y, one_x = np.empty(len(self.partner), int), np.empty(len(self.taken), int)
        one_y[xs], one_x[ys] = ys, xs
        torn = np.isin(xs, xs[one_y[xs] != ys]) | np.isin(ys, ys[one_x[ys] != xs])
        self.partner[xs[~torn]], self.how[xs[~torn]], self.taken[ys[~torn]] = ys[~torn], how, True
        order = np.argsort(xs[torn], kind="stable")
        self._add(zip(xs[torn][order].tolist(), ys[torn][order].tolist(), strict=True), how)

    def _as_told(self, explicit: Mapping[str, str]) -> None:
        rows: dict[tuple[int, str], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        wanted = explicit, {name: name for name in explicit.values()}
        for at, side in enumerate(self.sides):
            for row, name in enumerate(side.names):
                if name in wanted[at]:
                    rows[side.steps[row], wanted[at][name]][at].append(row)
        for xs, ys in rows.values():
            self._add(zip(xs, ys, strict=False), BY_USER)

    def _drop_counters(self) -> None:
        """Drop the counters from names whose function the two runs do not call equally often."""
        ours, theirs = (side.types for side in self.sides)
        if np.array_equal(ours, theirs):
            return
        types, which = np.unique(np.concatenate([ours, theirs]), return_inverse=True)
        uneven = types[np.bincount(which, np.repeat([1, -1], [len(ours), len(theirs)])) != 0]
        for side in self.sides:
            side.names = list(side.names)
            for row in np.flatnonzero(np.isin(side.types, uneven)).tolist():
                side.names[row] = _COUNTER.sub("", side.names[row])

    def _unique(self, method: Callable[[_Side], tuple[Array, Array]], how: str) -> None:
        """Pair the rows of each key that either run has just once."""
        if self._is_done():
            return
        (ours, xs), (theirs, ys) = (_lone(*method(side)) for side in self.sides)
        if len(ours) and len(theirs):
            order = np.argsort(theirs)
            at = order[np.searchsorted(theirs[order], ours) % len(theirs)]
            self._add_all(xs[theirs[at] == ours], ys[at[theirs[at] == ours]], how)

    def _align(self) -> None:
        """Pair by their order the operators that lie between two pairs."""
        actual, expected = self.sides
        free, rows = self.partner == NONE, np.arange(len(self.partner))
        in_step = np.array_equal(self.partner[~free], rows[~free])
        if in_step and np.array_equal(actual.by_all(), expected.by_all()):  # the usual case
            self._add_all(rows[free], rows[free], _BY_ALL)
            return
        steps = np.intersect1d(actual.steps[free], expected.steps[~self.taken])
        by_step = list(zip(*(side.rows_by_step(steps) for side in self.sides), strict=True))
        for how, method in _ALIGNMENTS.items():
            ours, theirs = (method(side).tolist() for side in self.sides)
            for xs, ys in self._gaps(by_step):
                found = align([ours[x] or (0, x) for x in xs], [theirs[y] or (1, y) for y in ys])
                self._add(((xs[i], ys[j]) for i, j in found), how)
        # Operators of different types can be paired only by their place between other pairs.
        anchored = [step for step in by_step if (self.partner[step[0]] != NONE).any()]
        for xs, ys in self._gaps(anchored):
            self._add(self._fused(xs, ys), "place and shapes")

    def _gaps(
        self, by_step: Iterable[tuple[list[int], list[int]]]
    ) -> Iterator[tuple[list[int], list[int]]]:
        """The unpaired operators of both sides between two neighbouring pairs of one step."""
        partner, taken = self.partner.tolist(), self.taken.tolist()
        for ours, theirs in by_step:
            xs, ys = [x for x in ours if partner[x] == NONE], [y for y in theirs if not taken[y]]
            if not (xs and ys):
                continue
            posts = in_order([(x, partner[x]) for x in ours if partner[x] != NONE])
            cuts = [(bisect.bisect(xs, x), bisect.bisect(ys, y)) for x, y in posts]
            for (x0, y0), (x1, y1) in itertools.pairwise([(0, 0), *cuts, (len(xs), len(ys))]):
                if x0 < x1 and y0 < y1:
                    yield xs[x0:x1], ys[y0:y1]

    def _fused(self, xs: list[int], ys: list[int]) -> Iterator[tuple[int, int]]:
        """Pair a fused operator with the last one it replaces, by equal outputs or shapes."""
        a, b = (side.run for side in self.sides)
        by_output = {b.outputs_key[y]: y for y in ys if b.outputs_key[y]}
        yield from ((x, by_output[a.outputs_key[x]]) for x in xs if a.outputs_key[x] in by_output)
        first, last = (a.outlines[a.outline[x]] for x in (xs[0], xs[-1]))
        other, partner = (b.outlines[b.outline[y]] for y in (ys[0], ys[-1]))
        same_ends = first.inputs[:1] == other.inputs[:1] and last.outputs == partner.outputs
        if same_ends and first.inputs and last.outputs and min(len(xs), len(ys)) == 1:
            yield xs[-1], ys[-1]


def _lone(found: Array, rows: Array) -> tuple[Array, Array]:
    """The keys that occur once, in their order, with their rows."""
    order = np.argsort(found)
    repeated = np.flatnonzero(np.diff(found[order]) == 0)
    lone = np.ones(len(found), bool)
    lone[order[repeated]] = lone[order[repeated + 1]] = False
    return found[lone], rows[lone]
