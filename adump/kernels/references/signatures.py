"""Fitting the arguments of a user's kernel to the signature of a built-in operator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.values import TensorRef, leaves

LEFT_OUT = "the kernel does not give this result"  # the note of an empty tensor in its place


class Takes(Enum):
    TENSOR = "tensor"
    TENSORS = "tensors"
    INTEGER = "integer"
    INTEGERS = "integers"
    NUMBER = "number"
    NUMBERS = "numbers"
    FLAG = "flag"
    TEXT = "text"


@dataclass(frozen=True)
class Parameter:
    name: str
    takes: Takes
    required: bool = False
    by_position: bool = True
    # What kernels usually take for granted where the operator has no default, from the inputs.
    usual: Callable[[Operator], Any] | None = None


@dataclass(frozen=True)
class Signature:
    """One form of a built-in operator."""

    name: str
    parameters: Sequence[Parameter]
    # The operator as its framework would have recorded it, given the arguments by parameter.
    recorded: Callable[[Operator, Mapping[str, Any]], Operator]


@dataclass(frozen=True)
class Fit:
    """Where each parameter of a signature gets its value."""

    signature: Signature
    sources: Mapping[str, tuple[str, ...]]  # the names of the kernel's arguments, by parameter
    assumed: tuple[Parameter, ...]  # those that get their usual value
    unused: tuple[str, ...]  # the kernel's other arguments, such as sizes and tiles

    def arguments(self, op: Operator, given: Mapping[str, Any]) -> dict[str, Any]:
        found = {p.name: p.usual(op) for p in self.assumed if p.usual}
        for parameter in self.signature.parameters:
            if values := [given[name] for name in self.sources.get(parameter.name, ())]:
                listed = parameter.takes in _LISTS and values[0] is not None
                found[parameter.name] = [*leaves(values)] if listed else values[0]
        return found


_LISTS = {Takes.TENSORS, Takes.INTEGERS, Takes.NUMBERS}
_CLASSES: dict[Takes, tuple[type, ...]] = {
    **dict.fromkeys((Takes.TENSOR, Takes.TENSORS), (TensorRef,)),
    **dict.fromkeys((Takes.INTEGER, Takes.INTEGERS), (int,)),
    **dict.fromkeys((Takes.NUMBER, Takes.NUMBERS), (int, float, complex)),
    Takes.FLAG: (bool,),
    Takes.TEXT: (str,),
}
_SYNONYMS = {
    **dict.fromkeys(("axis", "axes", "dims"), "dim"),
    "keepdims": "keepdim",
    "epsilon": "eps",
    "causal": "is_causal",
    "gamma": "weight",
}


def plain_name(name: str) -> str:
    return _SYNONYMS.get(name.lower(), name.lower())


def arguments_of(op: Operator) -> dict[str, Any]:
    """What the kernel was given, in order, without its outputs and workspaces."""
    refs = {name: _tensors(value) for name, value in op.arguments.items()}
    found = {
        name: value
        for name, value in op.arguments.items()
        if all(ref.type is TensorType.INPUT for ref in refs[name])
        and not (name in ("out", "workspace") and value is None)
    }
    placed = {ref.index for name in found for ref in refs[name]}
    tensors: dict[str, Any] = {}
    for slot, tensor in enumerate(op.inputs):  # a builder lists them apart from its attributes
        if slot not in placed:
            free = tensor.name and tensor.name not in tensors | found
            tensors[tensor.name if free else f"input {slot}"] = TensorRef(TensorType.INPUT, slot)
    return tensors | found


def fits(op: Operator, signatures: Sequence[Signature], fixed: Mapping[str, Any]) -> Iterator[Fit]:
    """The ways to read a kernel's call as one of `signatures`, the most likely first.

    An input that the kernel changed may be only its output, so it is first left out. A number may
    be only a size, so it is also tried by name alone. Every other tensor must find a place.
    """
    given = arguments_of(op) | dict(fixed)
    changed = [TensorRef(TensorType.INPUT, t.index) for t in op.results if not op.outputs]
    only_read = {name: value for name, value in given.items() if value not in changed}
    for arguments in (only_read, given) if changed else (given,):
        found = [
            fit
            for in_order in (True, False)
            for signature in signatures
            if (fit := _fit(signature, arguments, fixed, in_order))
        ]
        found.sort(key=lambda fit: (len(fit.unused), len(fit.assumed)))
        yield from (fit for at, fit in enumerate(found) if fit not in found[:at])


def _fit(
    signature: Signature, arguments: Mapping[str, Any], fixed: Mapping[str, Any], in_order: bool
) -> Fit | None:
    """A parameter takes the argument of its name, or else the next one of its type."""
    rest, sources, assumed = dict(arguments), dict[str, tuple[str, ...]](), []
    for parameter in signature.parameters:
        for name in [name for name in rest if plain_name(name) == plain_name(parameter.name)]:
            if _accepts(parameter, rest[name], by_name=True):
                sources[parameter.name] = (name,)  # the last wins, and the fixed ones come last
                del rest[name]
    if rest.keys() & fixed.keys():
        return None
    for parameter in (p for p in signature.parameters if p.name not in sources):
        wants_tensor = parameter.takes in (Takes.TENSOR, Takes.TENSORS)
        names = [name for name, value in rest.items() if _accepts(parameter, value, by_name=False)]
        if names and parameter.by_position and (wants_tensor or in_order):
            loose = parameter.takes is Takes.TENSORS and isinstance(rest[names[0]], TensorRef)
            sources[parameter.name] = tuple(names if loose else names[:1])
            rest = {n: value for n, value in rest.items() if n not in sources[parameter.name]}
        elif parameter.usual:
            assumed.append(parameter)
        elif parameter.required:
            return None
    if any(map(_tensors, rest.values())):
        return None
    return Fit(signature, sources, tuple(assumed), tuple(n for n in rest if rest[n] is not None))


def _accepts(parameter: Parameter, value: Any, by_name: bool) -> bool:
    classes = _CLASSES[parameter.takes]
    if value is None:  # in order, it holds the place of an optional tensor
        return by_name or (parameter.takes is Takes.TENSOR and not parameter.required)
    if isinstance(value, list | tuple) and parameter.takes not in _LISTS:
        return False
    if by_name and TensorRef not in classes and str not in classes:
        classes = (*classes, int, bool)
    elif parameter.takes is Takes.NUMBER and not parameter.required:
        classes = (float,)  # an integer of another name is more likely a size than a slope
    return all(type(leaf) in classes for leaf in leaves(value))


def _tensors(value: Any) -> list[TensorRef]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, TensorRef)]
