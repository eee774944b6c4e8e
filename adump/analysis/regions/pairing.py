"""Mending the operators' pairs, once the values show which results both runs have."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from adump.analysis.pair.columns import NONE
from adump.analysis.pair.pairs import LONE_STEP, WARM_UP, Pair, Pairs
from adump.analysis.regions.likeness import Arrangement
from adump.analysis.regions.sweep import Sweep
from adump.analysis.verdict.facts import Logic, Standing

BY_VALUE = "value"


def mended_pairs(
    pairs: Sequence[Pair],
    sweep: Sweep,
    sure: Collection[int],
    standings: Sequence[Mapping[int, Standing]],
) -> list[Pair]:
    """Part the operators that only their place had paired, and pair those with equal results.

    The `sure` actual operators keep their partners, as do those that no region accounts for.
    """
    ours, theirs = standings
    found: dict[int, tuple[int, str]] = {}
    for index, other, how in pairs:
        if index is None or other is None:
            continue
        if other in theirs and theirs[other].logic is Logic.DIFFERS:
            continue
        judged = index in ours and other in theirs
        if index in sure or not judged or _belong_together(sweep, index, other):
            found[index] = other, how
    taken = {other for other, _ in found.values()}
    for index in sorted(ours.keys() - found.keys()):
        other = _twin(sweep, index)
        if other is None or other in taken or other not in theirs:
            continue
        if theirs[other].logic is not Logic.DIFFERS:
            found[index] = other, BY_VALUE
            taken.add(other)
    compared = [pair for pair in pairs if pair.how != WARM_UP]
    actual = [pair.actual for pair in compared if pair.actual is not None]
    expected = sorted(pair.expected for pair in compared if pair.expected is not None)
    partners = [found.get(index, (NONE, "")) for index in actual]
    merged = Pairs.merged(
        np.array(actual, int),
        np.array(expected, int),
        partners=np.array([other for other, _ in partners], int),
        how=np.array([how for _, how in partners], object),
    )
    lone = [pair for pair in pairs if pair.how == LONE_STEP]
    merged = merged.with_lone_steps(
        np.array([pair.actual for pair in lone if pair.actual is not None], int),
        np.array([pair.expected for pair in lone if pair.expected is not None], int),
    )
    return [*(pair for pair in pairs if pair.how == WARM_UP), *merged]


def _belong_together(sweep: Sweep, index: int, other: int) -> bool:
    """Whether their first results agree, or were held against each other. Views have none."""
    checker = sweep.checker
    ours, theirs = (
        checker.ours.program.written.get(index),
        checker.theirs.program.written.get(other),
    )
    if not (ours and theirs):
        return not (ours or theirs)
    matches = filter(None, (sweep.agreed.get(ours[0]), sweep.matches.get(ours[0])))
    return any(checker.hold_the_same(match.theirs, theirs[0]) for match in matches)


def _twin(sweep: Sweep, index: int) -> int | None:
    """The expected operator whose only output is the same as this one's, element by element."""
    ours, theirs = sweep.checker.ours.program, sweep.checker.theirs.program
    written = ours.written.get(index)
    match = sweep.agreed.get(written[0]) if written else None
    if not (match and match.theirs.written):
        return None
    a, e = ours.ops[index].outputs, theirs.ops[match.theirs.op].outputs
    alike = len(a) == len(e) == 1 and a[0].shape == e[0].shape
    return match.theirs.op if alike and match.arrangement == Arrangement.flat(*a, *e) else None
