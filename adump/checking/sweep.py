"""Which cases are tried: a plan that covers the usual edges, and cases near a given one."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from adump.checking.cases import Case, Signature

T = TypeVar("T")

_POWERS = [1 << bits for bits in range(15)]
EDGES = sorted({size for power in _POWERS for size in (power - 1, power, power + 1)} - {0})
_BETWEEN = (6, 12, 24, 48, 96, 100, 160, 192, 320, 384, 768, 1000)  # whole tiles, and odd counts
_SIZES = sorted({*EDGES, *_BETWEEN})
_ROOMY = (6, 7, 5, 9, 3, 10)  # for the axes that are not being swept: small, and all different
_MOST_ELEMENTS = 70_000  # in a tensor: 257 by 257 fits
_MOST_WORK = 1 << 22  # the product of all sizes
_LONGEST_UNSEEN = 1025  # where a function makes the inputs, and their shapes are not known
_MIXED = 40  # trials for each dtype in which everything varies at once


@dataclass(frozen=True)
class Space:
    """All the cases that a check may try. The first choice of each kind is the plainest."""

    signature: Signature
    sizes: Mapping[str, Sequence[int] | None]  # None for an axis that is swept
    dtypes: Sequence[str]
    values: Sequence[str]
    layouts: Mapping[str, Sequence[str]]

    def choices(self, axis: str) -> Sequence[int]:
        return self.sizes[axis] or _SIZES

    def is_swept(self, axis: str) -> bool:
        return self.sizes[axis] is None

    def allows(self, case: Case) -> bool:
        """Whether it is within the limits. A size that the user asked for counts as 1."""
        if any(size not in (self.sizes[axis] or [size]) for axis, size in case.sizes.items()):
            return False
        swept = {axis: size if self.is_swept(axis) else 1 for axis, size in case.sizes.items()}
        if min(swept.values(), default=1) < 1:
            return False
        if not self.signature.inputs:
            fits = max(swept.values(), default=1) <= _LONGEST_UNSEEN
            return fits and math.prod(swept.values()) <= _MOST_ELEMENTS * 4
        least = self.signature.largest(dict.fromkeys(swept, 1))
        fits = self.signature.largest(swept) <= max(_MOST_ELEMENTS, 64 * least)
        return fits and math.prod(swept.values()) <= _MOST_WORK

    def plain(self, dtype: str, seed: int) -> Case:
        sizes = {
            axis: min(self.choices(axis), key=lambda size: abs(size - roomy)) if given else roomy
            for (axis, given), roomy in zip(self.sizes.items(), itertools.cycle(_ROOMY))
        }
        layouts = {name: choices[0] for name, choices in self.layouts.items()}
        case = Case(sizes, dtype, self.values[0], layouts, seed)
        return self._fitted(case)

    def _fitted(self, case: Case, keep: str = "") -> Case:
        """`case` with its longest swept axes cut down until it is within the limits."""
        while not self.allows(case):
            axes = [a for a, size in case.sizes.items() if self.is_swept(a) and size > 1]
            if not (axes := [axis for axis in axes if axis != keep]):
                break
            axis = max(axes, key=lambda axis: case.sizes[axis])
            case = case.resized(**{axis: max(n for n in _SIZES if 2 * n <= case.sizes[axis] + 1)})
        return case

    def plan(self, random: np.random.Generator) -> list[Case]:
        """The sweep. Its strands take turns, so that any beginning of it is a fair sample."""
        strands = [strand for dtype in self.dtypes for strand in self._strands(dtype, random)]
        cases = (case for turn in itertools.zip_longest(*strands) for case in turn if case)
        distinct = {case.key[:-1]: case for case in cases if self.allows(case)}
        return [replace(case, seed=_seed(random)) for case in distinct.values()]

    def _strands(self, dtype: str, random: np.random.Generator) -> Iterator[list[Case]]:
        plain = self.plain(dtype, 0)
        # A kernel may refuse the plain sizes, or have another path for whole tiles.
        whole = self._all_at(plain, 64)
        yield [plain, whole]
        for axis in self.sizes:
            sizes = _shuffled(random, self.choices(axis))
            yield [self._fitted(plain.resized(**{axis: size}), axis) for size in sizes]
        yield [self._all_at(plain, size) for size in (1, 2, 16, 17, 32, 33, 65, 128, 129, 256, 257)]
        bases = (plain, whole, self._all_at(plain, 65))
        yield [replace(base, values=values) for base in bases for values in self.values]
        yield [
            replace(base, layouts={**base.layouts, name: layout})
            for base in bases[:2]
            for name, choices in self.layouts.items()
            for layout in choices
        ]
        yield [self._mixed(plain, random) for _ in range(_MIXED)]

    def _all_at(self, case: Case, size: int) -> Case:
        return self._fitted(case.resized(**{a: size for a in self.sizes if self.is_swept(a)}))

    def _mixed(self, plain: Case, random: np.random.Generator) -> Case:
        sizes = {axis: _pick(random, self.choices(axis)) for axis in self.sizes}
        layouts = {name: _usually_first(random, all_) for name, all_ in self.layouts.items()}
        values = _usually_first(random, self.values)
        return self._fitted(replace(plain, sizes=sizes, layouts=layouts, values=values))

    def tile_edges(self, case: Case) -> Iterator[Case]:
        """`case` with one axis at the next few multiples of each power of two."""
        for axis, size in case.sizes.items():
            tiles = (tile for tile in _POWERS[1:] if tile <= max(4 * size, 64))
            ends = {(size // tile + more) * tile for tile in tiles for more in (1, 2, 3)}
            yield from filter(self.allows, (case.resized(**{axis: end}) for end in sorted(ends)))

    def near(self, case: Case, random: np.random.Generator) -> Case:
        """`case` with new values, and with one or two things changed."""
        for _ in range(random.integers(1, 3)):
            chance = random.random()
            if chance < 0.7 and self.sizes:
                axis = _pick(random, list(self.sizes))
                case = self._fitted(case.resized(**{axis: self._size_near(case, axis, random)}))
            elif chance < 0.85 and self.layouts:
                name = _pick(random, list(self.layouts))
                layout = _pick(random, self.layouts[name])
                case = replace(case, layouts={**case.layouts, name: layout})
            else:
                dtype, values = _pick(random, self.dtypes), _pick(random, self.values)
                case = replace(case, dtype=dtype, values=values)
        return replace(case, seed=_seed(random))

    def around(self, case: Case, random: np.random.Generator) -> list[Case]:
        """`case` with new values: as it is, and with each axis a little and a lot changed."""
        resized = (
            case.resized(**{axis: other})
            for axis, size in case.sizes.items()
            for other in sorted({1, size // 2, size - 1, size + 1, 2 * size} - {size})
        )
        cases = filter(self.allows, (case, case, *resized))
        return [replace(each, seed=_seed(random)) for each in cases]

    def _size_near(self, case: Case, axis: str, random: np.random.Generator) -> int:
        if not self.is_swept(axis):
            return _pick(random, self.choices(axis))
        size = int(random.integers(1, 3 * case.sizes[axis] + 8))
        tile = _pick(random, [power for power in _POWERS if power <= size])
        others = [other for name, other in case.sizes.items() if name != axis]
        return _pick(random, [size, size, size // tile * tile, size // tile * tile, *others[:1]])


def _seed(random: np.random.Generator) -> int:
    return int(random.integers(1 << 31))


def _pick(random: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[int(random.integers(len(choices)))]


def _usually_first(random: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[0] if random.random() < 0.6 else _pick(random, choices)


def _shuffled(random: np.random.Generator, choices: Sequence[T]) -> list[T]:
    return [choices[at] for at in random.permutation(len(choices))]
