"""`adump export`."""

from pathlib import Path

import click

from adump.cli import options
from adump.model.errors import AdumpError


@click.command()
@click.argument("dump", type=options.PATH)
@options.output_option("A .npz, .safetensors, .h5, .npy or .bin file, or a folder.")
@options.op_option
@click.option("--tensor", help="Only this tensor: input0, output1, workspace0 or its name.")
@click.option(
    "--format",
    "chosen",
    type=click.Choice(["npy", "bin", "npz", "safetensors", "h5"], case_sensitive=False),
    help="The format to write (default: from the output's suffix, or npy for a folder).",
)
@options.overwrite_option
@options.source_options
def export(
    dump: Path,
    output: Path,
    ops: tuple[str, ...],
    tensor: str | None,
    chosen: str | None,
    overwrite: bool,
    opener: options.Opener,
) -> None:
    """Write tensors as files for other tools."""
    from adump.report import export as exporting
    from adump.report import text
    from adump.report.operator_view import find_tensor

    kind = exporting.format_for(output, chosen)
    with opener(dump) as opened:
        indices = options.chosen_indices(opened, ops)
        found = exporting.entries(
            opened.ops if indices is None else (opened.ops[index] for index in indices),
            lambda op: [find_tensor(op, tensor)] if tensor else (*op.tensors, *op.changed_inputs),
        )
        if not found:
            raise AdumpError(f"{dump} has no tensor data to export; capture it in full mode")
        exporting.export(found, output, kind, overwrite, opened.files())
    lines = text.paragraph(f"wrote {output}: {text.plural(len(found), 'tensor')}")
    changes = {t.dtype_name: exporting.exported_dtype(t, kind).name for _, t in found.values()}
    for old, new in changes.items():
        if old not in (new, "bytes") and not old.endswith(("80", "160")):
            lines += text.field("note", f"{old} is written as {new}, which holds it exactly")
    options.echo(lines)
