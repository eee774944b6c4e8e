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
_BATCH_ROWS = 4096
_MOST_SHORTENED = 10_000  # names in one column; each takes some 50 microseconds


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
    columns = list(zip(*rows, strict=True))
    return table_of_columns(header, columns or [()] * len(header), most)


def table_of_columns(
    header: Sequence[str], columns: Sequence[Sequence[object]], most: Sequence[int]
) -> Iterator[str]:
    """As `table`. It works on a batch of rows at a time, since there may be millions."""
    widths = [
        min(max([len(title), *(max(map(len, cells)) for cells in _batches(column))]), limit)
        for title, column, limit in zip(header, columns, most, strict=False)
    ]
    line = "".join(f"{{:{width}}}  " for width in widths) + "{}"
    widths.append(max(WIDTH - sum(widths) - 2 * len(widths), 12))
    yield line.format(*map(clip, header, widths)).rstrip()
    # Only the last column can hold sentences, and it holds names if no cell has a space.
    is_prose = any(" " in "".join(cells) for cells in _batches(columns[-1]))
    has_names = [True] * (len(columns) - 1) + [not is_prose]
    fitted = map(_fitted, columns, widths, has_names)
    yield from map(str.rstrip, map(line.format, *map(itertools.chain.from_iterable, fitted)))


def _batches(column: Sequence[object]) -> Iterator[list[str]]:
    for start in range(0, len(column), _BATCH_ROWS):
        cells = list(map(str, column[start : start + _BATCH_ROWS]))
        yield cells if "".join(cells).isprintable() else list(map(safe, cells))


def _fitted(column: Sequence[object], width: int, has_names: bool) -> Iterator[list[str]]:
    """Names keep what tells them apart, unless there are too many for anyone to read."""
    long: dict[str, None] = {}
    for cells in _batches(column) if has_names else ():
        if len(long) <= _MOST_SHORTENED and max(map(len, cells)) > width:
            long |= {cell: None for cell in cells if len(cell) > width}
    short = shorten_names(itertools.islice(long, _MOST_SHORTENED), width)
    for cells in _batches(column):
        fits = max(map(len, cells)) <= width
        yield cells if fits else [short.get(cell) or clip(cell, width) for cell in cells]
