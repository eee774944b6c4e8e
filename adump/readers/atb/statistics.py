"""A round's `statistic.csv`, which lists every tensor, with or without its statistics."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from adump.model import dtypes
from adump.model.records import Statistics, TensorType
from adump.model.tensor import RESOLUTION, Tensor
from adump.readers.atb import names, tensors
from adump.readers.cann import types as cann_types
from adump.readers.statistics_csv import Row, is_blank, read_rows

_LAST_DECIMAL = 1e-6  # the figures are printed with six decimals, however small they are
_COLUMNS = {"opname": "Op Name", "opid": "Op Id"}
_FIGURES = ("min", "max", "mean", "norm")


class Listed(NamedTuple):
    """One row."""

    process: str  # DEVICE_PID, or nothing
    round: int | None
    operation: tuple[str, ...]  # the folders from its layer down
    tensor: Tensor
    saved: bool  # it should have a file


def read_statistics(path: Path, problems: list[str]) -> list[Listed]:
    seen: dict[tuple[object, ...], Row] = {}
    called: dict[tuple[object, ...], str] = {}

    def parse(row: Row) -> Listed:
        found, name = _listed(row), row.text("opname")
        if (first := called.setdefault((*found[:2], row.text("opid")), name)) != name:
            raise ValueError(f"an earlier row gives its Op Id to {first!r}, and not to {name!r}")
        if seen.setdefault((*found[:3], found.tensor.label), row) != row:
            raise ValueError(f"an earlier row differs on {found.tensor.label} of this operation")
        return found

    before = len(problems)
    rows = list(read_rows(path, parse, _with_whole_numbers, problems, _COLUMNS))
    if not rows and len(problems) == before:  # ATB makes the file only for a first row
        problems.append(f"{path} has a header and no rows; copy it again")
    return rows


def _with_whole_numbers(cells: list[str], columns: list[str]) -> list[str]:
    """A complex figure is written as `(1.0,2.0)` without quotes, and so falls into two cells."""
    joined: list[str] = []
    for cell in cells:
        if joined and joined[-1].startswith("(") and not joined[-1].endswith(")"):
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def _listed(row: Row) -> Listed:
    ids, types = row.text("opid").split("_"), row.text("opname").split("/")
    operation = tuple(f"{number}_{name}" for number, name in zip(ids, types, strict=False))
    if len(ids) != len(types) or not all(map(names.OPERATION.fullmatch, operation)):
        raise ValueError(f"the Op Id {row.text('opid')!r} does not fit {row.text('opname')!r}")
    process = row.text("deviceandpid")
    if "deviceandpid" in row.cells and not names.PROCESS.fullmatch(process):
        raise ValueError(f"{process!r} is not a device and a PID, such as 0_39943")
    count = row.count("executioncount")
    if "executioncount" in row.cells and count is None:
        raise ValueError("it has no Execution Count")
    return Listed(process, count, operation, _tensor(row), not is_blank(row.text("tensorpath")))


def _tensor(row: Row) -> Tensor:
    (role, index), shape, stated = row.slot(), row.shape(), row.text("datatype")
    if role is TensorType.WORKSPACE:
        raise ValueError("it is neither an input nor an output")
    if not re.fullmatch(r"[A-Za-z]\w*(\(-?[0-9]+\))?", stated):
        raise ValueError(f"{stated!r} is not a data type")
    dtype, about = cann_types.dtype_named(stated), tensors.described(row.text("format").upper())
    about["attrs"][RESOLUTION] = _LAST_DECIMAL
    about["note"] = about["note"] if dtype else f"its type is {stated}"
    figures = ("norm",) if dtype and dtypes.is_complex(dtype) else _FIGURES
    found = _statistics(*(row.number(name) if name in figures else None for name in _FIGURES))
    found = found if math.prod(shape) else None
    return Tensor(
        dtype or dtypes.BYTES, shape, None, role, index, recorded_statistics=found, **about
    )


def _statistics(
    low: float | None, high: float | None, mean: float | None, norm: float | None
) -> Statistics | None:
    """ATB passes over NaN in Min and Max but not in Mean and Norm, and it counts nothing."""
    if (low, high, mean, norm) == (None,) * 4:
        return None
    if norm is None or math.isnan(norm):
        all_nan = low is not None and high is not None and low > high
        return Statistics(*((math.nan,) * 2 if all_nan else (low, high)), mean, norm)
    infinities = 0 if math.isfinite(norm) else None
    return Statistics(low, high, mean, norm, nan=0, posinf=infinities, neginf=infinities)
