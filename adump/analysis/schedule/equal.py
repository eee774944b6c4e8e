"""Pairs that are equal in their arguments and in every digest, and so need not be read.

One such pair of each form is judged by the rules, and its result is copied to the others. They
are judged after all if the verdict of an operator that does differ could depend on them.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adump.analysis.compare.comparison import Basis
from adump.analysis.pair.columns import NONE, Columns, combined, tasks_at
from adump.analysis.pair.pairs import Pair, Pairs
from adump.analysis.schedule.parts import RankPart
from adump.analysis.verdict.deciding import decide
from adump.analysis.verdict.facts import Facts
from adump.analysis.verdict.results import OpResult, Verdict
from adump.model.dtypes import Array
from adump.model.operator import Operator

_BATCH = 4096


@dataclass
class EqualPairs:
    """One rank's pairs, with what is needed to give the equal ones their results."""

    pairs: Pairs
    sample: Array  # for each pair, its place in `samples`; NONE if it must be judged
    samples: list[OpResult]
    # The columns of the actual run
    index: Array
    step: Array
    parent: Array
    call: Array
    results: Array
    names: list[str]
    modules: list[str]
    tasks: bytearray
    missing_steps: Sequence[Sequence[int]] = ((), ())  # from the actual run, and the expected

    @property
    def to_judge(self) -> Pairs:
        return self.pairs.only(self.sample == NONE)

    def withdraw(self, indices: Iterable[int] | Array) -> Pairs:
        """Take these operators, and those around them, from the equal ones. Return their pairs."""
        wanted = np.isin(self.index, np.fromiter(indices, np.int64))
        around = wanted
        while (around := np.isin(self.index, self.parent[around]) & ~wanted).any():
            wanted |= around
        taken = np.isin(self.pairs.actual, self.index[wanted]) & (self.sample != NONE)
        self.sample[taken] = NONE
        return self.pairs.only(taken)

    def counted(self) -> list[tuple[OpResult, int]]:
        """Each sample, for each way of pairing, with how many equal pairs it stands for."""
        equal = self.sample != NONE
        kinds = Counter(zip(self.sample[equal].tolist(), self.pairs.how[equal], strict=True))
        return [
            (dataclasses.replace(self.samples[number], paired_by=how), count)
            for (number, how), count in kinds.items()
        ]

    def copies(self, equal: Array, offset: int, expected_offset: int) -> Iterator[OpResult]:
        """The results of the `equal` pairs. The offsets are those of the two `RankPart`s."""
        for start in range(0, len(equal), _BATCH):
            at = equal[start : start + _BATCH]
            own = self._own_fields(self.pairs.only(at), offset, expected_offset)
            samples = self.sample[at].tolist()
            distinct = {number: self.samples[number] for number in samples}
            for name in (f.name for f in dataclasses.fields(OpResult) if f.name not in own):
                values = {number: getattr(sample, name) for number, sample in distinct.items()}
                own[name] = map(values.__getitem__, samples)
            yield from map(OpResult, *(own[f.name] for f in dataclasses.fields(OpResult)))

    def _own_fields(self, pairs: Pairs, offset: int, expected_offset: int) -> dict[str, Any]:
        rows = np.searchsorted(self.index, pairs.actual)
        at = rows.tolist()
        return {
            "index": (pairs.actual + offset).tolist(),
            "position": pairs.actual.tolist(),
            "expected_index": (pairs.expected + expected_offset).tolist(),
            "paired_by": pairs.how.tolist(),
            "name": map(self.names.__getitem__, at),
            "module": map(self.modules.__getitem__, at),
            "task": tasks_at(self.tasks, at),
            "step": self.step[rows].tolist(),
            "parent": [None if op == NONE else op + offset for op in self.parent[rows].tolist()],
        }


def find_equal(
    parts: Sequence[RankPart | None],
    runs: Sequence[Columns],
    pairs: Pairs,
    gather: Callable[[Pair], Facts],
) -> EqualPairs:
    ours, theirs = runs
    at = np.flatnonzero((pairs.actual != NONE) & (pairs.expected != NONE))
    x = np.searchsorted(ours.index, pairs.actual[at])
    y = np.searchsorted(theirs.index, pairs.expected[at])
    same = (ours.call[x] == theirs.call[y]) & (ours.results[x] == theirs.results[y])
    same &= (ours.form[x] != 0) & (theirs.form[y] != 0)
    at, forms = at[same], combined(ours.form[x[same]], theirs.form[y[same]])
    _, first, which, counts = np.unique(
        forms, return_index=True, return_inverse=True, return_counts=True
    )
    samples, numbers = list[OpResult](), np.full(len(first), NONE)
    for form in np.flatnonzero(counts > 1).tolist():
        pair = pairs[int(at[first[form]])]
        sides = zip(parts, pair[:2], strict=True)
        ops = [part.source.dump.ops[index or 0] for part, index in sides if part]
        if not (_have_same_results(*ops) and _rests_on_digests(facts := gather(pair))):
            continue
        if (result := decide(facts)).verdict is Verdict.MATCH:
            numbers[form] = len(samples)
            samples.append(result)
    sample = np.full(len(pairs), NONE)
    sample[at] = numbers[which]
    return EqualPairs(
        pairs,
        sample,
        samples,
        index=ours.index,
        step=ours.step,
        parent=ours.parent,
        call=np.where(ours.input_count > 0, ours.call, 0),
        results=ours.results,
        names=ours.names,
        modules=ours.modules,
        tasks=ours.tasks,
    )


def _have_same_results(op: Operator, partner: Operator) -> bool:
    """Whether their digests stand in the same order. Poison must be looked for in the data."""

    def results(side: Operator) -> list[tuple[str, str, str]]:
        return [(t.label, t.name, t.dtype_name) for t in (*side.outputs, *side.changed_inputs)]

    return results(op) == results(partner) and not any(tensor.poisoned for tensor in op.outputs)


def _rests_on_digests(facts: Facts) -> bool:
    """Whether every pair of this form that has equal digests would have these facts."""
    comparisons = [result.comparison for result in facts.partner.results]
    unread = all(found.basis is Basis.DIGEST or not found.size for found in comparisons)
    return facts.partner.identical and unread


def upstream_of(part: RankPart, gathered: Sequence[Facts]) -> Iterator[int]:
    """The operators that were judged, and those that may have written what differs in them."""
    yield from (facts.subject.position for facts in gathered if facts.subject.index is not None)
    traces = [differing.trace for facts in gathered for differing in facts.inputs]
    numbers = (contents for facts in gathered for contents in facts.changed_numbers)
    digests = {str(trace.content) for trace in traces}.union(itertools.chain(*numbers))
    dump, near = part.source.dump, part.indices[0]
    if digests:
        yield from (use.op for use in dump.uses(digests, near) if use.written)
    if buffers := {trace.place.buffer for trace in traces if trace.place}:
        yield from dump.sharing(buffers, near)


def unrepeatable(ranks: Sequence[EqualPairs]) -> list[Array]:
    """For each rank, the operators that gave other outputs than some call with equal inputs."""
    calls = np.concatenate([rank.call for rank in ranks])
    order = np.argsort(calls)
    results = np.concatenate([rank.results for rank in ranks])[order]
    calls = calls[order]
    odd = calls[1:][(calls[1:] == calls[:-1]) & (results[1:] != results[:-1])]
    return [rank.index[np.isin(rank.call, odd[odd != 0])] for rank in ranks]
