"""Statistics in CSV: CANN's file for each operator, and MindSpore's one `statistic.csv`."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from adump.model import dtypes
from adump.model.operator import Operator
from adump.model.records import NO_ID, Statistics
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.cann import operators as cann
from adump.readers.cann import types as cann_types
from adump.readers.cann.names import FileName, Place
from adump.readers.statistics_csv import Row, is_blank, read_rows

_COUNTS = {
    "nan": "nancount",
    "posinf": "positiveinfcount",
    "neginf": "negativeinfcount",
    "zeros": "zerocount",
}


def read_statistics(
    path: Path, name: FileName, place: Place, problems: list[str]
) -> list[Operator]:
    """The file's operators. `name` supplies the columns that CANN's own CSV files lack."""

    def parse(row: Row) -> tuple[FileName, FileName, Tensor]:
        owner = _owner(row, name)
        return replace(owner, time=0), owner, _tensor(row)

    calls = payloads.group_calls(read_rows(path, parse, _with_count, problems))
    return [payloads.with_tensors(cann.bare_operator(owner, place), ts) for owner, ts in calls]


def _with_count(cells: list[str], columns: list[str]) -> list[str]:
    """With a chosen list of statistics, CANN leaves the Count cell out of a row of `NA`."""
    figures = columns.index("shape") + 1
    lacks_one = len(cells) == len(columns) - 1 and "count" in columns[figures:]
    return [*cells, ""] if lacks_one and all(map(is_blank, cells[figures:])) else cells


def _owner(row: Row, name: FileName) -> FileName:
    if "opname" not in row.cells and "optype" not in row.cells:
        return name
    if not row.text("opname"):
        raise ValueError("it has no Op Name")
    task, stream, time = row.count("taskid"), row.count("streamid"), row.text("timestamp")
    return FileName(
        type=row.text("optype") or name.type,
        name=row.text("opname"),
        task=NO_ID if task is None else min(task, NO_ID),
        stream=NO_ID if stream is None else min(stream, NO_ID),
        time=int(time) if re.fullmatch("[0-9]{1,16}", time) else 0,
    )


def _tensor(row: Row) -> Tensor:
    (role, index), shape, stated = row.slot(), row.shape(), row.text("datatype")
    if stated != "-" and not stated.replace(".", "_").isidentifier():
        raise ValueError(f"{stated!r} is not a data type")
    size, count = (_digits(row.text(column)) for column in ("datasize", "count"))
    dtype, layout = cann_types.dtype_named(stated), row.text("format")
    notes = [] if dtype else [f"its type is {stated}"]
    if stated == "-" and (size is None or size >= payloads.byte_count("bfloat16", shape)):
        dtype, notes = "bfloat16", ["its type is -, as the AI CPU writes bfloat16"]
    if not cann_types.is_unpadded(layout):
        notes.append(f"its shape and statistics are of the {layout} form, with padding")
    # The row of a tensor without elements repeats the figures of the row before it.
    empty = 0 in (math.prod(shape), size, count)
    return Tensor(
        dtype or dtypes.BYTES,
        shape,
        type=role,
        index=index,
        recorded_statistics=None if empty else _statistics(row),
        attrs={"format": layout} if layout else {},
        note="; ".join(notes),
    )


def _digits(cell: str) -> int | None:
    """A size in plain digits. It only backs up the shape, so one in another form is passed over."""
    return int(match[1]) if (match := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", cell)) else None


def _statistics(row: Row) -> Statistics | None:
    found: dict[str, Any] = {field: row.count(column) for field, column in _COUNTS.items()}
    found |= {field: row.number(field) for field in ("min", "max", "mean", "norm")}
    return Statistics(**found) if set(found.values()) != {None} else None
