"""Pairing each rank's operators with those of the ranks that agree with each other."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from adump.analysis.pair.operators import pair
from adump.analysis.pair.pairs import Pair
from adump.analysis.schedule.parts import RankPart
from adump.analysis.schedule.tasks import PER_RANK, RankPairs, TaskRunner, columns_of
from adump.analysis.verdict.differences import fingerprint
from adump.analysis.verdict.gather import FactFinder
from adump.model import values
from adump.model.operator import Operator

MAJORITY, NO_MAJORITY = "the majority of ranks", "another rank, for want of a majority"


class _Ballot(NamedTuple):
    rank: int
    op: int
    wrote: int
    read: int | None  # None if equal inputs need not give equal outputs


def _hash(words: Iterable[str]) -> int:
    return xxh3_64_intdigest(" ".join(words).encode("utf-8", "replace"))


def _ballot(rank: int, op: Operator) -> _Ballot:
    wrote = _hash(map(fingerprint, (*op.outputs, *op.changed_inputs)))
    read = [*map(fingerprint, op.inputs)]
    if not (read and all(read)) or op.traits.random or op.traits.collective:
        return _Ballot(rank, op.index, wrote, None)
    return _Ballot(rank, op.index, wrote, _hash([*read, str(values.encode_all(op.attrs))]))


def _vote_task(
    finder: FactFinder, rank: int, part: RankPart, base: RankPart
) -> list[tuple[Pair, _Ballot | None]]:
    """Each operator's partner on the base rank, and hashes of what it read and wrote."""
    ops = part.source.dump.ops
    ours, theirs = columns_of(finder, (part, base))
    pairs = pair(ours, theirs, {})
    return [(p, None if p.actual is None else _ballot(rank, ops[p.actual])) for p in pairs]


def _partners(ballots: list[_Ballot], exact: bool) -> dict[int, tuple[_Ballot, str]]:
    """Each rank's partner for one operator. A rank with its own data has none."""
    support = Counter(ballot.wrote for ballot in ballots)
    ballots = sorted(ballots, key=lambda ballot: -support[ballot.wrote])
    how = MAJORITY if support[ballots[0].wrote] > max(len(ballots) / 2, 1) else NO_MAJORITY
    groups = defaultdict(list)
    for ballot in ballots:
        # Without a majority, compare only ranks with equal inputs. If the user allows for rounding,
        # digests cannot show which those are, so all are compared.
        groups[0 if how == MAJORITY or not exact else ballot.read].append(ballot)
    groups.pop(None, None)
    found = {}
    for first, *others in groups.values():
        found.update({ballot.rank: (first, how) for ballot in others})
        if others and others[0].wrote == first.wrote:
            found[first.rank] = others[0], how
    return found


def replica_pairs(runner: TaskRunner, parts: Sequence[RankPart], exact: bool) -> list[RankPairs]:
    """Two ranks are compared with each other. More are each compared with the majority."""
    helpers = [part for part in parts if part.process]  # a rank's children have its own data
    alone = [(part, None, [Pair(at, None, PER_RANK) for at in part.indices]) for part in helpers]
    return [*_main_pairs(runner, [part for part in parts if not part.process], exact), *alone]


def _main_pairs(runner: TaskRunner, parts: Sequence[RankPart], exact: bool) -> list[RankPairs]:
    usual, _ = Counter(len(part.indices) for part in parts).most_common(1)[0]
    base = next(at for at, part in enumerate(parts) if len(part.indices) == usual)
    votes = runner.map(_vote_task, [(*item, parts[base]) for item in enumerate(parts)])
    if len(parts) == 2:
        pairs = [found._replace(how=NO_MAJORITY) for found, _ in votes[1 - base]]
        return [(parts[1 - base], parts[base], pairs)]
    places: dict[int, list[_Ballot]] = defaultdict(list)
    for cast in votes:
        for found, ballot in cast:
            if ballot and found.expected is not None:
                places[found.expected].append(ballot)
    partners = {place: _partners(ballots, exact) for place, ballots in places.items()}
    units: dict[tuple[int, int], list[Pair]] = defaultdict(list)
    for rank, cast in enumerate(votes):
        for found, _ in cast:
            if found.actual is None or found.expected is None:
                units[rank, base].append(found)
            elif rank in partners[found.expected]:
                other, how = partners[found.expected][rank]
                units[rank, other.rank].append(Pair(found.actual, other.op, how))
            else:
                units[rank, base].append(Pair(found.actual, None, PER_RANK))
    return [(parts[rank], parts[other], pairs) for (rank, other), pairs in units.items()]
