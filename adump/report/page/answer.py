"""The top of the page: the terminal's answer, in the terminal's words."""

from typing import Any

from adump.analysis import coverage
from adump.analysis.compare.comparison import ALL_NAN, Basis
from adump.analysis.regions.outputs import Output
from adump.analysis.results import DiffResult
from adump.analysis.verdict.results import OpResult, Verdict
from adump.report import commands, diff_view, results_view
from adump.report.operator_view import device_fields
from adump.report.page.runs import Runs
from adump.report.text import clip

_MOST_OUTPUTS = 200
_LONGEST_FIELD = 2000


def answer_data(runs: Runs) -> dict[str, Any]:
    result = runs.result
    leading, alike = diff_view.leading(result), diff_view.alike_faults(result.faults)
    statement = diff_view.statement(result)
    outputs = sorted(result.outputs, key=lambda o: (o.close, o.comparison.identical))
    return {
        "headline": diff_view.headline(result),
        "tone": _tone(result),
        "opening": diff_view.opening(result),
        "partings": list(results_view.fields(result)),
        "faults": [
            _fault(runs, op, alike.get(op.index, [])) for op in leading[: diff_view.IN_FULL]
        ],
        "moreFaults": max(len(leading) - diff_view.IN_FULL, 0),
        "nonfinite": [
            {"kind": first.kind, "text": str(first), "row": runs.rows.get(first.index)}
            for first in result.first_nonfinite
        ],
        "outputs": [_output(runs, found) for found in outputs[:_MOST_OUTPUTS]],
        "outputCount": len(outputs),
        "summary": diff_view.summary(result),
        "remarks": [
            (label, clip(value, _LONGEST_FIELD))
            for label, value in diff_view.remarks(result)
            if value != statement and label != "non-finite"
        ],
        "actual": str(result.actual),
        "expected": result.expected and str(result.expected),
    }


def _tone(result: DiffResult) -> str:
    """Green is for a pass that leaves nothing open."""
    if result.first_fault:
        return "bad"
    comparisons = (found.comparison for op in result.ops for found in op.results)
    weak = any(ALL_NAN in c.notes or c.basis is Basis.STATISTICS for c in comparisons)
    unchecked = coverage.unchecked_types(result.ops) or result.left_out or result.unrecorded
    return "good" if result and not (result.first_nonfinite or weak or unchecked) else "doubtful"


def _fault(runs: Runs, op: OpResult, alike: list[OpResult]) -> dict[str, Any]:
    row = runs.row_of(op)
    fields = [*diff_view.op_fields(op), *diff_view.alike_fields(alike)]
    if op.verdict is Verdict.FAILED:
        device = device_fields(runs.call(row).op.device_infos)
        fields += [(label, value) for label, value in device if label == "changed"]
    return {
        "row": row,
        "title": diff_view.title(op),
        "fields": [(label, clip(value, _LONGEST_FIELD)) for label, value in fields],
        "commands": list(commands.after_fault(runs.result, op)),
    }


def _output(runs: Runs, found: Output) -> dict[str, Any]:
    comparison = found.comparison
    if comparison.basis is Basis.NOTHING:
        state, detail = "not compared", comparison.reason
    elif comparison.identical:
        state, detail = "identical", ""
    else:
        state = "agrees" if comparison.passed else "rounding only" if found.close else "differs"
        detail = results_view.how_far(comparison)
        if comparison.basis is Basis.STATISTICS:
            detail = comparison.reason or "by its statistics alone"
    return {
        "row": runs.rows.get(found.index),
        "name": found.name if found.rank is None else f"{found.name} (rank {found.rank})",
        "signature": f"{found.dtype} {list(found.shape)}",
        "state": state,
        "detail": f"{detail}, after the runs chose differently" if found.after_choice else detail,
    }
