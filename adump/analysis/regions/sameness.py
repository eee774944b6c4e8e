"""Whether two runs are one program on the same data, which the rules for pairs can judge alone."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from adump.analysis.pair.pairs import Pair
from adump.analysis.verdict.differences import changed_call
from adump.model.dump import Dump
from adump.model.structure import ModuleCall
from adump.model.tensor import UNINITIALISED, Tensor

_MOST_CALLS = 3000  # of modules, from the end of a run: several calls of a large model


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
            equal = equal or (UNINITIALISED in a.attrs and UNINITIALISED in e.attrs)
            if not equal and (_identity(a), _identity(e)) not in written:
                return False
        results = ((*side.outputs, *side.changed_inputs) for side in (op, partner))
        for a, e in zip(*results, strict=False):
            if a.dtype_name != e.dtype_name:
                return False
            if (a.digest != e.digest or not a.digest) and (not a.place or a.place.written):
                written.add((_identity(a), _identity(e)))
    # The same operators may yet return their results in other places.
    for call, other_call in zip(_last_calls(ours), _last_calls(theirs), strict=False):
        for a, e in zip(call.outputs, other_call.outputs, strict=False):
            same = a.digest == e.digest or (_identity(a), _identity(e)) in written
            if not same or (a.name, a.shape) != (e.name, e.shape):
                return False
    return True


def _last_calls(dump: Dump) -> Iterator[ModuleCall]:
    calls = itertools.islice(reversed(dump.modules), _MOST_CALLS)
    return (call for call in calls if call.parent is None and not call.backward)


def _identity(tensor: Tensor) -> Hashable:
    place = tensor.place
    return (place.buffer, place.version) if place and place.version is not None else tensor.digest
