"""What differs between the call of an operator and that of its partner."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from adump.analysis.compare.comparison import Basis, Comparison
from adump.analysis.compare.tensor_pairs import TensorPair
from adump.analysis.compare.tolerance import Override
from adump.analysis.verdict.causes import Cause, ChangedArguments, ChangedType
from adump.analysis.verdict.facts import DifferingInput
from adump.kernels.expected import operator_precision
from adump.model import dtypes, values
from adump.model.flow import Trace
from adump.model.operator import ARRAY, Operator
from adump.model.tensor import OVERWRITTEN, Tensor


def differing_inputs(
    op: Operator, partner: Operator, override: Override, known: Mapping[Hashable, Comparison]
) -> Iterator[DifferingInput]:
    # If one was fused or replaced, only the first inputs are sure to correspond.
    inputs = op.inputs if op.type == partner.type else op.inputs[:1]
    precision = operator_precision(op)
    for ours, theirs in zip(inputs, partner.inputs, strict=False):
        if ours.attrs.get(OVERWRITTEN) or theirs.attrs.get(OVERWRITTEN):
            continue  # it holds a result, and not what the operator was given
        pair = TensorPair(ours.label, ours, theirs, override, precision)
        found = known.get(pair.key())
        found = pair.result().comparison if found is None else found
        if found.basis is Basis.DIGEST and not found and dtypes.is_floating(ours.dtype_name):
            found = replace(found, basis=Basis.NOTHING)  # it may differ by rounding alone
        same = found.identical or (found.basis is Basis.STATISTICS and found.ratio == 0)
        if not same and (ours.digest or found.basis is not Basis.NOTHING):
            yield DifferingInput(ours.label, Trace.of(ours, fingerprint(ours)), found)


def lost_input(op: Operator, partner: Operator) -> str:
    """Damage that only the partner can show: `op` is the same operator, with fewer inputs."""
    same = (op.type, op.name) == (partner.type, partner.name)
    if not (same and op.traits.may_lack_inputs and len(op.inputs) < len(partner.inputs)):
        return ""
    label = partner.inputs[len(op.inputs)].label
    return f"{label} of {op.name} is missing, though the other dump has it; copy it again"


def changed_call(op: Operator, partner: Operator) -> Cause | None:
    if op.type != partner.type:
        retyped = ARRAY not in (op.type, partner.type) and op.name == partner.name
        return ChangedType(partner.type) if retyped else None
    if not (op.arguments and partner.arguments):  # some formats keep none
        return None
    ours, theirs = (values.encode_all(side.attrs) for side in (op, partner))
    changed = {
        name: (_shown(op, name), _shown(partner, name))
        for name in ours | theirs
        if not _rounded_alike(ours.get(name), theirs.get(name))
        or (
            (name in ours) != (name in theirs)
            and name in op.arguments
            and name in partner.arguments
        )
    }
    return ChangedArguments(changed) if changed else None


def is_same_call(op: Operator, partner: Operator) -> bool:
    """Whether both apply one operation to inputs in the same places, their values aside."""
    return (
        op.type == partner.type
        and len(op.inputs) == len(partner.inputs)
        and (op.arguments.keys() == partner.arguments.keys())
    )


def _rounded_alike(actual: object, expected: object) -> bool:
    floats = isinstance(actual, float) and isinstance(expected, float)
    return actual == expected or (floats and math.isclose(actual, expected, rel_tol=1e-6))  # type: ignore[arg-type]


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
