"""A diff as small tasks. A task names dumps and operators; its worker reads them itself."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from adump.analysis.compare.results import TensorResult
from adump.analysis.diagnose.diagnosis import History, diagnose
from adump.analysis.pair.columns import Columns
from adump.analysis.pair.operators import pair
from adump.analysis.pair.pairs import SET_ASIDE, WARM_UP, Pair
from adump.analysis.pair.steps import align_steps
from adump.analysis.regions.comparing import Findings, Known, Run, compare_programs, compare_results
from adump.analysis.regions.evidence import REGION
from adump.analysis.regions.sameness import are_one_program
from adump.analysis.schedule.equal import EqualPairs, find_equal
from adump.analysis.schedule.parts import RankPart
from adump.analysis.verdict.differences import lost_input
from adump.analysis.verdict.facts import Facts, Pairing, Standing, Subject
from adump.analysis.verdict.gather import FactFinder
from adump.analysis.verdict.results import Against, OpResult
from adump.model import threads
from adump.model.operator import Operator
from adump.model.records import Status

R = TypeVar("R")
RankPairs = tuple[RankPart | None, RankPart | None, Sequence[Pair]]

# A `Pair.how` for an operator that needs no partner, and for one whose rank has its own data.
BY_REFERENCE, PER_RANK = "reference", "per rank"
_UNPAIRED = {BY_REFERENCE: Pairing.ALONE, WARM_UP: Pairing.ALONE, PER_RANK: Pairing.OWN_DATA}


@dataclass(frozen=True)
class Job:
    """What is needed to read an operator's tensors again after the diff."""

    finder: FactFinder
    actual: Sequence[RankPart]
    expected: Sequence[RankPart]

    def parts_of(self, result: OpResult) -> tuple[RankPart, RankPart | None]:
        assert result.index is not None
        ours = next(part for part in self.actual if part.holds(result.index))
        at = result.expected_index
        theirs = (part for part in self.expected if at is not None and part.holds(at))
        return ours, next(theirs, None)


def columns_of(finder: FactFinder, parts: Sequence[RankPart | None]) -> list[Columns]:
    """The operators of each part that the rules do not ignore. Only the first's have tasks."""
    texts: dict[str, str] = {}
    found: list[Columns] = []
    for part in parts:
        ops = part.summaries() if part else ()
        if finder.rules.ignore:
            ops = (op for op in ops if not finder.rules.ignores(op.name))
        found.append(Columns(ops, texts, with_tasks=not found))
    return found


def pair_task(finder: FactFinder, ours: RankPart | None, theirs: RankPart | None) -> EqualPairs:
    runs = columns_of(finder, (ours, theirs))
    captured = [bool(part and "pid" in part.source.dump.metadata) for part in (ours, theirs)]
    steps = align_steps(runs, captured)
    pairs = pair(runs[0], runs[1], finder.rules.pairs, steps)
    found = find_equal(
        (ours, theirs), runs, pairs, lambda one: gather_task(finder, ours, theirs, [one], [None])[0]
    )
    return replace(found, missing_steps=steps.missing)


def regions_task(
    finder: FactFinder,
    ours: RankPart | None,
    theirs: RankPart | None,
    pairs: Sequence[Pair],
    unequal: Sequence[Pair],
) -> Findings | None:
    """None if the rules for pairs can judge the runs alone, or must."""
    compared = [pair for pair in unequal if pair.how not in SET_ASIDE]
    if not (ours and theirs) or are_one_program(ours.source.dump, theirs.source.dump, compared):
        return None
    return compare_programs(_runs(ours, theirs), list(pairs), finder)


def outputs_task(
    finder: FactFinder, ours: RankPart, theirs: RankPart, pairs: Sequence[Pair], known: Known
) -> Findings:
    return compare_results(_runs(ours, theirs), pairs, finder, known)


def _runs(*parts: RankPart) -> list[Run]:
    return [Run(part.source.dump, part.offset, part.rank) for part in parts]


def gather_task(
    finder: FactFinder,
    ours: RankPart | None,
    theirs: RankPart | None,
    pairs: Sequence[Pair],
    standings: Sequence[Standing | None],
) -> list[Facts]:
    found, home = [], ours or theirs
    assert home is not None
    for (index, other, how), standing in zip(pairs, standings, strict=True):
        partner = theirs.source.dump.ops[other] if theirs and other is not None else None
        op = partner if index is None else home.source.dump.ops[index]
        assert op is not None
        if finder.rules.ignores(op.name) or (index is None and how == WARM_UP):
            continue
        variables = {tensor.label: tensor.variable for tensor in op.tensors if tensor.variable}
        if standing and standing.variable:
            variables[REGION] = standing.variable
        subject = Subject(
            index=None if index is None else index + home.offset,
            type=op.type,
            name=op.name,
            expected_index=other + theirs.offset if theirs and other is not None else None,
            paired_by=how if partner and index is not None else "",
            step=op.step,
            rank=op.rank if home.rank is None else home.rank,
            position=op.index,
            parent=None if index is None or op.parent is None else op.parent + home.offset,
            module=standing.module if standing and standing.module is not None else op.module,
            task=op.task,
            call_site=op.call_site,
            exception=None if index is None else op.exception,
            variables=variables,
            device_infos=op.device_infos if index is not None and op.exception else (),
        )
        if index is None:
            found.append(Facts(subject, Pairing.ONLY_EXPECTED, op.traits, standing=standing))
            continue
        facts = Facts(
            subject,
            Pairing.PAIRED if partner else _UNPAIRED.get(how, Pairing.ONLY_ACTUAL),
            op.traits,
            status=op.status,
            partner_status=partner.status if partner else Status.OK,
            capture_stopped=home.source.dump.stopped,
            damage=_damage(op, partner),
            standing=standing,
        )
        found.append(finder.gather(facts, op, partner))
    return found


def _damage(op: Operator, partner: Operator | None) -> str:
    if found := op.damage or (partner and lost_input(op, partner)):
        return f"op {op.index}: {found}"
    if partner and (found := partner.damage or lost_input(partner, op)):
        return f"op {op.index} (expected): {found}"
    return ""


def diagnose_task(
    finder: FactFinder, faults: Sequence[tuple[RankPart, RankPart | None, OpResult]], searches: int
) -> list[tuple[TensorResult, ...]]:
    """The results of some faults of one type, diagnosed with at most so many full `searches`."""
    history = History(searches)
    return [_diagnosed(finder, *fault, history) for fault in faults]


def _diagnosed(
    finder: FactFinder, ours: RankPart, theirs: RankPart | None, result: OpResult, history: History
) -> tuple[TensorResult, ...]:
    assert result.index is not None
    assert result.against is not None
    op, partner = ours.source.dump.ops[result.index - ours.offset], None
    if theirs and result.expected_index is not None:
        partner = theirs.source.dump.ops[result.expected_index - theirs.offset]
    subject = op if result.against is Against.REFERENCE else None
    found: list[TensorResult] = []
    for both, tensor in zip(finder.pairs(op, partner, result.against), result.results, strict=True):
        if tensor.comparison.mismatched:
            # One slip often spoils several results, and one search of the call is enough.
            first = not any(earlier.diagnosis for earlier in found)
            diagnosis = diagnose(subject, both, tensor.comparison.worst, history, with_calls=first)
            tensor = replace(tensor, diagnosis=diagnosis)
        found.append(tensor)
    return tuple(found)


def _in_worker(task: Callable[..., R], *arguments: Any) -> R:
    with threads.alone():
        return task(*arguments)


@dataclass(frozen=True)
class TaskRunner:
    """Runs tasks here, or on an executor."""

    finder: FactFinder
    executor: Executor | None

    def map_ranks(self, task: Callable[..., R], calls: Sequence[tuple[Any, ...]]) -> list[R]:
        """As `map`, for a call per rank. A lone one runs here, where its dumps are open."""
        return (self if len(calls) > 1 else replace(self, executor=None)).map(task, calls)

    def map(
        self,
        task: Callable[..., R],
        calls: Sequence[tuple[Any, ...]],
        done: Callable[[int], object] = lambda position: None,
    ) -> list[R]:
        """The results in order. `done` is called with each call's position as it ends."""
        if self.executor is None:
            found = []
            for position, call in enumerate(calls):
                found.append(task(self.finder, *call))
                done(position)
            return found
        futures = [self.executor.submit(_in_worker, task, self.finder, *call) for call in calls]
        positions = {future: position for position, future in enumerate(futures)}
        try:
            for future in as_completed(futures):
                future.result()
                done(positions[future])
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()
