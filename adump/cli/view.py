"""`adump view`."""

import contextlib
from pathlib import Path
from typing import Any

import click

from adump.cli import judging, options


@click.command()
@click.argument("actual", type=options.PATH)
@click.argument("expected", type=options.PATH, required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@judging.diff_options
@options.source_options
def view(
    actual: Path,
    expected: Path | None,
    port: int,
    references: tuple[str, ...],
    opener: options.Opener,
    **settings: Any,
) -> None:
    """Diff ACTUAL, and serve the report on this machine with every element at hand.

    From another machine, forward the port with `ssh -L PORT:127.0.0.1:PORT`.
    """
    from adump.analysis.precision.results import Precision
    from adump.report import diff_view
    from adump.report.page import server

    functions = options.references(references)

    def study(max_error: float, narrow: str | None) -> Precision:
        from adump.analysis.precision.study import study

        with contextlib.ExitStack() as stack:
            dumps = [stack.enter_context(opener(path)) for path in (actual, expected) if path]
            return study(*dumps, max_error=max_error, narrow=narrow, references=functions)

    with server.listening(port) as listener:
        result = judging.judge((actual, expected), opener, references=functions, **settings)
        options.echo(diff_view.diff_lines(result))
        with server.serving(result, listener, study) as (running, address):
            click.echo(f"\nOpen {address}\nCtrl-C stops the server.")
            running.serve_forever()
