"""A diff as one self-contained page."""

import base64
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

import adump
from adump.analysis.compare.error_map import error_map
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.results import DiffResult
from adump.analysis.verdict.results import Against, OpResult
from adump.kernels.catalogue import own_operator
from adump.model.blocks import Shape
from adump.model.errors import AdumpError
from adump.model.flow import flow_of
from adump.model.operator import Operator
from adump.report import commands, diff_view, plots, results_view, text
from adump.report.operator_view import metadata_fields, traceback_lines
from adump.storage.outputs import new_file

MOST_PICTURED = 12
MOST_DETAILED = 200
_PICTURED_RESULTS = 2
_TEXT_BYTES = 2_000_000  # for each of the table's columns of text
_NARROWEST_CELL, _WIDEST_CELL = 6, 300
_LONGEST_FIELD = 2000
_MOST_INPUTS = 50
_LARGEST_CHANNEL = 1 << 22


def write_report(result: DiffResult, path: Path, overwrite: bool) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adump.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["text"] = text.safe
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    sources = [op for op in result.ops if op.is_source]
    faults = result.faults + sources
    page = environment.get_template("report.html").render(
        result=result,
        version=adump.__version__,
        headline=diff_view.headline(result),
        statement=diff_view.opening(result),
        partings=list(results_view.fields(result)),
        summary=diff_view.summary(result),
        remarks=list(diff_view.remarks(result)),
        colours=plots.COLOURS,
        overview=_image(plots.overview(result.ops)),
        faults=[
            _fault(result, op, at < MOST_PICTURED) for at, op in enumerate(faults[:MOST_DETAILED])
        ],
        more_faults=max(len(faults) - MOST_DETAILED, 0),
        table=_table(result.ops),
    )
    with new_file(path, overwrite) as scratch:
        scratch.write_text(page, "utf-8")


def _image(figure: Figure) -> str:
    return f"data:image/png;base64,{base64.b64encode(plots.encode(figure)).decode()}"


def _table(ops: Sequence[OpResult]) -> dict[str, Any]:
    """Columns, with each distinct text stored once and cut so that the page stays small."""

    def texts(cells: list[str]) -> dict[str, Any]:
        distinct = {cell: at for at, cell in enumerate(dict.fromkeys(cells))}
        safe = [text.safe(cell) for cell in distinct]
        bytes_per_character = len(json.dumps(safe)) / (sum(map(len, safe)) + 4 * len(safe) or 1)
        affordable = _TEXT_BYTES / (bytes_per_character * len(safe) or 1)
        width = int(min(max(affordable, _NARROWEST_CELL), _WIDEST_CELL))
        return {
            "words": [text.clip(cell, width) for cell in safe],
            "rows": [distinct[c] for c in cells],
        }

    def ratio(value: float | None) -> float | None:
        return value and float(f"{min(value, 1e308):.3g}")

    return {
        "index": [op.index for op in ops],
        "rank": [op.rank for op in ops] if any(op.rank is not None for op in ops) else None,
        "step": [op.step for op in ops] if any(op.step for op in ops) else None,
        "ratio": [ratio(op.ratio) for op in ops],
        **{
            name: texts([str(getattr(op, name)) for op in ops])
            for name in ("verdict", "name", "type")
        },
        "detail": texts([diff_view.detail(op) for op in ops]),
    }


def _fault(result: DiffResult, found: OpResult, pictured: bool) -> dict[str, Any]:
    about = {
        "op": found,
        "title": diff_view.title(found),
        "evidence": list(diff_view.op_fields(found)),
        "next": list(commands.after_fault(result, found)),
        "traceback": traceback_lines(found.exception) if found.exception else [],
    }
    details: dict[str, Any] = {"metadata": [], "inputs": [], "tensors": []}
    assert result.job is not None
    if found.index is None:  # only the expected run has it
        return {**about, **details, "pictured": pictured}
    try:
        with result.job.reopened(found, with_pairs=pictured) as (dump, op, pairs):
            details["metadata"] = [
                (k, text.clip(v, _LONGEST_FIELD)) for k, v in metadata_fields(op)
            ]
            offset = found.index - op.index
            producers = flow_of(dump, op).producers[:_MOST_INPUTS]
            for tensor, use in zip(op.inputs, producers, strict=False):
                producer = "source data" if tensor.digest else "not known"
                if use:
                    name = dump.ops[use.op].name
                    producer = f"op {use.op + offset}  {name}  ({use.type.word} {use.slot})"
                details["inputs"].append((tensor.title, tensor.name, tensor.signature, producer))
            wrong = [
                c for c, r in zip(pairs, found.results, strict=False) if r.comparison.mismatched
            ]
            for pair in wrong[:_PICTURED_RESULTS]:
                details["tensors"] += _pictures(op, pair, found.against is not Against.POISON)
    except AdumpError as error:
        details["metadata"].append(("unreadable", str(error)))
    return {**about, **details, "pictured": pictured}


def _pictures(op: Operator, pair: TensorPair, has_expected: bool) -> Iterator[dict[str, Any]]:
    if (check := pair.check()) is None:
        return
    shape, axes = check.actual.shape, check.actual.axes or check.expected.axes
    known_axes = own_operator(op.type).output_axes
    channel = len(known_axes) == len(shape) == 3  # an interpolation: [batch, symbol, subcarrier]
    views: list[Shape] = [(0,), (1,)] if channel else [tuple(range(len(shape) - 1))]
    found = error_map(check, views)
    images = {}
    for row_axes, grid in zip(views, found.grids, strict=True):
        x, y = plots.axis_names(known_axes if channel else axes, len(shape), row_axes)
        title = "The largest error that falls in each cell; the ring marks the worst element"
        images[f"heat map of error, {y} by {x}"] = plots.heat_map(found, grid, (x, y), title)
    if channel and has_expected and found.worst and shape[1] * shape[2] <= _LARGEST_CHANNEL:
        images["magnitude and phase of actual and expected"] = plots.channel(
            check, found.worst[0].index[0]
        )
    images["histogram of error over tolerance"] = plots.error_histogram(found)
    yield {
        "label": pair.label,
        "images": {words: _image(figure) for words, figure in images.items()},
        "worst": [
            (
                list(e.index),
                *text.apart(e.actual, e.expected),
                *map(text.number, (e.error, e.ratio)),
            )
            for e in (found.worst if has_expected else ())
        ],
    }
