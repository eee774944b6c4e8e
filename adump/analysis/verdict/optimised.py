"""Checking the values that an operator's outputs had with the model's optimiser on."""

from msgspec import structs

from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.verdict.causes import Stated
from adump.analysis.verdict.facts import Check, Facts
from adump.analysis.verdict.results import Against
from adump.kernels.expected import Unchecked, Violation
from adump.model.errors import Caveat
from adump.model.operator import Operator
from adump.model.optimised import Rewrite, rewrites
from adump.model.tensor import Tensor


def _judged(op: Operator) -> list[tuple[Tensor, Rewrite]]:
    return [(t, how) for t, how in rewrites(op.workspaces) if t.has_data and not how.by_parts]


def pairs(op: Operator) -> list[TensorPair]:
    from adump.kernels.references.onnx.optimised import expectation

    found = []
    for tensor, rewrite in _judged(op):
        due = expectation(op, tensor, rewrite)
        found.append(
            TensorPair(
                tensor.name,
                tensor,
                due.values,
                bound=due.bound,
                finding=due.finding,
                notes=due.notes,
            )
        )
    return found


def checked(facts: Facts, op: Operator, metrics: bool) -> Facts:
    """`facts`, with that check. One that passes leaves only its notes."""
    if not (judged := _judged(op)):
        return facts
    from adump.kernels.references.onnx.optimised import explanation

    try:
        results = tuple(pair.result(metrics) for pair in pairs(op))
    except (Unchecked, Violation) as stop:
        check = Check(failed=isinstance(stop, Violation), cause=Stated(str(stop)))
        return structs.replace(facts, optimised=check)
    for result, (_, rewrite) in zip(results, judged, strict=True):
        if not result.comparison.passed:
            cause = Stated(explanation(op, rewrite))
            check = Check(Against.OPTIMISED, results, failed=True, cause=cause)
            return structs.replace(facts, optimised=check)
    notes = (note for r in results for note in r.comparison.notes if isinstance(note, Caveat))
    return structs.replace(facts, notes=(*facts.notes, *dict.fromkeys(notes)))
