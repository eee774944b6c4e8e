"""The top of the page: the terminal's answer, in the terminal's words."""

from collections.abc import Mapping
from typing import Any

from adump.analysis.compare.comparison import Basis
from adump.analysis.regions.outputs import Output
from adump.analysis.results import DiffResult
from adump.analysis.verdict.results import OpResult
from adump.report import commands, diff_view, limits, results_view
from adump.report.page.runs import Runs
from adump.report.text import clip

_MOST_OUTPUTS = 200
_LONGEST_FIELD = 2000


def answer_data(runs: Runs, needs_widening: bool = False) -> dict[str, Any]:
    result = runs.result
    leading, alike = diff_view.leading(result), diff_view.alike_faults(result.faults)
    statement = diff_view.statement(result)
    kinds = {(found.index, found.name): found.kind for found in result.nonfinite_results}
    outputs = sorted(
        result.outputs,
        key=lambda o: (o.close, (o.index, o.name) not in kinds, o.comparison.identical),
    )
    doubts = _doubts(result, needs_widening)
    return {
        "headline": _headline(result, doubts),
        "doubts": doubts,
        "tone": "bad" if result.first_fault else "doubtful" if doubts or not result else "good",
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
        "outputs": [_output(runs, found, kinds) for found in outputs[:_MOST_OUTPUTS]],
        "outputCount": len(outputs),
        "summary": diff_view.summary(result),
        "remarks": [
            (label, clip(value, _LONGEST_FIELD))
            for label, value in diff_view.remarks(result)
            if value != statement and value not in map(str, result.first_nonfinite)
        ],
        "actual": str(result.actual),
        "expected": result.expected and str(result.expected),
    }


def _doubts(result: DiffResult, needs_widening: bool) -> list[str]:
    """Why the answer is not green, where no operator is at fault."""
    if result.first_fault:
        return []
    found = [limit.doubt for limit in limits.limits_of(result) if limit.doubt]
    found += ["the precision ranking has modules to keep wide"] if needs_widening else []
    return [*limits.differences(result), *found]


def _headline(result: DiffResult, doubts: list[str]) -> str:
    """The terminal's, but a pass that leaves something open does not read as a plain one."""
    headline = diff_view.headline(result)
    if headline == "PASS" and doubts:
        return f"PASS, but with {limits.nonfinite_kind(result) or 'doubts'}"
    return headline


def _fault(runs: Runs, op: OpResult, alike: list[OpResult]) -> dict[str, Any]:
    row = runs.row_of(op)
    fields = [*diff_view.op_fields(op), *diff_view.alike_fields(alike)]
    return {
        "row": row,
        "title": diff_view.title(op),
        "fields": [(label, clip(value, _LONGEST_FIELD)) for label, value in fields],
        "commands": list(commands.after_fault(runs.result, op)),
    }


def _output(
    runs: Runs, found: Output, kinds: Mapping[tuple[int | None, str], str]
) -> dict[str, Any]:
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
        "holds": kinds.get((found.index, found.name)),
        "name": found.name if found.rank is None else f"{found.name} (rank {found.rank})",
        "signature": f"{found.dtype} {list(found.shape)}",
        "state": state,
        "detail": f"{detail}, after the runs chose differently" if found.after_choice else detail,
    }
