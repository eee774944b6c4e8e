"""`adump.diff`: pair the operators, gather facts, decide the verdicts and diagnose the faults."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from adump.analysis import coverage
from adump.analysis.compare.tolerance import Override
from adump.analysis.diagnosing import diagnose_faults
from adump.analysis.pair.operators import WARM_UP, Pair
from adump.analysis.regions.comparing import Findings
from adump.analysis.results import DiffResult
from adump.analysis.rules_file import RulesFile, read_rules_file
from adump.analysis.schedule import tasks
from adump.analysis.schedule.parts import rank_parts
from adump.analysis.schedule.replicas import replica_pairs
from adump.analysis.schedule.tasks import BY_REFERENCE, Job, RankPairs, TaskRunner
from adump.analysis.verdict import repeats
from adump.analysis.verdict.deciding import decide_all
from adump.analysis.verdict.facts import Facts
from adump.analysis.verdict.gather import FactFinder
from adump.analysis.verdict.results import OpResult
from adump.kernels.catalogue import aliases
from adump.kernels.registry import GivenReference, References
from adump.model.dump import Dump
from adump.model.errors import AdumpError, suggestion
from adump.model.records import Status
from adump.readers import open_dump
from adump.readers.arrays import exported

DumpOrPath = str | os.PathLike[str] | Dump

_TASK_OPS = 1000
_TASK_BYTES = 128 << 20
# Where the programs are the same, only their results are wanted, and those are near the end.
_LAST_OPERATORS = 5000


def diff(
    actual: DumpOrPath,
    expected: DumpOrPath | None = None,
    *,
    references: Mapping[str, GivenReference] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    rules: str | os.PathLike[str] | None = None,
    strict: bool = False,
    across_ranks: bool = False,
    metrics: bool = False,
    executor: Executor | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> DiffResult:
    """Judge each operator of `actual`: against its reference, against the dump `expected`, or
    with `across_ranks` against the other ranks.

    `references` maps operator types to functions, to "module:function", or to the names of
    built-in operators. `rules` is a TOML file.
    `executor` spreads the work, and `progress` is called with the operators done and their total.
    """
    override = Override(rtol, atol)
    if across_ranks and expected is not None:
        raise AdumpError("a diff across ranks takes one run; leave out the expected dump")
    if exact := across_ranks and not override:  # replicas that agree at all agree bit for bit
        override = Override(0, 0)
    parsed = RulesFile() if rules is None else read_rules_file(Path(rules))
    finder = FactFinder(References(references), parsed, override, metrics, expected is not None)
    with contextlib.ExitStack() as stack:
        dumps = [
            source if isinstance(source, Dump) else stack.enter_context(open_dump(source))
            for source in (actual, expected)
            if source is not None
        ]
        dumps = exported.with_operators(dumps)
        _check_pairs(parsed, dumps)
        ours = rank_parts(dumps[0])
        theirs = rank_parts(dumps[1]) if expected is not None else ours if across_ranks else []
        if across_ranks and len({part.rank for part in ours}) < 2:
            raise AdumpError(f"{dumps[0].path} has one rank; give a folder with a dump per rank")
        job = Job(finder, ours, theirs)
        # Another process could not open a dump that exists only in this one's memory.
        runner = TaskRunner(finder, executor if all(dump.options for dump in dumps) else None)
        problems = [problem for dump in dumps for problem in _problems(dump)]
        paired = (
            replica_pairs(runner, ours, exact)
            if across_ranks
            else _pair_ranks(runner, job, problems)
        )
        notes = list(_warm_ups(paired))
        logic: list[Findings | None] = [None] * len(paired)
        if expected is not None:
            logic = runner.map(tasks.regions_task, paired)
        ranks = _gather(runner, paired, logic, progress)
        ops, gathered = decide_all(ranks), [facts for rank in ranks for facts in rank]
        findings = [] if expected is None else _with_results(runner, paired, logic, gathered)
        notes += dict.fromkeys(note for found in findings for note in found.notes)
        notes += repeats.notes(gathered)
        judged = sum(op.index is not None for op in ops)
        result = DiffResult(
            dumps[0].path,
            dumps[1].path if expected is not None else None,
            ops,
            strict,
            ignored=0 if across_ranks else len(dumps[0].ops) - judged,
            problems=list(dict.fromkeys([*problems, *filter(None, map(_problem, gathered))])),
            errors=list(dict.fromkeys(facts.error for facts in gathered if facts.error)),
            notes=[*notes, *coverage.notes(ops), *coverage.unused_patterns(parsed, dumps)],
            job=job,
            left_out=[str(dump.path / name) for dump in dumps for name in dump.left_out],
            first_nonfinite=coverage.first_nonfinite(dumps[0], ops),
            unrecorded=list(dict.fromkeys(coverage.unrecorded(dumps))),
            outputs=[output for found in findings for output in found.outputs],
            first_token=next((found.token for found in findings if found.token), None),
            first_divergence=next((f.divergence for f in findings if f.divergence), None),
            actual_options=dumps[0].options,
            expected_options=dumps[-1].options,
        )
        diagnose_faults(runner, job, result.faults)
    result.errors = [*result.errors, *_unused_references(references or {}, ops)]
    return result


def _problems(dump: Dump) -> Iterator[str]:
    if dump.incomplete or dump.stopped:
        yield f"{dump.path} is incomplete: {dump.incomplete or 'its capture stopped'}"
    yield from (f"{dump.path} is damaged: {problem}" for problem in dump.problems)


def _problem(facts: Facts) -> str:
    if facts.status is Status.OK and facts.partner_status is not Status.OK and not facts.damage:
        return f"op {facts.subject.expected_index} of the expected dump is {facts.partner_status}"
    return facts.damage


def _check_pairs(rules: RulesFile, dumps: Sequence[Dump]) -> None:
    if rules.pairs and len(dumps) == 2:
        for dump, wanted in zip(dumps, (rules.pairs, rules.pairs.values()), strict=True):
            names = {op.name for op in dump.ops}
            for name in set(wanted) - names:
                raise AdumpError(
                    f"{rules.path} pairs {name!r}, which is not in {dump.path}."
                    f"{suggestion(name, list(names)[:10_000])}"
                )


def _pair_ranks(runner: TaskRunner, job: Job, problems: list[str]) -> list[RankPairs]:
    if not job.expected:
        return [
            (part, None, [Pair(index, None, BY_REFERENCE) for index in part.indices])
            for part in job.actual
        ]
    ours, theirs = (
        {(part.rank or 0, part.process): part for part in side}
        for side in (job.actual, job.expected)
    )
    ranks, expected_ranks = ({rank for rank, _ in side} for side in (ours, theirs))
    if len(expected_ranks) == 1 and (len(ranks) == 1 or job.expected[0].rank is None):
        theirs = {(rank, part.process): part for rank in ranks for part in job.expected}
    sides = [(ours.get(key), theirs.get(key)) for key in sorted(ours | theirs)]
    for rank, process in sorted(ours.keys() ^ theirs.keys()):
        what = f"child process {process} of rank {rank}" if process else f"rank {rank}"
        lacking = "expected" if (rank, process) in ours else "actual"
        problems.append(f"{what} is missing from the {lacking} run")
    return [
        (*side, pairs)
        for side, pairs in zip(sides, runner.map(tasks.pair_task, sides), strict=True)
    ]


def _warm_ups(paired: Sequence[RankPairs]) -> Iterator[str]:
    lone = [pair for *_, pairs in paired for pair in pairs if pair.how == WARM_UP]
    ours = sum(pair.actual is not None for pair in lone)
    aligned = "steps were aligned by their inputs"
    if ours:
        yield f"{aligned}; {ours:,} operators of a warm-up were judged by their references alone"
    if theirs := len(lone) - ours:
        yield f"{aligned}; {theirs:,} operators of the expected run's warm-up were left out"


def _with_results(
    runner: TaskRunner,
    paired: Sequence[RankPairs],
    logic: Sequence[Findings | None],
    gathered: Sequence[Facts],
) -> list[Findings]:
    """Add the final results of the ranks that were not compared as programs."""
    compared = {
        facts.subject.index: facts.partner.results[0].comparison
        for facts in gathered
        if len(facts.partner.results) == 1
    }
    calls = []
    for (ours, theirs, pairs), found in zip(paired, logic, strict=True):
        if ours and theirs and found is None:
            last = pairs[-_LAST_OPERATORS:]
            indices = (pair.actual for pair in last if pair.actual is not None)
            known = {
                at: compared[at + ours.offset] for at in indices if at + ours.offset in compared
            }
            calls.append((replace(ours, indices=()), replace(theirs, indices=()), last, known))
    return [*filter(None, logic), *runner.map(tasks.outputs_task, calls)]


def _gather(
    runner: TaskRunner,
    paired: Sequence[RankPairs],
    logic: Sequence[Findings | None],
    progress: Callable[[int, int], object] | None,
) -> list[list[Facts]]:
    """Each rank's facts, in the order of its operators."""
    calls = []
    for (ours, theirs, first_pairs), findings in zip(paired, logic, strict=True):
        pairs = findings.pairs if findings else first_pairs
        standings = findings.standings if findings else [None] * len(pairs)
        home = ours or theirs
        assert home is not None
        stored = home.source.path.stat().st_size if runner.executor else 0
        count = max(len(pairs) / _TASK_OPS, stored / _TASK_BYTES, 1)
        if progress and runner.executor is None:
            count = max(count, 100 / len(paired))
        size = max(math.ceil(len(pairs) / count), 1)
        ours, theirs = (part and replace(part, indices=()) for part in (ours, theirs))
        calls += [
            (ours, theirs, pairs[at : at + size], standings[at : at + size])
            for at in range(0, len(pairs), size)
        ]
    total, done = sum(len(call[-1]) for call in calls), 0

    def advance(position: int) -> None:
        nonlocal done
        done += len(calls[position][-1])
        if progress:
            progress(done, total)

    ranks: dict[tuple[int | None, int], list[Facts]] = {}
    gathered = runner.map(tasks.gather_task, calls, advance)
    for (ours, theirs, *_), found in zip(calls, gathered, strict=True):
        process = max(part.process for part in (ours, theirs) if part)
        for facts in found:
            ranks.setdefault((facts.subject.rank, process), []).append(facts)
    if len(paired) > len(ranks):  # against several ranks, one rank's operators come in pieces
        for rank in ranks.values():
            rank.sort(key=lambda facts: facts.subject.position)
    return list(ranks.values())


def _unused_references(references: Mapping[str, object], ops: Sequence[OpResult]) -> Iterator[str]:
    types = {op.type for op in ops}
    for op_type in references:
        if types.isdisjoint(aliases(op_type)):
            near = suggestion(op_type, types)
            yield f"a reference is given for {op_type!r}, but no operator has that type.{near}"
