"""`adump replay`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import options
from adump.report import text

if TYPE_CHECKING:
    from adump.runtime.replaying import Replayed

_FORM = "TYPE=FILE.py:FUNCTION"
_MOST_ROWS = 40
_MOST_DETAILED = 5  # failures, suggested kernels and notes


@click.command()
@click.argument("dump", type=options.PATH)
@options.output_option("The dump to write.")
@options.op_option
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar=_FORM,
    help="The kernel for a type, also as TYPE=module:function; repeatable.",
)
@click.option(
    "--use-reference",
    multiple=True,
    metavar="OP",
    help="Run OP's reference instead of its kernel; repeatable.",
)
@click.option(
    "--reference", "references", multiple=True, metavar=_FORM, help="A reference, as for diff."
)
@click.option(
    "--timeout", type=int, metavar="MS", help="Limit per kernel; -1 for none (default: recorded)."
)
@click.option("--poison", is_flag=True, help="Fill outputs first, to show what is never written.")
@click.option("--guard", is_flag=True, help="Catch stray writes and reads, races and crashes.")
@click.option(
    "--repeat", type=click.IntRange(1), help="Runs of each kernel under --guard (default: 4)."
)
@options.overwrite_option
@options.json_option
@options.source_options
def replay(
    dump: Path,
    output: Path,
    kernels: tuple[str, ...],
    references: tuple[str, ...],
    as_json: bool,
    opener: options.Opener,
    **settings: Any,
) -> None:
    """Run the recorded operators again, with fixed kernels or references.

    New outputs flow on to their recorded consumers. An operator with no kernel keeps its recorded
    outputs. OP may also be a type, or a pattern such as 'layer*'.
    """
    from adump.kernels.registry import References
    from adump.report import formats
    from adump.runtime import replaying

    chosen = options.functions("--kernel", kernels)
    with opener(dump) as source, redirect_stdout(sys.stderr):  # a kernel may print
        given = options.references(references)
        report = replaying.replay(source, output, kernels=chosen, references=given, **settings)
    if as_json:
        click.echo(formats.to_json({"output": str(output), "ops": report}))
    else:
        judging = References(given).words(dict.fromkeys(entry.type for entry in report)) or []
        diffs = [text.command("diff", output, *judging)]
        if not settings["ops"]:
            opening = text.source_words(source.options)
            diffs.append(text.command("diff", output, dump, *judging, *opening))
        options.echo(_lines(report, output, diffs))
    if any(entry.outcome is replaying.Outcome.FAILED for entry in report):
        sys.exit(1)


def _lines(report: Sequence["Replayed"], output: Path, diffs: Sequence[str]) -> Iterator[str]:
    from adump.runtime.replaying import NO_KERNEL, Outcome

    counts = Counter(entry.outcome for entry in report)
    kept = counts.pop(Outcome.NOT_REPLAYED, 0)
    ran = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in Outcome if counts[outcome])
    summary = f"{counts.total():,} replayed{f' ({ran})' if ran else ''}, {kept:,} not replayed"
    yield from text.paragraph(f"wrote {output}: {summary}")
    yield ""
    yield from _table(report)
    for entry in [entry for entry in report if entry.outcome is Outcome.FAILED][:_MOST_DETAILED]:
        yield from ("", f"FAILED  op {entry.index}  {text.clip(text.safe(entry.name), 70)}")
        yield from text.field("error", text.clip(entry.error, 800))
    if stale := [entry for entry in report if entry.stale and entry.detail == NO_KERNEL]:
        yield from ("", f"STALE  op {_indices([entry.index for entry in stale])}")
        yield from text.field("why", "the change stops here: new inputs arrived, but no kernel ran")
        for op_type in list(dict.fromkeys(entry.type for entry in stale))[:_MOST_DETAILED]:
            yield from text.field("add", f"--kernel {op_type}=file.py:function", wrap=False)
    yield ""
    for entry in [entry for entry in report if entry.notes][:_MOST_DETAILED]:
        yield from text.field("note", f"op {entry.index}: {'; '.join(entry.notes)}")
    if ran:
        for label, diff in zip(("next", "or"), diffs, strict=False):
            yield from text.field(label, diff, wrap=False)
    else:
        yield from text.field("next", f"nothing ran; give --kernel {_FORM} or --use-reference OP")


def _table(report: Sequence["Replayed"]) -> Iterator[str]:
    """A row for each name and outcome, since a stream runs the same nodes many times."""
    from adump.runtime.replaying import Outcome

    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for entry in report:
        groups[entry.name, entry.type, entry.outcome, entry.detail].append(entry.index)
    weight: dict[str, int] = {Outcome.FAILED: 0, Outcome.CHANGED: 1, Outcome.NOT_REPLAYED: 2}
    shown = set(sorted(groups, key=lambda key: weight.get(key[2], 3))[:_MOST_ROWS])
    rows = [(_indices(indices), *key) for key, indices in groups.items() if key in shown]
    yield from text.table(
        ("op", "name", "type", "outcome", "with, or why not"), rows, (18, 22, 18, 12)
    )
    if len(groups) > _MOST_ROWS:
        yield f"and {len(report) - sum(len(groups[key]) for key in shown):,} more; --json lists all"


def _indices(indices: Sequence[int]) -> str:
    if len(indices) > 4:
        return f"{indices[0]}, {indices[1]} +{len(indices) - 2:,}"
    return ", ".join(map(str, indices))
