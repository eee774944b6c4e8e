"""The options that say how to judge a run, and the diff that they ask for."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import options
from adump.report.progress import progress_bar

if TYPE_CHECKING:
    from adump.analysis.results import DiffResult

_TOLERANCE_OPTIONS = (
    click.option(
        "--reference",
        "references",
        multiple=True,
        metavar="TYPE=FILE.py:FUNCTION",
        help="A type's reference (or TYPE=module:function), or a module that registers some.",
    ),
    click.option("--rtol", type=float, help="A relative tolerance, replacing the automatic one."),
    click.option("--atol", type=float, help="An absolute tolerance, replacing the automatic one."),
    click.option(
        "--rules", type=options.PATH, help="A TOML file: pairs, tolerances, ignored names."
    ),
)
_RUN_OPTIONS = (
    click.option("--strict", is_flag=True, help="Fail if anything went unchecked or unrecorded."),
    click.option(
        "--across-ranks", is_flag=True, help="Find the rank that differs from the others."
    ),
    click.option(
        "--jobs", type=click.IntRange(1, 1024), help="Worker processes (default: automatic)."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
)


def tolerance_options(command: options.Command) -> options.Command:
    """Add the options that decide whether an element is wrong."""
    for option in reversed(_TOLERANCE_OPTIONS):
        command = option(command)
    return command


def diff_options(command: options.Command) -> options.Command:
    """Add all the options that `judge` takes."""
    for option in reversed(_RUN_OPTIONS):
        command = option(command)
    return tolerance_options(command)


def judge(
    paths: Sequence[Path | None],
    opener: options.Opener,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    **settings: Any,
) -> "DiffResult":
    """`paths` are the actual dump and the expected one, if any. `settings` are `adump.diff`'s."""
    from adump.analysis import diffing
    from adump.analysis.schedule import executors

    with contextlib.ExitStack() as stack:
        dumps = [stack.enter_context(opener(path)) for path in paths if path]
        workers = executors.on_cluster(scheduler) if scheduler else executors.local(jobs, dumps[0])
        executor = stack.enter_context(workers)
        progress = stack.enter_context(progress_bar("judging"))
        return diffing.diff(*dumps, executor=executor, progress=progress, **settings)
