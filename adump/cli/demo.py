"""`adump demo`."""

from pathlib import Path

import click

from adump.cli import options


@click.command()
@click.argument("folder", metavar="[DIR]", type=options.PATH, default="adump-demo")
def demo(folder: Path) -> None:
    """Capture a correct and a faulty interpolation into DIR, then diff them."""
    from adump.analysis.diffing import diff
    from adump.kernels.interp import demo as story
    from adump.report import diff_view, text

    good, faulty = folder / "good.h5", folder / "faulty.h5"
    for path in (good, faulty):
        _check_ours(path)
    options.echo(text.paragraph(story.DESCRIPTION))
    for path, kernel in ((good, story.good_kernel), (faulty, story.faulty_kernel)):
        story.capture_slots(path, kernel)
        options.echo(["", text.safe(f"$ {text.command('diff', path)}")])
        options.echo(diff_view.diff_lines(diff(path)))
    commands = [
        ("ls", faulty),
        ("show", faulty, story.FAULTY_SLOT, "--tensor", "out", "--slice", "39:41,0,0:3"),
        ("diff", faulty, good),
        ("diff", faulty, "--html", folder / "report.html"),
    ]
    options.echo(["", "Try next:", *(text.safe(f"  {text.command(*words)}") for words in commands)])


def _check_ours(path: Path) -> None:
    """Only a dump that the demo wrote may be replaced."""
    from adump.model.errors import AdumpError
    from adump.readers import open_dump

    try:
        if path.exists():
            with open_dump(path, salvage=True) as dump:
                if not dump.metadata.get("demo"):
                    raise AdumpError("another program's dump")
    except AdumpError as error:
        raise AdumpError(f"{path} exists and is not the demo's; give another folder") from error
