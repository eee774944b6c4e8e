"""Aligning two runs' steps by the data that they read, since one may have warmed up first."""

from collections import Counter

import numpy as np

from adump.analysis.pair.columns import Columns
from adump.model.dtypes import Array


def step_offset(ours: Columns, theirs: Columns) -> int:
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
