"""`adump convert` and `adump recover`: both copy operators into a new, closed dump."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from adump.cli import options
from adump.model.errors import AdumpError
from adump.report import text

if TYPE_CHECKING:
    from adump.model.dump import Dump


@click.command()
@click.argument("source", type=options.PATH)
@options.output_option("The dump to write.")
@options.op_option
@click.option("--compress", is_flag=True, help="Use HDF5's shuffle and gzip filters.")
@options.overwrite_option
@options.source_options
def convert(
    source: Path, output: Path, ops: tuple[str, ...], opener: options.Opener, **settings: Any
) -> None:
    """Copy a dump of any format, or some of its operators, into one adump file."""
    with opener(source) as dump:
        indices = options.chosen_indices(dump, ops)
        _copy(dump, output, indices and _with_families(dump, indices), **settings)


def _with_families(dump: "Dump", indices: list[int]) -> list[int]:
    """A compiled graph and its kernels can be judged only together, and so can fused nodes."""
    from adump.model.optimised import rewrites

    found = set(indices)
    for op in (dump.ops[index] for index in indices):
        if op.family:
            family = op.family()
            head = op.index if op.traits.with_children or op.parent is None else op.parent
            found.update(member.index - family[0].index + head for member in family)
        for _, rewrite in rewrites(op.workspaces):
            replaced = op.earlier(rewrite.replaced) if op.earlier else ()
            found.update(other.index for other in replaced)
    return sorted(found)


@click.command()
@click.argument("dump", type=options.PATH)
@options.output_option("The closed dump to write.")
@options.overwrite_option
@options.links_option
def recover(dump: Path, output: Path, overwrite: bool, follow_links: bool) -> None:
    """Copy what is readable of an interrupted or damaged dump into a new, valid file."""
    from adump.readers import open_dump

    with open_dump(dump, salvage=True, follow_links=follow_links) as opened:
        if opened.problems and not opened.ops:
            cause = opened.problems[-1]
            raise AdumpError(f"{dump} has no operator left to recover: {cause}; copy it again")
        _copy(opened, output, None, overwrite=overwrite)


def _copy(dump: "Dump", output: Path, indices: list[int] | None, **settings: Any) -> None:
    from adump.storage.copy import write_copy

    count, lost = write_copy(dump, output, indices, **settings)
    size = f"{output.stat().st_size / 1e6:,.2f} MB"
    lines = text.paragraph(f"wrote {output}: {text.plural(count, 'operator')}, {size}")
    options.echo([*lines, *text.first_fields("lost", lost, "`adump verify` names all")])
