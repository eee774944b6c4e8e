"""Each result of an operator beside what it should be: by a reference, a partner or the poison."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from adump.analysis.compare.comparison import (
    Basis,
    Comparison,
    MixedTypes,
    compare_tensors,
    element_check,
)
from adump.analysis.compare.elements import ElementCheck
from adump.analysis.compare.results import TensorResult
from adump.analysis.compare.tolerance import NO_OVERRIDE, Override
from adump.kernels.expected import Reference, Unchecked, operator_precision, targets
from adump.model import adapters, dtypes, poison
from adump.model.blocks import Box, c_strides
from adump.model.dtypes import Array, Precision
from adump.model.errors import Caveat
from adump.model.operator import ARRAY, Operator
from adump.model.records import TensorType
from adump.model.sources import StridedSource
from adump.model.tensor import Tensor
from adump.model.values import TensorRef, leaves

_EXACT = Override(0, 0)


@dataclass(frozen=True, slots=True)
class TensorPair:
    """A side is None where that tensor does not exist."""

    label: str
    actual: Tensor | None
    expected: Tensor | None
    override: Override = NO_OVERRIDE
    declared: Precision | None = None
    bound: Tensor | None = None
    reference: Reference | None = None
    position: int = 0  # among the operator's results
    finding: str = ""  # see `Expected`
    notes: tuple[str, ...] = ()

    def check(self) -> ElementCheck | None:
        """None unless both sides have data of one shape."""
        a, e = self.actual, self.expected
        if a is None or e is None or a.shape != e.shape or not (a.has_data and e.has_data):
            return None
        return element_check(a, e, self.override, self.declared, self.bound)

    def key(self) -> Hashable:
        """Equal for pairs that compare the same values by the same rule; None if not known."""
        a, e = self.actual, self.expected
        if not (a and e and a.digest and e.digest and a.has_data and e.has_data) or a.batch:
            return None
        if a.shape != e.shape or a.strides != e.strides or a.layout or e.layout:
            return None
        contents = [(side.digest, side.dtype_name, side.big_endian) for side in (a, e)]
        return *contents, a.size, self.override, self.declared

    def result(self, metrics: bool = False) -> TensorResult:
        a, e = self.actual, self.expected
        if a is not None and e is not None:
            found = compare_tensors(a, e, self.override, self.declared, self.bound, metrics)
            if self.reference:  # a reference's type is always wider, which is not worth a note
                notes = tuple(note for note in found.notes if not isinstance(note, MixedTypes))
                found = replace(found, notes=notes)
            if self.finding and not self.override:
                found = replace(found, passed=False, reason=self.finding)
            if told := (
                *self.notes,
                *(side.note for side in (a, e) if side.note and side.has_data),
            ):
                found = replace(found, notes=found.notes + told)
        else:
            found = Comparison(False, Basis.STRUCTURE, reason="missing" if e else "not expected")
        shown = a or e
        assert shown is not None
        return TensorResult(self.label, shown.dtype_name, shown.shape, found)


def beside_reference(op: Operator, reference: Reference, override: Override) -> list[TensorPair]:
    """Raises `Unchecked` where the reference does not apply."""
    if not op.traits.computes:
        raise Unchecked("it computes nothing")
    for tensor in op.inputs if reference.reads_every_input else ():
        if not tensor.has_data and tensor.size:
            why = f": {tensor.note}" if tensor.note else ""
            raise Unchecked(f"no data for {tensor.title}{why}")
    if op.results and not any(tensor.has_data for tensor in op.results):
        raise Unchecked(f"no data for {op.results[0].label}")
    pairs = []
    expectations = reference.expect(op)
    judged = targets(op, expectations)
    for position, (actual, expected) in enumerate(zip(judged, expectations, strict=True)):
        if expected and actual:
            label = actual.label if actual in op.outputs else f"{actual.label} after"
            pairs.append(
                TensorPair(
                    label,
                    actual,
                    expected.values,
                    override,
                    declared=operator_precision(op, actual),
                    bound=expected.bound,
                    reference=reference,
                    position=position,
                    finding=expected.finding,
                    notes=expected.notes,
                )
            )
        elif expected and not op.unstored:
            pairs.append(TensorPair(f"output {position}", None, expected.values))
    for extra in (tensor for tensor in op.outputs if tensor not in judged):
        # A count or a flag beside the arrays is no fault if the reference leaves it out.
        number = pairs and not extra.shape and not dtypes.is_floating(extra.dtype_name)
        if (
            number
            and op.outputs[0].shape
            and TensorRef(TensorType.OUTPUT, 0) in leaves(op.arguments)
        ):
            note = Caveat(
                f"its reference does not give the number that it returned ({extra.label})"
            )
            pairs[0] = replace(pairs[0], notes=(*pairs[0].notes, note))
        else:
            pairs.append(TensorPair(extra.label, extra, None))
    return pairs


def beside_partner(actual: Operator, expected: Operator, override: Override) -> list[TensorPair]:
    def pair(label: str, a: Tensor | None, e: Tensor | None) -> TensorPair:
        declared = [operator_precision(op, t) for op, t in ((actual, a), (expected, e))]
        coarsest = max(filter(None, declared), key=lambda found: found.unit, default=None)
        return TensorPair(label, a, e, override, coarsest)

    ours, theirs = ({tensor.index: tensor for tensor in op.outputs} for op in (actual, expected))
    theirs = _by_name(ours, theirs)
    for raw, side, other in ((actual, ours, theirs), (expected, theirs, ours)):
        if raw.traits.shapeless:
            side.update({at: _shaped(side[at], other[at]) for at in side.keys() & other.keys()})
    pairs = [
        pair(f"output {slot}", ours.get(slot), theirs.get(slot)) for slot in sorted(ours | theirs)
    ]
    if ARRAY not in (actual.type, expected.type):
        for a, e in zip(actual.inputs, expected.inputs, strict=False):
            if a.after or e.after:
                pairs.append(pair(f"{a.label} after", a.after or a, e.after or e))
    return pairs


def _by_name(ours: dict[int, Tensor], theirs: dict[int, Tensor]) -> dict[int, Tensor]:
    """`theirs`, with each output in the slot of ours of the same name: a dict pairs by key."""
    if [t.name for t in ours.values()] == [t.name for t in theirs.values()]:
        return theirs
    rest, found = list(theirs.values()), {}
    for slot, tensor in ours.items():
        if same := next(
            (other for other in rest if tensor.name and other.name == tensor.name), None
        ):
            found[slot] = rest.pop(rest.index(same))
    misplaced = adapters.in_other_places(*([t.name for t in s.values()] for s in (ours, theirs)))
    if not found and not misplaced:
        return theirs
    taken = ours if misplaced else found
    free = (slot for slot in itertools.count() if slot not in taken)
    return found | dict(zip(free, rest, strict=False))


def _shaped(raw: Tensor, other: Tensor) -> Tensor:
    """A raw file's values in the other side's shape, if they fill it."""
    if raw.size != other.size or not isinstance(raw.source, StridedSource):
        return raw
    source = replace(raw.source, strides=c_strides(other.shape))
    return replace(raw, shape=other.shape, source=source, strides=None)


def beside_poison(op: Operator) -> list[TensorPair]:
    """Each poisoned output beside itself with the pattern taken out."""
    outputs = [tensor for tensor in op.outputs if tensor.poisoned and tensor.has_data]
    outputs = [tensor for tensor in outputs if _holds_poison(tensor.without_padding())]
    # NaN keeps its bits through arithmetic, so poison in an input proves nothing here.
    floats = (t for t in op.inputs if t.has_data and dtypes.is_floating(t.dtype_name))
    if not outputs or any(map(_holds_poison, floats)):
        return []
    return [TensorPair(tensor.label, tensor, _cleaned(tensor), _EXACT) for tensor in outputs]


def _holds_poison(tensor: Tensor) -> bool:
    return any(poison.find(block, tensor.dtype_name).any() for block in tensor.blocks())


def _cleaned(tensor: Tensor) -> Tensor:
    def read(box: Box) -> Array:
        block = tensor.read(box).copy()
        block[poison.find(block, tensor.dtype_name)] = np.zeros((), block.dtype)
        return block

    return replace(tensor, source=read, digest="")
