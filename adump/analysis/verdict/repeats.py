"""Calls of one operator that gave other outputs for equal inputs."""

from collections.abc import Iterable, Iterator

import xxhash

from adump.analysis.verdict.facts import Contents, Facts
from adump.model.operator import Operator
from adump.model.tensor import UNINITIALISED, Tensor
from adump.model.values import Opaque, leaves

_MOST_NAMED = 3


def contents(op: Operator) -> Contents | None:
    """None unless the dump holds all that the operator's results should depend on."""
    traits, results = op.traits, (*op.outputs, *op.changed_inputs)
    if not traits.computes or traits.random or traits.unseen_inputs or not (op.inputs and results):
        return None
    if not all(tensor.digest for tensor in (*op.inputs, *results)):
        return None
    if any(UNINITIALISED in tensor.attrs for tensor in op.inputs):
        return None
    if any(isinstance(leaf, Opaque) for leaf in leaves(list(op.arguments.values()))):
        return None
    # Two modules may have weights of their own.
    call = (op.type, op.module, op.rank, op.arguments, op.precision, [*map(_identity, op.inputs)])
    return Contents(_hash(call), _hash([*map(_identity, results)]))


def _identity(tensor: Tensor) -> object:
    return tensor.digest, tensor.dtype_name, tensor.shape, tensor.strides, tensor.memory_strides


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode("utf-8", "backslashreplace"))


def notes(gathered: Iterable[Facts]) -> Iterator[str]:
    """One for each type of operator."""
    first: dict[int, Facts] = {}
    odd: dict[str, list[tuple[Facts, Facts]]] = {}
    for facts in gathered:
        if facts.contents:
            earlier = first.setdefault(facts.contents.call, facts)
            if earlier.contents != facts.contents:
                odd.setdefault(facts.subject.type, []).append((earlier, facts))
    for op_type, pairs in odd.items():
        named = [f"op {b.subject.index} and op {a.subject.index}" for a, b in pairs[:_MOST_NAMED]]
        if len(pairs) > _MOST_NAMED:
            named.append(f"{len(pairs) - _MOST_NAMED:,} more")
        right = all(facts.reference.passed for pair in pairs for facts in pair)
        why = "each is right within rounding" if right else "a race or hidden state would do that"
        yield f"{op_type} gave other outputs for equal inputs ({'; '.join(named)}): {why}"
