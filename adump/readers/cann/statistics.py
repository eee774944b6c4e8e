"""Statistics in CSV: CANN's file for each operator, and MindSpore's one `statistic.csv`."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from adump.model import dtypes
from adump.model.errors import AdumpError, DamageError
from adump.model.operator import Operator
from adump.model.records import NO_ID, Statistics, TensorType
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.cann import operators as cann
from adump.readers.cann import types as cann_types
from adump.readers.cann.names import FileName, Place
from adump.readers.overrides import AXIS_ORDERS

_SYNONYMS = {"inputoutput": "io", "index": "slot", "avg": "mean", "l2norm": "norm"}
_REQUIRED = {"io", "slot", "datatype", "shape"}
_COUNTS = {
    "nan": "nancount",
    "posinf": "positiveinfcount",
    "neginf": "negativeinfcount",
    "zeros": "zerocount",
}
_ROLES = {role.word: role for role in TensorType}
_BLANK = ("", "-", "na", "n/a", "null", "none")
_UNPADDED = (*cann_types.PLAIN_FORMATS, *AXIS_ORDERS, "", "DEFAULTFORMAT")
_TITLE_LINES = 50

Row = dict[str, str]


def read_statistics(
    path: Path, name: FileName, place: Place, problems: list[str]
) -> list[Operator]:
    """The file's operators. `name` supplies the columns that CANN's own CSV files lack."""
    rows = []
    for line, row, decimal_comma in _rows(path, problems):
        try:
            owner = _owner(row, name)
            rows.append((replace(owner, time=0), owner, _tensor(row, decimal_comma)))
        except (ValueError, AdumpError) as error:
            problems.append(f"{path}, line {line}: {error}")
    calls = payloads.group_calls(rows)
    return [payloads.with_tensors(cann.bare_operator(owner, place), ts) for owner, ts in calls]


def _column(title: str) -> str:
    word = re.sub(r"[^a-z0-9]", "", title.lower()).removesuffix("value")
    return _SYNONYMS.get(word, word)


def _is_header(cells: list[str]) -> bool:
    return _REQUIRED.issubset(map(_column, cells))


def _rows(path: Path, problems: list[str]) -> Iterator[tuple[int, Row, bool]]:
    """Each row with its line, and whether a comma in it may be a decimal one."""
    with (
        payloads.parsing(path, "a statistics CSV"),
        path.open(encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        for skipped, text in enumerate(itertools.islice(file, _TITLE_LINES), 1):  # noqa: B007
            separator = max(",;\t|", key=text.count)
            columns = [_column(title) for title in text.split(separator)]
            if _is_header(columns):
                break
        else:
            raise DamageError(
                f"{path} is not a statistics CSV in UTF-8: no header names the columns "
                "Input/Output (or IO), Index (or Slot), Data Type and Shape"
            )
        while not columns[-1]:
            columns.pop()
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
        for raw in reader:
            cells, line = [cell.strip() for cell in raw], skipped + reader.line_num
            if not any(cells) or (_column(cells[0]) == columns[0] and _is_header(cells)):
                continue
            if len(cells) < len(columns) or any(cells[len(columns) :]):
                problems.append(
                    f"{path}, line {line}: {len(cells)} cells for {len(columns)} columns"
                )
            else:
                yield line, dict(zip(columns, cells, strict=False)), separator != ","


def _owner(row: Row, name: FileName) -> FileName:
    if "opname" not in row and "optype" not in row:
        return name
    if not row.get("opname"):
        raise ValueError("it has no Op Name")
    task, stream = (_count(row, column) for column in ("taskid", "streamid"))
    time = row.get("timestamp", "")
    return FileName(
        type=row.get("optype") or name.type,
        name=row["opname"],
        task=NO_ID if task is None else min(task, NO_ID),
        stream=NO_ID if stream is None else min(stream, NO_ID),
        time=int(time) if re.fullmatch("[0-9]{1,16}", time) else 0,
    )


def _tensor(row: Row, decimal_comma: bool) -> Tensor:
    role, index = _ROLES.get(row["io"].lower()), _count(row, "slot")
    if role is None or index is None or index >> 31:
        raise ValueError(f"{row['io']!r} {row['slot']!r} is not an input or output and its index")
    if not row["datatype"].replace(".", "_").isidentifier():
        raise ValueError(f"{row['datatype']!r} is not a data type")
    lengths = re.split(r"\s*[x,]\s*", row["shape"].strip("()[], "))
    lengths = [] if lengths in ([""], ["-"]) else lengths
    if not all(re.fullmatch("[0-9]{1,18}", length) for length in lengths):
        raise ValueError(f"{row['shape']!r} is not a shape")
    found: dict[str, Any] = {field: _count(row, column) for field, column in _COUNTS.items()}
    for field in ("min", "max", "mean", "norm"):
        found[field] = _number(row.get(field, ""), decimal_comma)
    dtype, layout = cann_types.dtype_named(row["datatype"]), row.get("format", "")
    notes = [] if dtype else [f"its type is {row['datatype']}"]
    if layout.upper() not in _UNPADDED:
        notes.append(f"its shape and statistics are of the {layout} form, with padding")
    return Tensor(
        dtype or dtypes.BYTES,
        payloads.checked_shape([int(length) for length in lengths], "the tensor"),
        type=role,
        index=index,
        recorded_statistics=Statistics(**found) if set(found.values()) != {None} else None,
        attrs={"format": layout} if layout else {},
        note="; ".join(notes),
    )


def _count(row: Row, column: str) -> int | None:
    cell = row.get(column, "")
    if cell.lower() in _BLANK:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,18})([.,]00?)?", cell)):
        raise ValueError(f"{cell!r} is not a whole number; write it in plain digits")
    return int(match[1])


def _number(cell: str, decimal_comma: bool) -> int | float | None:
    word = cell.lower()
    if word in _BLANK:
        return None
    if word in ("true", "false"):
        return int(word == "true")
    if re.fullmatch(r"[-+]?[0-9]{1,20}", word):
        return int(word) if -(2**63) <= int(word) < 2**64 else float(word)
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", word):
        raise ValueError(f"the comma in {cell!r} may mark decimals or thousands; use a point")
    try:
        return float(word.replace(",", ".") if decimal_comma else word)
    except ValueError:
        raise ValueError(f"{cell!r} is not a number") from None
