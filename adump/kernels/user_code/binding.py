"""Calling a user's function with a recorded operator's arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from adump.model import adapters
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import Tensor
from adump.model.values import Member, Opaque, TensorRef, leaves, map_leaves

_BUFFERS = ("out", "workspace")


class _Argument(NamedTuple):
    name: str
    value: Any
    holds_tensor: bool


def parameters_of(function: Callable[..., Any]) -> Mapping[str, Parameter] | None:
    """None for compiled code, which often has no signature."""
    plain = inspect.isfunction(function)  # other callables may be unhashable, or hold much memory
    return (_remembered_parameters if plain else _parameters)(function)


def _parameters(function: Callable[..., Any]) -> Mapping[str, Parameter] | None:
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return None


_remembered_parameters = lru_cache(16)(_parameters)


def call_with(
    function: Callable[..., Any],
    op: Operator,
    inputs: Sequence[Any],
    extras: Mapping[str, Any] | None = None,
) -> Any:
    """Call `function` on `inputs`, which stand for `op.inputs`, and on the other arguments.

    A parameter gets the argument of its name. Those left take the remaining arguments in order.
    `extras`, and a builder's attributes, go by name alone.
    """
    ordered, by_name = _arguments(function, op, inputs)
    by_name.update(extras or {})
    if (parameters := parameters_of(function)) is None:
        return function(*(argument.value for argument in ordered))
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    names = {name for name, parameter in parameters.items() if parameter.kind not in variadic}
    rest = []
    for argument in ordered:
        if argument.name in names and argument.name not in by_name:
            by_name[argument.name] = argument.value
        else:
            rest.append(argument)
    args, kwargs = [], {}
    for name, parameter in parameters.items():
        required = parameter.default is Parameter.empty
        if parameter.kind is Parameter.VAR_POSITIONAL:
            keywords = [a for a in rest if not a.holds_tensor and a.name.isidentifier()]
            args += [a.value for a in rest if a.holds_tensor or not a.name.isidentifier()]
            rest = keywords
        elif parameter.kind is Parameter.VAR_KEYWORD:
            kwargs.update({key: value for key, value in by_name.items() if key not in names})
            kwargs.update({argument.name: argument.value for argument in rest if argument.name})
        elif parameter.kind is Parameter.KEYWORD_ONLY:
            if name in by_name and not _is_default(by_name[name], parameter):
                kwargs[name] = by_name[name]
        elif name in by_name or (rest and (name not in _BUFFERS or required)):
            value = by_name[name] if name in by_name else rest.pop(0).value
            args.append(parameter.default if _is_default(value, parameter) else value)
        elif not required:
            args.append(parameter.default)
        else:
            have = [argument.name or "a tensor" for argument in ordered] + [*by_name]
            raise AdumpError(
                f"it needs {name!r}, but the operator has only "
                f"{', '.join(dict.fromkeys(have)) or 'nothing'}"
            )
    return function(*args, **kwargs)


def _is_default(value: Any, parameter: Parameter) -> bool:
    """Whether `value` is the default, or a sentinel such as NumPy's that stands for it."""
    sentinel = isinstance(value, Opaque) and value == Opaque.of(parameter.default)
    return sentinel or value is parameter.default


def _arguments(
    function: Callable[..., Any], op: Operator, inputs: Sequence[Any]
) -> tuple[list[_Argument], dict[str, Any]]:
    """The call's arguments in order, and those that go by name alone."""

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, TensorRef) and not 0 <= leaf.index < len(inputs):
            raise AdumpError(f"its arguments name input {leaf.index}, which it does not have")
        if isinstance(leaf, Member):
            return _member(function, leaf)
        return inputs[leaf.index] if isinstance(leaf, TensorRef) else leaf

    refs = {
        name: [leaf for leaf in leaves(value) if isinstance(leaf, TensorRef)]
        for name, value in op.arguments.items()
    }
    if not any(refs.values()):
        tensors = [
            _Argument(t.name, value, True) for t, value in zip(op.inputs, inputs, strict=True)
        ]
        return tensors, map_leaves(fill, op.arguments)
    return [
        _Argument(name, map_leaves(fill, value), bool(refs[name]))
        for name, value in op.arguments.items()
        if all(ref.type is TensorType.INPUT for ref in refs[name])
        and not (name in _BUFFERS and value is None)
    ], {}


def _member(function: Callable[..., Any], member: Member) -> Any:
    """The enum member itself, if the function's own code knows its class. Nothing is imported."""
    known = getattr(inspect.unwrap(function), "__globals__", {})
    scopes = [known, *(vars(value) for value in known.values() if inspect.ismodule(value))]
    for kind in (scope.get(member.type) for scope in scopes):
        if isinstance(kind, type) and issubclass(kind, Enum) and member.name in kind.__members__:
            return kind[member.name]
    return member


def buffer_parameters(
    function: Callable[..., Any], op: Operator, taken: Iterable[str] = (), *, eager: bool
) -> dict[str, Tensor]:
    """The function's parameters that take one of the operator's outputs or workspaces.

    A required parameter of the tensor's name always does. With `eager`, so does an optional one,
    and the required ones that nothing else fills take the remaining tensors in order.
    """
    if (parameters := parameters_of(function)) is None:
        return {}
    roles = {
        name: {leaf.type for leaf in leaves(value) if isinstance(leaf, TensorRef)}
        for name, value in op.arguments.items()
    }
    read = [name for name, found in roles.items() if found <= {TensorType.INPUT}]
    free = {n: p for n, p in parameters.items() if eager or p.default is p.empty}
    for name in (*read, *(tensor.name for tensor in op.inputs), *taken):
        free.pop(name, None)
    places, rest = {}, []
    for tensor in (*op.outputs, *op.workspaces):
        usual = "out" if tensor.type is TensorType.OUTPUT else "workspace"
        if name := next((name for name in (tensor.name, usual) if free.pop(name, None)), ""):
            places[name] = tensor
        else:
            rest.append(tensor)
    unfilled = [
        n for n, p in free.items() if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty
    ]
    given = read if any(roles.values()) else [tensor.name for tensor in op.inputs]
    unplaced = sum(name not in parameters for name in given)
    return places | dict(zip(unfilled[unplaced:] if eager else (), rest, strict=False))


def outputs_of(op: Operator, result: Any, buffers: Iterable[tuple[Tensor, Array]]) -> list[Array]:
    """What a function returned and the output buffers that it filled, in the recorded order."""
    parts = [
        part
        for part in adapters.named_parts(result)
        if adapters.is_tensor(part[1]) or adapters.is_number(part[1])
    ]
    names = [tensor.name for tensor in op.outputs]
    if sorted(name for name, _ in parts) == sorted(names) and len(set(names)) > 1:
        parts.sort(key=lambda part: names.index(part[0]))
    filled = {t.index: array for t, array in buffers if t.type is TensorType.OUTPUT}
    if filled:
        parts = [part for part in parts if not adapters.is_status(part[1])]
    arrays = [adapters.to_numpy(value) for _, value in parts]
    arrays = [a for a in arrays if not any(np.may_share_memory(a, b) for b in filled.values())]
    for slot, array in sorted(filled.items()):
        arrays.insert(slot, array)
    return arrays
