"""The pairs of two runs' operators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

import numpy as np

from adump.analysis.pair.columns import NONE
from adump.model.dtypes import Array

BY_USER = "the rules file"
WARM_UP = "warm-up"  # the `how` of an operator in a step before those that both runs have
LONE_STEP = "lone step"  # and in any other step that only its own run has
SET_ASIDE = (WARM_UP, LONE_STEP)  # these take no part in comparing the programs
_BATCH = 4096


class Pair(NamedTuple):
    """Indices of an operator in each dump, None where it has no partner, and how it was found."""

    actual: int | None
    expected: int | None
    how: str = ""


@dataclass(frozen=True, eq=False)
class Pairs(Sequence[Pair]):
    """Pairs as three columns, with `NONE` for no partner."""

    actual: Array
    expected: Array
    how: Array  # of Python's strings

    @classmethod
    def merged(cls, actual: Array, expected: Array, partners: Array, how: Array) -> "Pairs":
        """Both runs' operators in one order. `partners` and `how` go with `actual`.

        An operator that only the expected run has stands before the first later one's partner.
        """
        lone = expected[~np.isin(expected, partners)]
        before = np.searchsorted(np.maximum.accumulate(partners), lone)
        columns = (actual, NONE), (partners, lone), (how, "")
        return cls(*(np.insert(column, before, added) for column, added in columns))

    def with_lone_steps(self, actual: Array, expected: Array) -> "Pairs":
        """The same pairs, in which these operators of each run are marked as `LONE_STEP`."""
        how = self.how.copy()
        how[np.isin(self.actual, actual) | np.isin(self.expected, expected)] = LONE_STEP
        return Pairs(self.actual, self.expected, how)

    def only(self, rows: Array | slice) -> "Pairs":
        return Pairs(self.actual[rows], self.expected[rows], self.how[rows])

    def __len__(self) -> int:
        return len(self.actual)

    def __iter__(self) -> Iterator[Pair]:
        for start in range(0, len(self), _BATCH):
            yield from self[start : start + _BATCH]

    @overload
    def __getitem__(self, key: int) -> Pair: ...
    @overload
    def __getitem__(self, key: slice) -> list[Pair]: ...
    def __getitem__(self, key: int | slice) -> Pair | list[Pair]:
        if not isinstance(key, slice):
            return self.only(np.array([key]))[:][0]
        columns = (column[key].tolist() for column in (self.actual, self.expected, self.how))
        return [
            Pair(None if ours == NONE else ours, None if theirs == NONE else theirs, how)
            for ours, theirs, how in zip(*columns, strict=True)
        ]
