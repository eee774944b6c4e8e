"""One tensor of an operator, beside what it should be."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adump.analysis.compare.comparison import element_check
from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.results import TensorResult
from adump.analysis.compare.tolerance import Tolerance
from adump.analysis.verdict.gather import FactFinder
from adump.analysis.verdict.results import Against, OpResult
from adump.kernels.catalogue import own_operator
from adump.kernels.expected import Unchecked, Violation
from adump.model import dtypes
from adump.model.blocks import Box, Shape
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor

_NOT_KEPT = "The verdict rests on a float64 evaluation, which was too large to keep. "


class Call(NamedTuple):
    """An operator, with what a diff knows of it."""

    op: Operator
    partner: Operator | None = None
    result: OpResult | None = None


class Block(NamedTuple):
    """The elements of a box. `outside` marks those that are outside their bound."""

    got: Array
    outside: Array
    expected: Array | None = None
    error: Array | None = None
    bound: Array | None = None


@dataclass(frozen=True)
class Beside:
    """Without a `check` the tensor stands alone, and `note` says why."""

    tensor: Tensor
    axes: tuple[str, ...]
    against: Against | None = None
    check: ElementCheck | None = None
    note: str = ""
    worst: Shape | None = None  # where the diff found the largest error over its bound

    @property
    def shape(self) -> Shape:
        """A scalar has one axis here."""
        return self.tensor.shape or (1,)

    @property
    def has_expected(self) -> bool:
        return self.check is not None and self.against is not Against.POISON

    def block(self, box: Box) -> Block:
        box = box if self.tensor.shape else ()
        got = np.atleast_1d(self.tensor.read(box))
        if self.check is None:
            return Block(got, np.zeros(got.shape, bool))
        expected = np.atleast_1d(self.check.expected.read(box))
        bound = np.atleast_1d(self.check.bound.read(box)) if self.check.bound else None
        judged = self.check.judge(got, expected, bound)
        if not self.has_expected:
            return Block(got, judged.bad)
        return Block(got, judged.bad, expected, judged.error, judged.allowed)


def tensors_of(op: Operator) -> dict[str, Tensor]:
    """By the labels that a diff gives them, the results first."""
    after = {f"{tensor.label} after": tensor for tensor in op.changed_inputs}
    rest = {tensor.label: tensor for tensor in (*op.inputs, *op.workspaces)}
    return {tensor.label: tensor for tensor in op.outputs} | after | rest


def judged_result(call: Call, label: str) -> TensorResult | None:
    return next((r for r in (call.result.results if call.result else ()) if r.label == label), None)


def choices(call: Call, label: str) -> list[Against]:
    """What a tensor may be held against. The first is what its verdict rests on, if any."""
    found: list[Against] = []
    judged = judged_result(call, label)
    decided = call.result.against if call.result else None
    if judged and decided and (decided is not Against.REGION or judged.evaluated):
        found.append(decided)
    if (tensor := tensors_of(call.op).get(label)) is None:
        return found
    is_result = tensor.type is TensorType.OUTPUT or label.endswith(" after")
    if call.partner and tensor.type is not TensorType.WORKSPACE:
        found.append(Against.DUMP)
    if is_result and call.op.traits.computes and (call.partner or not call.result):
        found.append(Against.REFERENCE)
    return list(dict.fromkeys(found))


def beside(finder: FactFinder, call: Call, label: str, against: Against | None) -> Beside:
    """Raises `AdumpError` if the tensor has no values to show."""
    # A diff labels the values of an optimised run by the names of the workspaces that hold them.
    tensors = {tensor.name: tensor for tensor in call.op.workspaces} | tensors_of(call.op)
    judged, tensor = judged_result(call, label), tensors.get(label)
    decided = call.result.against if call.result and judged else None
    found: ElementCheck | str = ""
    if against is Against.REGION and judged and judged.evaluated:
        found = judged.evaluated
    elif tensor is None:
        raise AdumpError(f"the dump holds no values for {label} of this operator")
    elif not tensor.has_data:
        raise AdumpError(f"{label} has no data: {tensor.note or 'only its description was kept'}")
    elif against:
        found = _check(finder, call, label, against)
    if isinstance(found, str):
        assert tensor is not None
        shown = Beside(tensor, _axes(call.op, tensor), note=(found + _order(tensor, None)).strip())
    else:
        worst = judged.comparison.worst if judged and against is decided else None
        lost = call.result and call.result.against is Against.REGION and not _has_region(call)
        shown = Beside(
            found.actual,
            _axes(call.op, found.actual, found.expected),
            against,
            found,
            note=(_NOT_KEPT if lost else "") + _rule(found, against) + _order(tensor, against),
            worst=worst.index if worst else None,
        )
    if not shown.tensor.size:
        raise AdumpError(f"{label} is empty")
    return shown


def _has_region(call: Call) -> bool:
    return bool(call.result and any(result.evaluated for result in call.result.results))


def _check(finder: FactFinder, call: Call, label: str, against: Against) -> ElementCheck | str:
    """The check, or why there is none."""
    op, partner, _ = call
    if against is Against.DUMP and partner is None:
        return "It has no partner in the expected run."
    try:
        pairs = finder.pairs(op, partner, against)
    except (Unchecked, Violation) as why:
        return f"There are no expected values: {why}."
    pair = next((pair for pair in pairs if pair.label == label), None)
    ours, theirs = (pair.actual, pair.expected) if pair else (tensors_of(op).get(label), None)
    if pair is None and against is Against.DUMP and partner:  # an input
        theirs = tensors_of(partner).get(label)
    if ours is None or theirs is None or not theirs.has_data:
        return "There are no expected values for this tensor."
    if ours.shape != theirs.shape:
        return f"The expected tensor has another shape: {list(theirs.shape)}."
    if (ours.dtype_name == dtypes.BYTES) != (theirs.dtype_name == dtypes.BYTES):
        return "One side has no known dtype; try --dtype."
    override = finder.rules.override(op.name, finder.override)
    return (pair and pair.check()) or element_check(ours, theirs, override)


def _rule(check: ElementCheck, against: Against | None) -> str:
    """What the expected values and the bound are, in words."""
    if against is Against.POISON:
        return "The marked elements still hold the poison: the kernel never wrote them."
    source = {
        Against.REFERENCE: "Expected is its reference, on its own inputs.",
        Against.DUMP: "Expected is what the other run recorded.",
        Against.OPTIMISED: "Got is the optimised value, and expected is what its nodes give.",
        Against.REGION: "These are the values that the comparison of the programs used.",
    }[against or Against.DUMP]
    rtol, atol = check.tolerance.rtol, check.tolerance.atol
    if check.bound is not None:
        return f"{source} The bound is the reference's own."
    if check.tolerance == Tolerance():
        return f"{source} They must be equal."
    if check.tolerance.steps:
        return f"{source} The bound is one step of {check.tolerance.steps}."
    return f"{source} The bound is {rtol:.3g} * |expected| + {atol:.3g}."


def _order(tensor: Tensor | None, against: Against | None) -> str:
    """A product reads a transposed view of its weight, so say which of the two is shown."""
    if tensor is None or tensor.type is not TensorType.INPUT:
        return ""
    if tensor.order == tuple(range(len(tensor.shape))):
        return ""
    name, read = tensor.variable or tensor.label, list(tensor.shape)
    stored = [tensor.shape[axis] for axis in tensor.order]
    if against is Against.REGION:
        return (
            f" The map and the indices are of {name} as it is stored, {stored}; "
            f"the operator reads it transposed, as {read}."
        )
    if tensor.variable:
        return (
            f" The map and the indices are of the transposed view that the operator reads, {read}; "
            f"{name} is stored as {stored}."
        )
    return ""


def _axes(op: Operator, *tensors: Tensor) -> tuple[str, ...]:
    rank = len(tensors[0].shape) or 1
    known = own_operator(op.type).output_axes if tensors[0].type is TensorType.OUTPUT else ()
    names = (*(tensor.axes for tensor in tensors), known)
    numbered = tuple(f"axis {axis}" for axis in range(rank))
    return next((tuple(axes) for axes in names if len(axes) == rank), numbered)
