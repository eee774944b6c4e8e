"""`adump show --compare`: got beside expected, as JSON data and as terminal text."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from adump.analysis.verdict.gather import FactFinder
from adump.model.blocks import Box, sides_within, whole, window
from adump.model.errors import AdumpError
from adump.model.tensor import Tensor
from adump.report import text
from adump.report.operator_view import MOST_VALUES, Key, sliced
from adump.report.text import field, number
from adump.report.values import beside, cells
from adump.report.values.beside import Beside, Call

_AROUND_THE_WORST = 12  # elements, where no slice is given
_COLUMNS = "got", "expected", "error", "bound", "outside"


def compared_data(
    finder: FactFinder, call: Call, only: Tensor | None, key: Key | None
) -> list[dict[str, Any]]:
    """Each result of the operator, or the tensor `only`, beside what it should be."""
    tensors = beside.tensors_of(call.op)
    wanted = (only, only.after) if only else (*call.op.outputs, *call.op.changed_inputs)
    labels = [label for label, tensor in tensors.items() if tensor in wanted]
    if call.result and not only:
        labels = [*(found.label for found in call.result.results), *labels]
    found, misfits = [], []
    for label in dict.fromkeys(labels):
        against = next(iter(beside.choices(call, label)), None)
        entry: dict[str, Any] = {"label": label, "against": None, "note": "", "elements": []}
        found.append(entry)
        try:
            shown = beside.beside(finder, call, label, against)
        except AdumpError as error:
            entry["note"] = str(error)
            continue
        entry["note"] = shown.note or "There are no expected values for this tensor."
        if shown.check:
            try:
                entry |= {"against": shown.against, "elements": _elements(shown, key)}
            except AdumpError as error:
                misfits.append(error)
                entry["note"] = str(error)
    if misfits and not any(entry["elements"] for entry in found):
        raise misfits[0]
    return found


def _elements(shown: Beside, key: Key | None) -> list[dict[str, Any]]:
    shape = shown.shape
    if key is None:
        worst = shown.worst
        if not worst:
            best = cells.worst_elements(shown, whole(shape), cells.planes(shape)[:1])["index"][0]
            worst = tuple(map(int, np.unravel_index(best, shape)))
        found = cells.every_element(
            shown, window(shape, worst, sides_within(shape, _AROUND_THE_WORST))
        )
        return _rows(shown, found)
    sliced(shown.tensor, key, MOST_VALUES)  # for its error, if the slice does not fit
    places = [
        np.broadcast_to(axis, shown.tensor.shape)[key].ravel()
        for axis in np.indices(shown.tensor.shape, sparse=True)
    ] or [np.zeros(1, int)]
    if not places[0].size:
        return []
    box: Box = tuple(slice(int(at.min()), int(at.max()) + 1) for at in places)
    found = cells.every_element(shown, box)
    chosen = np.searchsorted(found["index"], np.ravel_multi_index(places, shape))
    return _rows(shown, {name: values[chosen] for name, values in found.items()})


def _rows(shown: Beside, found: cells.Elements) -> list[dict[str, Any]]:
    rank = len(shown.tensor.shape)
    indices = np.transpose(np.unravel_index(found["index"], shown.shape))[:, :rank].tolist()
    columns = {name: found[name].tolist() for name in _COLUMNS if name in found}
    return [
        {"index": index, **dict.fromkeys(_COLUMNS), **{n: c[at] for n, c in columns.items()}}
        for at, index in enumerate(indices)
    ]


def compared_lines(data: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    yield from text.paragraph(f"{data['label']}, got beside expected")
    yield from field("note", data["note"])
    rows = [("index", "got", "expected", "error", "bound", "")] if data["elements"] else []
    for row in data["elements"]:
        values = (number(row[name], 8) for name in ("got", "expected"))
        sizes = (number(row[name], 3) for name in ("error", "bound"))
        index, (got, expected), (error, bound) = str(row["index"]), values, sizes
        rows.append((index, got, expected, error, bound, "outside" if row["outside"] else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(c.rjust(w) for c, w in zip(row, widths, strict=True)).rstrip()
