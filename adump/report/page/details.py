"""What the page shows of an operator that is opened. No tensor is read for it."""

from collections.abc import Iterator
from typing import Any

from adump.analysis.schedule.parts import RankPart
from adump.analysis.verdict.causes import LogicDiffers
from adump.analysis.verdict.results import Verdict
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.report import commands, diff_view, operator_view
from adump.report.page import packing
from adump.report.page.runs import Runs
from adump.report.text import clip
from adump.report.values import beside
from adump.report.values.beside import Call

_LONGEST_FIELD = 2000
_MOST_TENSORS = 200
_MOST_IN_A_REGION = 100


def details_data(runs: Runs, row: int) -> Any:
    call = runs.call(row)
    op, found = call.op, runs.result.ops[row]
    evidence = list(diff_view.op_fields(found))
    for tensor in found.results:
        if tensor.comparison.passed:
            evidence += [("note", note) for note in tensor.comparison.notes]
    # The time differs for every operator, and would take most of a large file's room.
    about = (f for f in operator_view.metadata_fields(op) if f[0] != "time" or found.is_culprit)
    record = [
        *(f for f in about if f not in evidence),
        *operator_view.device_fields(op.device_infos),
    ]
    wrong = found.is_culprit or found.is_source
    return packing.shown(
        {
            "evidence": [(label, clip(value, _LONGEST_FIELD)) for label, value in evidence],
            "record": [(label, clip(value, _LONGEST_FIELD)) for label, value in record],
            "rule": found.rule,
            "commands": list(commands.after_fault(runs.result, found)) if wrong else [],
            "traceback": operator_view.traceback_lines(op.exception) if op.exception else [],
            "tensors": list(tensors_data(call))[:_MOST_TENSORS],
            "sides": _sides(runs, call),
        }
    )


def tensors_data(call: Call) -> Iterator[dict[str, Any]]:
    """The tensors that the verdict rests on come first, and of those the wrong ones."""
    tensors = beside.tensors_of(call.op)
    results = sorted(call.result.results if call.result else (), key=lambda r: r.comparison.passed)
    for label in dict.fromkeys([*(result.label for result in results), *tensors]):
        tensor, judged = tensors.get(label), beside.judged_result(call, label)
        entry: dict[str, Any] = {"label": label, "against": beside.choices(call, label)}
        if judged:
            entry["signature"] = f"{judged.dtype} {list(judged.shape)}"
            entry["finding"] = judged.comparison.reason
        if tensor:
            entry |= {"signature": tensor.signature, "name": tensor.variable or tensor.name}
            if tensor.type is TensorType.INPUT and tensor in call.op.inputs:
                entry["input"] = call.op.inputs.index(tensor)
            if not tensor.has_data:
                recorded = tensor.recorded_statistics
                entry["noData"] = (recorded and operator_view.statistics_text(recorded)) or ""
        yield entry


def _sides(runs: Runs, call: Call) -> list[list[dict[str, Any]]] | None:
    """What each run does here: a region's operators, or else two calls that differ."""
    op, partner, found = call
    assert found is not None
    if isinstance(found.cause, LogicDiffers):
        sides = zip(
            runs.parts(found), found.cause.positions, (runs.rows, runs.expected_rows), strict=True
        )
        return [_region(runs, *side) for side in sides]
    if partner and (found.is_culprit or found.verdict is Verdict.INHERITED):
        ours, theirs = _call(op, None), _call(partner, None)
        if any(ours[key] != theirs[key] for key in ("type", "facts")):
            return [[ours], [theirs]]
    return None


def _region(
    runs: Runs, part: RankPart | None, positions: tuple[int, ...], rows: dict[int, int]
) -> list[dict[str, Any]]:
    if part is None:
        return []
    ops = runs.dump(part).ops
    found = [_call(ops[at], rows.get(at + part.offset)) for at in positions[:_MOST_IN_A_REGION]]
    if more := len(positions) - len(found):
        found.append({"row": None, "name": "", "type": f"and {more:,} more", "facts": []})
    return found


def _call(op: Operator, row: int | None) -> dict[str, Any]:
    """`facts` are short texts, so that the page can mark those which the other side lacks."""
    arguments = (operator_view.named_values({name: value}) for name, value in op.attrs.items())
    shapes = (f"{tensor.label}: {list(tensor.shape)}" for tensor in (*op.inputs, *op.outputs))
    types = ", ".join(dict.fromkeys(tensor.dtype_name for tensor in (*op.inputs, *op.outputs)))
    facts = [*arguments, *shapes, *filter(None, [types])][:_MOST_TENSORS]
    return {"row": row, "name": clip(op.name, _LONGEST_FIELD), "type": op.type, "facts": facts}
