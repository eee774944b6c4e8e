"""Pairing the results of two runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from adump.analysis.regions.ends import End, Role
from adump.model import dtypes

Key = Callable[[End], Iterable[Hashable]]


def kind_of(end: End) -> Hashable:
    return end.tensor.size, dtypes.is_floating(end.tensor.dtype_name)


def pair_ends(
    sides: Sequence[Sequence[End]],
    fixed: Sequence[tuple[End, End]],
    partners: Sequence[Key],
    values: Sequence[Sequence[Key]] = (),
    cut_short: bool = False,
) -> list[tuple[End, End]]:
    """By name, by equal `values`, by being those of `partners`, and last by size and order.

    The `fixed` pairs stand, and may be of two sizes. If a run was `cut_short`, its last values
    are no results, so names and order say nothing.
    """
    found = dict(fixed)
    taken = set(found.values())

    def by(ours: Key, theirs: Key, *, as_many: bool = False) -> None:
        groups: dict[Hashable, tuple[list[End], list[End]]] = defaultdict(lambda: ([], []))
        for at, key in enumerate((ours, theirs)):
            for end in sides[at]:
                for one in key(end) if end not in found and end not in taken else ():
                    groups[one, kind_of(end)][at].append(end)
        for mine, others in groups.values():
            if len(mine) == len(others) or not as_many:
                for end, other in zip(mine, others, strict=False):
                    found[end] = other
                    taken.add(other)

    def with_role(key: Key) -> Key:
        return lambda end: [(one, end.role) for one in key(end)]

    def required(key: Key) -> Key:
        return lambda end: () if end.optional or end.role in _INNER else key(end)

    if not cut_short:
        by(_name, _name, as_many=True)
    for narrowed in (with_role, required):
        for keys in values:
            by(*map(narrowed, keys))
    by(*map(with_role, partners))
    if not cut_short:
        by(_role, _role)
        by(required(_any), required(_any))
    return [(end, found[end]) for end in sides[0] if end in found]


_INNER = (Role.SCORES, Role.CHOICE)


def _name(end: End) -> list[Hashable]:
    return [(end.key, end.role)] if end.key else []


def _role(end: End) -> list[Hashable]:
    """A variable that only one run has is not another's counterpart."""
    return [] if end.optional or end.role is Role.VARIABLE else [end.role]


def _any(end: End) -> list[Hashable]:
    return [] if end.role is Role.VARIABLE else [None]
