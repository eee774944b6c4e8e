"""`adump diff`."""

import sys
from pathlib import Path
from typing import Any

import click

from adump.cli import judging, options


@click.command()
@click.argument("actual", type=options.PATH)
@click.argument("expected", type=options.PATH, required=False)
@judging.diff_options
@click.option("--metrics", is_flag=True, help="Add the slower metrics to --json and --csv.")
@click.option("--all", "everything", is_flag=True, help="List every operator.")
@click.option("--html", type=options.PATH, help="Also write the interactive report, as one file.")
@options.overwrite_option
@options.json_option
@options.csv_option
@options.source_options
def diff(
    actual: Path,
    expected: Path | None,
    references: tuple[str, ...],
    everything: bool,
    html: Path | None,
    overwrite: bool,
    as_json: bool,
    as_csv: bool,
    opener: options.Opener,
    **settings: Any,
) -> None:
    """Check each operator of ACTUAL against its reference, or against the dump EXPECTED."""
    from adump.analysis.compare import fast
    from adump.report import diff_view, formats
    from adump.report.text import safe

    options.one_format(as_json, as_csv)
    paths = [actual] if expected is None else [actual, expected]
    if html:
        options.check_report(html, overwrite, opener, paths, settings["rules"])
    result = judging.judge(paths, opener, references=options.references(references), **settings)
    if as_json:
        options.echo_pieces(formats.json_pieces(diff_view.diff_data(result)))
    elif as_csv:
        options.echo(formats.csv_lines((op.row() for op in result.ops), diff_view.columns(result)))
        missed = (f"not recorded: {what}" for what in result.unrecorded)
        for remark in (*result.problems, *missed, *result.notes):
            click.echo(f"adump: warning: {safe(remark)}", err=True)
    else:
        options.echo(diff_view.diff_lines(result, everything))
    if html:
        from adump.report.html import write_report

        write_report(result, html, overwrite)
        click.echo(f"wrote {safe(html)}", err=True)
    if hint := fast.hint():
        click.echo(f"adump: hint: {hint}", err=True)
    if result.exit_code == 2:
        click.echo(f"adump: error: {safe(diff_view.why_not_judged(result))}", err=True)
    sys.exit(result.exit_code)
