"""`adump verify`."""

import sys
from pathlib import Path

import click

from adump.cli import options


@click.command()
@click.argument("dump", type=options.PATH)
@options.json_option
@options.source_options
def verify(dump: Path, as_json: bool, opener: options.Opener) -> None:
    """Check every checksum, and name what is damaged."""
    from adump.report import formats, text
    from adump.storage.verify import find_damage

    with opener(dump, salvage=True) as opened:
        damage = find_damage(opened)
    count = len(opened.ops)
    if as_json:
        found = {"passed": not damage, "damage": damage, "operators": count}
        click.echo(formats.to_json({**found, "incomplete": opened.incomplete}))
    else:
        sums = "every checksum holds" if "adump" in opened.format else "all of it can be read"
        what = text.plural(len(damage), "finding") if damage else sums
        word = "DAMAGED" if damage else "PASS"
        lines = text.paragraph(f"{word}  {dump}: {text.plural(count, 'operator')}, {what}")
        lines += [line for found in damage for line in text.field("damaged", found)]
        if opened.incomplete:
            lines += text.field("incomplete", opened.incomplete)
        if damage or (opened.incomplete and "adump" in opened.format and dump.is_file()):
            words = text.source_words(opened.options)  # which only `convert` takes
            copy = ("convert" if words else "recover", dump, "-o", text.free_name("recovered"))
            lines += text.field("next", text.command(*copy, *words), wrap=False)
        options.echo(lines)
    sys.exit(bool(damage))
