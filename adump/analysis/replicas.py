"""Pairing each rank's operators with those of the ranks that agree with each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from adump.analysis.jobs import PER_RANK, Context, Runner, Share, sketches
from adump.analysis.judging import fingerprint
from adump.analysis.pairing import Pair, pair

Unit = tuple[Share | None, Share | None, Sequence[Pair]]


def _vote_task(context: Context, share: Share, base: Share) -> list[tuple[Pair, int]]:
    """Each operator's partner on the base rank, and a hash of what it wrote."""
    ops = context.open(share).ops

    def vote(index: int) -> int:
        written = (*ops[index].outputs, *ops[index].changed_inputs)
        return xxh3_64_intdigest(" ".join(map(fingerprint, written)).encode("utf-8", "replace"))

    pairs = pair(sketches(context, share), sketches(context, base), {})
    return [(found, 0 if found.actual is None else vote(found.actual)) for found in pairs]


def replica_units(runner: Runner, shares: Sequence[Share]) -> list[Unit]:
    """Two ranks are held against each other. More are each held against the majority."""
    usual, _ = Counter(len(share.indices) for share in shares).most_common(1)[0]
    base = next(at for at, share in enumerate(shares) if len(share.indices) == usual)
    votes = runner.map(_vote_task, [(share, shares[base]) for share in shares])
    if len(shares) == 2:
        return [(shares[1 - base], shares[base], [found for found, _ in votes[1 - base]])]
    ballots: dict[int, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for rank, cast in enumerate(votes):
        for (index, place, _), vote in cast:
            if index is not None and place is not None:
                ballots[place][vote].append((rank, index))
    majorities = {}
    for place, groups in ballots.items():
        largest, *rest = sorted(groups.values(), key=len, reverse=True)
        if len(largest) > max(sum(map(len, rest)), 1):
            majorities[place] = largest[:2]
    units: dict[tuple[int, int], list[Pair]] = defaultdict(list)
    for rank, cast in enumerate(votes):
        for found, _ in cast:
            if found.actual is None or found.expected is None:
                units[rank, base].append(found)
            elif found.expected in majorities:
                other, index = next(item for item in majorities[found.expected] if item[0] != rank)
                units[rank, other].append(Pair(found.actual, index, "the majority of ranks"))
            else:
                units[rank, base].append(Pair(found.actual, None, PER_RANK))
    return [(shares[rank], shares[other], pairs) for (rank, other), pairs in units.items()]
