"""What the offline file holds beyond its table: details and values, each within a budget."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from adump.analysis.verdict.results import Against, Verdict
from adump.model.blocks import Shape, whole, window
from adump.model.errors import AdumpError
from adump.report.page import packing, tensors
from adump.report.page.details import details_data, tensors_data
from adump.report.page.runs import Runs
from adump.report.page.table import notable_rows
from adump.report.values import beside, cells
from adump.report.values.beside import Beside

VALUES_BUDGET, DETAILS_BUDGET = 6_000_000, 2_500_000  # characters of the page
_ROWS_PER_CHUNK = 100  # details are packed together, and unpacked when one of them is opened
_MOST_CHUNKS = 200
_MOST_IN_FULL = 3  # notable operators whose inputs are held too, and every kind of expected values
_MOST_TENSORS = 8  # of one operator
_MOST_RESULTS = 8  # of the run's final ones
_MOST_PLANES = 3
_LARGEST_WINDOW, _SMALLEST_WINDOW = 1 << 15, 1 << 4  # elements
_LEAST_ENTRY, _SET_ASIDE = 600, 1500  # characters of a smallest window, with its description
_MOST_SET_ASIDE = 2 / 3  # of the budget, so that the first faults still get large windows
_PUNCTUATION = 4  # characters of JSON around an entry
_CHARACTERS_PER_ELEMENT = 30  # about, for float32 beside a float64 reference
_SHARE = 8  # a tensor gets at most this part of what is left, so that later faults get some
_MOST_SEARCHED = 1 << 28  # elements; the first tensor is searched whatever its size
# The other operators' results are held too, in a run so small that this takes a moment.
_SMALL_RUN, _SMALL_TENSOR = 300, 1 << 12

Wanted = tuple[int, str, Against | None]  # a row, a tensor's label, and what it is held against


def details_excerpt(runs: Runs) -> dict[str, Any]:
    """Chunks of rows, first those with a notable operator, and then from the last one back."""
    count = len(runs.result.ops)
    notable = [row // _ROWS_PER_CHUNK for row in _notable(runs)]
    order = dict.fromkeys([*notable, *reversed(range(math.ceil(count / _ROWS_PER_CHUNK)))])
    chunks, room = {}, DETAILS_BUDGET
    for chunk in list(order)[:_MOST_CHUNKS]:
        rows = range(count)[chunk * _ROWS_PER_CHUNK :][:_ROWS_PER_CHUNK]
        found = packing.packed_json([details_data(runs, row) for row in rows])
        if (room := room - len(found)) < 0:
            break
        chunks[chunk] = found
    return {"rowsPerChunk": _ROWS_PER_CHUNK, "chunks": chunks}


def values_excerpt(runs: Runs) -> dict[str, Any]:
    """`values` has, by `row|label|against`, a tensor's description and elements, or the error in
    reading it. `valuesBudget` is the budget if it kept any tensor out, and else None.

    Room is set aside for a smallest window of each notable operator, before any gets more.
    """
    found: dict[str, Any] = {}
    room, searched, is_spent = VALUES_BUDGET, 0, False
    notable = _notable(runs)
    owed = set(notable)
    for row, label, against in _wanted(runs, notable):
        if (key := f"{row}|{label}|{against or ''}") in found:
            continue
        is_owed = row in owed
        owed.discard(row)
        spare = room - min(len(owed) * _SET_ASIDE, int(VALUES_BUDGET * _MOST_SET_ASIDE))
        elements = min(spare // _SHARE // _CHARACTERS_PER_ELEMENT, _LARGEST_WINDOW)
        if room < _SET_ASIDE or (elements < _SMALLEST_WINDOW and not is_owed):
            is_spent = True
            continue
        try:
            shown = beside.beside(runs.job.finder, runs.call(row), label, against)
            may_search = not searched or searched + shown.tensor.size <= _MOST_SEARCHED
            entry = _excerpt(shown, max(elements, _SMALLEST_WINDOW), may_search)
            searched += shown.tensor.size if entry["planes"] else 0
        except AdumpError as error:
            entry = {"error": packing.shown(str(error))}
        if (size := len(packing.as_json(entry)) + len(key) + _PUNCTUATION) <= room:
            found[key], room = entry, room - size
        else:
            is_spent = True
    return {"values": found, "valuesBudget": VALUES_BUDGET if is_spent else None}


def _notable(runs: Runs) -> list[int]:
    """The first NaN and the final results come before all but the first few faults."""
    result = runs.result
    outputs = sorted(result.outputs, key=lambda found: found.close)[:_MOST_RESULTS]
    indices = [found.index for found in result.nonfinite_results[:_MOST_RESULTS]]
    indices += [found.index for found in result.first_nonfinite] + [o.index for o in outputs]
    finals = [runs.rows[index] for index in indices if index in runs.rows]
    rows = notable_rows(runs)
    matches = [row for row, op in enumerate(result.ops) if op.verdict is Verdict.MATCH and op.ratio]
    closest = sorted(matches, key=lambda row: -(result.ops[row].ratio or 0))[:_MOST_IN_FULL]
    return list(dict.fromkeys([*rows[:_MOST_IN_FULL], *finals, *(rows or closest)]))


def _wanted(runs: Runs, notable: list[int]) -> Iterator[Wanted]:
    """The tensors to hold, the most telling first."""
    finals = {runs.rows.get(found.index) for found in runs.result.outputs}

    def entries(row: int) -> list[dict[str, Any]]:
        return list(tensors_data(runs.call(row)))[:_MOST_TENSORS]

    for row in notable[: VALUES_BUDGET // _LEAST_ENTRY]:
        own = entries(row)
        for at, entry in enumerate(own):
            if not at or entry.get("finding"):
                yield row, entry["label"], next(iter(entry["against"]), None)
        if row in finals and own and Against.DUMP in own[0]["against"]:
            yield row, own[0]["label"], Against.DUMP
    for row in notable[:_MOST_IN_FULL]:
        for entry in entries(row):
            yield from ((row, entry["label"], against) for against in entry["against"] or [None])
    for row in range(len(runs.result.ops)) if len(runs.result.ops) <= _SMALL_RUN else ():
        call = runs.call(row)
        for label, tensor in list(beside.tensors_of(call.op).items())[:_MOST_TENSORS]:
            if tensor in call.op.results and tensor.has_data and tensor.size <= _SMALL_TENSOR:
                yield row, label, next(iter(beside.choices(call, label)), None)


def _excerpt(shown: Beside, count: int, may_search: bool) -> dict[str, Any]:
    """The whole tensor if it has at most `count` elements. Of a larger one, a window around the
    worst element and, as far as `count` allows, the worst element of each cell of some planes."""
    shape, worst = shown.shape, shown.worst
    parts, planes = [], list[cells.Plane]()
    if shown.tensor.size > count and may_search:
        planes = cells.planes(shape)[: min(count // (cells.ROWS * cells.COLUMNS), _MOST_PLANES)]
        if planes or not worst:
            found = cells.worst_elements(shown, whole(shape), planes or cells.planes(shape)[:1])
            worst = worst or tuple(map(int, np.unravel_index(found["index"][0], shape)))
            parts += [found] if planes else []
        count = max(count - sum(part["index"].size for part in parts), count // 2)
    box = window(shape, worst or [0] * len(shape), _sides(shape, count))
    return {
        **tensors.description(shown),
        "window": [(side.start, side.stop) for side in box],
        "planes": planes,
        "elements": tensors.packed_elements(cells.joined(*parts, cells.every_element(shown, box))),
    }


def _sides(shape: Shape, count: int) -> Shape:
    """The sides of a box of at most `count` elements. The axes that are shown first grow most."""
    sides = list(shape)
    shown = cells.planes(shape)[0]
    while math.prod(sides) > count:
        axis = max(range(len(sides)), key=lambda a: (sides[a] - 1) * (1 if a in shown else 16))
        sides[axis] = sides[axis] * 3 // 4
    return tuple(sides)
