"""Diagnosing all the faults of a diff, and grouping those that share a cause."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from adump.analysis.diagnose.diagnosis import MOST_SEARCHES
from adump.analysis.schedule import tasks
from adump.analysis.schedule.tasks import Job, TaskRunner
from adump.analysis.verdict.results import Against, OpResult

_FEWEST_SEARCHES = 3  # that each type of operator gets, however many types are at fault
_TASK_FAULTS = 500


def diagnose_faults(runner: TaskRunner, job: Job, faults: Sequence[OpResult]) -> None:
    """Give each fault its diagnosis. Those of one type share a task, and so what it has learnt."""
    faults = [op for op in faults if op.results]
    # Those of regions were diagnosed while their evaluated values were at hand.
    batches = list(_batches([op for op in faults if op.against is not Against.REGION]))
    searches = max(MOST_SEARCHES // max(len(batches), 1), _FEWEST_SEARCHES)
    calls = [([(*job.parts_of(op), op) for op in batch], searches) for batch in batches]
    for batch, found in zip(batches, runner.map(tasks.diagnose_task, calls), strict=True):
        for op, results in zip(batch, found, strict=True):
            op.results = results
    _group(faults)


def _batches(faults: Sequence[OpResult]) -> Iterator[list[OpResult]]:
    by_type: dict[str, list[OpResult]] = {}
    for op in faults:
        by_type.setdefault(op.type, []).append(op)
    for ops in by_type.values():
        yield from (ops[at : at + _TASK_FAULTS] for at in range(0, len(ops), _TASK_FAULTS))


def _group(faults: Sequence[OpResult]) -> None:
    first: dict[tuple[str, str], OpResult] = {}
    for op in faults:
        found = op.diagnosis
        if (
            found
            and found.kind
            and op.index is not None
            and (leader := first.setdefault((op.type, found.text), op)) is not op
        ):
            like = replace(found, like=leader.index)
            op.results = tuple(
                replace(result, diagnosis=like) if result.diagnosis is found else result
                for result in op.results
            )
