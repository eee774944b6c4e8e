"""What a diff's verdicts leave unsaid: the limits of its matches, and where a NaN began."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adump.analysis import nonfinite
from adump.analysis.compare.comparison import Basis
from adump.analysis.rules_file import RulesFile
from adump.analysis.schedule.replicas import NO_MAJORITY
from adump.analysis.verdict.results import Against, OpResult, Verdict, counted, with_verdict
from adump.model.dump import Dump
from adump.model.errors import Caveat
from adump.model.tensor import Tensor
from adump.storage import family
from adump.storage.unrecorded import read as read_unrecorded

_LAST_OPERATORS = 8  # those whose data is searched for NaN even if equal digests skipped it
_LISTED_STEPS = 5


@dataclass(frozen=True, slots=True)
class FirstNonfinite:
    """The operator at which NaN, or infinity, first appears."""

    index: int
    type: str
    name: str
    kind: str  # "NaN" or "infinity"
    made: bool  # and did not receive it
    uninitialised: bool  # it read it from memory that nothing had filled

    def __str__(self) -> str:
        how = "made by" if self.made else "an input of"
        how = "read from uninitialised memory by" if self.uninitialised else how
        return f"the first {self.kind} is {how} op {self.index} ({self.name}, {self.type})"


def first_nonfinite(dump: Dump, ops: Sequence[OpResult]) -> list[FirstNonfinite]:
    """The search reads every tensor, so it runs only if a NaN was seen or the run ends badly."""
    search = nonfinite.Search()
    if not any(r.comparison.actual_nan for op, _ in counted(ops) for r in op.results):
        for tensor in _seen_finite(dump, ops[-_LAST_OPERATORS:]):
            search.know_finite(tensor)
        ends = (op for part in dump.parts() for op in part.ops[-_LAST_OPERATORS:])
        last = {part.ops[-1].index for part in dump.parts() if part.ops}
        if not any(s.has_nan or (s.outputs and s.op.index in last) for s in search.sightings(ends)):
            return []
    return [
        FirstNonfinite(
            first.op.index,
            first.op.type,
            first.op.name,
            kind="NaN" if first.has_nan else "infinity",
            made=first.origin is nonfinite.Role.MADE,
            uninitialised=first.from_uninitialised_memory,
        )
        for first in nonfinite.firsts(dump, list(search.sightings(dump.ops)))
    ]


def _seen_finite(dump: Dump, ops: Sequence[OpResult]) -> Iterator[Tensor]:
    """The outputs in which a comparison counted no NaN and no infinity."""
    for op in ops:
        if op.index is not None and op.against in (Against.REFERENCE, Against.DUMP):
            found = {r.label: r.comparison for r in op.results}
            finite = [label for label, c in found.items() if c.actual_nan == c.actual_inf == 0]
            yield from (t for t in dump.ops[op.index].outputs if t.label in finite)


def unrecorded(dumps: Sequence[Dump]) -> Iterator[str]:
    """What the captures say that they missed. With two dumps, each entry names its own."""
    for dump in dumps:
        where = f" (in {dump.path})" if len(dumps) > 1 else ""
        if count := len(family.children_of(dump.metadata)):  # a whole run lists none
            yield f"child processes, whose {count:,} dumps are beside it; give the folder{where}"
        for part in dump.parts():
            yield from (what + where for what in read_unrecorded(part.metadata))


def missing_steps(ranks: Sequence[tuple[int | None, Sequence[Sequence[int]]]]) -> Iterator[str]:
    """`ranks` has each rank, with the steps that its actual and its expected run lack."""
    for side, run in enumerate(("the actual run", "the expected run")):
        alike = all(missing[side] == ranks[0][1][side] for _, missing in ranks)
        for rank, missing in ranks[:1] if alike else ranks:
            if steps := missing[side]:
                listed = ", ".join(map(str, steps[:_LISTED_STEPS]))
                if len(steps) > _LISTED_STEPS:
                    listed += f" and {len(steps) - _LISTED_STEPS:,} more"
                what = f"step {listed} is" if len(steps) == 1 else f"steps {listed} are"
                yield f"{what} missing from {run if alike else f'rank {rank or 0} of {run}'}"


def unchecked_types(ops: Sequence[OpResult]) -> Counter[str]:
    return Counter(op.type for op in with_verdict(ops, Verdict.UNCHECKED) if op.computes)


def skipped_for_digests(ops: Sequence[OpResult]) -> int:
    """How many operators match only in that their bytes are their partners'."""
    return sum(
        count
        for op, count in counted(ops)
        if op.verdict is Verdict.MATCH and op.against is Against.DUMP and op.computes
        if all(r.comparison.basis is Basis.DIGEST for r in op.results)
    )


def notes(ops: Sequence[OpResult]) -> Iterator[str]:
    matches = [(op, count) for op, count in counted(ops) if op.verdict is Verdict.MATCH]
    told = Counter[str]()
    for op, count in matches:
        own = {*op.notes, *(note for r in op.results for note in r.comparison.notes)}
        told.update({note: count for note in own if isinstance(note, Caveat)})
    yield from (f"for {count:,} of the matches: {note}" for note, count in sorted(told.items()))
    if count := sum(n for op, n in matches if any(r.comparison.actual_nan for r in op.results)):
        yield f"{count:,} of the matches hold NaN where it is expected; see `adump ls --nonfinite`"
    wrong = with_verdict(ops, Verdict.FAULT, Verdict.INHERITED)
    if any(op.paired_by == NO_MAJORITY for op in wrong):
        yield "where ranks make no majority, either side of a pair may be the odd one"


def unused_patterns(rules: RulesFile, dumps: Sequence[Dump]) -> Iterator[str]:
    given = [("the tolerance for", patterns) for patterns, _ in rules.tolerances]
    given += [("ignoring", patterns) for patterns in (rules.ignore.each() if rules.ignore else ())]
    names = {op.name for dump in dumps for op in dump.summaries()} if given else set()
    for what, patterns in given:
        if not any(name in patterns for name in names):
            yield f"{what} {str(patterns)!r} in {rules.path} fits no operator"
