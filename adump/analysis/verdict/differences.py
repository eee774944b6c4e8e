"""What differs between an operator and its partner, and whether its inputs explain that."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.analysis.compare import tensor_pairs as cases
from adump.analysis.compare.comparison import Basis, Comparison
from adump.analysis.compare.tolerance import Override, loosest
from adump.analysis.results import OpResult, Verdict
from adump.kernels.expected import operator_precision
from adump.model import values
from adump.model.operator import ARRAY, Operator
from adump.model.tensor import Tensor

# Without a reference: an error that grows more than this from inputs to outputs is the operator's.
_GROWTH = 100
# Rounding differences, which fail no diff, may grow only this much in one operator.
_DRIFT_GROWTH = 8


class Difference(NamedTuple):
    """An input that is not the same in both runs."""

    label: str
    digest: str
    close: bool | None  # within tolerance; None without the data to tell


@dataclass(slots=True)
class Evidence:
    """`result.verdict` is final, unless it is `inherited`: that is settled by the data's flow."""

    result: OpResult
    differences: tuple[Difference, ...] = ()
    made: tuple[str, ...] = ()  # the digests of its results
    numbers: tuple[tuple[str, ...], ...] = ()  # see `changed_numbers`
    drift: bool = False  # rounding in earlier operators would account for the difference
    cleared: bool = False  # by its reference, or by a tolerance of the user's
    problem: str = ""
    error: str = ""


def only_nonfinite(own: OpResult, inputs: list[tuple[Tensor, Comparison]]) -> bool:
    """Whether it was handed NaN or infinity that its partner was not, and is wrong only in what it
    made of them: x + (y - x) and y are the same formula until x is infinite."""
    handed = any(comparison.max_abs_error == math.inf for _, comparison in inputs)
    wrong = [result.comparison for result in own.results if not result.comparison.passed]
    return handed and all(
        c.max_abs_error == math.inf
        and (c.mismatched or 0) <= (c.expected_nan or 0) + (c.expected_inf or 0)
        for c in wrong
    )


def weigh(
    evidence: Evidence, op: Operator, inputs: list[Comparison], cleared: bool, overridden: bool
) -> None:
    """The outputs differ and so do the inputs: decide whether the one explains the other."""
    outputs = [r.comparison for r in evidence.result.results if not r.comparison.passed]
    precision = operator_precision(op) or loosest(*op.tensors)
    unit = precision.unit if precision else 0.0
    grown = max(map(_error, outputs))
    if not cleared and grown > _GROWTH * max(unit, *map(_peak_error, inputs)):
        evidence.result.notes += (_growth_note(inputs, grown),)
        return
    evidence.result.verdict = Verdict.INHERITED
    evidence.cleared = cleared or overridden
    small = grown <= min(4 * math.sqrt(unit), 0.1)
    gentle = grown <= _DRIFT_GROWTH * (unit + max(map(_error, inputs))) and max(
        comparison.ratio or math.inf for comparison in outputs
    ) <= 1 + _DRIFT_GROWTH * max(comparison.ratio or 0 for comparison in inputs)
    gentle = gentle and not any(_is_scaled(comparison, inputs, unit) for comparison in outputs)
    evidence.drift = small and (cleared or gentle) and not overridden
    evidence.cleared |= gentle


def _is_scaled(output: Comparison, inputs: list[Comparison], unit: float) -> bool:
    """Whether the error lies along the values, more than the inputs explain. Rounding scatters."""
    along = math.sqrt(max(_error(output) ** 2 - 2 * (1 - (output.cosine_similarity or 0)), 0))
    return output.size > 16 and along > 2 * (unit + max(map(_error, inputs)))


def _growth_note(inputs: list[Comparison], grown: float) -> str:
    before = max(map(_error, inputs))
    return f"the relative error grows from {before:.2g} in its inputs to {grown:.2g}"


def _error(comparison: Comparison) -> float:
    finite = comparison.max_abs_error != math.inf and comparison.relative_l2_error is not None
    return (comparison.relative_l2_error or 0.0) if finite else math.inf


def _peak_error(comparison: Comparison) -> float:
    """The largest error over the data's RMS, since an operator may pick out the worst elements."""
    peak = (comparison.max_abs_error or 0) / (comparison.rms_error or 1)
    return _error(comparison) * max(peak, 1)


def differing_inputs(
    op: Operator, partner: Operator, override: Override, recent: dict[Hashable, Comparison]
) -> list[tuple[Tensor, Comparison]]:
    if op.type != partner.type:  # fused or replaced: only the first input is sure to correspond
        pairs = list(zip(op.inputs[:1], partner.inputs[:1], strict=False))
    else:
        pairs = list(zip(op.inputs, partner.inputs, strict=False))
    found, precision = [], operator_precision(op)
    for a, e in pairs:
        case = cases.TensorPair(a.label, a, e, override, precision)
        known = recent.get(case.key())
        found.append((a, case.result().comparison if known is None else known))
    return [
        (tensor, comparison)
        for tensor, comparison in found
        if not comparison.identical
        and not (comparison.basis is Basis.STATISTICS and comparison.ratio == 0)
        and (tensor.digest or comparison.basis is not Basis.NOTHING)
    ]


def changed_arguments(op: Operator, partner: Operator) -> tuple[str, ...]:
    if op.type != partner.type:
        other = ARRAY not in (op.type, partner.type) and op.name == partner.name
        return (f"changed type: the expected operator is a {partner.type}",) * other
    if not op.arguments and not partner.arguments:
        return ()
    ours, theirs = (values.encode_all(side.attrs) for side in (op, partner))
    if not (ours and theirs):  # a format that keeps no arguments
        return ()
    return tuple(
        f"changed argument: {name} is {_shown(op, name)}, expected {_shown(partner, name)}"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
        and not _rounded_alike(ours.get(name), theirs.get(name))
    )


def _rounded_alike(actual: object, expected: object) -> bool:
    floats = isinstance(actual, float) and isinstance(expected, float)
    return floats and math.isclose(actual, expected, rel_tol=1e-6)  # type: ignore[arg-type]


def changed_numbers(op: Operator, partner: Operator) -> tuple[tuple[str, ...], ...]:
    """A number that one operator returns, such as a norm, reaches the next as an argument.

    For each changed argument, the digests that it would have as a tensor; nothing unless all are
    numbers.
    """
    ours, theirs = op.attrs, partner.attrs
    changed = [ours.get(name) for name in ours | theirs if ours.get(name) != theirs.get(name)]
    if not all(
        type(value) is float or (type(value) is int and abs(value) < 2**31) for value in changed
    ):
        return ()
    kinds = {float: ("f2", "f4", "f8"), int: ("i4", "i8")}
    with np.errstate(over="ignore"):
        return tuple(
            tuple(Tensor.of(np.array(value, kind)).content_digest() for kind in kinds[type(value)])
            for value in changed
        )


def _shown(op: Operator, name: str) -> str:
    return repr(op.arguments[name])[:60] if name in op.arguments else "absent"


def fingerprint(tensor: Tensor) -> str:
    """What tells this content from others in its dump, whatever the format keeps of it."""
    statistics = tensor.recorded_statistics
    return tensor.content_digest() or (f"{tensor.size} {statistics}" if statistics else "")
