"""`adump ls`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import options

if TYPE_CHECKING:
    from adump.model.dump import Dump
    from adump.model.summary import Summary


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
    from msgspec.structs import asdict

    from adump.analysis.nonfinite import Search, firsts
    from adump.report import formats, listing

    options.one_format(as_json, as_csv)
    with opener(dump) as opened:
        ops = _filtered(opened, **filters)
        extra: dict[str, Any] = {}
        if nonfinite:
            search = Search()
            chosen = (opened.ops[op.index] for op in ops)
            sightings = list(search.sightings(chosen if any(filters.values()) else opened.ops))
            earliest = firsts(opened, sightings)
            rows: Iterable[dict[str, Any]] = map(listing.sighting_row, sightings)
            columns = [*listing.COLUMNS, *(listing.SIGHTING_COLUMNS if sightings else ())]
            lines = listing.nonfinite_lines(opened, sightings, earliest, search.unseen)
            first = listing.sighting_row(earliest[0]) if earliest else None
            extra = {"first_nonfinite": first, "unsearched_tensors": search.unseen}
        else:
            listed = list(listing.op_rows(ops))
            rows, columns = map(asdict, listed), list(listing.COLUMNS)
            lines = listing.listing_lines(opened, listed)
        if as_json:
            names = ("format", "incomplete", "problems", "metadata")
            about = {name: getattr(opened, name) for name in names}
            ranks = listing.rank_rows(opened)
            about |= {"ranks": ranks, "steps": listing.step_rows(opened.steps)}
            options.echo_pieces(formats.json_pieces({"ops": rows, **extra, **about}))
        elif as_csv:
            options.echo(formats.csv_lines(rows, columns))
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
) -> "Iterable[Summary]":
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

    def passes(op: "Summary") -> bool:
        for field, allowed in tests:
            value = getattr(op.like if field in ("type", "status") else op, field)
            if (own_rank if field == "rank" and value is None else value) not in allowed:
                return False
        return True

    return filter(passes, dump.summaries()) if tests else dump.summaries()
