"""`adump precision`."""

import contextlib
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from adump.cli import judging, options
from adump.report.progress import progress_bar


@click.command()
@click.argument("dump", type=options.PATH)
@click.argument("expected", type=options.PATH, required=False)
@click.option("--max-error", type=float, default=0.01, help="The results' error to allow (0.01).")
@click.option("--narrow", metavar="DTYPE", help="Simulate this type (float16, for a wide run).")
@click.option("--trials", type=int, help="Runs that measure effects (default: by the run's size).")
@click.option("--tensors", is_flag=True, help="Only the SQNR of each weight and activation.")
@click.option("--all", "everything", is_flag=True, help="List every module.")
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="TYPE=FILE.py:FUNCTION",
    help="A reference, as for diff.",
)
@click.option("--html", type=options.PATH, help="Also write the diff's report, with this ranking.")
@options.overwrite_option
@options.json_option
@options.csv_option
@options.source_options
def precision(
    dump: Path,
    expected: Path | None,
    everything: bool,
    references: tuple[str, ...],
    html: Path | None,
    overwrite: bool,
    as_json: bool,
    as_csv: bool,
    opener: options.Opener,
    **settings: Any,
) -> None:
    """Find where a run loses accuracy, and which modules to keep in float32.

    EXPECTED is the same model in float32, on the same inputs.
    """
    from adump.analysis.precision import results, study
    from adump.report import formats, precision_view
    from adump.report.text import safe

    options.one_format(as_json, as_csv)
    paths = [path for path in (dump, expected) if path]
    if html:
        options.check_report(html, overwrite, opener, paths)
    functions = options.references(references)
    with contextlib.ExitStack() as stack:
        dumps = [stack.enter_context(opener(path)) for path in paths]
        progress = stack.enter_context(progress_bar("simulating"))
        found = study.study(*dumps, references=functions, progress=progress, **settings)
    if as_json:
        click.echo(formats.to_json(found))
    elif as_csv:
        kind = results.TensorNoise if settings["tensors"] else results.ModulePrecision
        rows = [asdict(row) for row in (found.tensors if settings["tensors"] else found.modules)]
        options.echo(formats.csv_lines(rows, [column.name for column in fields(kind)]))
        for note in found.notes:
            click.echo(f"adump: warning: {safe(note)}", err=True)
    else:
        options.echo(precision_view.precision_lines(found, everything, settings["tensors"]))
    if html:
        from adump.report.html import write_report

        write_report(judging.judge(paths, opener, references=functions), html, overwrite, found)
        click.echo(f"wrote {safe(html)}", err=True)
