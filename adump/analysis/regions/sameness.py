"""Whether two runs are one program on the same data, which the rules for pairs can judge alone."""

from collections.abc import Hashable, Sequence

from adump.analysis.pair.pairs import Pair
from adump.analysis.verdict.differences import changed_call
from adump.model.dump import Dump
from adump.model.tensor import Tensor


def are_one_program(ours: Dump, theirs: Dump, pairs: Sequence[Pair]) -> bool:
    """Each operator's partner makes the same call, on equal data or on what a pair wrote."""
    if any(pair.actual is None or pair.expected is None for pair in pairs):
        return False
    written: set[tuple[Hashable, Hashable]] = set()
    for index, other, _ in pairs:
        op, partner = ours.ops[index or 0], theirs.ops[other or 0]
        if op.type != partner.type or len(op.inputs) != len(partner.inputs):
            return False
        if op.arguments != partner.arguments and changed_call(op, partner):
            return False
        for a, e in zip(op.inputs, partner.inputs, strict=True):
            equal = a.digest == e.digest and (a.digest or not a.has_data)
            if not equal and (_identity(a), _identity(e)) not in written:
                return False
        results = ((*side.outputs, *side.changed_inputs) for side in (op, partner))
        for a, e in zip(*results, strict=False):
            if a.dtype_name != e.dtype_name:
                return False
            if (a.digest != e.digest or not a.digest) and (not a.place or a.place.written):
                written.add((_identity(a), _identity(e)))
    return True


def _identity(tensor: Tensor) -> Hashable:
    place = tensor.place
    return (place.buffer, place.version) if place and place.version is not None else tensor.digest
