"""Data as compact text for the page. `assets/packing.js` undoes each of these."""

import base64
import gzip
import json
from typing import Any

import numpy as np

from adump.model.dtypes import Array
from adump.report.text import safe

_LEVEL = 4  # higher ones take three times as long, to save a tenth


def as_json(value: Any) -> str:
    """JSON that can stand inside a <script> element, whatever its strings hold."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def packed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, _LEVEL, mtime=0)).decode()


def packed_json(value: Any) -> str:
    return packed(as_json(value).encode())


def packed_numbers(values: Array) -> dict[str, str]:
    """64-bit numbers. Their first bytes come first, then their second ones: that packs better."""
    little = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return {"kind": values.dtype.kind, "data": packed(little.view("u1").reshape(-1, 8).T.tobytes())}


def shown(value: Any) -> Any:
    """`value` with the terminal's escapes in every string, so that no character is invisible."""
    match value:
        case str():
            return safe(value)
        case dict():
            return {key: shown(item) for key, item in value.items()}
        case list() | tuple():
            return [shown(item) for item in value]
    return value
