"""A tensor for the page: its description, and some of its elements."""

from typing import Any

import numpy as np

from adump.model.dtypes import Array
from adump.report.page import packing
from adump.report.values import cells
from adump.report.values.beside import Beside

_SIZE_MASK = np.uint64(0xFFFF_FFF0_0000_0000)  # errors and bounds keep about five digits


def description(shown: Beside) -> Any:
    return packing.shown(
        {
            "shape": shown.shape,
            "axes": shown.axes,
            "dtype": shown.tensor.dtype_name,
            "expectedDtype": shown.check.expected.dtype_name if shown.check else None,
            "against": shown.against,
            "hasExpected": shown.has_expected,
            "exact": bool(shown.check and shown.check.exact),
            "note": shown.note,
            "worst": shown.worst or None,
            "plane": cells.planes(shown.shape)[0],
            "grid": (cells.ROWS, cells.COLUMNS),
        }
    )


def packed_elements(elements: cells.Elements) -> dict[str, dict[str, str]]:
    """Got and expected keep every bit. Indices are given as steps from the one before."""
    columns: dict[str, Array] = {}
    for name, values in cells.joined(elements).items():
        if name == "index":
            columns[name] = np.diff(values, prepend=0).astype(np.float64)
        elif name in ("error", "bound"):
            columns[name] = (values.view(np.uint64) & _SIZE_MASK).view(np.float64)
        elif name == "outside":
            columns[name] = values.astype(np.float64)
        elif values.dtype.kind == "c":
            columns |= {name: values.real, f"{name}Imaginary": values.imag}
        else:
            columns[name] = values
    return {name: packing.packed_numbers(values) for name, values in columns.items()}
