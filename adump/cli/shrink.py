"""`adump shrink`."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from adump.cli import options
from adump.model.errors import AdumpError
from adump.report import text

if TYPE_CHECKING:
    from adump.checking.shrinking import Shrunk
    from adump.model.dump import Dump
    from adump.model.operator import Operator

_FORM = "TYPE=FILE.py:FUNCTION"


@click.command()
@click.argument("dump", type=options.PATH)
@options.output_option("The dump to write.")
@click.option("--op", "key", help="The operator's index or name (default: the first fault).")
@click.option("--kernel", "kernels", multiple=True, metavar=_FORM, help="The operator's kernel.")
@click.option(
    "--reference", "references", multiple=True, metavar=_FORM, help="A reference, as for diff."
)
@click.option("--rtol", type=float, help="A relative tolerance, as for diff.")
@click.option("--atol", type=float, help="An absolute tolerance, as for diff.")
@click.option(
    "--timeout", type=click.IntRange(1), default=60_000, metavar="MS", help="Limit for each call."
)
@options.overwrite_option
@options.json_option
@options.source_options
def shrink(
    dump: Path,
    output: Path,
    key: str | None,
    kernels: tuple[str, ...],
    references: tuple[str, ...],
    rtol: float | None,
    atol: float | None,
    timeout: int,
    overwrite: bool,
    as_json: bool,
    opener: options.Opener,
) -> None:
    """Write the smallest case in which an operator still fails.

    With its kernel, axes are cut and values simplified while the same fault remains. Without, the
    smallest part of the recorded tensors that shows the fault is cut out.
    """
    from adump.checking import shrinking
    from adump.checking.judging import Judge, as_dump
    from adump.kernels.expected import Unchecked
    from adump.kernels.registry import References
    from adump.report import formats
    from adump.runtime.choosing import chosen_kernels
    from adump.storage.copy import write_copy
    from adump.storage.outputs import check_output

    given = options.references(references)
    with opener(dump) as source, redirect_stdout(sys.stderr):  # a kernel may print
        known = References(given)
        ways = chosen_kernels(source, options.functions("--kernel", kernels))
        check_output(output, overwrite, source.files())
        op = _chosen(source, key, given)
        if ways and op.type not in ways:
            raise AdumpError(f"op {op.index} is of type {op.type}; give --kernel for that type")
        try:
            judge = Judge(known.find(op), rtol, atol)
            if ways and (kernel := ways[op.type].kernel):
                found = shrinking.with_kernel(op, kernel, judge, timeout / 1000)
            else:
                found = shrinking.without_kernel(op, judge)
        except Unchecked as why:
            raise AdumpError(f"op {op.index} of {dump} cannot be shrunk: {why}") from why
        write_copy(as_dump(found.op), output, overwrite=overwrite)
    if as_json:
        shapes = [tensor.shape for tensor in found.op.inputs]
        data = {"output": str(output), "op": op.index, "kind": found.kind, "shapes": shapes}
        click.echo(formats.to_json({**data, "calls": found.calls, "notes": found.notes}))
        return
    words = known.words([op.type]) or []
    for name, value in (("--rtol", rtol), ("--atol", atol)):
        words += [] if value is None else [name, str(value)]
    again = text.field("next", text.command("diff", output, *words), wrap=False)
    options.echo([*_lines(op, found, output), *again])


def _chosen(dump: "Dump", key: str | None, references: dict[str, str]) -> "Operator":
    from adump.analysis.diffing import diff

    if key is not None or len(dump.ops) == 1:
        return dump.op(key or 0)
    first = diff(dump, references=references).first_fault
    if first is None or first.index is None:
        raise AdumpError(f"a diff finds no fault in {dump.path}; choose an operator with --op")
    return dump.ops[first.index]


def _lines(op: "Operator", found: "Shrunk", output: Path) -> Iterator[str]:
    from adump.report.diff_view import op_fields

    calls = f", after {text.plural(found.calls, 'call')} of the kernel" if found.calls else ""
    size = f"{output.stat().st_size / 1e3:,.0f} kB"
    yield from text.paragraph(f"wrote {output}: op {op.index}, {op.type}, in {size}{calls}")
    for old, new in zip(op.inputs, found.op.inputs, strict=True):
        yield from text.field(old.label, f"{new.signature}, from {list(old.shape)}")
    for label, value in op_fields(found.verdict) if found.verdict else [(found.kind, found.text)]:
        yield from text.field(label, value)
    for note in found.notes:
        yield from text.field("note", note)
