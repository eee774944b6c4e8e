"""Words and numbers for a terminal. Text from a dump passes through `safe` on its way there."""

import itertools
import os
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from adump.report.shortening import clip as clip
from adump.report.shortening import shorten_names

WIDTH = 100
_LABEL = 11
_MOST_FIELDS = 10


def safe(text: object) -> str:
    """`text` on one line, with escapes for whatever a terminal would act on or cannot show."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: Any, digits: int = 4) -> str:
    if isinstance(value, complex):
        return f"{value.real:.{digits}g}{value.imag:+.{digits}g}j"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return "-" if value is None else str(value)


def apart(actual: Any, expected: Any) -> tuple[str, str]:
    """Two numbers, with as many digits as it takes to show how they differ."""
    for digits in range(3, 17):
        if number(actual, digits - 1) != number(expected, digits - 1):
            break
    return number(actual, digits), number(expected, digits)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def command(*words: object) -> str:
    """An adump command, ready to paste."""
    return shlex.join(["adump", *map(str, words)])


def source_words(options: Mapping[str, Any]) -> list[str]:
    """The options with which a command opens a source as `adump.open(**options)` did."""

    def word(value: Any) -> str:
        if isinstance(value, Mapping):
            return ",".join(f"{key}={word(item)}" for key, item in value.items())
        if isinstance(value, list | tuple):
            return ",".join(map(str, value))
        return str(getattr(value, "__name__", value))

    given = (name for name in ("dtype", "shape", "axes") if options.get(name) is not None)
    words = [part for name in given for part in (f"--{name}", word(options[name]))]
    return [*words, "--follow-links"] if options.get("follow_links") else words


def free_name(stem: str) -> str:
    """A name for a new dump in the current folder, since no command replaces a file unasked."""
    names = (f"{stem}-{n}.h5" if n > 1 else f"{stem}.h5" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def field(label: str, text: object, wrap: bool = True) -> Iterator[str]:
    """An indented `label  text` entry."""
    head = f"  {safe(label):<{_LABEL - 1}} "
    if not wrap:
        yield head + safe(text)
        return
    indent = " " * (_LABEL + 2)
    yield from textwrap.wrap(
        safe(text), WIDTH, initial_indent=head, subsequent_indent=indent, break_on_hyphens=False
    ) or [head.rstrip()]


def first_fields(label: str, texts: Sequence[str], hint: str) -> Iterator[str]:
    """An entry for each of the first few texts, and one that counts the rest."""
    for text in texts[:_MOST_FIELDS]:
        yield from field(label, text)
    if len(texts) > _MOST_FIELDS:
        yield from field(label, f"and {len(texts) - _MOST_FIELDS:,} more; {hint}")


def paragraph(text: object) -> list[str]:
    return textwrap.wrap(
        safe(text), WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], most: Sequence[int]
) -> Iterator[str]:
    """Aligned columns of at most `most` characters each; the last takes what is left."""
    cells = [list(header), *([safe(cell) for cell in row] for row in rows)]
    widths = [min(max(len(row[at]) for row in cells), limit) for at, limit in enumerate(most)]
    rest = max(WIDTH - sum(widths) - 2 * len(widths), 12)
    widths.append(rest)
    # Only the last column can hold sentences, and it holds names if no cell has a space.
    is_prose = any(" " in row[-1] for row in cells[1:])
    named = widths[:-1] if is_prose else widths
    short = [shorten_names((row[at] for row in cells), width) for at, width in enumerate(named)]
    for row in cells:
        fitted = [names.get(cell, cell) for cell, names in zip(row, short, strict=False)]
        fitted += [clip(row[-1], rest)] if is_prose else []
        yield "  ".join(map(str.ljust, fitted, widths)).rstrip()


def table_of_columns(
    header: Sequence[str], columns: Sequence[Sequence[object]], most: Sequence[int]
) -> Iterator[str]:
    return table(header, zip(*columns, strict=True), most)
