"""Calling a user's function with a recorded operator's arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from adump.model import adapters
from adump.model.dtypes import Array
from adump.model.errors import AdumpError
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.values import Member, Opaque, TensorRef, leaves, map_leaves

_BUFFERS = ("out", "workspace")


class _Argument(NamedTuple):
    name: str
    value: Any
    holds_tensor: bool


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
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # compiled code often has no signature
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
        elif name in by_name:
            args.append(
                parameter.default if _is_default(by_name[name], parameter) else by_name[name]
            )
        elif rest and (name not in _BUFFERS or parameter.default is Parameter.empty):
            value = rest.pop(0).value
            args.append(parameter.default if _is_default(value, parameter) else value)
        elif parameter.default is not Parameter.empty:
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


def result_arrays(result: Any) -> list[Array]:
    """The arrays and numbers in what a function returned, in order."""
    return [
        adapters.to_numpy(leaf)
        for leaf in leaves(adapters.unpacked(result))
        if adapters.is_tensor(leaf) or isinstance(leaf, int | float | complex | np.generic)
    ]
