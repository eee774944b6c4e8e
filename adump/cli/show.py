"""`adump show`."""

from pathlib import Path

import click

from adump.cli import options


@click.command()
@click.argument("dump", type=options.PATH)
@click.argument("op")
@click.option("--tensor", help="Only this tensor: input0, output1, workspace0 or a name.")
@click.option("--slice", "part", help="The values to print or draw, such as '0,:,0:8'.")
@click.option("--plot", type=options.PATH, help="Draw a tensor, by default the first output.")
@options.overwrite_option
@options.json_option
@options.source_options
def show(
    dump: Path,
    op: str,
    tensor: str | None,
    part: str | None,
    plot: Path | None,
    overwrite: bool,
    as_json: bool,
    opener: options.Opener,
) -> None:
    """Show one operator in full. OP is an index or a name."""
    from adump.report import formats, operator_view

    key = None if part is None else operator_view.parse_slice(part)
    with opener(dump) as opened:
        operator = opened.op(op)
        only = None if tensor is None else operator_view.find_tensor(operator, tensor)
        if plot:
            from adump.report.tensor_plot import plot_tensor

            plot_tensor(opened, operator, only, key, plot, overwrite)
            click.echo(f"wrote {plot}", err=True)
        data = operator_view.operator_data(opened, operator, only, None if plot else key)
        if as_json:
            click.echo(formats.to_json(data))
        else:
            options.echo(operator_view.operator_lines(opened, operator, data))
