"""Strict JSON, and CSV whose cells a spreadsheet will not evaluate as formulas."""

import csv
import dataclasses
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

from adump.report.text import safe


def plain(value: Any) -> Any:
    """`value` as JSON data: non-finite and complex numbers become strings, records objects."""
    match value:
        case Enum():
            return value.value if isinstance(value, str) else value.name
        case None | bool() | str():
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
        case list() | tuple():
            return [plain(item) for item in value]
        case _ if dataclasses.is_dataclass(value):
            return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return str(value)


def to_json(value: Any) -> str:
    return json.dumps(plain(value), allow_nan=False)


def to_csv(rows: Sequence[Mapping[str, Any]], columns: Iterable[str] = ()) -> str:
    out = io.StringIO()
    names = dict.fromkeys([*columns, *(name for row in rows for name in row)])
    writer = csv.DictWriter(out, list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return out.getvalue()


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = safe(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
