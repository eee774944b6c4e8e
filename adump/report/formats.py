"""Strict JSON, and CSV whose cells a spreadsheet will not evaluate as formulas."""

import csv
import dataclasses
import io
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from adump.report.text import safe

_BATCH = 1000  # rows


def plain(value: Any) -> Any:
    """`value` as JSON data: non-finite and complex numbers become strings, records objects."""
    if type(value) is str or value is None:  # most values are, and matching is slow
        return value
    match value:
        case Enum():
            return value.value if isinstance(value, str) else value.name
        case bool() | str():
            return value
        case int():
            return value if value.bit_length() < 1024 else hex(value)
        case float():
            return value if math.isfinite(value) else str(value)
        case complex():
            return f"{value.real}{value.imag:+}j"
        case bytes():
            return value.hex()
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple() | Iterator():
            return [plain(item) for item in value]
        case _ if dataclasses.is_dataclass(value):
            return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return str(value)


def to_json(value: Any) -> str:
    return json.dumps(plain(value), allow_nan=False)


def json_pieces(value: Mapping[str, Any]) -> Iterator[str]:
    """As `to_json`, in pieces. A value that is an iterator becomes a list, and is never held."""
    for at, (key, item) in enumerate(value.items()):
        yield f"{', ' if at else '{'}{to_json(key)}: "
        if isinstance(item, Iterator):
            yield "["
            for number, batch in enumerate(_batches(item)):
                yield f"{', ' if number else ''}{to_json(batch)[1:-1]}"
            yield "]"
        else:
            yield to_json(item)
    yield "}"


def csv_lines(rows: Iterable[Mapping[str, Any]], columns: Iterable[str]) -> Iterator[str]:
    names = list(columns)
    cells = ([_cell(row.get(name)) for name in names] for row in rows)
    for batch in _batches(itertools.chain([names], cells)):
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(batch)
        yield from out.getvalue().splitlines()


def _batches(items: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(items, _BATCH)), [])


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = safe(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
