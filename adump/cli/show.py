"""`adump show`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import judging, options

if TYPE_CHECKING:
    from adump.analysis.verdict.gather import FactFinder
    from adump.model.operator import Operator
    from adump.report.values.beside import Call


@click.command()
@click.argument("dump", type=options.PATH)
@click.argument("op")
@click.option("--tensor", help="Only this tensor: input0, output1, workspace0 or a name.")
@click.option("--slice", "part", help="The values to print or draw, such as '0,:,0:8'.")
@click.option("--plot", type=options.PATH, help="Draw a tensor, by default the first output.")
@click.option("--compare", is_flag=True, help="Print got beside what its reference expects.")
@click.option(
    "--expected",
    type=options.PATH,
    help="Print got beside expected, as a diff with this dump has them.",
)
@judging.tolerance_options
@options.overwrite_option
@options.json_option
@options.source_options
def show(
    dump: Path,
    op: str,
    tensor: str | None,
    part: str | None,
    plot: Path | None,
    compare: bool,
    expected: Path | None,
    overwrite: bool,
    as_json: bool,
    opener: options.Opener,
    **settings: Any,
) -> None:
    """Show one operator in full. OP is an index or a name."""
    from adump.report import formats, operator_view

    key = None if part is None else operator_view.parse_slice(part)
    compared: list[str] = []
    with opener(dump) as opened:
        operator = opened.op(op)
        only = None if tensor is None else operator_view.find_tensor(operator, tensor)
        if plot:
            from adump.report.tensor_plot import plot_tensor

            plot_tensor(opened, operator, only, key, plot, overwrite)
            click.echo(f"wrote {plot}", err=True)
        data = operator_view.operator_data(opened, operator, only, None if plot else key)
        if compare or expected or any(value not in (None, ()) for value in settings.values()):
            from adump.report.values import listing

            with _judged(operator, (dump, expected), opener, **settings) as (finder, call):
                chosen = only and operator_view.find_tensor(call.op, only.label)
                data["compared"] = listing.compared_data(finder, call, chosen, key)
            compared = [line for one in data["compared"] for line in listing.compared_lines(one)]
        if as_json:
            click.echo(formats.to_json(data))
        else:
            options.echo([*operator_view.operator_lines(opened, operator, data), *compared])


@contextlib.contextmanager
def _judged(
    op: "Operator",
    paths: tuple[Path, Path | None],
    opener: options.Opener,
    references: tuple[str, ...],
    rtol: float | None,
    atol: float | None,
    rules: Path | None,
) -> Iterator[tuple["FactFinder", "Call"]]:
    """A reference needs only the operator, but its partner takes a whole diff to find."""
    from adump.analysis.compare.tolerance import Override
    from adump.analysis.rules_file import RulesFile, read_rules_file
    from adump.analysis.verdict.gather import FactFinder
    from adump.kernels.registry import References
    from adump.model.errors import AdumpError
    from adump.report.page.runs import opened
    from adump.report.values.beside import Call

    functions = options.references(references)
    if paths[1] is None:
        parsed = read_rules_file(rules) if rules else RulesFile()
        yield FactFinder(References(functions), parsed, Override(rtol, atol)), Call(op)
        return
    result = judging.judge(paths, opener, references=functions, rtol=rtol, atol=atol, rules=rules)
    with opened(result) as runs:
        if op.index not in runs.rows:
            raise AdumpError(
                f"op {op.index} was not compared: {rules} ignores it; leave out --rules"
            )
        yield runs.job.finder, runs.call(runs.rows[op.index])
