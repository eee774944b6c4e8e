"""`adump.diff`: pair the operators, gather facts, decide the verdicts and diagnose the faults."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

from adump.analysis import coverage, masks
from adump.analysis.compare.tolerance import Override
from adump.analysis.diagnosing import diagnose_faults
from adump.analysis.gathering import Work, judge
from adump.analysis.pair.exports import place_exports
from adump.analysis.pair.pairs import WARM_UP, Pair
from adump.analysis.regions.comparing import Findings
from adump.analysis.results import DiffResult
from adump.analysis.rules_file import RulesFile, read_rules_file
from adump.analysis.schedule import tasks
from adump.analysis.schedule.parts import rank_parts
from adump.analysis.schedule.replicas import replica_pairs
from adump.analysis.schedule.tasks import BY_REFERENCE, Job, TaskRunner
from adump.analysis.verdict import repeats
from adump.analysis.verdict.facts import Facts
from adump.analysis.verdict.gather import FactFinder
from adump.analysis.verdict.results import OpResult, counted, judged
from adump.kernels.catalogue import aliases
from adump.kernels.registry import GivenReference, References
from adump.model.dump import Dump
from adump.model.errors import AdumpError, suggestion
from adump.model.records import Status
from adump.readers import open_dump
from adump.readers.arrays import exported

DumpOrPath = str | os.PathLike[str] | Dump

# Where the programs are the same, only their results are wanted, and those are near the end.
_LAST_OPERATORS = 5000
_LAST_EQUAL_OPERATORS = 200  # where all of those are equal, a few results say as much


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
        opened, dumps = dumps, exported.with_operators(dumps, place_exports)
        # An export only borrows the other side's operators, so it has no program to evaluate.
        two_programs = expected is not None and dumps == opened
        _check_pairs(parsed, dumps)
        ours = rank_parts(dumps[0])
        theirs = rank_parts(dumps[1]) if expected is not None else ours if across_ranks else []
        if across_ranks and len({part.rank for part in ours}) < 2:
            raise AdumpError(f"{dumps[0].path} has one rank; give a folder with a dump per rank")
        job = Job(finder, ours, theirs)
        # Another process could not open a dump that exists only in this one's memory.
        runner = TaskRunner(finder, executor if all(dump.options for dump in dumps) else None)
        problems = [problem for dump in dumps for problem in _problems(dump)]
        if across_ranks:
            works = [Work(*paired) for paired in replica_pairs(runner, ours, exact)]
        else:
            works = _pair_ranks(runner, job, problems)
        if two_programs:
            _compare_programs(runner, works)
        notes = list(_warm_ups(works))
        ops = judge(runner, works, progress)
        gathered = [facts for work in works for facts in work.facts]
        findings = _with_results(runner, works) if two_programs else []
        notes += dict.fromkeys(note for found in findings for note in found.notes)
        notes += repeats.notes(gathered)
        own = len(ops) - sum(op.index is None for op in judged(ops))
        outputs = [output for found in findings for output in found.outputs]
        nonfinite_results, first_nonfinite = coverage.find_nonfinite(dumps[0], ops, outputs)
        result = DiffResult(
            dumps[0].path,
            dumps[1].path if expected is not None else None,
            ops,
            strict,
            ignored=0 if across_ranks else len(dumps[0].ops) - own,
            problems=list(dict.fromkeys([*problems, *filter(None, map(_problem, gathered))])),
            errors=list(dict.fromkeys(facts.error for facts in gathered if facts.error)),
            notes=[*notes, *coverage.notes(ops), *coverage.unused_patterns(parsed, dumps)],
            job=job,
            left_out=[str(dump.path / name) for dump in dumps for name in dump.left_out],
            first_nonfinite=first_nonfinite,
            nonfinite_results=nonfinite_results,
            filters=list(dict.fromkeys(coverage.filters(dumps))),
            unrecorded=list(dict.fromkeys(coverage.unrecorded(dumps))),
            outputs=list(masks.outputs_without_masks(outputs, dumps, ops)),
            lone_results=[text for found in findings for text in found.lone],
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
            names = {op.name for op in dump.summaries()}
            for name in set(wanted) - names:
                raise AdumpError(
                    f"{rules.path} pairs {name!r}, which is not in {dump.path}."
                    f"{suggestion(name, list(names)[:10_000])}"
                )


def _pair_ranks(runner: TaskRunner, job: Job, problems: list[str]) -> list[Work]:
    if not job.expected:
        return [
            Work(part, None, [Pair(index, None, BY_REFERENCE) for index in part.indices])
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
    paired = runner.map_ranks(tasks.pair_task, sides)
    lacking_steps = [
        (part.rank, found.missing_steps)
        for (part, other), found in zip(sides, paired, strict=True)
        if part and other
    ]
    problems += coverage.missing_steps(lacking_steps)
    return [Work(*side, found.pairs, found) for side, found in zip(sides, paired, strict=True)]


def _compare_programs(runner: TaskRunner, works: Sequence[Work]) -> None:
    calls = [(work.ours, work.theirs, work.pairs, work.to_judge) for work in works]
    for work, found in zip(works, runner.map_ranks(tasks.regions_task, calls), strict=True):
        if found:
            work.logic, work.pairs, work.equal = found, found.pairs, None


def _warm_ups(works: Sequence[Work]) -> Iterator[str]:
    lone = [pair for work in works for pair in work.to_judge if pair.how == WARM_UP]
    ours = sum(pair.actual is not None for pair in lone)
    aligned = "the runs were aligned by their inputs"
    if ours:
        yield f"{aligned}; {ours:,} operators of a warm-up were judged by their references alone"
    if theirs := len(lone) - ours:
        yield f"{aligned}; {theirs:,} operators of the expected run's warm-up were left out"


def _with_results(runner: TaskRunner, works: Sequence[Work]) -> list[Findings]:
    """Add the final results of the ranks that were not compared as programs."""
    calls = []
    for work in works:
        if work.ours and work.theirs and work.logic is None:
            last = work.pairs[-_LAST_OPERATORS:]
            if len(work.pairs) > len(last) and set(last).isdisjoint(work.to_judge[-len(last) :]):
                last = last[-_LAST_EQUAL_OPERATORS:]
            known = {
                facts.subject.position: facts.partner.results[0].comparison
                for facts in work.facts[-len(last) :]
                if len(facts.partner.results) == 1
            }
            ours, theirs = (replace(part, indices=()) for part in (work.ours, work.theirs))
            calls.append((ours, theirs, last, known))
    logic = (work.logic for work in works if work.logic)
    return [*logic, *runner.map_ranks(tasks.outputs_task, calls)]


def _unused_references(references: Mapping[str, object], ops: Sequence[OpResult]) -> Iterator[str]:
    types = {op.type for op, _ in counted(ops)}
    for op_type in references:
        if types.isdisjoint(aliases(op_type)):
            near = suggestion(op_type, types)
            yield f"a reference is given for {op_type!r}, but no operator has that type.{near}"
