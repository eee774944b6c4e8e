"""`adump ls`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import options

if TYPE_CHECKING:
    from adump.model.dump import Dump
    from adump.model.operator import Operator


@click.command()
@click.argument("dump", type=options.PATH)
@options.type_option
@options.name_option
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(["ok", "failed", "unfinished"], case_sensitive=False),
    help="Only this status.",
)
@click.option("--step", help="Only these steps, such as '0|5|10-20'.")
@click.option("--train-step", help="Only these training steps, as capture found them.")
@click.option("--token", help="Only the work on these generated tokens.")
@click.option("--rank", help="Only these ranks.")
@click.option("--nonfinite", is_flag=True, help="Find where NaN or infinity first appears.")
@options.json_option
@options.csv_option
@options.source_options
def ls(
    dump: Path, nonfinite: bool, as_json: bool, as_csv: bool, opener: options.Opener, **filters: Any
) -> None:
    """List a dump's operators."""
    from adump.analysis.nonfinite import Search, firsts
    from adump.report import formats, listing

    options.one_format(as_json, as_csv)
    with opener(dump) as opened:
        ops = _filtered(opened, **filters)
        extra: dict[str, Any] = {}
        if nonfinite:
            search = Search()
            sightings = list(search.sightings(ops))
            earliest = firsts(opened, sightings)
            rows = [listing.sighting_row(sighting) for sighting in sightings]
            lines = listing.nonfinite_lines(opened, sightings, earliest, search.unseen)
            first = listing.sighting_row(earliest[0]) if earliest else None
            extra = {"first_nonfinite": first, "unsearched_tensors": search.unseen}
        else:
            rows = [listing.op_row(op) for op in ops]
            lines = listing.listing_lines(opened, rows)
        if as_json:
            names = ("format", "incomplete", "problems", "metadata")
            about = {name: getattr(opened, name) for name in names}
            ranks = listing.rank_rows(opened)
            about |= {"ranks": ranks, "steps": listing.step_rows(opened.steps)}
            click.echo(formats.to_json({"ops": rows, **extra, **about}))
        elif as_csv:
            options.echo(formats.to_csv(rows, listing.COLUMNS).splitlines())
        else:
            options.echo(lines)


def _filtered(
    dump: "Dump",
    types: tuple[str, ...],
    names: tuple[str, ...],
    statuses: tuple[str, ...],
    step: str | None,
    train_step: str | None,
    token: str | None,
    rank: str | None,
) -> "Iterable[Operator]":
    from adump.model.selection import Numbers, Patterns

    wanted: dict[str, Any] = {
        "type": types and Patterns("--type", types),
        "name": names and Patterns("--name", names),
        "status": statuses,
        "step": step and Numbers("--step", step),
        "train_step": train_step and Numbers("--train-step", train_step),
        "token": token and Numbers("--token", token),
        "rank": rank and Numbers("--rank", rank),
    }
    tests = [(field, allowed) for field, allowed in wanted.items() if allowed]
    own_rank = dump.metadata.get("rank")

    def value(op: "Operator", field: str) -> Any:
        return own_rank if field == "rank" and op.rank is None else getattr(op, field)

    return (op for op in dump.ops if all(value(op, field) in allowed for field, allowed in tests))
