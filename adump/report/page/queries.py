"""What a served page may ask for. A request names rows and tensors, and never a file."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from adump.analysis.precision.results import Precision
from adump.analysis.verdict.results import Against
from adump.model.blocks import Box, Shape
from adump.model.errors import invalid
from adump.report.page import tensors
from adump.report.page.details import details_data
from adump.report.page.ranking import ranking_data
from adump.report.page.runs import Runs
from adump.report.values import beside, cells
from adump.report.values.beside import Beside

Query = Mapping[str, str]
Study = Callable[[float, str | None], Precision]  # from the error to allow and the narrow type

_OPEN_TENSORS = 2  # a reference may hold its whole result in memory


class Queries:
    def __init__(self, runs: Runs, study: Study) -> None:
        self._runs, self._study = runs, functools.cache(study)
        self._beside = functools.lru_cache(_OPEN_TENSORS)(self._open)
        self._evaluating = threading.Lock()  # references are not written for threads
        self.by_name: dict[str, Callable[[Query], Any]] = {
            "details": self._details,
            "tensor": self._tensor,
            "elements": self._elements,
            "ranking": self._ranking,
        }

    def _details(self, query: Query) -> Any:
        return details_data(self._runs, self._row(query))

    def _tensor(self, query: Query) -> Any:
        return tensors.description(self._shown(query))

    def _elements(self, query: Query) -> Any:
        shown = self._shown(query)
        box, rank = _box(query.get("box", ""), shown.shape), len(shown.shape)
        across = _integer("across", query.get("across", ""), rank)
        down = _integer("down", query["down"], rank) if query.get("down") else None
        if down == across:
            raise invalid("down", down, "another axis than the one across")
        found = cells.worst_elements(shown, box, [cells.Plane(down, across)])
        return tensors.packed_elements(found)

    def _ranking(self, query: Query) -> Any:
        try:
            limit = float(query.get("limit", ""))
        except ValueError:
            raise invalid("the error to allow", query.get("limit"), "a number") from None
        with self._evaluating:
            return ranking_data(self._study(limit, query.get("narrow") or None))

    def _row(self, query: Query) -> int:
        return _integer("row", query.get("row", ""), len(self._runs.result.ops))

    def _shown(self, query: Query) -> Beside:
        against = query.get("against", "")
        if against not in ("", *Against):
            raise invalid("against", against, f"one of {', '.join(Against)}")
        with self._evaluating:
            return self._beside(self._row(query), query.get("label", ""), against)

    def _open(self, row: int, label: str, against: str) -> Beside:
        finder, call = self._runs.job.finder, self._runs.call(row)
        return beside.beside(finder, call, label, Against(against) if against else None)


def _integer(name: str, word: str, stop: int) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 20 and int(word) < stop):
        raise invalid(name, word, f"a whole number below {stop}")
    return int(word)


def _box(text: str, shape: Shape) -> Box:
    """`0:4,2:3`, with a range for every axis."""
    ranges = [part.partition(":") for part in text.split(",")]
    box = tuple(
        slice(_integer("a start", start, length), _integer("an end", stop, length + 1))
        for (start, _, stop), length in zip(ranges, shape, strict=False)
    )
    if len(ranges) != len(shape) or any(side.start >= side.stop for side in box):
        raise invalid("box", text, f"a rising range for each axis of {list(shape)}")
    return box
