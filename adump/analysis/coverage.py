"""What a diff's verdicts leave unsaid: the limits of its matches, and where a NaN began."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from adump.analysis import finals, nonfinite
from adump.analysis.compare.comparison import Basis
from adump.analysis.regions.outputs import Output
from adump.analysis.rules_file import RulesFile
from adump.analysis.schedule.replicas import NO_MAJORITY
from adump.analysis.verdict.results import (
    Against,
    ManyResults,
    OpResult,
    Verdict,
    counted,
    with_verdict,
)
from adump.model import dtypes
from adump.model.dump import Dump
from adump.model.errors import Caveat, DamageError
from adump.model.flow import flow_of
from adump.model.tensor import Tensor
from adump.storage import family
from adump.storage.unrecorded import read as read_unrecorded

_LAST_OPERATORS = 8  # those whose data is searched for NaN even if equal digests skipped it
# Final results are looked for among so many operators: fewer in a long run of equal ones.
_WITH_RESULTS, _WITH_EQUAL_RESULTS = 5000, 200
_LISTED_STEPS = 5
_FILTERS = ("names", "types", "steps", "train_steps", "tokens", "ranks")
_PARTIAL_MODES = {"flight": "its last operators", "exceptions": "the operators that failed"}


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


@dataclass(frozen=True, slots=True)
class NonfiniteResult:
    """A final result, or a training step's loss, that holds NaN or infinity."""

    name: str
    kind: str  # "NaN" or "infinity"
    index: int | None = None  # of the operator that wrote it; None for a loss

    def __str__(self) -> str:
        return f"{self.name} holds {self.kind}"


def find_nonfinite(
    dump: Dump, ops: Sequence[OpResult], outputs: Sequence[Output]
) -> tuple[list[NonfiniteResult], list[FirstNonfinite]]:
    """The results that hold NaN or infinity, and where those first appear.

    The search for that reads every tensor, so it runs only if a NaN was seen or a result is bad.
    """
    search = nonfinite.Search()
    for tensor in _seen_finite(dump, ops[-_LAST_OPERATORS:]):
        search.know_finite(tensor)
    results = []
    steps = [step for step in dump.steps if not math.isfinite(step.loss or 0)]
    for step in steps:
        rank = f" on rank {step.rank}" if len(dump.parts()) > 1 else ""
        kind = "NaN" if math.isnan(step.loss or 0) else "infinity"
        results.append(NonfiniteResult(f"the loss of training step {step.number}{rank}", kind))
    results += [
        NonfiniteResult(final.name, kind, final.index)
        for final in _finals(dump, ops, outputs)
        if (kind := _kind_in(dump, final, search))
    ]
    if not (results or _has_seen_nan(dump, ops, search)):
        return [], []
    sightings = list(search.sightings(dump.ops))
    writers = {result.index for result in results if result.index is not None}
    scalars = [s.op for s in sightings if s.outputs and all(t.size == 1 for t in s.op.results)]
    writers |= {op.index for step in steps[:1] for op in scalars if op.index in step.ops}
    return results, [
        FirstNonfinite(
            first.op.index,
            first.op.type,
            first.op.name,
            kind="NaN" if first.has_nan else "infinity",
            made=first.origin is nonfinite.Role.MADE,
            uninitialised=first.from_uninitialised_memory,
        )
        for first in nonfinite.firsts(dump, sightings, writers)
    ]


def _finals(dump: Dump, ops: Sequence[OpResult], outputs: Sequence[Output]) -> list[finals.Final]:
    if outputs:
        return list(finals.compared(dump, outputs))
    if not any(op.computes and not _is_seen_finite(op) for op, _ in counted(ops)):
        return []
    count = _WITH_EQUAL_RESULTS if isinstance(ops, ManyResults) else _WITH_RESULTS
    try:
        return list(finals.of_one_run(dump, count))
    except DamageError:  # the operator's own verdict reports it
        return []


def _kind_in(dump: Dump, final: finals.Final, search: nonfinite.Search) -> str:
    """Which of NaN and infinity a result holds. Neither if it is finite or only masked."""
    found, tensor = final.comparison, final.tensor
    if found is not None and found.actual_nan is not None:
        nan, inf = found.actual_nan, found.actual_inf
    elif tensor and dtypes.is_floating(tensor.dtype_name):
        nan, inf = search.count(tensor)
    else:
        return ""
    return "NaN" if nan else "infinity" if inf and not _is_masked(dump, final) else ""


def _is_masked(dump: Dump, final: finals.Final) -> bool:
    """Whether it has -inf among finite values and the run goes on with it, as with the scores that
    a token is picked from. A filter may have left out the operator that does."""
    tensor = final.tensor
    if not (tensor and (found := tensor.statistics())) or found.posinf or found.min is None:
        return False
    if found.neginf == tensor.size:
        return False
    return any(filters([dump])) or any(flow_of(dump, dump.ops[final.index]).consumers)


def _has_seen_nan(dump: Dump, ops: Sequence[OpResult], search: nonfinite.Search) -> bool:
    if any(r.comparison.actual_nan for op, _ in counted(ops) for r in op.results):
        return True
    ends = (op for part in dump.parts() for op in part.ops[-_LAST_OPERATORS:])
    return any(sighting.has_nan for sighting in search.sightings(ends))


def _is_seen_finite(op: OpResult) -> bool:
    comparisons = [result.comparison for result in op.results]
    return bool(comparisons) and all(c.actual_nan == c.actual_inf == 0 for c in comparisons)


def _seen_finite(dump: Dump, ops: Sequence[OpResult]) -> Iterator[Tensor]:
    """The outputs in which a comparison counted no NaN and no infinity."""
    for op in ops:
        if op.index is not None and op.against in (Against.REFERENCE, Against.DUMP):
            found = {r.label: r.comparison for r in op.results}
            finite = [label for label, c in found.items() if c.actual_nan == c.actual_inf == 0]
            yield from (t for t in dump.ops[op.index].outputs if t.label in finite)


def filters(dumps: Sequence[Dump]) -> Iterator[str]:
    """How the captures were told to keep only part of their runs."""
    for dump in dumps:
        for part in dump.parts():
            options = part.metadata.get("capture")
            if not isinstance(options, dict):
                continue
            kept = [f"{name} {options[name]}" for name in _FILTERS if options.get(name)]
            kept += filter(None, [_PARTIAL_MODES.get(str(options.get("mode")))])
            if kept:
                yield f"{dump.path} holds only {' and '.join(kept)}"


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
