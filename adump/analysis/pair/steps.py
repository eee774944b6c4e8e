"""Aligning two runs' steps by the data that they read, since one may have warmed up first."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adump.analysis.pair.columns import Columns
from adump.model.dtypes import Array
from adump.model.operator import ARRAY


class Steps(NamedTuple):
    """Each field has an item for the actual run and one for the expected. Arrays go by operator."""

    numbers: list[Array]  # its step, numbered in order from 0, and alike in both runs
    warm_up: list[Array]  # whether it comes before the steps that their inputs aligned
    lone: list[Array]  # whether it is in any other step that the other run lacks
    missing: list[list[int]]  # the steps that this run lacks, as it would number them


def align_steps(runs: Sequence[Columns], captured: Sequence[bool] = (False, False)) -> Steps:
    """`captured` says which runs adump recorded. Such a run has no numbered steps if it never left
    step 0, and so it lacks none whose data it reads."""
    unnumbered = [own and not run.step.any() for run, own in zip(runs, captured, strict=True)]
    offset = _offset(runs[0], runs[1])
    for side, sign in ((0, -1), (1, 1)):
        if unnumbered[side] and not offset:
            offset = sign * _last_repeat(runs[1 - side])
    shifts = 0, offset
    distinct = [np.unique(run.step) for run in runs]
    aligned = [[step + shifts[side] for step in distinct[side].tolist()] for side in (0, 1)]
    order = {step: at for at, step in enumerate(sorted({*aligned[0], *aligned[1]}))}
    shared = set(aligned[0]) & set(aligned[1])
    first = order[min(shared)] if offset and shared else 0
    found = Steps([], [], [], [[], []])
    for side, (run, other) in enumerate((runs, runs[::-1])):
        numbers = np.array([order[step] for step in aligned[side]], np.int64)
        found.numbers.append(numbers[np.searchsorted(distinct[side], run.step)])
        found.warm_up.append(found.numbers[side] < first)
        extra = [order[step] for step in aligned[side] if step not in shared and len(other)]
        lone = np.isin(found.numbers[side], extra) & ~found.warm_up[side]
        if lone.any():
            lone &= np.array([outline.type != ARRAY for outline in run.outlines])[run.outline]
            if unnumbered[1 - side]:
                digests, steps = _readers(run)
                lone &= ~np.isin(run.step, steps[np.isin(digests, other.input_keys)])
        found.lone.append(lone)
        shift = shifts[side] - shifts[1 - side]
        found.missing[1 - side] = [step + shift for step in np.unique(run.step[lone]).tolist()]
    return found


def _last_repeat(run: Columns) -> int:
    """The last step, if it and the first read just the same data, which is a warm-up; or else 0."""
    if not len(run):
        return 0
    steps = np.repeat(run.step, run.input_count)
    first, last = (run.input_keys[steps == end] for end in (run.step.min(), run.step.max()))
    return int(run.step.max()) if first.any() and np.array_equal(first, last) else 0


def _offset(ours: Columns, theirs: Columns) -> int:
    """How far the actual run's step numbers are ahead.

    A digest that just one step of each run reads is a vote. Equal numbers win a tie.
    """
    if not (len(ours) and len(theirs)):
        return 0
    if all(run.step.min() == run.step.max() for run in (ours, theirs)):
        return int(ours.step[0]) - int(theirs.step[0])
    if np.array_equal(ours.step, theirs.step) and np.array_equal(
        ours.input_keys, theirs.input_keys
    ):
        return 0
    (digests, steps), (other_digests, other_steps) = _readers(ours), _readers(theirs)
    _, here, there = np.intersect1d(digests, other_digests, True, return_indices=True)
    votes = Counter((steps[here] - other_steps[there]).tolist())
    return int(max([0, *sorted(votes)], key=votes.__getitem__))


def _readers(run: Columns) -> tuple[Array, Array]:
    """The digests that just one step reads, and those steps."""
    steps = np.repeat(run.step, run.input_count)
    digests, first, which = np.unique(run.input_keys, return_index=True, return_inverse=True)
    lone = digests != 0
    lone[which[steps != steps[first][which]]] = False
    return digests[lone], steps[first[lone]]
