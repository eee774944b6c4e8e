"""Options and output that several commands share."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click

from adump.model.errors import AdumpError, invalid

if TYPE_CHECKING:
    from adump.model.dump import Dump

Opener: TypeAlias = "Callable[..., Dump]"
Command: TypeAlias = Callable[..., None]

PATH = click.Path(path_type=Path, readable=False)
_COLOURS = {"PASS": "green", "FAULT": "red", "FAILED": "red", "DAMAGED": "red"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print strict JSON.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing output.")
name_option = click.option("--name", "names", multiple=True, help="Only this name or glob pattern.")
type_option = click.option("--type", "types", multiple=True, help="Only this type or glob pattern.")
links_option = click.option(
    "--follow-links", is_flag=True, help="Follow symbolic links that lead out of a folder."
)
op_option = click.option(
    "--op", "ops", multiple=True, metavar="OP", help="Only this index, range or name; repeatable."
)


def output_option(what: str) -> Callable[[Command], Command]:
    return click.option("-o", "--output", required=True, type=PATH, help=what)


def source_options(command: Command) -> Command:
    """Add the options that describe a source. The command gets them as `opener(path)`."""

    @click.option("--dtype", help="The dtype of a raw .bin file, or of untyped dumped tensors.")
    @click.option("--shape", help="The shape of such data, such as 64,12,3276.")
    @click.option("--axes", help="The logical axis order of a device layout, such as NHWC.")
    @links_option
    @functools.wraps(command)
    def with_opener(**rest: Any) -> None:
        from adump.readers import open_dump

        given = {name: rest.pop(name) for name in ("dtype", "shape", "axes", "follow_links")}
        chosen = {name: value for name, value in given.items() if value}
        command(opener=functools.partial(open_dump, **chosen), **rest)

    return with_opener


def chosen_indices(dump: "Dump", words: Sequence[str]) -> list[int] | None:
    """The indices that `--op` names, in order; None if it was not given."""
    from adump.model.selection import Numbers

    found: set[int] = set()
    for word in words:
        if named := [] if word.isdigit() else dump.named(word):
            found.update(named)
        elif word.strip("0123456789-|, ") or word.startswith("-"):
            found.add(dump.op(word).index)
        else:
            for span in Numbers("--op", word).ranges:
                found.update(range(span.start, dump.op(span.stop - 1).index + 1))
    return sorted(found) if words else None


def assignments(option: str, words: Iterable[str], form: str) -> dict[str, str]:
    """`NAME=VALUE` words as a mapping."""
    found = {}
    for word in words:
        name, _, value = word.partition("=")
        if not (name.strip() and value.strip()):
            raise invalid(option, word, f"of the form {form}")
        found[name.strip()] = value.strip()
    return found


def functions(option: str, words: Iterable[str]) -> dict[str, str]:
    return assignments(option, words, "TYPE=module:function or TYPE=file.py:function")


def references(words: Sequence[str]) -> dict[str, str]:
    """The functions that `--reference` names. A bare file or module registers its own."""
    from adump.kernels.user_code.loading import load_module

    typed = [word for word in words if "=" in word or ":" in word]
    for word in words:
        if word not in typed:
            load_module(word)
    return functions("--reference", typed)


def check_report(
    path: Path, overwrite: bool, opener: Opener, dumps: Iterable[Path], rules: Path | None = None
) -> None:
    """Before any work, refuse a report that would replace a file that it is made from."""
    from adump.storage.outputs import check_output

    read = [rules] if rules else []
    for dump in dumps if path.exists() else ():
        with opener(dump) as opened:
            read += opened.files()
    check_output(path, overwrite, read)


def one_format(as_json: bool, as_csv: bool) -> None:
    if as_json and as_csv:
        raise AdumpError("--json and --csv both print to standard output; choose one")


def echo(lines: Iterable[str]) -> None:
    """Print lines that have been escaped, colouring a leading verdict on a terminal."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    lines = iter(lines)
    while batch := list(itertools.islice(lines, 1000)):
        text = "\n".join(map(_coloured, batch))
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def echo_pieces(pieces: Iterable[str]) -> None:
    """Print one long line of ASCII."""
    for piece in pieces:
        click.echo(piece, nl=False)
    click.echo()


def _coloured(line: str) -> str:
    word, gap, rest = line.partition("  ")
    return click.style(word, _COLOURS[word], bold=True) + gap + rest if word in _COLOURS else line
