"""`adump.diff`: plan the tasks, run them, and assign blame."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

from adump.analysis.compare.comparison import LOOSER, ONLY_STATISTICS, TOO_LOOSE
from adump.analysis.compare.tolerance import Override
from adump.analysis.pair.operators import Pair
from adump.analysis.results import DiffResult, OpResult, Verdict
from adump.analysis.rules_file import RulesFile, read_rules_file
from adump.analysis.schedule.replicas import NO_MAJORITY, RankPairs, replica_pairs
from adump.analysis.schedule.tasks import (
    BY_REFERENCE,
    Job,
    RankPart,
    TaskRunner,
    Worker,
    diagnose_task,
    judge_task,
    pair_task,
    rank_parts,
)
from adump.analysis.verdict import blame
from adump.analysis.verdict.differences import Evidence
from adump.analysis.verdict.gather import CHANGED_INPUT, Judge
from adump.kernels.registry import References
from adump.model.dump import Dump
from adump.model.errors import AdumpError, suggestion
from adump.readers import open_dump

DumpOrPath = str | os.PathLike[str] | Dump

MOST_DIAGNOSED = 50
_TASK_OPS = 1000
_TASK_BYTES = 128 << 20


def diff(
    actual: DumpOrPath,
    expected: DumpOrPath | None = None,
    *,
    references: Mapping[str, Callable[..., Any] | str] | None = None,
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

    `references` maps operator types to functions, or to "module:function". `rules` is a TOML file.
    `executor` spreads the work, and `progress` is called with the operators done and their total.
    """
    override = Override(rtol, atol)
    if across_ranks and expected is not None:
        raise AdumpError("a diff across ranks takes one run; leave out the expected dump")
    if exact := across_ranks and not override:  # replicas that agree at all agree bit for bit
        override = Override(0, 0)
    parsed = RulesFile() if rules is None else read_rules_file(Path(rules))
    judge = Judge(References(references), parsed, override, metrics)
    with contextlib.ExitStack() as stack:
        dumps = [
            source if isinstance(source, Dump) else stack.enter_context(open_dump(source))
            for source in (actual, expected)
            if source is not None
        ]
        _check_pairs(parsed, dumps)
        ours = rank_parts(dumps[0])
        theirs = rank_parts(dumps[1]) if expected is not None else ours if across_ranks else []
        if across_ranks and len(ours) < 2:
            raise AdumpError(f"{dumps[0].path} has one rank; give a folder with a dump per rank")
        job = Job(judge, ours, theirs)
        runner = TaskRunner(Worker(judge, job.key, [p for d in dumps for p in d.parts()]), executor)
        stack.callback(runner.worker.close)
        problems = [problem for dump in dumps for problem in _problems(dump)]
        paired = (
            replica_pairs(runner, ours, exact)
            if across_ranks
            else _pair_ranks(runner, job, problems)
        )
        evidence = _judge(runner, paired, progress)
        result = DiffResult(
            dumps[0].path,
            dumps[1].path if expected is not None else None,
            ops := [item.result for item in evidence],
            strict,
            ignored=0
            if across_ranks
            else len(dumps[0].ops) - sum(op.index is not None for op in ops),
            problems=list(dict.fromkeys(problems + [e.problem for e in evidence if e.problem])),
            errors=list(dict.fromkeys(item.error for item in evidence if item.error)),
            job=job,
        )
        blame.excuse_enclosing(ops)
        blame.excuse_unseen_inputs(ops)
        _diagnose(runner, job, result)
    result.errors = [*result.errors, *_unused_references(references or {}, ops)]
    result.notes = list(_notes(result, parsed))
    return result


def _problems(dump: Dump) -> Iterator[str]:
    if dump.incomplete:
        yield f"{dump.path} is incomplete: {dump.incomplete}"
    yield from (f"{dump.path} is damaged: {problem}" for problem in dump.problems)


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
    sides: list[tuple[RankPart | None, RankPart | None]]
    if len(job.expected) == 1 and (len(job.actual) == 1 or job.expected[0].rank is None):
        sides = [(part, job.expected[0]) for part in job.actual]
    else:
        ours, theirs = ({s.rank or 0: s for s in side} for side in (job.actual, job.expected))
        sides = [(ours.get(rank), theirs.get(rank)) for rank in sorted(ours | theirs)]
        for rank in sorted(ours.keys() ^ theirs.keys()):
            problems.append(
                f"rank {rank} is missing from the {'expected' if rank in ours else 'actual'} run"
            )
    return [(*side, pairs) for side, pairs in zip(sides, runner.map(pair_task, sides), strict=True)]


def _judge(
    runner: TaskRunner, paired: Sequence[RankPairs], progress: Callable[[int, int], object] | None
) -> list[Evidence]:
    calls: list[RankPairs] = []
    for ours, theirs, pairs in paired:
        home = ours or theirs
        assert home is not None
        count = max(len(pairs) / _TASK_OPS, home.path.stat().st_size / _TASK_BYTES, 1)
        if progress and runner.executor is None:
            count = max(count, 100 / len(paired))
        size = max(math.ceil(len(pairs) / count), 1)
        ours, theirs = (part and replace(part, indices=()) for part in (ours, theirs))
        calls += [(ours, theirs, pairs[at : at + size]) for at in range(0, len(pairs), size)]
    total, done = sum(len(call[-1]) for call in calls), 0

    def advance(position: int) -> None:
        nonlocal done
        done += len(calls[position][-1])
        if progress:
            progress(done, total)

    ranks: dict[int | None, list[Evidence]] = {}
    for found in runner.map(judge_task, calls, advance):
        for item in found:
            ranks.setdefault(item.result.rank, []).append(item)
    for evidence in ranks.values():
        if len(paired) > len(ranks):  # against several ranks, one rank's operators come in pieces
            evidence.sort(key=lambda item: item.result.position)
        blame.settle(evidence)
    return [item for evidence in ranks.values() for item in evidence]


def _diagnose(runner: TaskRunner, job: Job, result: DiffResult) -> None:
    faults = [op for op in result.faults if op.results][:MOST_DIAGNOSED]
    calls = [(*job.parts_of(op), op) for op in faults]
    for op, results in zip(faults, runner.map(diagnose_task, calls), strict=True):
        op.results = results


def _unused_references(references: Mapping[str, object], ops: Sequence[OpResult]) -> Iterator[str]:
    types = {op.type for op in ops}
    for op_type in references:
        if op_type not in types and f"{op_type}Operation" not in types:
            near = suggestion(op_type, types)
            yield f"a reference is given for {op_type!r}, but no operator has that type.{near}"


def _notes(result: DiffResult, rules: RulesFile) -> Iterator[str]:
    matches = [op for op in result.ops if op.verdict is Verdict.MATCH]
    told = Counter(
        note
        for op in matches
        for note in {*op.notes, *(note for r in op.results for note in r.comparison.notes)}
    )
    for note, count in sorted(told.items()):
        if any(
            words in note
            for words in (ONLY_STATISTICS, TOO_LOOSE, LOOSER, blame.DRIFT, CHANGED_INPUT)
        ):
            yield f"for {count:,} of the matches: {note}"
    if count := sum(any(r.comparison.actual_nan for r in op.results) for op in matches):
        yield f"{count:,} of the matches hold NaN where it is expected; see `adump ls --nonfinite`"
    wrong = Verdict.FAULT, Verdict.INHERITED
    if any(op.paired_by == NO_MAJORITY and op.verdict in wrong for op in result.ops):
        yield "where ranks make no majority, either side of a pair may be the odd one"
    names = {op.name for op in result.ops} if rules.tolerances else set()
    for patterns, _ in rules.tolerances:
        if not any(name in patterns for name in names):
            yield f"the tolerance for {str(patterns)!r} in {rules.path} fits no operator"
