"""A row for every operator, stored as columns, with each distinct text stored once."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from adump.analysis.compare.comparison import Comparison
from adump.analysis.masks import WITHOUT_MASK
from adump.analysis.verdict.growth import relative_error
from adump.analysis.verdict.results import Against, OpResult, Verdict
from adump.report import diff_view, text
from adump.report.page import packing
from adump.report.page.figures import figures_of
from adump.report.page.links import Links, links_of
from adump.report.page.runs import Runs

_BUDGET = 3_500_000  # characters of the page
_WIDTHS = 300, 60, 20  # of a text; each is tried until the table fits
_OUTSIDE = "(no module)"
_INFINITE = 1e308  # JSON has no infinity


def packed_table(runs: Runs) -> str:
    ops, links = runs.result.ops, links_of(runs)
    numbers = _numbers(runs, links)
    texts = {
        "verdict": [str(op.verdict) for op in ops],
        "against": [str(op.against or "") for op in ops],
        "name": [op.name for op in ops],
        "type": [op.type for op in ops],
        "detail": [diff_view.detail(op) for op in ops],
    }
    modules = _column(_modules(ops), _WIDTHS[0])
    for width in _WIDTHS:
        columns = {name: _column(cells, width) for name, cells in texts.items()}
        found = packing.packed_json({"numbers": numbers, "texts": columns | {"module": modules}})
        if len(found) <= _BUDGET:
            break
    return found


def notable_rows(runs: Runs) -> list[int]:
    """What matters most, in order: the faults, where differences came in, and the first NaN."""
    result = runs.result
    ops = (*diff_view.leading(result), *result.faults)
    firsts = (runs.rows.get(first.index) for first in result.first_nonfinite)
    rows = [*map(runs.row_of, ops), *(row for row in firsts if row is not None)]
    return list(dict.fromkeys(rows))


def _numbers(runs: Runs, links: Sequence[Links]) -> dict[str, Any]:
    """Indices and links count from the operator's own row, so that they repeat and pack well."""
    ops = runs.result.ops
    comparisons = figures_of(runs)
    errors = [_relative(found) for found in comparisons]

    def relative(values: Iterable[int | None]) -> list[int | None]:
        return [None if value is None else value - row for row, value in enumerate(values)]

    def rows(indices: Iterable[int | None]) -> list[int | None]:
        return relative(None if index is None else runs.rows.get(index) for index in indices)

    # A cosine leaves NaN and infinity out, and so would flatter a result that is wrong by them.
    cosines = (
        None if found is None or found.max_abs_error == math.inf else found.cosine_similarity
        for found in comparisons
    )
    return {
        "notable": notable_rows(runs),
        "index": relative(op.index for op in ops),
        "expectedIndex": relative(op.expected_index for op in ops),
        "parent": rows(op.parent for op in ops),
        "origin": relative(_origin(runs, op) for op in ops),
        "reads": [
            [[other - row for other in rows] for rows in own.reads] for row, own in enumerate(links)
        ],
        "step": [op.step for op in ops],
        "trainStep": [own.train_step for own in links],
        "token": [own.token for own in links],
        "backward": [int(own.backward) for own in links],
        "rank": [op.rank for op in ops],
        "computes": [int(op.computes) for op in ops],
        "holdsNan": [int(any(r.comparison.actual_nan for r in op.results)) for op in ops],
        "masked": [int(found is not None and WITHOUT_MASK in found.notes) for found in comparisons],
        "ratio": [_rounded(op.ratio) for op in ops],
        "relative": [_rounded(error) for error in errors],
        "cosineGap": [_rounded(None if cosine is None else 1 - cosine) for cosine in cosines],
        "added": [_rounded(_added(ops, errors, row, own)) for row, own in enumerate(links)],
    }


def _origin(runs: Runs, op: OpResult) -> int | None:
    if not (op.cause and (origin := op.cause.origin)):
        return None
    return (runs.expected_rows if origin.expected else runs.rows).get(origin.op)


def _relative(found: Comparison | None) -> float | None:
    return None if found is None or found.relative_l2_error is None else relative_error(found)


def _added(
    ops: Sequence[OpResult], errors: Sequence[float | None], row: int, links: Links
) -> float | None:
    """The relative error that is an operator's own doing.

    A reference or a region starts from equal inputs, so all of that error counts. Against the other
    run, the error that its producers had is taken off. What it only inherited does not count.
    """
    op, error = ops[row], errors[row]
    if error is None or (op.verdict is Verdict.INHERITED and not op.is_source):
        return None
    if op.against is not Against.DUMP or not error:
        return error
    producers = [other for rows in links.reads for other in rows if ops[other].computes]
    if any(ops[other].against is not Against.DUMP for other in producers) and not op.is_culprit:
        return None  # how far its inputs were off is not known
    before = max((errors[other] or 0 for other in producers), default=0)
    return max(error - before, 0) if before < math.inf else None


def _rounded(value: float | None) -> float | None:
    if value is None or math.isnan(value):
        return None
    return float(f"{min(value, _INFINITE):.3g}") if value else 0


def _modules(ops: Sequence[OpResult]) -> list[str]:
    """Where a dump records no modules, the folders of names such as `block1/conv` stand in."""
    paths = [op.module for op in ops]
    if not any(paths):
        paths = [op.name.rpartition("/")[0].strip("/") for op in ops]
    return [path or _OUTSIDE for path in paths] if any(paths) else paths


def _column(cells: Sequence[str], width: int) -> dict[str, Any]:
    """`steps` are the differences between the places in `words` of one row and the one before."""
    distinct = {cell: at for at, cell in enumerate(dict.fromkeys(cells))}
    places = [distinct[cell] for cell in cells]
    return {
        "words": [text.clip(text.safe(cell), width) for cell in distinct],
        "steps": [at - before for at, before in zip(places, [0, *places], strict=False)],
    }
