"""Modules that work in place. msprobe records a module's inputs only once it has returned."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from adump.model.limits import MAX_NESTING
from adump.model.operator import Operator
from adump.model.tensor import OVERWRITTEN, Tensor
from adump.readers import payloads
from adump.readers.msprobe.records import digest_of, statistics_of

Key = tuple[str, str]  # a tensor's shape, and its statistics or else its checksum

_MODULES = ("Module.", "Cell.")
_NOTE = "msprobe recorded it after the module had changed it in place"


def overwritten_inputs(
    records: Mapping[str, Any], parents: Mapping[str, str]
) -> dict[str, set[Key]]:
    """For each module call, those of its inputs whose values were made during that call.

    Such an input equals a result of the module, or of a call inside it, and nothing that the run
    had before. `records` are in the order in which the calls ended.
    """
    if not any(name.startswith(_MODULES) for name in records):
        return {}
    found: dict[str, set[Key]] = defaultdict(set)
    makers: dict[Key, str | None] = {}  # the call that first gave each tensor, if any did
    for name, record in records.items():
        if not isinstance(record, dict) or ".forward" not in name:
            continue
        inputs = set(_keys([record.get("input_args"), record.get("input_kwargs")]))
        is_module = name.startswith(_MODULES) and ".Identity." not in name
        if not is_module:  # a function's inputs are recorded before it runs
            makers |= dict.fromkeys(inputs - makers.keys())
        makers |= dict.fromkeys(set(_keys(record.get("output"))) - makers.keys(), name)
        for key in inputs if is_module else ():
            maker = makers.setdefault(key, None)
            while maker not in (None, name):
                maker = parents.get(maker or "")
            if maker:
                found[name].add(key)
    return found


def marked(op: Operator, overwritten: Collection[Key]) -> Operator:
    """`op` with those inputs marked, so that a diff does not take them for what it was given."""

    def mark(tensor: Tensor) -> Tensor:
        if (str(list(tensor.shape)), _content(tensor)) not in overwritten:
            return tensor
        return payloads.with_note(replace(tensor, attrs={**tensor.attrs, OVERWRITTEN: True}), _NOTE)

    if not overwritten:
        return op
    context = op.traits._replace(unseen_inputs=True).stored()
    return replace(op, inputs=tuple(map(mark, op.inputs)), context=context)


def _content(tensor: Tensor) -> str:
    return repr(tensor.recorded_statistics or tensor.digest)


def _keys(entry: Any, depth: int = 0) -> Iterator[Key]:
    match entry:
        case {"dtype": str(), "shape": list(shape)}:
            if content := statistics_of(entry) or digest_of(entry):
                yield str(shape), repr(content)
        case dict() | list() if depth < MAX_NESTING:
            for item in entry.values() if isinstance(entry, dict) else entry:
                yield from _keys(item, depth + 1)
